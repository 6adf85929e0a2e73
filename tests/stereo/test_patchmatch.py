import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Photo
from taichi_ddgs.device.buffers import allocate_zeros, upload_array
from taichi_ddgs.device.language import Array, ti
from taichi_ddgs.images.cache import scale_camera_to_level
from taichi_ddgs.stereo import patchmatch
from taichi_ddgs.stereo.patchmatch import COST, estimate_planes
from tests.scenes import compute_wall_depth, compute_wall_planes, make_image_cache, make_view, make_wall_capture

DEPTH_RANGES = np.tile((0.3, 1.0), (6, 1))


def store_planes(images, level, get_planes):
    """The buffer of all views' planes at `level`. `get_planes` takes a view's index and its camera at `level`."""
    stored = allocate_zeros(ti.f32, (images.count_words(level), 4))
    for view, camera in enumerate(images.cameras):
        planes = get_planes(view, scale_camera_to_level(camera, level))
        patchmatch._store_planes(upload_array(planes), images.get_region(view, level), stored)
    return stored


def test_patchmatch_recovers_a_slanted_plane(device):
    views = make_wall_capture(144, 112).views
    planes, camera = next(estimate_planes(make_image_cache(views), 0, DEPTH_RANGES))[12:-12, 12:-12], views[0].camera
    errors = np.abs(1 / planes[..., 0] - compute_wall_depth(camera)[12:-12, 12:-12]) * camera.fx
    assert np.median(errors) < 0.4 and (errors < 2).mean() > 0.97
    assert np.median(planes[..., COST]) < 0.05


def test_texture_without_parallax_gets_no_depth(device):
    """The cameras are parallel. The top half of each photograph is at infinity, and the bottom half at depth 1."""
    texture, views = gaussian_filter(np.random.default_rng(0).normal(size=(48, 96)), 1.2), []
    grey = (128 + 30 * texture / texture.std()).clip(0, 255).astype(np.uint8)
    for disparity in (0, -6, -3, 4, 7, 9):
        pose = np.eye(4)
        pose[0, 3] = disparity / 60
        rgb = np.dstack([np.r_[grey[:24, 16:80], grey[24:, 16 - disparity : 80 - disparity]]] * 3)
        views.append(make_view(Camera(64, 48, 60, 60, 32, 24, pose), Photo(rgb)))
    planes = next(estimate_planes(make_image_cache(views), 0, DEPTH_RANGES))[:, 12:-12]
    assert (planes[4:20, :, COST] > 1).mean() > 0.99
    assert np.percentile(planes[28:-4, :, COST], 95) < 0.1
    assert np.percentile(np.abs(planes[28:-4, :, 0] - 1), 95) < 0.03


@pytest.mark.parametrize("level_difference", [0, 1])
def test_stored_planes_are_upsampled_exactly(device, level_difference):
    images = make_image_cache(make_wall_capture(views=2).views)
    stored = store_planes(images, level_difference, lambda view, camera: compute_wall_planes(camera))
    planes = allocate_zeros(ti.f32, (56, 72, 4))
    patchmatch._initialise_planes(stored, images.get_region(1, level_difference), level_difference, planes)
    np.testing.assert_allclose(planes.to_numpy()[..., :3], compute_wall_planes(images.cameras[1])[..., :3], rtol=1e-5)


@ti.kernel
def evaluate_inconsistency(view_pairs: Array, stored: Array, points: Array, out: Array):
    for i in range(points.shape[0]):
        point = ti.Vector([points[i, 0], points[i, 1], points[i, 2]])
        out[i] = patchmatch._compute_inconsistency(view_pairs, stored, 1, ti.Vector([0, 0, 1]), point)


def test_inconsistency_is_the_disparity_from_the_source_views_surface(device):
    images, rng = make_image_cache(make_wall_capture(240, 180).views), np.random.default_rng(0)
    camera, source_camera = images.cameras[0], images.cameras[images.neighbours[0][0]]
    stored = store_planes(images, 1, lambda view, camera: compute_wall_planes(camera))
    x, y = rng.integers(50, 130, (2, 200))
    pixels, depths = np.c_[x, y] + 0.5, compute_wall_depth(camera)[y, x] * rng.uniform(0.95, 1.05, 200)
    actual = np.zeros(200, np.float32)
    evaluate_inconsistency(images.view_pairs, stored, np.c_[pixels, 1 / depths].astype(np.float32), actual)

    source_pixels = source_camera.project(camera.unproject(pixels, depths))[0]
    wall_depths = compute_wall_depth(source_camera, source_pixels)
    # The point of the reference ray that is as far from the source camera as the wall is.
    ray_ends = [source_camera.project(camera.unproject(pixels, depth))[1] for depth in (1.0, 2.0)]
    consistent_depths = 1 + (wall_depths - ray_ends[0]) / (ray_ends[1] - ray_ends[0])
    consistent_pixels = source_camera.project(camera.unproject(pixels, consistent_depths))[0]
    disparities = np.linalg.norm(consistent_pixels - source_pixels, axis=1)
    expected = np.minimum(disparities / patchmatch._MAX_DISPARITY_ERROR, 1)
    assert 0.1 < (expected == 1).mean() < 0.7
    np.testing.assert_allclose(actual, expected, rtol=0.05, atol=1e-4)  # the kernel is a first-order approximation


def test_cost_includes_the_penalty_for_inconsistent_source_views(device):
    images = make_image_cache(make_wall_capture().views)
    exact_planes, costs = compute_wall_planes(images.cameras[0]), []
    exact_planes[..., COST] = patchmatch._UNEVALUATED_COST
    for factor in (1, 2):
        stored = store_planes(images, 1, lambda view, camera, factor=factor: factor * compute_wall_planes(camera))
        planes = upload_array(exact_planes)
        patchmatch._update_planes(planes, images.greys, images.view_pairs, stored, 1, 0, 0, 0, 0, 0.01, 3.0)
        costs.append(np.median(planes.to_numpy()[12:-12:2, 12:-12:2, COST]))
    assert costs[0] < 0.02 and costs[1] - costs[0] == pytest.approx(patchmatch._INCONSISTENCY_PENALTY, abs=0.005)
