"""From photographs to depth maps, and from those to the initial point cloud."""

import numpy as np
import pytest

from taichi_ddgs.capture import Photo
from taichi_ddgs.stereo import depth_estimation
from taichi_ddgs.stereo.cloud import compute_dense_cloud
from taichi_ddgs.stereo.data_types import MIN_DEPTH_TOLERANCE
from taichi_ddgs.stereo.depth_estimation import estimate_depth_maps
from tests.scenes import (
    WALL_NORMAL,
    compute_wall_depth,
    compute_wall_planes,
    make_image_cache,
    make_view,
    make_wall_capture,
)


def run_stereo(views):
    return estimate_depth_maps(make_image_cache(views), 0, np.tile((0.3, 1.0), (len(views), 1)))


def compute_cloud(stereo, point_count=20_000):
    return compute_dense_cloud(stereo, np.ones(len(stereo.maps)), point_count)


@pytest.fixture
def replace_patchmatch(cpu, monkeypatch):
    """Returns a function that substitutes the wall's exact planes, after `edit_planes(planes, view, camera)`."""

    def replace_patchmatch(edit_planes=lambda *_: None):
        def generate_planes(images, *_):
            for view, camera in enumerate(images.cameras):
                planes = compute_wall_planes(camera)
                edit_planes(planes, view, camera)
                yield planes

        monkeypatch.setattr(depth_estimation, "estimate_planes", generate_planes)

    return replace_patchmatch


def test_textureless_disc_is_interpolated_and_the_dense_cloud_is_accurate(cpu):
    def compute_radii(camera):
        return np.linalg.norm(camera.unproject(camera.pixel_centres(), compute_wall_depth(camera)), axis=-1)

    views = [
        make_view(
            view.camera, Photo(np.where(compute_radii(view.camera)[..., None] < 0.1, np.uint8(128), view.load().rgb))
        )
        for view in make_wall_capture(144, 112).views
    ]
    stereo = run_stereo(views)
    view, radii = stereo.maps[0], compute_radii(views[0].camera)
    assert stereo.tolerance == MIN_DEPTH_TOLERANCE
    assert not view.is_measured[radii < 0.08].any() and view.is_measured[abs(radii - 0.14) < 0.02].mean() > 0.6
    assert np.percentile(np.abs(view.depth - compute_wall_depth(view.camera))[radii < 0.08], 95) < 1 / view.camera.fx
    surface = compute_cloud(stereo).surface_points
    assert np.percentile(np.abs(surface.points @ WALL_NORMAL) / surface.footprints, 95) < 1.5
    assert np.median(surface.normals @ WALL_NORMAL) > 0.9
    assert np.linalg.norm(surface.points, axis=1).min() < 2 * surface.footprints.max()


def test_dense_cloud_has_exact_normals_and_drops_depth_that_no_view_confirms(replace_patchmatch):
    def add_outliers(planes, view, camera):
        planes[20:30, 30:40, 0] /= 1 + 0.5 * (view == 0)  # behind the wall, so it violates no view's free space

    replace_patchmatch(add_outliers)
    stereo = run_stereo(make_wall_capture().views)
    assert not stereo.maps[0].is_measured[20:30, 30:40].any()
    actual = compute_cloud(stereo).surface_points
    assert abs(actual.points @ WALL_NORMAL).max() < 1e-6 and (actual.normals @ WALL_NORMAL).min() > 0.9999


def test_tolerance_grows_with_the_disagreement_between_views(replace_patchmatch):
    rng = np.random.default_rng(0)

    def add_noise(planes, view, camera):
        planes[..., 0] *= 1 + rng.normal(0, 1.5 / camera.fx, planes.shape[:2])

    replace_patchmatch(add_noise)
    median_difference = 0.6745 * np.sqrt(2) * 1.5
    expected = depth_estimation._TOLERANCE_PER_NOISE * median_difference
    assert run_stereo(make_wall_capture().views).tolerance == pytest.approx(expected, rel=0.15)


def test_dense_cloud_drops_a_virtual_image_behind_the_surface(replace_patchmatch):
    light_position = -0.08 * WALL_NORMAL

    def find_highlight(camera):
        return np.linalg.norm(camera.pixel_centres() - camera.project(light_position[None])[0], axis=-1) < 3.5

    def add_highlight(planes, view, camera):
        planes[find_highlight(camera), 0] = 1 / camera.project(light_position[None])[1][0]

    replace_patchmatch(add_highlight)
    views = [
        make_view(view.camera, Photo(np.where(find_highlight(view.camera)[..., None], np.uint8(255), view.load().rgb)))
        for view in make_wall_capture(144, 112).views
    ]
    assert abs(compute_cloud(run_stereo(views)).surface_points.points @ WALL_NORMAL).max() < 0.01


def test_dense_cloud_respects_the_point_budget(replace_patchmatch):
    replace_patchmatch()
    stereo = run_stereo(make_wall_capture().views)
    for view in stereo.maps:  # hole filling then produces more points than its part of the budget
        view.depth[:30] = 0
    actual = compute_cloud(stereo, 240)
    assert sum(map(len, actual)) <= 240 and len(actual.hole_fill_points) > 0 and len(actual.surface_points) > 150
