"""Small captures of a patterned floor, in every format.

The pattern is analytic, so `assert_consistent` can compare each photograph with a rendering from its loaded camera.
COLMAP's files and lenses come from pycolmap.
"""

import json

import numpy as np
import pycolmap
from PIL import Image
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import load_photos

NAMES = ("000.png", "001.png", "002.png", "003.png")
POINTS = np.array([[0.1, 0.2, 0], [-0.3, 0.1, 0], [0.25, -0.5, 0]])
COLOUR = (200, 100, 50)


def make_lens(model="PINHOLE", distortion=(), width=64, height=48):
    """Off centre, and with unequal focal lengths if the model has two."""
    camera = pycolmap.Camera.create_from_model_name(1, model, 1.0, width, height)
    focals = [0.95 * width, 0.88 * width][: len(camera.focal_length_idxs())]
    camera.params = [*focals, 0.54 * width, 0.47 * height, *distortion]
    return camera


def make_centred_lens(width=64, height=48):
    return pycolmap.Camera(model="SIMPLE_PINHOLE", width=width, height=height, params=[width, width / 2, height / 2])


def make_pose(index):
    eye = (0.7 * np.cos(1.3 * index), 0.7 * np.sin(1.3 * index), 3 + 0.1 * index)
    return Camera.look_at(eye, (0, 0, 0), (np.sin(index), np.cos(index), 0), 1, 1).camera_from_world


def shade_floor(slopes, camera_from_world, unit=1.0, origin=0.0):
    rotation, translation = camera_from_world[:3, :3], camera_from_world[:3, 3]
    eye = (-rotation.T @ translation - origin) / unit
    rays = np.concatenate([slopes, np.ones_like(slopes[..., :1])], axis=-1) @ rotation
    x, y, _ = np.moveaxis(eye - rays * eye[2] / rays[..., 2:], -1, 0)
    return 128 + 110 * np.stack([np.sin(5 * x), np.sin(4 * y + 1), np.sin(3 * x - 3 * y)], axis=-1)


def render_photo(camera, index):
    return render_photo_from_pose(camera, make_pose(index))


def render_photo_from_pose(camera, camera_from_world):
    pixels = Camera(camera.width, camera.height, 1, 1, 0, 0).pixel_centres()
    slopes = camera.cam_from_img(pixels.reshape(-1, 2)).reshape(pixels.shape)
    return Image.fromarray(shade_floor(slopes, camera_from_world).round().astype(np.uint8))


def render_expected(camera, **world_frame):
    return shade_floor(
        (camera.pixel_centres() - (camera.cx, camera.cy)) / (camera.fx, camera.fy),
        camera.camera_from_world,
        **world_frame,
    )


def assert_consistent(capture, count=4, tolerance=1.5, **world_frame):
    """Fails for a shift of a quarter pixel, and for a black border."""
    assert len(capture.views) == count
    for view, photo in zip(capture.views, load_photos(capture.views), strict=True):
        assert photo.rgb.shape == (view.camera.height, view.camera.width, 3)
        assert photo.rgb.dtype == np.uint8
        error = np.abs(photo.rgb - render_expected(view.camera, **world_frame))
        assert error.mean() < tolerance, view.name
        assert error.max() < 20 * tolerance, view.name


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(path, **{"quality": 100, "subsampling": 0} | options)


def edit_images(directory, change, **options):
    for path in sorted(directory.iterdir()):
        with Image.open(path) as image:
            edited = change(image.copy())
        save_image(edited, path, **options)


def make_orientation_exif(tag):
    exif = Image.Exif()
    exif[0x0112] = tag
    return exif


def write_photos(directory, names=NAMES, camera=None):
    for index, name in enumerate(names):
        save_image(render_photo(camera or make_lens(), index), directory / name)


def write_model(directory, model, text=False):
    directory.mkdir(parents=True, exist_ok=True)
    (model.write_text if text else model.write_binary)(directory)


def make_colmap_model(names, cameras, unit=1.0, origin=0.0):
    model = pycolmap.Reconstruction()
    for index, (name, camera) in enumerate(zip(names, cameras, strict=True)):
        camera.camera_id = index + 1
        model.add_camera_with_trivial_rig(camera)
        image = pycolmap.Image(name=name, keypoints=np.ones((3, 2)), camera_id=index + 1, image_id=9999 - index)
        rotation, translation = make_pose(index)[:3, :3], make_pose(index)[:3, 3]
        translation = translation * unit - rotation @ (origin + np.zeros(3))
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(np.c_[rotation, translation]))
    for index, point in enumerate(POINTS):
        track = pycolmap.Track(
            [pycolmap.TrackElement(9999 - view, index) for view in range(min(index + 1, len(names)))]
        )
        model.add_point3D(point * unit + origin, track, np.array(COLOUR, np.uint8))
    return model


def write_colmap(root, names=NAMES, cameras=None, *, model="sparse/0", images="images", text=False, **world_frame):
    cameras = cameras if isinstance(cameras, list) else [cameras or make_lens()] * len(names)
    write_model(root / model, make_colmap_model(names, cameras, **world_frame), text)
    for index, name in enumerate(names):
        save_image(render_photo(cameras[index], index), root / images / name)
    return root


def write_idr(root, names=NAMES, camera=None, file="cameras_sphere.npz", directory="image", scale=1.0):
    camera = camera or make_lens()
    intrinsics = camera.calibration_matrix() - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
    matrices = {
        f"world_mat_{i}": np.r_[scale * intrinsics @ make_pose(i)[:3], [[0, 0, 0, 1]]] for i in range(len(names))
    }
    extra = {
        f"{name}_{i}": np.diag([2.0, 2, 2, 1]) for i in range(len(names)) for name in ("scale_mat", "world_mat_inv")
    }
    if directory:
        write_photos(root / directory, names, camera)
    np.savez(root / file, **matrices, **extra)
    return root


def write_llff(root, names=NAMES):
    write_photos(root / "images", names, make_centred_lens())
    rows = []
    for index in range(len(names)):
        right, down, forward, position = np.linalg.inv(make_pose(index))[:3].T
        rows.append([*np.c_[down, right, -forward, position, (96, 128, 128)].ravel(), 2, 4])
    np.save(root / "poses_bounds.npy", rows)
    return root


def make_frame(index, path):
    rotation_about_x = np.eye(4)
    rotation_about_x[:3, :3] = Rotation.from_euler("x", 180, degrees=True).as_matrix()
    return {"file_path": path, "transform_matrix": (np.linalg.inv(make_pose(index)) @ rotation_about_x).tolist()}


def make_intrinsics_keys(camera):
    (fx, _, cx), (_, fy, cy), _ = camera.calibration_matrix().tolist()
    return {"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy, "w": camera.width, "h": camera.height}


def write_transforms(root, camera=None, file_keys=None, frame_keys=lambda index: {}):
    camera = camera or make_lens()
    write_photos(root / "images", NAMES, camera)
    frames = [make_frame(index, f"images/{name}") | frame_keys(index) for index, name in enumerate(NAMES)]
    (root / "transforms.json").write_text(
        json.dumps(make_intrinsics_keys(camera) | (file_keys or {}) | {"frames": frames}, indent=1)
    )
    return root


def join_summary(capture):
    return "\n".join(capture.summary)
