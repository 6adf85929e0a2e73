from dataclasses import dataclass, replace

import numpy as np
import pytest

from taichi_ddgs.capture import Photo, load_capture
from taichi_ddgs.device.language import Static, Vector, ti
from taichi_ddgs.device.launch import Kernel
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.images.cache import partition_views
from taichi_ddgs.render import tiles
from taichi_ddgs.render.layout import RGB
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.train import model, views
from taichi_ddgs.train.component import Component
from taichi_ddgs.train.config import COMPONENT_TYPES
from taichi_ddgs.train.fine_tuning import get_fine_tuning_overrides
from taichi_ddgs.train.initialisation import normalise_gaussians
from taichi_ddgs.train.losses.pixel_losses import PixelTerm
from taichi_ddgs.train.presets import PRESETS
from taichi_ddgs.train.trainer import Trainer
from tests.scenes import WALL_NORMAL, compute_wall_depth, make_wall_capture
from tests.train.fixtures import compute_psnr, make_config, make_trainer, run_training


def test_default_preset_reconstructs_a_wall_as_2d_gaussians(device):
    capture = make_wall_capture()
    trainer = run_training(capture, make_config("best"))
    scene, status, view = trainer.scene(), trainer.status(), capture.views[0]
    assert status.psnr == pytest.approx(compute_psnr(scene, view), abs=2)
    assert status.psnr > 27
    assert status.gaussians_2d == scene.gaussians.is_flat.sum() > 200
    assert len(scene.gaussians) <= 3000
    depth = Renderer(scene, differentiable=True).render(view.camera, "geometry").median_depth
    assert np.median(np.abs(depth - compute_wall_depth(view.camera))) * view.camera.fx < 0.2


def test_planar_surface_turns_2d_and_corrugated_surface_stays_3d(cpu):
    def compute_depth(camera):
        points = camera.unproject(camera.pixel_centres(), compute_wall_depth(camera))
        for _ in range(30):  # a fixed-point iteration for each ray's intersection
            height = 0.02 * np.sin(55 * points[..., 0]) * (points[..., 0] > 0)
            rays = camera.unproject(camera.pixel_centres(), 1.0) - camera.position
            depth = (height - camera.position @ WALL_NORMAL) / (rays @ WALL_NORMAL)
            points = camera.unproject(camera.pixel_centres(), depth)
        return depth

    capture = make_wall_capture(width=144, height=112, compute_depth=compute_depth)
    gaussians = run_training(capture, make_config(steps=120)).scene().gaussians
    x, y, _ = gaussians.means.T
    planar, corrugated = (gaussians.is_flat[(abs(x - centre) < 0.06) & (abs(y) < 0.12)] for centre in (-0.13, 0.11))
    assert min(len(planar), len(corrugated)) > 100
    assert planar.mean() > 0.8 and corrugated.mean() < 0.3


def test_real_photographs_are_reproduced_in_held_out_views(cpu, real_data):
    capture = load_capture(real_data / "dtu_scan24", downscale=8, holdout=8)
    scene = run_training(capture, make_config(steps=300, max_gaussians=10_000)).scene()
    assert np.mean([compute_psnr(scene, view) for view in capture.test_views]) > 20


@pytest.mark.parametrize("preset", ["paper", "2dgs", "3dgs"])
def test_short_run_of_each_published_preset_converges(cpu, preset):
    points = np.random.default_rng(0).uniform(-0.45, 0.45, (900, 3))
    points -= np.outer(points @ WALL_NORMAL, WALL_NORMAL)
    capture = replace(make_wall_capture(), points=points, point_colours=np.full((900, 3), 128, np.uint8))
    scene = run_training(capture, make_config(preset, steps=300)).scene()
    assert compute_psnr(scene, capture.views[0]) > 25
    assert len(scene.gaussians) > 900
    assert scene.projection == {"3dgs": "affine", "2dgs": "2dgs"}.get(preset, "exact")
    if preset == "paper":
        assert 0 < scene.gaussians.is_flat.mean() < 0.05  # all start 3D, and few flatten in 120 steps
    else:
        assert (scene.gaussians.is_flat == (preset == "2dgs")).all()


@pytest.mark.parametrize(("unit", "origin"), [(1e-3, 0), (1e3, 0), (1.0, 5e6)])
def test_result_is_independent_of_units_and_origin(cpu, unit, origin):
    capture, offset = make_wall_capture(), np.full(3, origin)
    moved = capture.with_training_cameras([view.camera.recentred(-offset * unit, unit) for view in capture.views])
    expected, actual = (run_training(each, make_config()).scene() for each in (capture, moved))
    assert compute_psnr(actual, moved.views[0]) == pytest.approx(compute_psnr(expected, capture.views[0]), abs=0.5)
    assert np.median(np.abs((actual.gaussians.means + (actual.offset - offset)) * unit @ WALL_NORMAL)) < 0.003


