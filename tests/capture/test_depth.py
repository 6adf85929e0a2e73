"""Depth maps: pairing, units, and alignment with the undistorted view, against the analytic depth of the floor."""

import pickle

import numpy as np
import pytest

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import load_capture
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes
from tests.capture.scenes import NAMES, join_summary, make_lens, make_pose, save_image


def compute_floor_depth(slopes, camera_from_world):
    rotation, translation = camera_from_world[:3, :3], camera_from_world[:3, 3]
    rays = np.dstack([slopes, np.ones(slopes.shape[:2])]) @ rotation
    return (rotation.T @ translation)[2] / rays[..., 2]


def render_depth(index, lens=None):
    """At three times the photograph's size, in millimetres."""
    lens = lens or make_lens()
    pixels = Camera(3 * lens.width, 3 * lens.height, 1, 1, 0, 0).pixel_centres() / 3
    slopes = lens.cam_from_img(pixels.reshape(-1, 2)).reshape(pixels.shape)
    return 1000 * compute_floor_depth(slopes, make_pose(index))


def save_depth(depth, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, depth.astype(np.float32)[..., None])
    else:
        save_image(np.ascontiguousarray(depth.round().astype(np.uint16)), path)


def assert_depths_match(capture, unit=1000):
    for view in capture.views:
        depth = pickle.loads(pickle.dumps(view.load_depth))()
        camera = view.camera.resized(*depth.shape[::-1])
        slopes = (camera.pixel_centres() - (camera.cx, camera.cy)) / (camera.fx, camera.fy)
        assert depth.dtype == np.float32
        np.testing.assert_allclose(depth, unit * compute_floor_depth(slopes, camera.camera_from_world), rtol=2e-3)


@pytest.mark.parametrize(
    "pattern",
    ["depth/{:03}.png", "depths/{:03}.npy", "Depth/{:03}_depth.png", "depth/{:03}.png.npy", "depth/depth{:06}.png"],
)
def test_directory_is_paired_and_undistorted_and_keeps_the_fingerprint(tmp_path, pattern):
    lens = make_lens("OPENCV", (-0.25, 0.05, 0.01, 0))
    plain = load_capture(scenes.write_colmap(tmp_path, cameras=lens))
    assert plain.depth_fingerprint == "" and not any(view.load_depth for view in plain.views)
    for index in range(4):
        save_depth(render_depth(index, lens), tmp_path / pattern.format(index))
    capture = load_capture(tmp_path)
    assert_depths_match(capture.limit_image_size(32))
    assert "Depth maps: 4 of 4 views" in capture.summary and "Unused" not in join_summary(capture)
    assert capture.fingerprint == plain.fingerprint
    save_depth(render_depth(1, lens), tmp_path / pattern.format(0))
    assert load_capture(tmp_path).depth_fingerprint not in ("", capture.depth_fingerprint)


@pytest.mark.parametrize(
    ("key", "file_keys", "unit"), [("depth_file_path", {}, 1000), ("depth_path", {"integer_depth_scale": 1e-3}, 1)]
)
def test_transforms_name_their_depth_maps(tmp_path, key, file_keys, unit):
    scenes.write_transforms(tmp_path, file_keys=file_keys, frame_keys=lambda index: {key: f".\\lidar\\{9 - index}.png"})
    for index in range(4):
        save_depth(render_depth(index), tmp_path / f"lidar/{9 - index}.png")
    assert_depths_match(load_capture(tmp_path), unit)
    (tmp_path / "lidar/9.png").unlink()
    capture = load_capture(tmp_path)
    assert "Missing depth maps: 1" in join_summary(capture) and capture.views[0].load_depth is None


def test_map_of_the_displayed_photograph_is_rotated_back(tmp_path):
    scenes.write_colmap(tmp_path)
    scenes.edit_images(tmp_path / "images", lambda image: image, exif=scenes.make_orientation_exif(6))
    for index, name in enumerate(NAMES):
        save_depth(np.rot90(render_depth(index), -1), tmp_path / "depth" / name)
    assert_depths_match(load_capture(tmp_path))


def test_invalid_values_become_zero_and_outlines_are_not_interpolated(tmp_path):
    scenes.write_colmap(tmp_path)
    save_depth(np.resize([7, 65535, 9, 0, 7], (150, 200)), tmp_path / "depth/000.png")
    save_depth(np.resize([7, np.nan, -1, np.inf, 9], (6, 8)), tmp_path / "depth/001.npy")
    first, second, third, _ = load_capture(tmp_path).views
    assert set(np.unique(first.load_depth())) == set(np.unique(second.load_depth())) == {0, 7, 9}
    assert second.load_depth().shape == (6, 8) and third.load_depth is None


def test_maps_numbered_from_another_origin_are_not_paired(tmp_path):
    scenes.write_colmap(tmp_path)
    for index in range(4):
        save_depth(render_depth(index), tmp_path / f"depth/d{index + 1}.png")
    capture = load_capture(tmp_path)
    assert not any(view.load_depth for view in capture.views) and "Unused depth" in join_summary(capture)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("000.png", np.zeros((48, 64, 3), np.uint8), "pixel format is RGB"),
        ("000.png", np.ones((48, 48), np.uint16), "different aspect ratio"),
        ("000.npy", np.ones((48, 64, 3)), r"shape is (48, 64, 3)"),
        ("000.npy", np.ones((0, 64)), r"shape is (0, 64)"),
        ("000.npy", np.array([["a"]]), "not numbers"),
    ],
)
def test_unsuitable_file_is_skipped_with_its_reason(tmp_path, name, values, reason):
    (scenes.write_colmap(tmp_path) / "depth").mkdir()
    np.save(tmp_path / "depth" / name, values) if name.endswith("npy") else save_image(
        values, tmp_path / "depth" / name
    )
    capture = load_capture(tmp_path)
    assert reason in join_summary(capture) and capture.views[0].load_depth is None


@pytest.mark.parametrize("name", ["000.png", "000.npy"])
def test_truncated_file_is_reported_by_name(tmp_path, name):
    save_depth(render_depth(0), path := scenes.write_colmap(tmp_path) / "depth" / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DdgsError, match=name):
        load_capture(tmp_path).views[0].load_depth()
