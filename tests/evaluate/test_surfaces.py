import numpy as np
import pytest
import trimesh

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.distances import compute_nearest_distances
from taichi_ddgs.evaluate.downsampling import downsample_by_radius, downsample_by_voxel, group_by_voxel
from taichi_ddgs.evaluate.surfaces import distances_to_mesh, score_surface
from tests.evaluate.cases import make_grid_mesh


def make_triangle_soup(triangles):
    return trimesh.Trimesh(np.reshape(triangles, (-1, 3)), np.arange(3 * len(triangles)).reshape(-1, 3), process=False)


@pytest.mark.parametrize(("count", "unit", "origin"), [(1, 1, 0), (2, 1, 0), (300, 1, 0), (90, 1e-7, 0), (90, 1, 5e6)])
def test_distances_match_brute_force(count, unit, origin):
    rng = np.random.default_rng(count)
    triangles = rng.normal(size=(count, 1, 3)) + rng.normal(size=(count, 3, 3)) * rng.lognormal(-2, 1.2, (count, 1, 1))
    points = rng.normal(size=(200, 3)) * rng.lognormal(0, 1, (200, 1))
    pairs = np.tile(triangles, (200, 1, 1)), np.repeat(points, count, axis=0)
    closest = trimesh.triangles.closest_point(1e3 * pairs[0], 1e3 * pairs[1]) / 1e3
    expected = np.linalg.norm(closest - pairs[1], axis=1).reshape(200, count).min(axis=1)
    for cap in (np.inf, 0.3):
        actual = distances_to_mesh(points * unit + origin, make_triangle_soup(triangles * unit + origin), cap * unit)
        np.testing.assert_allclose(actual / unit, expected.clip(max=cap), atol=1e-8)


def test_degenerate_triangles_act_as_segments_and_points():
    mesh = make_triangle_soup([[[0, 0, 0], [2, 0, 0], [1, 0, 0]], *[[[9, 0, 0]] * 3] * 3])
    assert distances_to_mesh(np.array([[0.5, 3, 0], [4, 0, 0], [9, 0, 1]]), mesh).tolist() == [3, 2, 1]
    assert distances_to_mesh(np.zeros((0, 3)), mesh).shape == (0,)


def test_distances_across_multiple_batches():
    points = np.random.default_rng(0).random((40_000, 3)) * [1, 1, 0.05]
    np.testing.assert_allclose(
        distances_to_mesh(points, make_grid_mesh((0, 1), (0, 1), 0, 0.02)), points[:, 2], atol=1e-12
    )


def test_half_square_is_accurate_but_incomplete():
    half, whole = make_grid_mesh((0, 1), (0, 2), 0, 1), make_grid_mesh((0, 2), (0, 2), 0, 0.5)
    expected = {"accuracy": 0, "completeness": 0.25, "chamfer": 0.125, "precision": 1, "recall": 0.6, "f1": 0.75}
    assert score_surface(half, whole, threshold=0.2, samples=8000) == pytest.approx(
        expected | {"threshold": 0.2}, abs=0.01
    )
    capped = score_surface(half, whole, threshold=0.2, cap=0.5, samples=8000)
    assert capped["completeness"] == pytest.approx(0.1875, abs=0.01)
    assert score_surface(half, whole, visible=half.vertices, samples=100)["f1"] == 1


def test_point_reference_uses_exact_triangle_distances():
    scores = score_surface(
        make_grid_mesh((0, 1), (0, 1), 0.5, 1), make_grid_mesh((0, 1), (0, 1), 0, 0.02).vertices, samples=500
    )
    assert (scores["completeness"], scores["accuracy"]) == (0.5, pytest.approx(0.5, abs=2e-4))
    assert (scores["f1"], scores["threshold"]) == (0, 0.003)


def test_invalid_arguments_are_rejected():
    square = make_grid_mesh((0, 1), (0, 1), 0, 1)
    for message, call in {
        "finite area": lambda: score_surface(trimesh.Trimesh(), square),
        "no points": lambda: score_surface(square, np.zeros((0, 3))),
        "threshold": lambda: score_surface(square, square, threshold=2, cap=1, samples=9),
    }.items():
        with pytest.raises(DdgsError, match=message):
            call()


@pytest.mark.parametrize("spacing", [0.02, 0.1, 3])
def test_radius_downsampling_matches_sequential_reference(spacing):
    points = np.random.default_rng(1).random((1500, 3)) * [1, 1, 0.05]
    keep = np.zeros(len(points), bool)
    for index, point in enumerate(points):
        keep[index] = (np.linalg.norm(points[keep] - point, axis=1) > spacing).all()
    np.testing.assert_array_equal(downsample_by_radius(points, spacing), points[keep])


def test_voxel_downsampling_averages_points():
    points = np.array([[0, 0, 0], [0.4, 0.2, 0], [0.6, 0, 0], [1.4, 0, 0.2]]) + 7.3
    np.testing.assert_allclose(downsample_by_voxel(points, 1) - 7.3, [[0.2, 0.1, 0], [1, 0, 0.1]], atol=1e-12)


@pytest.mark.parametrize("stride", [1, 2**40], ids=["scalar keys", "row keys"])
def test_voxel_groups_match_a_dictionary(stride):
    rng = np.random.default_rng(0)
    coordinates, values = stride * rng.integers(-2, 1, (200, 4)), rng.random((200, 2))
    indices_by_voxel = {}
    for index, voxel in enumerate(map(tuple, coordinates)):
        indices_by_voxel.setdefault(voxel, []).append(index)
    expected = [indices for _, indices in sorted(indices_by_voxel.items())]
    groups = group_by_voxel(coordinates)
    assert (len(groups), groups.first_point_indices.tolist()) == (len(expected), [indices[0] for indices in expected])
    np.testing.assert_allclose(groups.compute_means(values), [values[indices].mean(axis=0) for indices in expected])


def test_nearest_distances_with_many_duplicate_points():
    cloud = np.r_[np.zeros((200_000, 3)), np.random.default_rng(0).random((100, 3)) + 5]
    assert compute_nearest_distances(np.array([[0, 0, 2.0], cloud[-1]]), cloud).tolist() == [2, 0]
