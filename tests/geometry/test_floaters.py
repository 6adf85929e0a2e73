import numpy as np
import pytest

from taichi_ddgs.gaussians import Gaussians
from taichi_ddgs.geometry.floaters import find_floaters


def make_gaussians(means, scales):
    count = len(means)
    flat_scales = np.outer(scales, (1, 1, 0))
    return Gaussians.from_values(means, flat_scales, np.ones((count, 4)), [0.8] * count, np.ones((count, 3)))


def make_grid(side_count, spacing, height):
    return np.c_[spacing * np.mgrid[:side_count, :side_count].reshape(2, -1).T, np.full(side_count**2, height)]


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_only_small_detached_clusters_are_floaters_in_any_unit(unit):
    surface, sparse_background, separate_object = make_grid(100, 1, 0), make_grid(10, 200, 900), make_grid(8, 1, 50)
    floaters = np.r_[make_grid(4, 1, 20), [(50, 50, 30)]]
    means = np.r_[surface, sparse_background, separate_object, floaters]
    scales = np.repeat([0.5, 100, 0.5, 0.5], [10_000, 100, 64, 17])
    is_floater = find_floaters(make_gaussians(unit * means, unit * scales))
    assert np.flatnonzero(is_floater).tolist() == list(range(len(means) - 17, len(means)))


@pytest.mark.parametrize("count", [0, 1, 600])
def test_tiny_or_coincident_scene_has_no_floaters(count):
    is_floater = find_floaters(make_gaussians(np.zeros((count, 3)), np.ones(count)))
    assert is_floater.shape == (count,) and not is_floater.any()
