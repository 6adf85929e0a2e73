import numpy as np
import pytest

from taichi_ddgs.stereo.data_types import OrientedPointCloud
from taichi_ddgs.stereo.downsampling import downsample_cloud


def make_two_squares():
    """Unit squares at z = 0.001 and z = 5.001. The second has 4 times the footprint, and a third of the points."""
    rng = np.random.default_rng(0)
    is_far = np.arange(40_000) >= 30_000
    points = np.c_[rng.uniform(size=(40_000, 2)), 0.001 + 5 * is_far]
    normals = np.c_[rng.normal(0, 0.1, (40_000, 2)), np.ones(40_000)]
    return OrientedPointCloud(points, normals, rng.uniform(size=(40_000, 3)), np.where(is_far, 0.004, 0.001))


def test_voxels_scale_with_the_footprint_and_average_their_points():
    actual = downsample_cloud(make_two_squares(), 1000)
    near, far = actual[actual.points[:, 2] < 1], actual[actual.points[:, 2] > 1]
    assert 800 < len(actual) <= 1000
    np.testing.assert_allclose(far.footprints, 4 * near.footprints[0])
    assert len(near) == np.ceil(1 / near.footprints[0]) ** 2 and len(far) == np.ceil(1 / far.footprints[0]) ** 2
    assert actual.colours.std() < 0.1 and actual.normals[:, :2].std() < 0.04
    np.testing.assert_allclose(np.linalg.norm(actual.normals, axis=1), 1)


@pytest.mark.parametrize("max_count", [0, 1, 63])
def test_tiny_budget_is_met_exactly(max_count):
    assert len(downsample_cloud(make_two_squares(), max_count)) == max_count
