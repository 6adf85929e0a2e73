"""A capture's own depth maps, on a slanted wall with a box in front of it, of which stereo measured only a part."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from taichi_ddgs.images.cache import CLEAR, UNKNOWN
from taichi_ddgs.pipeline.stage_store import StageStore
from taichi_ddgs.pipeline.stereo_stage import run_stereo_stage
from taichi_ddgs.stereo.data_types import StereoMap, StereoResult
from taichi_ddgs.stereo.input_depth import merge_input_depths
from taichi_ddgs.train.views import TrainingViews
from tests.scenes import WALL_NORMAL, compute_wall_depth, make_wall_capture

pytestmark = pytest.mark.usefixtures("cpu")
CAMERAS = [view.camera.resized(144, 112) for view in make_wall_capture().views]
NO_POINTS = np.zeros((0, 3))


def compute_depth(camera, box_distance=0.15):
    """The box's face is parallel to the wall."""
    pose = camera.camera_from_world.copy()
    pose[:3, 3] += box_distance * camera.rotation @ WALL_NORMAL
    box_depth = compute_wall_depth(replace(camera, camera_from_world=pose))
    is_box = (np.abs(camera.unproject(camera.pixel_centres(), box_depth)[..., :2] - (0.04, 0)) < 0.06).all(axis=-1)
    return np.where(is_box, box_depth, compute_wall_depth(camera)).astype(np.float32)


def make_stereo(measured_rows=slice(0, 70)):
    maps = []
    for camera in CAMERAS:
        is_measured = np.zeros((camera.height, camera.width), bool)
        is_measured[measured_rows, ::2] = True
        colours, slopes = np.full((*is_measured.shape, 4), UNKNOWN, np.uint8), np.zeros((*is_measured.shape, 2))
        maps.append(StereoMap(camera, colours, compute_depth(camera) * is_measured, slopes, is_measured))
    return StereoResult(maps, 2.0)


def load_sensor_map(index):
    """In millimetres, at a lower resolution than stereo's."""
    depth = compute_depth(CAMERAS[index].resized(90, 70))
    return 1000 * depth * np.random.default_rng(index).normal(1, 0.01, depth.shape).astype(np.float32)


def load_random_map(index):
    return np.random.default_rng(index).uniform(1, 5, (7, 9)).astype(np.float32).repeat(10, 0).repeat(10, 1)


def make_loaders(load_map=load_sensor_map):
    return [partial(load_map, index) for index in range(len(CAMERAS))]


def compute_errors(stereo_map):
    return np.abs(stereo_map.depth / compute_depth(stereo_map.camera) - 1)


def test_a_sensor_measures_the_other_pixels_with_less_noise_and_sharp_outlines():
    stereo = make_stereo()
    stereo.maps[1].colours[100:, :, 3] = CLEAR
    was_measured = stereo.maps[0].is_measured.copy()
    assert "6 of 6 depth maps as measurements" in merge_input_depths(stereo, make_loaders(), NO_POINTS).summary
    view = stereo.maps[0]
    errors = compute_errors(view)
    assert view.is_measured[:90].mean() > 0.97 and not errors[was_measured].any()
    assert np.median(errors[view.is_measured & ~was_measured]) < 0.002
    assert ((errors > 0.03) & (errors < 0.12)).mean() < 0.001  # between the box and the wall
    assert np.median(view.sample_points(view.is_measured & ~was_measured, 1).normals @ WALL_NORMAL) > 0.97
    assert not stereo.maps[1].depth[100:].any()


def test_a_distorted_disparity_map_only_fills_holes():
    def load_disparity(index):
        depth = compute_depth(CAMERAS[index])
        return (1 + index) / (depth * (1 + 0.01 * np.sin(np.arange(144) / 15 + index))).astype(np.float32) - 0.3

    stereo = replace(make_stereo(), tolerance=0.5)
    assert "to fill holes" in merge_input_depths(stereo, make_loaders(load_disparity), NO_POINTS).summary
    for view, original in zip(stereo.maps, make_stereo().maps, strict=True):
        np.testing.assert_array_equal(view.is_measured, original.is_measured)
        assert np.median(compute_errors(view)[:70, 1::2]) < 0.003 and np.median(compute_errors(view)[70:]) < 0.03


def test_sparse_points_give_the_scale_where_stereo_measured_nothing():
    stereo, camera = make_stereo(slice(0)), CAMERAS[0]
    points = camera.unproject(camera.pixel_centres(), compute_depth(camera))[::9, ::9].reshape(-1, 3)
    assert "5 of 5" in merge_input_depths(stereo, [None, *make_loaders()[1:]], points).summary
    assert not stereo.maps[0].depth.any() and np.median(compute_errors(stereo.maps[1])) < 0.003


def test_depths_that_other_views_contradict_are_removed():
    def load_map(index):
        depth = load_sensor_map(index)
        depth[50:56, 40:50] *= 1 if index else 0.9
        return depth

    view = merge_input_depths(make_stereo(), make_loaders(load_map), NO_POINTS).maps[0]
    assert not view.depth[82:88, 66:78].any() and not view.is_measured[82:88, 66:78].any()


@pytest.mark.parametrize("load_map", [load_random_map, lambda _: np.zeros((7, 9), np.float32)])
def test_unrelated_maps_change_nothing(load_map):
    stereo = merge_input_depths(make_stereo(), make_loaders(load_map), NO_POINTS)
    assert "not used" in stereo.summary
    np.testing.assert_array_equal(stereo.maps[0].depth, make_stereo().maps[0].depth)


def test_the_stereo_stage_depends_on_the_depth_maps(tmp_path):
    plain = make_wall_capture()
    views = [replace(view, load_depth=partial(compute_wall_depth, view.camera)) for view in plain.views]
    capture = replace(plain, views=views, depth_fingerprint="a")
    with_depth, without_depth = (
        run_stereo_stage(source, TrainingViews(source), 10_000, StageStore(tmp_path), lambda *_: None)
        for source in (capture, capture.without_depth())
    )
    assert "6 of 6" in with_depth.summary and not without_depth.summary
    assert with_depth.has_sensor_depth and not without_depth.has_sensor_depth
    assert with_depth.maps[0].is_measured.mean() > 0.99 > without_depth.maps[0].is_measured.mean()
    np.testing.assert_allclose(
        np.median(with_depth.maps[0].depth * with_depth.scene_scale / compute_wall_depth(views[0].camera)), 1, 0.005
    )
