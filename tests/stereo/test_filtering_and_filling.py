"""The geometric consistency filter, and the steps that add or remove points after PatchMatch."""

from dataclasses import astuple, replace

import numpy as np
import pytest
from scipy.spatial import KDTree

from taichi_ddgs.capture import Photo
from taichi_ddgs.images.cache import CLEAR, IGNORED, UNKNOWN
from taichi_ddgs.images.highlights import compute_spot_contrast
from taichi_ddgs.stereo import consistency
from taichi_ddgs.stereo.boundary_extrapolation import extrapolate_boundaries
from taichi_ddgs.stereo.consistency import GeometricConsistencyFilter
from taichi_ddgs.stereo.data_types import COLOUR_TOLERANCE, MIN_DEPTH_TOLERANCE
from taichi_ddgs.stereo.highlights import RING_RADIUS, compute_highlight_mask
from taichi_ddgs.stereo.hole_filling import BACKGROUND_DEPTH_FACTOR, fill_holes
from tests.scenes import make_image_cache, make_view
from tests.stereo.scenes import compute_square_mask, make_cloud, make_floor_maps


def make_filter(maps):
    return GeometricConsistencyFilter(maps, MIN_DEPTH_TOLERANCE)


def test_observation_counts_match_numpy_reference(device):
    rng, tolerance = np.random.default_rng(0), 2.5
    maps = make_floor_maps(lambda points: rng.uniform(size=points.shape[:2]) < 0.5, width=24)
    for view in maps:
        view.colours[..., :3] = rng.integers(0, 256, (24, 24, 3))
        view.colours[..., 3] = np.where(view.depth > 0, UNKNOWN, rng.choice([IGNORED, UNKNOWN, CLEAR, 255], (24, 24)))
    points, colours = rng.normal(0, 0.35, (2000, 3)), rng.uniform(size=(2000, 3))
    normals = rng.normal(size=(2000, 3))
    cloud = replace(make_cloud(points, colours), normals=normals / np.linalg.norm(normals, axis=1, keepdims=True))
    counts, expected = (
        GeometricConsistencyFilter(maps, tolerance).count_observations(cloud, [4, 0, 1]),
        np.zeros((7, 2000)),
    )
    for view in (maps[4], maps[0], maps[1]):
        pixels, z = view.camera.project(points)
        is_in_image = (z > 0) & ((pixels >= 0) & (pixels < 24)).all(axis=1)
        x, y = (pixels * is_in_image[:, None]).astype(int).T
        rgb, coverage = view.colours[y, x, :3], view.colours[y, x, 3]
        rays = points - view.camera.position
        cosines = abs(np.vecdot(rays, cloud.normals)) / np.linalg.norm(rays, axis=1)
        scales = np.clip(cosines / consistency._MIN_FRONTAL_COSINE, consistency._MIN_RESIDUAL_SCALE, 1)
        residuals = scales * (view.depth[y, x] / z - 1) * view.camera.fx / tolerance
        has_depth = is_in_image & (view.depth[y, x] > 0)
        is_transparent = is_in_image & (coverage == CLEAR)
        is_hole = is_in_image & ~has_depth & ~is_transparent & (coverage != IGNORED)
        expected += [
            is_hole | is_transparent | (has_depth & (residuals >= -2)),
            has_depth & (abs(residuals) < 1),
            is_transparent | (has_depth & (residuals > 2)),
            is_hole & (abs(rgb - 255 * colours).sum(axis=1) > COLOUR_TOLERANCE),
            is_hole,
            np.linalg.norm(points - view.camera.position, axis=1) < view.free_space_radius,
            has_depth & (residuals < -2),
        ]
    assert (expected.sum(axis=1) > 20).all()
    assert (astuple(counts) != expected).sum() <= 2  # float32 may round a point into the next pixel


def test_tested_views_overlap_the_points_and_are_limited_in_number(cpu, monkeypatch):
    maps, points = make_floor_maps(width=8), np.zeros((1, 3))
    maps[2].camera = replace(maps[2].camera, cx=100)
    assert make_filter(maps).select_overlapping_views(points).tolist() == [0, 1, 3, 4, 5]
    monkeypatch.setattr(consistency, "MAX_TESTED_VIEW_COUNT", 3)
    assert make_filter(maps).select_overlapping_views(points).tolist() == [0, 3, 5]


