from dataclasses import replace

import numpy as np
import pytest

import taichi_ddgs as ddgs
from taichi_ddgs.device.language import Static, ti
from taichi_ddgs.render.renderer import Frame
from tests.library.differences import WeightedFrameLoss, assert_gradients, make_camera_pair, make_small_scene

PARAMETER_NAMES = "means", "log_scales", "rotations_wxyz", "opacity_logits", "sh"


@ti.kernel
def add_weighted_sum(view: Static, weights: Static, loss: Static):
    for y, x in view.alpha:
        w = weights[y, x]
        loss[None] += view.colour[y, x].dot(ti.Vector([w[0], w[1], w[2]])) + view.alpha[y, x] * w[3]
        if ti.static(weights.n > 4):
            loss[None] += view.normal[y, x].dot(ti.Vector([w[4], w[5], w[6]])) + view.weighted_depth[y, x] * w[7]
            loss[None] += view.median_depth[y, x] * w[8] + view.distortion[y, x] * w[9]


@ti.kernel
def add_l2_penalty(means: Static, loss: Static):
    for i in means:
        loss[None] += means[i].norm_sqr() / 2


def make_field(weights):
    field = ti.Vector.field(len(weights), ti.f32, weights.shape[1:])
    field.from_numpy(np.moveaxis(weights, 0, -1).copy())
    return field


def check_two_renders_in_one_tape():
    gaussians, (first, second) = make_small_scene(), make_camera_pair()
    terms = [WeightedFrameLoss(gaussians, first, 10), WeightedFrameLoss(gaussians, second.resized(19, 23), 4, seed=1)]
    renderer = ddgs.TapeRenderer(ddgs.Scene(gaussians))
    views = [renderer.view(second, geometry=True), renderer.view(terms[1].camera)]
    weights, loss = [make_field(term.weights) for term in terms], ti.field(ti.f32, (), needs_grad=True)
    for camera in (second, first):  # the second tape must not depend on the first
        with ti.ad.Tape(loss):
            views[0].camera = camera
            for view in views:
                view.render()
            for view, field in zip(views, weights, strict=True):
                add_weighted_sum(view, field, loss)
            add_l2_penalty(renderer.means, loss)

    expected = sum((term.weights * term.frame).sum() for term in terms) + (gaussians.means**2).sum() / 2
    assert loss[None] == pytest.approx(expected, abs=0.02)
    gradients = {name: field.grad.to_numpy() for name, field in zip(PARAMETER_NAMES, renderer.parameters, strict=True)}
    gradients["means"] -= gaussians.means
    assert_gradients(gaussians, terms, gradients, [view.camera_from_world.grad.to_numpy() for view in views])
    for name, value in vars(renderer.scene().gaussians).items():
        np.testing.assert_array_equal(value, getattr(gaussians, name))


def test_gradients_of_two_renders_in_one_tape(device):
    check_two_renders_in_one_tape()


def test_gradients_from_numpy(cpu):
    gaussians = make_small_scene()
    term = WeightedFrameLoss(gaussians, make_camera_pair()[0], 10)
    renderer = ddgs.Renderer(ddgs.Scene(gaussians), differentiable=True)
    renderer.render(term.camera, "geometry")
    gradients = renderer.backward(Frame(term.weights))
    assert_gradients(gaussians, [term], vars(gradients.gaussians), [gradients.camera_from_world])


def test_view_applies_scene_offset_and_rejects_invalid_use(cpu):
    gaussians, (local_camera, other_camera), offset = make_small_scene(), make_camera_pair(), np.array([4e6, -3e6, 1e5])
    world_camera = local_camera.recentred(-offset)
    view = ddgs.TapeRenderer(ddgs.Scene(gaussians, offset=offset)).view(world_camera)
    view.render()
    view.render()
    np.testing.assert_allclose(view.alpha.to_numpy(), WeightedFrameLoss(gaussians, local_camera, 4).frame[3], atol=1e-3)
    np.testing.assert_allclose(view.camera.position, world_camera.position, rtol=0, atol=1e-4)

    view.camera_from_world.from_numpy(view.camera_from_world.to_numpy() * np.float32([1.1, 1.1, 1.1, 1]))
    np.testing.assert_allclose(view.camera.rotation, world_camera.rotation, atol=1e-6)

    with pytest.raises(ValueError, match="expected this view's"):
        view.camera = replace(other_camera, width=5)
    with ti.ad.Tape(ti.field(ti.f32, (), needs_grad=True), clear_gradients=False):
        view.render()
        with pytest.raises(ValueError, match="its own view"):
            view.render()
        with pytest.raises(ValueError, match="its own view"):
            view.camera = other_camera
    with pytest.raises(ValueError, match="no Gaussians"):
        ddgs.TapeRenderer(ddgs.Scene(gaussians[:0]))
