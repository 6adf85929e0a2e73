"""Poses and masks are rejected when they contradict the photographs, and only then."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy.spatial.transform import Rotation

from taichi_ddgs.capture import load_capture
from taichi_ddgs.capture.checks.poses import check_poses
from taichi_ddgs.capture.demo import demo_cameras, write_demo_capture
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes

CAMERAS = demo_cameras(12, 160, 120)
POSES = [camera.camera_from_world for camera in CAMERAS]
FLIP = np.diag([1.0, -1, -1, 1])


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    write_demo_capture(directory, views=12, width=160, height=120)
    return directory


@pytest.fixture
def root(demo_directory, tmp_path):
    """The demo's photographs, without poses or masks."""
    shutil.copytree(demo_directory / "images", tmp_path / "images")
    return tmp_path


def write_poses(root, poses, **keys):
    frames = [
        {"file_path": f"images/{index:03}.png", "transform_matrix": (np.linalg.inv(pose) @ FLIP).tolist()}
        for index, pose in enumerate(poses)
    ]
    (root / "transforms.json").write_text(json.dumps({"fl_x": CAMERAS[0].fx, "frames": frames} | keys))
    return root


def perturb_pose(pose, degrees, distance, rng):
    axis = rng.normal(size=3)
    motion = np.eye(4)
    motion[:3, :3] = Rotation.from_rotvec(degrees * axis / np.linalg.norm(axis), degrees=True).as_matrix()
    motion[:3, 3] = rng.normal(0, distance, 3)
    return motion @ pose


@pytest.mark.parametrize(
    ("poses", "cause"),
    [
        ([FLIP @ pose for pose in POSES], "camera axes"),
        ([FLIP @ np.linalg.inv(pose) @ FLIP for pose in POSES], "inverted"),
        ([np.linalg.inv(pose @ FLIP) for pose in POSES], "inverted"),
        ([np.diag([-1.0, -1, 1, 1]) @ pose for pose in POSES], "rotated"),
        (POSES[::-1], "another photograph"),
        ([POSES[index] for index in np.random.default_rng(0).permutation(12)], "other photographs"),
    ],
)
def test_wrong_poses_are_rejected_with_their_cause(root, poses, cause):
    with pytest.raises(DdgsError, match=f"do not fit.*Likely cause: .*{cause}"):
        load_capture(write_poses(root, poses), downscale=4)


@pytest.mark.parametrize("degrees", [0, 0.5, 2])
def test_rough_poses_load_with_advice(root, degrees, capfd):
    rng = np.random.default_rng(0)
    capture = load_capture(write_poses(root, [perturb_pose(pose, degrees, 2 * degrees, rng) for pose in POSES]))
    assert ("--refine-poses" in scenes.join_summary(capture)) == (degrees == 2)
    assert capfd.readouterr() == ("", "")


def test_photographs_posed_after_a_180_degree_tag_was_applied_load_upright(root):
    expected = load_capture(write_poses(root, POSES)).views[0].load().rgb
    scenes.edit_images(root / "images", lambda image: image.rotate(180), exif=scenes.make_orientation_exif(3))
    np.testing.assert_array_equal(load_capture(root).views[0].load().rgb, expected)


def test_one_wrong_pose_is_tolerated(root):
    assert len(load_capture(write_poses(root, [FLIP @ POSES[0], *POSES[1:]])).views) == 12


@pytest.mark.parametrize("content", ["flat", "noise", "static backdrop"])
def test_featureless_or_static_content_is_no_evidence(root, content):
    rng = np.random.default_rng(0)
    backdrop = Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).resize((160, 120))
    replacements = {
        "flat": lambda image: Image.new("RGB", image.size, "grey"),
        "noise": lambda image: rng.integers(0, 256, (120, 160, 3), np.uint8),
        "static backdrop": lambda image: np.where(np.any(image, axis=-1, keepdims=True), image, backdrop),
    }
    scenes.edit_images(root / "images", replacements[content])
    assert "Poses" not in scenes.join_summary(load_capture(write_poses(root, POSES)))


