from dataclasses import replace

import numpy as np
import pytest

from taichi_ddgs.camera import Camera
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.render.renderer import Frame, Renderer, estimate_near_plane
from tests.render.test_forward import make_discs, make_renderer
from tests.scenes import make_asymmetric_camera, make_random_gaussians


def test_pose_gradient_accounts_for_scene_offset(cpu):
    gaussians, offset = make_random_gaussians(0), np.array([3.0, -2.0, 1.0])
    camera = make_asymmetric_camera().recentred(-offset)

    def compute_pose_gradient(scene):
        renderer = Renderer(scene, differentiable=True)
        frame = renderer.render(camera, "colour")
        gradient = renderer.backward(frame).camera_from_world
        # The gradient is defined only for rigid motions, so compare its rotational and translational parts.
        return np.r_[np.cross(camera.rotation.T, gradient[:, :3].T).sum(axis=0), gradient[:, 3]]

    expected = compute_pose_gradient(Scene(replace(gaussians, means=gaussians.means + offset)))
    actual = compute_pose_gradient(Scene(gaussians, offset=offset))
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())


def test_near_plane_is_one_percent_of_the_finite_means_radius():
    means = np.r_[200 * np.eye(3), -200 * np.eye(3), [[np.nan, 0, 0]]] + 1000
    assert estimate_near_plane(means) == pytest.approx(2)


@pytest.mark.parametrize("projection", ["exact", "affine"])
def test_near_plane_clips(device, projection):
    disc, camera = make_discs([(0, 0, 2)], (0.5, 0.5, 0.5), 0.9), Camera(8, 8, 20, 20, 4, 4)
    assert make_renderer(disc, projection, near=1.8).render(camera).alpha.min() > 0.4
    assert not make_renderer(disc, projection, near=2.1).render(camera).alpha.any()


def test_invalid_calls_are_rejected(cpu):
    renderer = make_renderer(make_random_gaussians(0))
    frame = renderer.render(make_asymmetric_camera(), "colour")
    with pytest.raises(AttributeError, match="not rendered"):
        _ = frame.normal
    with pytest.raises(ValueError, match="gradient has shape"):
        renderer.backward(Frame(frame.channels[:, 1:]))
    with pytest.raises(ValueError, match="capacity"):
        renderer.update(make_random_gaussians(0, renderer.rasteriser.buffers.capacity + 1))

    renderer = Renderer(Scene(make_random_gaussians(0, sh_degree=0)))
    with pytest.raises(ValueError, match="sh_degree=1"):
        renderer.update(make_random_gaussians(0, sh_degree=1))
    with pytest.raises(ValueError, match="differentiable=True"):
        renderer.backward(frame)


def test_gaussians_with_mismatched_shapes_are_rejected():
    gaussians = make_random_gaussians(0)
    for name, values in vars(gaussians).items():
        with pytest.raises(ValueError, match="expected shapes"):
            replace(gaussians, **{name: values[..., :2]})
