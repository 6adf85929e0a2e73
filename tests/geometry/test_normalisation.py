from dataclasses import replace

import numpy as np
import pytest

from taichi_ddgs.camera import Camera
from taichi_ddgs.geometry.normalisation import (
    compute_camera_extent,
    estimate_depth_ranges,
    estimate_normalisation,
    estimate_up_direction,
)

NO_POINTS = np.zeros((0, 3))


def make_orbit_cameras(centre, radius, up=(0, 0, 1), arc_angle=2 * np.pi):
    angles = np.linspace(0, arc_angle, 20, endpoint=False)
    eyes = centre + radius * np.c_[0.8 * np.cos(angles), 0.8 * np.sin(angles), np.full(20, 0.6)]
    return [Camera.look_at(eye, centre, up, 64, 48) for eye in eyes]


def test_the_extent_is_that_of_3dgs_without_outliers():
    cameras = make_orbit_cameras(np.zeros(3), 7, arc_angle=2)
    positions = np.array([camera.position for camera in cameras])
    expected = 1.1 * np.linalg.norm(positions - positions.mean(axis=0), axis=1).max()
    outlier = Camera.look_at((1e4, 0, 0), (0, 0, 0), (0, 0, 1), 64, 48)
    assert compute_camera_extent(cameras) == compute_camera_extent([*cameras, outlier]) == pytest.approx(expected)


@pytest.mark.parametrize("with_points", [False, True])
def test_normalisation_ignores_outliers(with_points):
    centre, rng = np.array([5e6, -2e6, 30]), np.random.default_rng(0)
    points = centre + np.r_[rng.normal(0, 0.3, (500, 3)), rng.normal(0, 1e5, (5, 3))] if with_points else NO_POINTS
    normalisation = estimate_normalisation(
        [*make_orbit_cameras(centre, 7), Camera.look_at(centre + 1e4, (0, 0, 0), (0, 0, 1), 64, 48)], points
    )
    assert normalisation.scene_scale == pytest.approx(7, rel=0.05)
    np.testing.assert_allclose(normalisation.origin, centre, atol=0.1, rtol=0)
    camera = make_orbit_cameras(centre, 7)[3]
    np.testing.assert_allclose(
        normalisation.denormalise_camera(normalisation.normalise_camera(camera)).position,
        camera.position,
        atol=1e-6,
        rtol=0,
    )


def test_depth_range_of_parallel_cameras_far_exceeds_their_baseline():
    cameras = [Camera.look_at((x, 0, 0), (x, 0, 1), (0, -1, 0), 64, 48) for x in np.linspace(-1, 1, 9)]
    nearest, _, furthest = estimate_depth_ranges(cameras, NO_POINTS).T
    assert (nearest < 2).all() and (furthest > 50).all()


def test_up_direction_from_a_partial_downward_orbit():
    assert estimate_up_direction(make_orbit_cameras(np.zeros(3), 2, arc_angle=2))[2] > 0.99


@pytest.mark.parametrize("rotations", [(90,), (180,), (270,), (0, 90), (0, 90, 180, 270)])
def test_up_follows_display_rotation(rotations):
    cameras = []
    for index, camera in enumerate(make_orbit_cameras(np.zeros(3), 2, arc_angle=2)):
        rotation = rotations[index % len(rotations)]
        stored = replace(camera, display_rotation=-rotation % 360).to_upright()
        cameras.append(Camera.from_json(replace(stored, display_rotation=rotation).to_json()))
    assert estimate_up_direction(cameras)[2] > 0.99


def test_upright_camera_projects_onto_the_rotated_image():
    camera, point = Camera(64, 48, 50, 60, 30, 20, display_rotation=90), np.array([0.3, -0.2, 2])
    x, y = camera.project(point)[0]
    np.testing.assert_allclose(camera.to_upright().project(point)[0], (48 - y, x))