@pytest.mark.parametrize("size", [(120, 90), (88, 66), (240, 180)])
def test_resized_photographs_are_rejected_unless_the_size_is_stated(root, size):
    scenes.edit_images(root / "images", lambda image: image.resize(size))
    with pytest.raises(DdgsError, match="reduced"):
        load_capture(write_poses(root, POSES, cx=80, cy=60))
    assert load_capture(write_poses(root, POSES, cx=80, cy=60, w=160, h=120)).views[0].camera.cx == size[0] / 2


def test_crop_with_an_off_centre_principal_point_loads(root):
    scenes.edit_images(root / "images", lambda image: image.crop((0, 0, 128, 96)))
    assert load_capture(write_poses(root, POSES, cx=80, cy=60)).views[0].camera.cx == 80


@pytest.mark.parametrize("text", [True, False], ids=["six digits", "float32 positions"])
def test_rounded_georeference_is_named(root, text):
    origin = np.array([4.2e6, 1.7e5, 4.78e6])
    if text:
        rows = []
        for index, camera in enumerate(CAMERAS):
            wxyz = Rotation.from_matrix(camera.rotation).as_quat(scalar_first=True)
            values = [*wxyz, *camera.recentred(-10 * origin, 10).camera_from_world[:3, 3]]
            rows.append(f"{index + 1} {' '.join(f'{value:.6g}' for value in values)} 1 {index:03}.png\n\n")
        (root / "images.txt").write_text("".join(rows))
        (root / "cameras.txt").write_text(f"1 SIMPLE_PINHOLE 160 120 {CAMERAS[0].fx} 80 60")
    else:
        positions = [np.float32(camera.position / 400 + origin) for camera in CAMERAS]
        poses = [
            np.r_[np.c_[c.rotation, -c.rotation @ p], [[0, 0, 0, 1]]] for c, p in zip(CAMERAS, positions, strict=True)
        ]
        write_poses(root, poses)
    with pytest.raises(DdgsError, match=r"rounded to steps.*full precision"):
        load_capture(root)


def test_only_inverted_or_empty_subject_masks_are_rejected(demo_directory, tmp_path):
    root = shutil.copytree(demo_directory, tmp_path / "capture")
    assert load_capture(root).views[0].load().subject.any()
    scenes.edit_images(root / "mask", lambda image: ImageOps.invert(image.convert("L")))
    for meaning in ("auto", "empty"):
        with pytest.raises(DdgsError, match="appear inverted"):
            load_capture(root, masks=meaning)
    assert load_capture(root, masks="ignore").views[0].load().valid[0, 0]
    scenes.edit_images(root / "mask", lambda image: Image.new("L", image.size))
    with pytest.raises(DdgsError, match="select no subject"):
        load_capture(root)
    for rows in (slice(None), slice(40, None)):  # a subject that fills the frame, and one below the sky
        mask = np.zeros((120, 160), bool)
        mask[rows] = True
        scenes.edit_images(root / "mask", lambda image, mask=mask: mask)
        assert load_capture(root).views[0].load().subject[-1].all()


@pytest.mark.parametrize("name", ["dtu_scan24", "fox", "kitchen", "bonsai"])
def test_real_poses_pass_when_rough_and_fail_with_wrong_axes(real_data, name):
    views, rng = load_capture(real_data / name, check_consistency=False).views, np.random.default_rng(0)

    def check_converted(convert):
        images = [view.load.posed_image for view in views]
        images = [replace(image, camera_from_world=convert(image.camera_from_world)) for image in images]
        loaders = [replace(view.load, posed_image=image) for view, image in zip(views, images, strict=True)]
        return check_poses([view.name for view in views], loaders, has_image_size=True)

    assert "--refine-poses" in check_converted(lambda pose: perturb_pose(pose, 2, 0, rng))[0]
    with pytest.raises(DdgsError, match="camera axes"):
        check_converted(lambda pose: FLIP @ pose)