def assert_same_progress(actual, expected, start):
    """Up to the rounding of sums in another order, which is far less than the change since `start`."""
    for name in actual.keys() - {"near_plane", "initial_poses"}:
        error, change = (np.median(np.abs(state[name] - expected[name])) for state in (actual, start))
        assert error <= 0.02 * change, name


def test_saved_state_continues_as_though_uninterrupted(device):
    capture, config = make_wall_capture(), make_config(steps=40, densify_end_fraction=0, exposure=True)
    trainer = make_trainer(capture, config)
    trainer.run_steps(20)
    halfway = trainer.get_state()
    trainer.run_steps(20)
    expected = trainer.get_state()
    del trainer
    assert_same_progress(run_training(capture, config, checkpoint=halfway).get_state(), expected, halfway)
    with pytest.raises(DdgsError, match=r"'squared_errors' has shape \(6,\), expected \(5,\)"):
        make_trainer(make_wall_capture(views=5), config, checkpoint=halfway)
    del halfway["exposure_gains"]
    with pytest.raises(DdgsError, match="no array 'exposure_gains'"):
        make_trainer(capture, config, checkpoint=halfway)


@pytest.mark.parametrize("overrides", [{}, {"sparse_updates": False, "densify_score": "gradient"}], ids=str)
def test_steps_lost_to_an_overflow_are_repeated(device, overrides):
    capture = make_wall_capture()
    config = make_config(steps=12, densify_end_fraction=1, coarse_to_fine_end_fraction=0.5, exposure=True, **overrides)
    start = make_trainer(capture, config).get_state()
    expected = run_training(capture, config, checkpoint=start).get_state()
    step_indices = []
    trainer = make_trainer(capture, config, checkpoint=start, losses=[lambda step: step_indices.append(step.number)])
    trainer.run_steps(5)
    trainer.model.rasteriser._intersections = tiles.allocate_intersections(10)
    trainer.run_steps(7)
    assert step_indices == [*range(12), *range(5, 12)]
    assert_same_progress(trainer.get_state(), expected, start)


@pytest.fixture
def launches(monkeypatch, cpu):
    """The name of each kernel that is launched, and "read" for each transfer to the host."""
    launch, names = Kernel.__call__, []

    def record_launch(kernel, *arguments):
        is_read = kernel.returns_value or any(isinstance(argument, np.ndarray) for argument in arguments)
        names.append("read" if is_read else kernel.name)
        return launch(kernel, *arguments)

    monkeypatch.setattr(Kernel, "__call__", record_launch)
    for name in ("__getitem__", "to_numpy"):
        read = getattr(ti.ScalarNdarray, name)
        monkeypatch.setattr(ti.ScalarNdarray, name, lambda *args, read=read: names.append("read") or read(*args))
    return names


def test_step_has_18_launches_and_reads_nothing_back(launches):
    trainer = make_trainer(make_wall_capture(), make_config(steps=2000))
    trainer.run_steps(1)
    launches.clear()
    trainer.run_steps(20)
    assert len(launches) == 20 * 18 + 1
    assert launches.index("read") == len(launches) - 1


@ti.func
def compute_red_gradient(image: Static, colours: Static, region: Vector, view: Vector, parameters: Vector, x, y):
    return ti.Vector([parameters[0]])


class RedPenalty(Component):
    TERM = PixelTerm(compute_red_gradient, (RGB,), parameter_count=1)

    @dataclass(frozen=True)
    class Config:
        red_weight: float
        is_enabled = True

    def get_pixel_term(self, step):
        return self.TERM, (self.config.red_weight,)


def test_new_pixel_loss_takes_effect_and_adds_no_launch(launches, monkeypatch):
    monkeypatch.setattr("taichi_ddgs.train.config.COMPONENT_TYPES", (*COMPONENT_TYPES, RedPenalty))
    config, launch_counts, colours = make_config(steps=25), [], []
    for components in (config.components, (*config.components, RedPenalty.Config(5.0))):
        trainer = make_trainer(make_wall_capture(), replace(config, components=components))
        launches.clear()
        trainer.run_steps(25)
        launch_counts.append(len(launches))
        colours.append(trainer.scene().gaussians.colours.mean(axis=0))
        del trainer
    assert launch_counts[0] == launch_counts[1]
    assert (colours[0] - colours[1])[0] > 0.05 + (colours[0] - colours[1])[1:].max()


def test_gradient_that_is_not_finite_never_reaches_the_parameters(cpu):
    def corrupt_gradient(step):
        if step.number % 10 == 0:
            step._rasteriser.grad_image[0, 10, 10] = np.nan

    trainer = run_training(make_wall_capture(), make_config(), losses=[corrupt_gradient])
    assert all(np.isfinite(array).all() for array in trainer.get_state().values())
    assert trainer.status().psnr > 26


