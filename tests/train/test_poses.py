from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from taichi_ddgs.capture import load_capture
from taichi_ddgs.capture.demo import demo_cameras, write_demo_capture
from taichi_ddgs.train.models.poses import PoseOptimiser
from taichi_ddgs.train.pose_alignment import align_poses, restore_gauge


def compute_reprojection_error(cameras, true_cameras, points):
    pairs = zip(cameras, true_cameras, strict=True)
    return np.mean([np.linalg.norm(a.project(points)[0] - b.project(points)[0], axis=1) for a, b in pairs])


def make_rotation(rotation_vector):
    transform = np.eye(4)
    transform[:3, :3] = Rotation.from_rotvec(rotation_vector).as_matrix()
    return transform


def test_updates_follow_the_gradient_of_each_correction():
    weights, (camera,) = np.random.default_rng(1).normal(size=(3, 4)) * (1, 1, 1, 0.01), demo_cameras(1)
    optimiser, differences = PoseOptimiser([camera], np.array([280.0])), []
    for correction in np.eye(6) * 1e-4:
        optimiser.state[0, :6] = correction
        differences.append((weights * (optimiser.get_camera(0).camera_from_world - camera.camera_from_world)[:3]).sum())
    optimiser.state[:] = 0
    optimiser.update_pose(0, weights, 0.5)
    np.testing.assert_allclose(optimiser.state[0, 6:12] / 0.4, np.array(differences) / 1e-4, rtol=1e-3)
    np.testing.assert_allclose(optimiser.state[0, :6], -0.5 * np.sign(differences))


def test_similarity_of_all_cameras_is_undone():
    expected, rotation = demo_cameras(8), make_rotation([0.02, -0.01, 0.03])
    moved = [replace(c, camera_from_world=c.camera_from_world @ rotation).recentred((3, -2, 1), 1.02) for c in expected]
    points = np.random.default_rng(0).uniform(-40, 40, (100, 3))
    for actual, camera in zip(restore_gauge(moved, expected, points), expected, strict=True):
        assert actual.camera_from_world == pytest.approx(camera.camera_from_world, abs=1e-3)


def test_perturbed_poses_are_recovered_in_the_frame_of_the_capture(cpu, tmp_path):
    write_demo_capture(tmp_path, views=12, width=128, height=96)
    capture, rng = load_capture(tmp_path), np.random.default_rng(0)
    true_cameras, points = [view.camera for view in capture.views], capture.points
    rotations = [make_rotation(rng.normal(0, np.radians(0.4), 3)) for _ in true_cameras]
    perturbed = [
        replace(c, camera_from_world=r @ c.camera_from_world) for c, r in zip(true_cameras, rotations, strict=True)
    ]
    actual = align_poses(capture.with_training_cameras(perturbed), sh_degree=1)
    initial_error = compute_reprojection_error(perturbed, true_cameras, points)
    assert (
        compute_reprojection_error(restore_gauge(actual, true_cameras, points), true_cameras, points)
        < 0.2 * initial_error
    )
    # The perturbation's own best similarity cannot be observed, so the result is compared with the truth under it.
    expected = restore_gauge(true_cameras, perturbed, points)
    assert compute_reprojection_error(actual, expected, points) < 0.25 * initial_error
