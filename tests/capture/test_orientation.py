import struct
import zlib
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tifffile
from PIL import Image

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import load_capture
from taichi_ddgs.capture.checks.orientation_tags import resolve_orientations
from taichi_ddgs.capture.decoding import pixels
from taichi_ddgs.capture.decoding.loader import PhotoLoader
from taichi_ddgs.capture.demo import demo_cameras, draw
from taichi_ddgs.capture.lenses import Lens
from taichi_ddgs.capture.posed import PosedImage
from tests.capture import scenes
from tests.capture.colours import CHART

# From displayed pixels to stored ones, following the table in the EXIF standard.
STORE = {
    1: lambda image: image,
    2: np.fliplr,
    3: lambda image: np.rot90(image, 2),
    4: np.flipud,
    5: lambda image: image.swapaxes(0, 1),
    6: np.rot90,
    7: lambda image: np.rot90(image, 2).swapaxes(0, 1),
    8: lambda image: np.rot90(image, -1),
}
CONTAINERS = ["jpg", "xmp.jpg", "png", "trailing.png", "webp", "avif", "heic", "tif", "float.tif"]


def write_tagged(path, stored, tag):
    exif, stored = scenes.make_orientation_exif(tag).tobytes(), np.ascontiguousarray(stored)
    if path.name.endswith("xmp.jpg"):
        scenes.save_image(stored, path, xmp=f'<rdf:Description tiff:Orientation="{tag}"/>'.encode())
    elif path.name.endswith("trailing.png"):
        scenes.save_image(stored, path)
        content, chunk = path.read_bytes(), b"eXIf" + exif[6:]
        chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        path.write_bytes(content[:-12] + chunk + content[-12:])
    elif path.name.endswith("float.tif"):
        tifffile.imwrite(path, np.float32(stored / 255), photometric="rgb", extratags=[(274, "H", 1, tag)])
    else:
        Image.fromarray(stored).save(path, exif=exif, **({} if path.suffix == ".tif" else {"quality": 95}))
    return path


def prepare_loader(path, camera, upright=False):
    lens = Lens(camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy)
    return PhotoLoader.from_posed_image(
        PosedImage(path, lens, camera.camera_from_world, upright=upright), None, 1600, None, None
    )


@cache
def render_views():
    return [(camera, draw(camera)[0]) for camera in demo_cameras(160, 200, 200)[:16:4]]


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_tag_in_every_container(tmp_path, container):
    for tag, store in STORE.items():
        path = write_tagged(tmp_path / f"{tag}.{container}", store(CHART), tag)
        loader = prepare_loader(path, Camera(64, 48, 50, 50, 32, 24), upright=True)
        assert np.abs(loader().rgb - CHART.astype(int)).mean() < 8, tag
        loader = prepare_loader(path, Camera(*store(CHART).shape[1::-1], 50, 50, 24, 24))
        loader = loader if tag >= 5 else loader.with_orientation(False)
        assert np.abs(loader().rgb - store(CHART).astype(int)).mean() < 8, tag


@pytest.mark.parametrize("posed_upright", [False, True])
@pytest.mark.parametrize(
    ("tags", "suffix"), [((3, 3, 3, 3), "png"), ((1, 6, 8, 3), "tif"), ((2, 4, 5, 7), "png")], ids=str
)
def test_matches_decide_where_sizes_cannot(tmp_path, tags, suffix, posed_upright):
    loaders = []
    for index, (tag, (camera, image)) in enumerate(zip(tags, render_views(), strict=True)):
        path = write_tagged(tmp_path / f"{index}.{suffix}", STORE[tag](image) if posed_upright else image, tag)
        loaders.append(prepare_loader(path, camera))
    for loader, (_, image) in zip(resolve_orientations(loaders), render_views(), strict=True):
        np.testing.assert_array_equal(loader().rgb, image)


def test_other_photographs_decide_where_matches_cannot(tmp_path):
    loaders = []
    for index, tag in enumerate([3, 6, 1]):
        path = write_tagged(tmp_path / f"{index}.png", STORE[tag](CHART), tag)
        loaders.append(prepare_loader(path, Camera(64, 48, 50, 50, 32, 24, scenes.make_pose(index))))
    for loader in resolve_orientations(loaders):
        np.testing.assert_array_equal(loader().rgb, CHART)


@pytest.mark.parametrize("tag", STORE)
def test_display_rotation_brings_the_top_row_to_the_top(tmp_path, tag):
    displayed = np.zeros((16, 16, 3), np.uint8)
    displayed[0] = 255
    loader = prepare_loader(write_tagged(tmp_path / "a.png", STORE[tag](displayed), tag), Camera(16, 16, 9, 9, 8, 8))
    np.testing.assert_array_equal(np.rot90(loader().rgb, -loader.camera.display_rotation // 90), displayed)


def test_stored_cameras_without_display_rotation_keep_the_views(tmp_path):
    scenes.edit_images(
        scenes.write_colmap(tmp_path) / "images", lambda image: image, exif=scenes.make_orientation_exif(6)
    )
    capture = load_capture(tmp_path)
    capture = capture.with_training_cameras([replace(view.camera, display_rotation=0) for view in capture.views])
    scenes.assert_consistent(capture)
    assert {view.camera.display_rotation for view in capture.views} == {90}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("content", [b"not a TIFF header", b"II*\0", b"II*\0\x08\0\0\0\xff\xff"])
def test_malformed_exif_is_ignored(tmp_path, suffix, content):
    scenes.save_image(CHART, tmp_path / f"a.{suffix}", exif=b"Exif\0\0" + content)
    loader = prepare_loader(tmp_path / f"a.{suffix}", Camera(64, 48, 50, 50, 32, 24))
    assert np.abs(loader().rgb - CHART.astype(int)).mean() < 8


def test_principal_point_selects_the_posed_size(tmp_path):
    path = write_tagged(tmp_path / "a.jpg", CHART, 6)
    assert pixels.infer_calibration_size(path, 32, 24) == (64, 48)
    assert pixels.infer_calibration_size(path, 24, 32) == (48, 64)