def test_photographs_that_exceed_the_device_memory_are_partitioned(cpu, monkeypatch):
    monkeypatch.setattr(views, "partition_views", lambda cameras: partition_views(cameras, 11 * 72 * 56 * 5))
    capture = make_wall_capture(views=12)
    trainer = run_training(capture, make_config(steps=120))
    assert [len(partition) for partition in trainer.views.partitions] == [4, 4, 4]
    assert min(compute_psnr(trainer.scene(), view) for view in capture.views[::4]) > 24


def test_empty_space_stays_transparent(cpu):
    def mask_view(view):
        points = view.camera.unproject(view.camera.pixel_centres(), compute_wall_depth(view.camera))
        is_inside = np.linalg.norm(points, axis=-1) < 0.17
        photo = Photo(view.load().rgb * is_inside[..., None], alpha=is_inside * np.uint8(255))
        return replace(view, load=lambda: photo)

    capture = make_wall_capture()
    capture = replace(capture, views=[mask_view(view) for view in capture.views])
    scene, view = run_training(capture, make_config()).scene(), capture.views[0]
    alpha = Renderer(scene, differentiable=True).render(view.camera, "colour").alpha
    assert np.abs(alpha - view.load().alpha / 255).mean() < 0.03


def test_photographs_that_match_nowhere_are_refused(cpu):
    capture = make_wall_capture()
    blank_views = [replace(view, load=lambda: Photo(np.full((56, 72, 3), 90, np.uint8))) for view in capture.views]
    with pytest.raises(DdgsError, match="match almost nowhere"):
        make_trainer(replace(capture, views=blank_views), make_config())


def test_growing_model_moves_to_larger_buffers(cpu, monkeypatch):
    capture = make_wall_capture()
    scene, training_views = run_training(capture, make_config(steps=20)).scene(), views.TrainingViews(capture)
    gaussians = normalise_gaussians(scene, training_views.normalisation)[np.arange(16_000) % len(scene.gaussians)]
    gaussians.opacity_logits[:] = -2
    training_views.stereo = scene.training.stereo
    monkeypatch.setattr(model, "INITIAL_CAPACITY", 1)
    monkeypatch.setattr(model.ModelConfig, "compute_budget", lambda *_: 60_000)
    config = make_config(
        steps=130, use_linear_growth=False, densify_score="gradient", densify_threshold=1e-9, prune_opacity=1e-4
    )
    trainer = Trainer(training_views, config, gaussians)
    assert trainer.model.buffers.capacity == 2**15
    trainer.run_steps(62)
    assert 2**15 < len(trainer.scene().gaussians) <= 60_000
    trainer.run_steps(8)
    assert trainer.status().psnr > 22


def test_budget_follows_memory():
    budgets = [PRESETS["paper"].model.compute_budget(10**9, gigabytes << 30) for gigabytes in (1, 4, 80)]
    assert budgets == [2**18, 2**20, 4_000_000]


def test_losses_are_measured_at_multiples_of_the_interval(cpu):
    trainer, history = make_trainer(make_wall_capture(), make_config(steps=50, fit_background=False)), {}
    for _ in trainer.iterate_time_slices(loss_interval=20):
        if trainer.losses not in history.values() and trainer.losses:
            history[trainer.step] = trainer.losses
    assert list(history) == [20, 40, 50]
    assert history[50].keys() >= {"l1", "ssim", "image_gradient", "laplacian", "alpha", "distortion", "normal"}
    assert 0 < history[50]["l1"] < history[20]["l1"]
    camera = trainer.views.views[0].camera
    expected = Renderer(trainer.scene(), differentiable=True).render(camera, "colour").colour
    assert np.abs(trainer.render_colour(camera) - expected).mean() < 1e-4


def test_training_continues_from_a_scene_in_the_frame_of_the_capture(cpu):
    capture = make_wall_capture()
    scene = run_training(capture, make_config()).scene()
    config = make_config(**get_fine_tuning_overrides(scene))
    trainer = make_trainer(capture, config, initial_scene=scene)
    np.testing.assert_allclose(trainer.scene().gaussians.means, scene.gaussians.means, atol=1e-5)
    assert (trainer.scene().gaussians.is_flat == scene.gaussians.is_flat).all()
    trainer.run_steps(config.schedule.steps)
    assert compute_psnr(trainer.scene(), capture.views[0]) > compute_psnr(scene, capture.views[0])
    with pytest.raises(DdgsError, match="no camera sees the initial scene"):
        make_trainer(capture, config, initial_scene=replace(scene, offset=np.array([1e3, 0, 0])))
