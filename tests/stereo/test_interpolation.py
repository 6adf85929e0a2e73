import itertools

import numpy as np
import pytest

from taichi_ddgs.images.cache import CLEAR, IGNORED
from taichi_ddgs.stereo import interpolation
from taichi_ddgs.stereo.consistency import GeometricConsistencyFilter
from taichi_ddgs.stereo.data_types import MIN_DEPTH_TOLERANCE
from taichi_ddgs.stereo.interpolation import interpolate_planes
from tests.stereo.scenes import compute_plane_depth, compute_plane_points, compute_square_mask, make_floor_maps


def interpolate_first_view(maps):
    consistency = GeometricConsistencyFilter(maps, MIN_DEPTH_TOLERANCE)
    return interpolate_planes(maps[0], 0, consistency, np.arange(len(maps), dtype=np.int32))


def make_maps_with_hole():
    return make_floor_maps(lambda points: ~compute_square_mask(points, 0.25), width=99)


def test_enclosed_hole_gets_the_exact_plane_despite_an_occluder_and_outliers(device):
    maps = make_maps_with_hole()
    for view in maps:  # a red bar at z = 0.15 crosses the hole
        is_occluder = np.abs(compute_plane_points(view.camera, 0.15)[..., 0] - 0.1) < 0.03
        view.depth[is_occluder] = compute_plane_depth(view.camera, 0.15)[is_occluder]
        view.colours[is_occluder, :3] = 90, 0, 0
    view = maps[0]
    view.depth[np.random.default_rng(0).uniform(size=view.depth.shape) < 0.1] *= 1.3
    planes, inverse_depth = interpolate_first_view(maps), 1 / compute_plane_depth(view.camera)
    is_filled, expected = planes[..., 0] > 0, np.dstack([inverse_depth, *np.gradient(inverse_depth)[::-1]])
    assert not planes[~view.is_hole].any() and is_filled[view.is_hole].mean() > 0.9
    errors = np.abs(planes - expected)[is_filled] * view.camera.fx  # in pixel footprints
    assert errors.max() < 0.01


def test_noisy_anchors_are_averaged(cpu):
    maps = make_maps_with_hole()
    view = maps[0]
    view.depth *= 1 + np.random.default_rng(0).normal(0, 0.5 / view.camera.fx, view.depth.shape)
    planes = interpolate_first_view(maps)[view.is_hole]
    errors = (planes[:, 0] * compute_plane_depth(view.camera)[view.is_hole] - 1) * view.camera.fx
    assert np.median(np.abs(errors)) < 0.12  # that of one anchor is 0.34


def test_plane_is_not_extrapolated_beyond_a_straight_edge(cpu):
    maps = make_floor_maps(lambda points: points[..., 0] < 0, width=99)
    is_filled = interpolate_first_view(maps)[..., 0] > 0
    assert not is_filled[compute_plane_points(maps[0].camera)[..., 0] > 0.05].any()


@pytest.mark.parametrize("conflict", ["depth", "colour", "transparency"])
def test_plane_that_other_views_contradict_is_rejected(device, conflict):
    maps = make_maps_with_hole()
    for view in maps[1:3]:
        is_hole = view.is_hole
        if conflict == "depth":
            view.depth[is_hole] = compute_plane_depth(view.camera, -0.5)[is_hole]
        else:
            view.colours[is_hole] = (0, 0, 0, 255) if conflict == "colour" else (200, 200, 200, CLEAR)
    is_interior = compute_square_mask(compute_plane_points(maps[0].camera), 0.17)
    assert not interpolate_first_view(maps)[is_interior].any()


def test_pixel_planes_match_numpy_reference(device):
    rng, cell_size, width = np.random.default_rng(0), interpolation._CELL_SIZE, 21
    (view, *_) = make_floor_maps(lambda points: rng.uniform(size=points.shape[:2]) < 0.2, width=width)
    view.colours[..., :3] = rng.integers(0, interpolation._MAX_COLOUR_DISTANCE * 5 // 3, (width, width, 3))
    view.colours[..., 3] = rng.choice([IGNORED, CLEAR, 255, 255, 255], (width, width))
    cell_count = -(-width // cell_size)
    cells = rng.uniform(size=(cell_count, cell_count, 4)) * (rng.uniform(size=(cell_count, cell_count, 1)) < 0.7)
    regions, _, pixels, _ = GeometricConsistencyFilter([view], MIN_DEPTH_TOLERANCE).kernel_arguments
    actual, expected = np.empty((width, width, 3), np.float32), np.zeros((width, width, 3))
    interpolation._assign_cell_planes(regions, pixels, 0, cells.astype(np.float32), actual)

    rgb = view.colours[..., :3].astype(int)
    for row, column in sorted(np.argwhere(cells[..., 3]).tolist(), key=lambda cell: cells[*cell, 3]):
        centre_y, centre_x = (min(index * cell_size + cell_size // 2, width - 1) for index in (row, column))
        for y, x in itertools.product(range(width), repeat=2):
            is_near = max(abs(y // cell_size - row), abs(x // cell_size - column)) <= 1
            if is_near and abs(rgb[y, x] - rgb[centre_y, centre_x]).sum() < interpolation._MAX_COLOUR_DISTANCE:
                plane = cells[row, column, :3]
                expected[y, x] = plane @ (1, x - centre_x, y - centre_y), *plane[1:]
    expected[~view.is_hole] = 0
    assert 0.3 < expected[view.is_hole].any(axis=1).mean() < 0.95
    np.testing.assert_allclose(actual, expected, atol=1e-5)
