import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from scipy.special import factorial, lpmv

from taichi_ddgs.formats.transform import (
    compute_upright_rotation,
    recentre_scene,
    rotate_and_scale_scene,
    transform_gaussians,
)
from tests.formats.scene_fixtures import compute_covariances, make_trained_scene


def evaluate_sh(gaussians, direction):
    """Real spherical harmonics from their definition by Legendre functions."""
    x, y, z = direction / np.linalg.norm(direction)
    basis = []
    for degree in range(gaussians.sh_degree + 1):
        for order in range(-degree, degree + 1):
            m = abs(order)
            norm = np.sqrt((2 * degree + 1) / (4 * np.pi) * factorial(degree - m) / factorial(degree + m))
            wave = (np.sin if order < 0 else np.cos)(m * np.arctan2(y, x))
            basis.append(norm * lpmv(m, degree, z) * wave * (np.sqrt(2) if m else 1))
    return np.array(basis) @ gaussians.sh


@pytest.mark.parametrize("factor", [1, 0.01, -3])
@pytest.mark.parametrize("degree", range(4))
def test_similarity_transforms_covariances_and_sh(degree, factor):
    rng = np.random.default_rng(degree)
    gaussians, linear = (
        make_trained_scene(20, degree).gaussians,
        factor * Rotation.from_quat(rng.normal(size=4)).as_matrix(),
    )
    transformed = transform_gaussians(gaussians, linear)
    np.testing.assert_allclose(
        compute_covariances(transformed), linear @ compute_covariances(gaussians) @ linear.T, atol=1e-7 * factor**2
    )
    for direction in rng.normal(size=(4, 3)):
        np.testing.assert_allclose(
            evaluate_sh(transformed, linear @ direction), evaluate_sh(gaussians, direction), atol=1e-5
        )


def test_initial_camera_is_transformed_with_the_scene():
    def project_means(scene):
        return scene.camera.project(scene.gaussians.means + scene.offset)[0]

    scene = make_trained_scene()
    upright = rotate_and_scale_scene(scene, compute_upright_rotation(scene, (0, -1, 0)), 0.001)
    centred, origin = recentre_scene(scene)
    np.testing.assert_allclose(upright.up / np.linalg.norm(upright.up), [0, -1, 0], atol=1e-12)
    np.testing.assert_allclose(
        centred.gaussians.means + origin, scene.gaussians.means + scene.offset, rtol=0, atol=1e-6
    )
    for transformed in (upright, centred):
        np.testing.assert_allclose(project_means(transformed), project_means(scene), atol=1e-3)
