"""`train_scene`, its custom losses and callbacks, and what `extract_mesh` takes from its result."""

from types import SimpleNamespace

import numpy as np
import pytest

import taichi_ddgs as ddgs
from taichi_ddgs.device.language import Static, ti
from taichi_ddgs.geometry.normalisation import SceneNormalisation
from taichi_ddgs.pipeline import meshing
from taichi_ddgs.render.rasteriser import RenderSettings
from taichi_ddgs.render.renderer import Frame
from taichi_ddgs.train import pose_alignment
from taichi_ddgs.train.initialisation import normalise_gaussians
from taichi_ddgs.train.losses.custom import CustomLosses
from tests.library.differences import WeightedFrameLoss, assert_gradients, make_camera_pair, make_small_scene
from tests.library.test_tape import make_field
from tests.scenes import make_view, make_wall_capture


@ti.kernel
def accumulate_weighted_sum(frame: Static, height: int, width: int, loss: Static, weights: Static, scale: float):
    for y, x in ti.ndrange(height, width):
        weight = scale * weights[y, x]
        loss[None] += (
            frame.colour[y, x].dot(ti.Vector([weight[0], weight[1], weight[2]])) + frame.alpha[y, x] * weight[3]
        )
        loss[None] += (
            frame.normal[y, x].dot(ti.Vector([weight[4], weight[5], weight[6]]))
            + frame.weighted_depth[y, x] * weight[7]
        )
        loss[None] += frame.median_depth[y, x] * weight[8] + frame.distortion[y, x] * weight[9]


def test_custom_terms_sum_to_the_loss_gradient_in_capture_units(device):
    gaussians, camera, normalisation = (
        make_small_scene(),
        make_camera_pair()[0],
        SceneNormalisation(np.array([0.3, -0.2, 0.5]), 2.5),
    )
    term = WeightedFrameLoss(gaussians, camera, 10)
    weights, view = make_field(term.weights), make_view(camera.resized(54, 42), None)
    renderer = ddgs.Renderer(ddgs.Scene(normalise_gaussians(ddgs.Scene(gaussians), normalisation)), differentiable=True)
    rasteriser = renderer.rasteriser
    rasteriser.draw(normalisation.normalise_camera(camera), RenderSettings("geometry", near=0.004))

    def add_loss(step):
        np.testing.assert_allclose(step.camera.camera_from_world, camera.camera_from_world, atol=1e-12)
        np.testing.assert_allclose(step.frame().channels, term.frame, atol=2e-3)
        step.add_gradient(Frame(0.5 * term.weights))
        step.add_kernel(accumulate_weighted_sum, weights, 0.2)
        step.add_kernel(accumulate_weighted_sum, weights, 0.3)
        with pytest.raises(ValueError, match="not finite"):
            step.add_gradient(Frame(np.nan * term.weights))
        with pytest.raises(ValueError, match="shaped"):
            step.add_gradient(Frame(term.weights[:4]))

    rasteriser.grad_image.fill(0)
    context = SimpleNamespace(views=SimpleNamespace(views=[view], cameras=[view.camera], normalisation=normalisation))
    step = SimpleNamespace(index=0, view_index=0, camera=normalisation.normalise_camera(camera), rasteriser=rasteriser)
    CustomLosses([add_loss], context).weight_gradient(step)
    gradients = vars(renderer.backward(Frame(rasteriser.grad_image.to_numpy())).gaussians)
    gradients["means"] /= normalisation.scene_scale
    assert_gradients(gaussians, [term], gradients, [])


def test_callbacks_run_at_their_interval_and_can_stop_training(cpu):
    callback_steps, loss_steps = [], []

    def record_step(trainer):
        callback_steps.append(trainer.step)
        if trainer.step == 14:
            raise StopIteration

    options = {"callbacks": [record_step], "losses": [lambda step: loss_steps.append(step.number)]}
    scene = ddgs.train_scene(make_wall_capture(), steps=40, every=7, **options)
    assert (callback_steps, loss_steps) == ([7, 14], list(range(14))) and len(scene.gaussians) > 100
    ddgs.train_scene(make_wall_capture(), steps=10, every=4, **options)
    assert callback_steps[2:] == [4, 8, 10]


@pytest.fixture
def depth_stage_calls(monkeypatch):
    """The training cameras of each call of `render_depth_maps`, and whether it refines."""
    calls, render_depth_maps = [], meshing.render_depth_maps

    def record_call(scene, capture, path, *, stereo, progress):
        cameras = [view.camera for view in capture.training_views]
        calls.append(SimpleNamespace(cameras=cameras, refine=stereo is not None))
        render_depth_maps(scene, capture, path, stereo=stereo, progress=progress)

    monkeypatch.setattr(meshing, "render_depth_maps", record_call)
    return calls


def stack_poses(cameras):
    return np.array([camera.camera_from_world for camera in cameras])


def test_extract_mesh_uses_the_refined_poses(cpu, depth_stage_calls, monkeypatch):
    monkeypatch.setattr(pose_alignment, "_STEPS_PER_VIEW", 10)
    capture, trainers = make_wall_capture(), []
    scene = ddgs.train_scene(capture, steps=40, refine_poses=True, callbacks=[trainers.append])
    refined_cameras = trainers[-1].world_cameras()
    assert np.abs(stack_poses(refined_cameras) - stack_poses(view.camera for view in capture.views)).max() > 1e-4

    actual = ddgs.extract_mesh(scene, capture)
    expected = ddgs.extract_mesh(scene, capture.with_training_cameras(refined_cameras))
    assert len(depth_stage_calls) == 2
    for call in depth_stage_calls:
        np.testing.assert_array_equal(stack_poses(call.cameras), stack_poses(refined_cameras))
    assert len(actual.faces) == len(expected.faces) > 1000
    np.testing.assert_allclose(np.sort(actual.vertices, axis=0), np.sort(expected.vertices, axis=0), atol=1e-6)


@pytest.mark.parametrize("refine", [False, True])
def test_max_image_size_and_refine_depth_maps_apply_to_training_and_meshing(cpu, depth_stage_calls, refine):
    capture, trainers = make_wall_capture(width=150, height=90), []
    scene = ddgs.train_scene(
        capture, steps=10, max_image_size=100, refine_depth_maps=refine, callbacks=[trainers.append]
    )
    ddgs.extract_mesh(scene, capture)
    (call,) = depth_stage_calls
    assert {(camera.width, camera.height) for camera in (*trainers[-1].world_cameras(), *call.cameras)} == {(100, 60)}
    assert call.refine == refine


@pytest.mark.parametrize("options", [{"preset": "best"}, {"every": 0}, {"step": 5}, {"steps": 0}], ids=str)
def test_invalid_settings_are_rejected(cpu, options):
    with pytest.raises(ddgs.DdgsError, match=next(iter(options))):
        ddgs.train_scene(ddgs.Capture("unused", []), **options)
