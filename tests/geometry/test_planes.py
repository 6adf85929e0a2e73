import numpy as np
import pytest

from taichi_ddgs.geometry.planes import fit_plane_ransac


def make_points():
    """300 points on z = 1, 200 on x = -1, and 100 outliers."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-0.9, 0.9, (600, 3))
    points[:300, 2], points[300:500, 0] = rng.normal(1, 0.002, 300), rng.normal(-1, 0.002, 200)
    return points


@pytest.mark.parametrize(
    ("tolerances", "is_eligible", "axis", "expected_indices"),
    [
        (0.02, lambda plane, index: True, 2, range(300)),
        (0.02, lambda plane, index: abs(plane.normal[2]) < 0.5, 0, range(300, 500)),
        (0.02, lambda plane, index: np.arange(600) >= 150, 0, range(300, 500)),
        (0.02, lambda plane, index: index >= 300 and abs(plane.normal[2]) < 0.5, 0, range(300, 500)),
        (np.repeat([1e-4, 0.02], 300), lambda plane, index: True, 0, range(300, 500)),
    ],
)
def test_plane_with_the_most_eligible_inliers_is_refitted(tolerances, is_eligible, axis, expected_indices):
    plane, is_inlier = fit_plane_ransac(make_points(), tolerances, 50, 300, is_eligible)
    np.testing.assert_array_equal(np.flatnonzero(is_inlier), expected_indices)
    np.testing.assert_allclose(abs(plane.normal), np.eye(3)[axis], atol=1e-3)
    np.testing.assert_allclose(plane.deviations, [0.52, 0.52, 0.002], rtol=0.15)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("point_count", "min_inlier_count", "is_eligible"), [(2, 0, True), (600, 301, True), (600, 3, False)]
)
def test_too_few_inliers_give_none(point_count, min_inlier_count, is_eligible):
    assert fit_plane_ransac(make_points()[:point_count], 0.02, min_inlier_count, 50, lambda *_: is_eligible) is None