@pytest.mark.parametrize("floor_continues", [True, False])
def test_boundary_is_extrapolated_only_into_its_own_colour(cpu, floor_continues):
    def is_left(points):
        return points[..., 0] < 0

    maps = make_floor_maps(is_left, lambda points: 200 * (is_left(points) | floor_continues))
    x, y = np.meshgrid(np.arange(-0.3, -0.001, 0.01), np.arange(-0.3, 0.3, 0.01))
    points = np.c_[x.ravel(), y.ravel(), 0 * x.ravel()]
    new_points = extrapolate_boundaries(make_cloud(points), KDTree(points), make_filter(maps))
    if floor_continues:
        assert len(new_points) > 300 and new_points.points[:, 0].max() > 0.08 and new_points.points[:, 0].min() > -0.01
        np.testing.assert_allclose(new_points.points[:, 2], 0, atol=1e-9)
        np.testing.assert_allclose(new_points.colours, 200 / 255)
    else:
        assert not (new_points.points[:, 0] > 0.005).any()  # a pixel covers 0.006


NO_SURFACE = make_cloud(np.zeros((0, 3)))


@pytest.mark.parametrize("colour", [(25, 25, 25), (255, 255, 255), (90, 140, 230), (200, 40, 30)])
def test_background_of_any_colour_is_placed_far_away(cpu, colour):
    maps = make_floor_maps(lambda points: compute_square_mask(points, 0.1), lambda points: 128)
    for view in maps:
        view.colours[view.depth == 0, :3] = colour
    filled = fill_holes(maps, NO_SURFACE, make_filter(maps), np.full(6, 1.5), 4)
    depths = np.max([view.camera.project(filled.points)[1] for view in maps], axis=0)
    assert len(filled) > 1000 and np.median(depths) >= 1.499 * BACKGROUND_DEPTH_FACTOR
    assert np.mean(depths < 2) < 0.02  # the floor hides a few directions from most views, which is no evidence
    np.testing.assert_allclose(255 * filled.colours, [colour] * len(filled))


def test_hole_in_a_measured_surface_is_filled_once_at_its_depth(cpu):
    maps = make_floor_maps(lambda points: ~compute_square_mask(points, 0.08))
    filled = fill_holes(maps, NO_SURFACE, make_filter(maps), np.ones(6), 4)
    assert len(filled) * np.median(filled.footprints) ** 2 == pytest.approx(0.16**2, rel=0.3)
    assert np.abs(filled.points[:, 2]).max() < 0.02
    assert not len(
        fill_holes(maps, make_cloud(np.mgrid[-20:21, -20:21, :1].reshape(3, -1).T / 200), None, np.ones(6), 4)
    )


@pytest.mark.parametrize(("coverage", "is_filled"), [(UNKNOWN, True), (255, False)])
def test_opaque_holes_are_not_filled_far_behind_their_surround(cpu, coverage, is_filled):
    (view, *_) = make_floor_maps()
    far_view = replace(view, depth=2 * view.depth)  # shows free space up to twice the depth around the hole
    view.depth[76:84, 76:84], view.colours[..., 3] = 0, coverage
    assert (len(fill_holes([view], NO_SURFACE, make_filter([far_view]), np.ones(1), 4)) > 0) == is_filled


IS_SPOT = np.hypot(*(np.indices((160, 160)) - 70)) < 4


def find_highlights(floor_level, spot_level, extra_depth):
    (view, *_) = make_floor_maps()
    rgb = np.dstack([np.where(IS_SPOT, spot_level, floor_level).astype(np.uint8)] * 3)
    contrast = compute_spot_contrast(make_image_cache([make_view(view.camera, Photo(rgb))]), 0, 0, RING_RADIUS)
    return compute_highlight_mask(view.depth + extra_depth * IS_SPOT, contrast, view.camera.fx)


@pytest.mark.parametrize(
    ("grey_level", "extra_depth", "is_highlight"), [(255, 0.1, True), (255, 0, False), (40, 0.1, False)]
)
def test_highlight_must_be_both_brighter_and_deeper(device, grey_level, extra_depth, is_highlight):
    np.testing.assert_array_equal(find_highlights(150, grey_level, extra_depth), IS_SPOT & is_highlight)


def test_pit_in_a_white_surface_is_not_a_highlight(cpu):
    assert not find_highlights(250, 250, 0.1).any()
