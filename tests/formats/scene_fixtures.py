"""Seeded scenes, and comparisons that do not depend on how a shape is parametrised."""

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import load_scene, save_scene
from taichi_ddgs.gaussians import Gaussians, Scene

SUFFIXES = ["ply", "compressed.ply", "splat", "spz", "glb", "gltf"]


def make_random_scene(count=300, degree=3, seed=0):
    """A classic 3DGS scene within the range of every format."""
    rng = np.random.default_rng(seed)
    gaussians = Gaussians(
        rng.uniform(-1, 1, (count, 3)),
        rng.uniform(-5, -2, (count, 3)),
        rng.normal(size=(count, 4)),
        rng.normal(size=count) * 2,
        rng.uniform(-0.9, 0.9, (count, (degree + 1) ** 2, 3)),
    )
    return Scene(gaussians, "affine", up=np.array([0.0, -1.0, 0.0]))


def make_trained_scene(count=300, degree=3, seed=0):
    """A scene like the trainer's output: each Gaussian is flat on one axis or none, and every setting is set."""
    gaussians = make_random_scene(count, degree, seed).gaussians
    for axis in range(3):
        gaussians.log_scales[axis::4, axis] = -np.inf
    offset = np.array([5e6 + 0.1, -4e5 / 3, 250.0])
    camera = Camera.look_at(offset + np.array([1, 2, 3]), offset, [0, 0, 1], 64, 48)
    return Scene(gaussians, "exact", 0.1, offset, np.array([0.0, 0.1, 1.0]), camera)


def write_scene_file(scene, path, report_lines=None):
    save_scene(scene, path, report=(report_lines if report_lines is not None else []).append)
    return path


def write_file(path, data):
    path.write_bytes(data)
    return path


def assert_load_fails(path, message):
    with pytest.raises(DdgsError) as error_info:
        load_scene(path)
    assert message in str(error_info.value).replace(str(path), "")


def get_rotations(gaussians):
    return Rotation.from_quat(gaussians.rotations_wxyz, scalar_first=True)


def compute_covariances(gaussians):
    axes = get_rotations(gaussians).as_matrix() * np.exp(gaussians.log_scales.astype(float))[:, None]
    return axes @ axes.transpose(0, 2, 1)


def reorder_to_match(gaussians, reference):
    return gaussians[KDTree(gaussians.means).query(reference.means)[1]]


def assert_identical(actual, expected):
    for name, values in vars(expected).items():
        assert getattr(actual, name).tobytes() == values.tobytes(), name


def assert_close(actual, expected, position=1e-5, log_scale=1e-5, radians=1e-4, opacity=1e-5, sh=1e-5):
    np.testing.assert_allclose(actual.means, expected.means, rtol=0, atol=position)
    np.testing.assert_allclose(actual.log_scales, expected.log_scales, rtol=0, atol=log_scale)
    assert (get_rotations(actual) * get_rotations(expected).inv()).magnitude().max() <= radians
    np.testing.assert_allclose(actual.opacities, expected.opacities, rtol=0, atol=opacity)
    np.testing.assert_allclose(actual.sh, expected.sh, rtol=0, atol=sh)
