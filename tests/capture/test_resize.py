from dataclasses import replace

import numpy as np
import pytest

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Capture, Photo, View, load_capture
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes


@pytest.mark.parametrize("options", [{}, {"long_side": 51}])
def test_limit_image_size_equals_loading_with_long_side(tmp_path, options):
    root = scenes.write_colmap(tmp_path)
    scenes.save_image(np.tri(48, 64, dtype=bool), root / "mask/001.png")
    actual, expected = load_capture(root, **options).limit_image_size(30), load_capture(root, long_side=30)
    assert (actual.fingerprint, actual.summary) == (expected.fingerprint, expected.summary)
    for actual_view, expected_view in zip(actual.views, expected.views, strict=True):
        assert actual_view.camera.to_json() == expected_view.camera.to_json()
        np.testing.assert_equal(vars(actual_view.load()), vars(expected_view.load()))


def test_limit_image_size_keeps_smaller_views(tmp_path):
    capture = load_capture(scenes.write_colmap(tmp_path), downscale=2)
    assert capture.limit_image_size(40).views == capture.views
    with pytest.raises(DdgsError, match="max_side"):
        capture.limit_image_size(0)


def test_limit_image_size_resamples_arrays():
    is_right_half = np.broadcast_to(np.arange(64) >= 32, (48, 64))
    alpha = is_right_half * np.uint8(255)
    photo = Photo(np.dstack([alpha] * 3), alpha, ~is_right_half, is_right_half)
    (view,) = Capture("a", [View("a", Camera(64, 48, 60, 60, 32, 24), lambda: photo)]).limit_image_size(16).views
    resized = view.load()
    assert (view.camera.width, view.camera.fx, resized.rgb.shape) == (16, 15, (12, 16, 3))
    assert resized.subject[0].tolist() == (resized.alpha[0] > 127).tolist() == [False] * 8 + [True] * 8
    assert resized.valid[0, :7].all()
    assert not resized.valid[0, 8:].any()


def test_training_cameras_are_scaled_to_each_view(tmp_path):
    capture = load_capture(scenes.write_colmap(tmp_path))
    cameras = [replace(view.camera.downscaled(2), camera_from_world=np.eye(4)) for view in capture.views]
    updated = capture.with_training_cameras(cameras)
    assert updated.views[0].camera.to_json() == replace(capture.views[0].camera, camera_from_world=np.eye(4)).to_json()
    assert updated.limit_image_size(32).views[0].camera.to_json() == cameras[0].to_json()


@pytest.mark.parametrize("options", [{}, {"downscale": 1}, {"long_side": 1600}])
def test_has_explicit_size(tmp_path, options):
    assert load_capture(scenes.write_colmap(tmp_path), **options).has_explicit_size == bool(options)
