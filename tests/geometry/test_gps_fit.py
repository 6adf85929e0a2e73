import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.geometry.gps_fit import fit_gps_positions
from taichi_ddgs.geometry.similarity import Similarity

CAPTURE_FROM_ENU = Similarity(Rotation.from_rotvec([2.0, -1.0, 0.7]).as_matrix(), np.array([5.0, 9.0, -3.0]), 0.037)


def make_walk(direction=(0.6, 0.8, 0.1), count=30, step=5.0):
    """Along a straight line that heads (0.6, 0.8, 0)."""
    eyes = np.outer(np.arange(count) * step, (0.6, 0.8, 0))
    return [Camera.look_at(eye, eye + direction, (0, 0, 1), 64, 48) for eye in eyes]


def make_drone_grid(row_count=3):
    eyes = [
        (25.0 * row, 14.0 * column * (-1) ** row + 70 * (row % 2), 40.0)
        for row in range(row_count)
        for column in range(6)
    ]
    return [Camera.look_at(eye, (*eye[:2], 0), (0, (-1) ** (index // 6), 0), 64, 48) for index, eye in enumerate(eyes)]


def add_noise(cameras, deviation, seed=0, correlation=0.0):
    noise = np.random.default_rng(seed).normal(0, deviation, (len(cameras) + 50, 3))
    noise = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=0)[50:]
    return np.array([camera.position for camera in cameras]) + noise


def fit_cameras(cameras, positions, **options):
    return fit_gps_positions([CAPTURE_FROM_ENU.transform_camera(camera) for camera in cameras], positions, **options)


def measure_errors(fit):
    """Of the scale as a fraction, and of the level and north in radians."""
    error = fit.enu_from_capture @ CAPTURE_FROM_ENU
    rotation = Rotation.from_matrix(error.rotation).as_rotvec()
    return np.abs([error.scale - 1, np.linalg.norm(rotation[:2]), rotation[2]])


@pytest.mark.parametrize("cameras", [make_drone_grid(), make_drone_grid(1), make_walk()], ids=["grid", "strip", "walk"])
def test_similarity_is_recovered(cameras):
    fit = fit_cameras(cameras, add_noise(cameras, 0.2))
    assert (measure_errors(fit) < [0.01, np.radians(1), np.radians(0.5)]).all()
    assert fit.level_deviation < np.radians(3) and fit.outlier_count == 0
    assert fit.residual == pytest.approx(0.2 * np.sqrt(3), rel=0.45)
    position = (fit.enu_from_capture @ CAPTURE_FROM_ENU).transform_points(cameras[3].position)
    np.testing.assert_allclose(position, cameras[3].position, atol=0.4)


def test_distant_outliers_are_ignored():
    cameras = make_drone_grid()
    positions = add_noise(cameras, 0.2)
    positions[[0, 1, 9]] += [(3000, 500, 80), (3000, 500, 80), (-40, 10, 0)]
    fit = fit_cameras(cameras, positions)
    assert (measure_errors(fit) < 0.01).all()
    assert fit.outlier_count == 3 and fit.residual < 0.5


def test_level_is_undetermined_when_cameras_face_across_a_straight_path():
    cameras = make_walk(direction=(0.8, -0.6, 0.2))
    fit = fit_cameras(cameras, add_noise(cameras, 1.0))
    assert fit.level_deviation > np.radians(10)
    assert fit.scale_deviation < 0.02 and measure_errors(fit)[0] < 0.02


def test_missing_altitudes_leave_the_slope_uncertain():
    cameras = make_walk()
    fit = fit_cameras(cameras, add_noise(cameras, 1.0) * (1, 1, 0), has_altitudes=False)
    assert fit.level_deviation > np.radians(4) and measure_errors(fit)[0] < 0.02


def test_deviations_match_the_errors_of_a_drifting_receiver():
    cameras = make_walk()
    fits = [fit_cameras(cameras, add_noise(cameras, 3.0, seed, correlation=0.7)) for seed in range(20)]
    scores = [measure_errors(fit) / [fit.scale_deviation, fit.level_deviation, fit.north_deviation] for fit in fits]
    root_mean_squares = np.sqrt(np.mean(np.square(scores), axis=0))
    assert (root_mean_squares > 0.5).all() and (root_mean_squares < 1.6).all()


@pytest.mark.parametrize("correlation", [0.0, 0.9, 0.99])
def test_scale_is_uncertain_when_the_path_is_shorter_than_the_noise(correlation):
    eyes = [(np.cos(angle), np.sin(angle), 1.5) for angle in np.linspace(0, 6, 40)]
    cameras = [Camera.look_at(eye, (0, 0, 1), (0, 0, 1), 64, 48) for eye in eyes]
    for seed in range(4):
        assert fit_cameras(cameras, add_noise(cameras, 4.0, seed, correlation)).scale_deviation > 0.05


def test_constant_position_or_too_few_fixes_give_no_fit():
    cameras = make_walk()
    assert fit_cameras(cameras, np.ones((len(cameras), 3))) is None
    assert fit_cameras(cameras[:4], add_noise(cameras[:4], 0.1)) is None
