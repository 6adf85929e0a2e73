"""The training loop. All that varies between presets is in the components whose hooks it calls."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import log
from typing import Any

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.device import runtime
from taichi_ddgs.device.buffers import DeviceArray, allocate_zeros, upload_array
from taichi_ddgs.device.language import ti
from taichi_ddgs.formats.checks import find_valid_rows
from taichi_ddgs.formats.parameters import set_scene_positions
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.geometry.normalisation import estimate_up_direction
from taichi_ddgs.images.cache import scale_camera_to_level
from taichi_ddgs.render.gaussian_buffers import pack_rows, write_rows
from taichi_ddgs.render.layout import count_parameters
from taichi_ddgs.render.rasteriser import RenderSettings
from taichi_ddgs.render.renderer import Frame, estimate_near_plane, read_frame
from taichi_ddgs.train.checkpoint import get_checked_array
from taichi_ddgs.train.component import WORK_PLANE_COUNT, Step, TrainingContext
from taichi_ddgs.train.config import TrainingConfig
from taichi_ddgs.train.losses.custom import CustomLosses, LossFunction
from taichi_ddgs.train.losses.photometric import measure_colour_losses, set_colour_gradient
from taichi_ddgs.train.losses.pixel_losses import measure_pixel_losses, set_pixel_gradients
from taichi_ddgs.train.model import GaussianModel
from taichi_ddgs.train.models.background import count_background_gaussians, fit_background
from taichi_ddgs.train.optimiser import MOMENTS, update_parameters
from taichi_ddgs.train.pixel_pairs import estimate_squared_error
from taichi_ddgs.train.schedule import select_view
from taichi_ddgs.train.strategy.dimension_switch import count_2d_gaussians
from taichi_ddgs.train.views import TrainingViews, identify_views
from taichi_ddgs.training_record import TrainingRecord

TrainerState = dict[str, np.ndarray]


@dataclass(frozen=True)
class Status:
    step: int
    steps: int
    psnr: float
    """Estimated from a sample of the pixels of each view's latest step."""
    gaussians_2d: int
    gaussians_3d: int


class Trainer:
    """Holds a run's state on the device. `run_steps` advances it, and it can be saved between any two calls."""

    def __init__(
        self,
        views: TrainingViews,
        config: TrainingConfig,
        start: Gaussians | TrainerState,
        losses: Sequence[LossFunction] = (),
    ) -> None:
        """`start` is either the first Gaussians, or an earlier trainer's `get_state()`."""
        self.views, self.config, self.step = views, config, 0
        self.losses: dict[str, float] = {}
        """The weighted value of each loss term, in the latest step that measured them."""
        width, view_count = count_parameters(config.model.sh_degree), len(views.cameras)
        if isinstance(start, Gaussians):
            parameters = pack_rows(start, width)
        else:
            parameters = get_checked_array(start, "parameters", (*np.shape(start.get("parameters", 0))[:1], width))
        budget = config.model.compute_budget(views.pixel_count, runtime.start().memory)
        self._background_count = count_background_gaussians(budget) if config.pipeline.fit_background else 0
        self.model = GaussianModel(config.model, budget - self._background_count, parameters)
        self.model.add_attribute(MOMENTS, 2 * width)
        self._near_plane = estimate_near_plane(parameters[:, :3])
        self._squared_errors = allocate_zeros(ti.f32, view_count)
        self._completed_steps = allocate_zeros(ti.i32, 1)
        work = DeviceArray(ti.f32, WORK_PLANE_COUNT * max(camera.width * camera.height for camera in views.cameras))
        gains = upload_array(np.tile((1.0, 1.0, 1.0, 0.0), (view_count, 1)))
        self.context = TrainingContext(config.schedule, views, self.model, gains, work, np.ones(view_count, int))

        self.components = [component(section, self.context) for component, section in config.list_components()]
        frequencies = self.context.view_frequencies // np.gcd.reduce(self.context.view_frequencies)
        self._epochs = [np.arange(len(part)).repeat(frequencies[part]).tolist() for part in views.partitions]
        """For each partition, the indices in it that one epoch visits."""
        if losses:
            self.components.append(CustomLosses(losses, self.context))
        if not isinstance(start, Gaussians):
            self._set_state(start)

    @property
    def finished(self) -> bool:
        return self.step >= self.config.schedule.steps

    def run_steps(self, step_count: int, measure_losses: bool = False) -> None:
        """Takes up to `step_count` steps. The host waits for the device only at the end, and before events.

        With `measure_losses`, the last of them sets `losses`.
        """
        end = min(self.step + step_count, self.config.schedule.steps)
        while self.step < end:
            self._take_step(measure_losses and self.step == end - 1)
            self.step += 1
            due = [component for component in self.components if component.has_event(self.step)]
            if due or self.step == end:
                if self.model.rasteriser.grow_intersection_buffer():
                    self.step = int(self._completed_steps[0])  # the steps since then changed nothing
                else:
                    for component in due:
                        component.apply_event(self.step)

    def iterate_time_slices(self, seconds: float = 0.25, loss_interval: int = 0) -> Iterator[None]:
        """Trains to the end, yielding about this often.

        With a `loss_interval`, it also yields at each multiple of that many steps, and there and at the end, `losses`
        is current.
        """
        step_count, steps = 1, self.config.schedule.steps
        while not self.finished:
            start_time = time.monotonic()
            steps_to_measurement = min(
                loss_interval - self.step % loss_interval if loss_interval else steps, steps - self.step
            )
            step_count = min(step_count, steps_to_measurement)
            self.run_steps(step_count, loss_interval > 0 and step_count == steps_to_measurement)
            elapsed = max(time.monotonic() - start_time, 1e-6)
            step_count = int(np.clip(step_count * seconds / elapsed, 1, 2 * step_count))
            yield

    def get_state(self) -> TrainerState:
        """All that the rest of the run depends on. Its random numbers are hashes of the step's index."""
        return self.model.get_state() | self._get_scalar_and_view_state()

    def world_cameras(self) -> list[Camera]:
        """The training views' cameras, with any corrections so far, in the capture's own frame and units."""
        return [self.views.normalisation.denormalise_camera(camera) for camera in self.views.cameras]

    def status(self) -> Status:
        errors = self._squared_errors.to_numpy()
        psnr = float(-10 * np.log10(errors[errors > 0]).mean()) if (errors > 0).any() else 0.0
        flat_count = count_2d_gaussians(self.model)
        return Status(self.step, self.config.schedule.steps, psnr, flat_count, self.model.count - flat_count)

    def scene(self) -> Scene:
        """The Gaussians so far, in the capture's own frame and units."""
        gaussians, normalisation = self.model.buffers.download(self.model.count), self.views.normalisation
        gaussians = gaussians[find_valid_rows(gaussians)]
        if self.finished and self.views.stereo is not None:
            gains = self.context.gains.to_numpy()[:, :3]
            render_view = partial(self._render_frame, outputs="geometry")
            if background := fit_background(self.views.stereo, gains, render_view, self._background_count):
                gaussians = Gaussians.concatenate([gaussians, background])
        gaussians.log_scales += log(normalisation.scene_scale)
        cameras = self.world_cameras()
        scene = Scene(
            gaussians, self.config.model.projection, up=estimate_up_direction(cameras), camera=cameras[0].to_upright()
        )
        scene.training = TrainingRecord(
            max(max(c.width, c.height) for c in cameras), self.config.pipeline.refine_depth_maps
        )
        if not any(component.needs_pose_gradient for component in self.components):
            scene.training.stereo, scene.training.stereo_views = self.views.stereo, identify_views(self.views.views)
        else:
            for view, camera in zip(self.views.views, cameras, strict=True):
                scene.training.add_corrected_camera(view.camera, camera)
        set_scene_positions(
            scene, gaussians.means.astype(np.float64) * normalisation.scene_scale + normalisation.origin
        )
        return scene

    def render_colour(self, camera: Camera) -> np.ndarray:
        """The Gaussians so far, from a camera in the capture's frame. Unlike `scene`, it copies none to the host."""
        return self._render_frame(self.views.normalisation.normalise_camera(camera)).colour

    def _render_frame(self, camera: Camera, **overrides: Any) -> Frame:
        settings = self._get_render_settings(max(self.step - 1, 0))  # the latest step's kernels are compiled already
        self.model.rasteriser.draw(camera, replace(settings, **overrides))
        return read_frame(self.model.rasteriser)

    def _get_scalar_and_view_state(self) -> TrainerState:
        state = {"step": np.array(self.step), "near_plane": np.array(self._near_plane)}
        state["squared_errors"] = self._squared_errors.to_numpy()
        return state | {name: array for component in self.components for name, array in component.get_state().items()}

    def _set_state(self, state: TrainerState) -> None:
        for name, array in self._get_scalar_and_view_state().items():
            get_checked_array(state, name, array.shape)
        for name, table in self.model.attributes.items():
            write_rows(table, get_checked_array(state, name, (self.model.count, table.n)))
        self.step, self._near_plane = int(state["step"]), float(state["near_plane"])
        self._completed_steps.fill(self.step)
        self._squared_errors = upload_array(state["squared_errors"].astype(np.float32))
        for component in self.components:
            component.set_state(state)

    def _take_step(self, measure_losses: bool) -> None:
        step, context, components = self._render_step(), self.context, self.components
        rasteriser, colours = step.rasteriser, step.images.colours
        for component in components:
            component.fit_appearance(step)

        comparison = rasteriser.image, colours, step.region, context.gains, step.view_index
        estimate_squared_error(*comparison, step.seed, self._squared_errors)
        set_colour_gradient(self.config.photometric, *comparison, context.work, rasteriser.grad_image)
        terms = [term for component in components if (term := component.get_pixel_term(step))]
        term_inputs = terms, rasteriser, colours, step.region, step.camera, step.surface_thickness
        set_pixel_gradients(*term_inputs)
        if measure_losses:
            self.losses = measure_colour_losses(self.config.photometric, *comparison, step.seed)
            self.losses |= measure_pixel_losses(*term_inputs, step.seed)
            for component in components:
                self.losses |= component.measure_losses(step)
        for component in components:
            component.add_gradient(step)
        for component in components:
            component.weight_gradient(step)

        rasteriser.blend_splats_backward()
        for component in components:
            component.observe_splat_gradients(step)
        rasteriser.project_gaussians_backward(any(component.needs_pose_gradient for component in components))

        optimiser, focal_length = self.config.optimiser, self.views.cameras[step.view_index].fx
        update_parameters(
            rasteriser.buffers,
            self.model.attributes[MOMENTS],
            optimiser.compute_rates(context.schedule, step.index, self.views.extent, focal_length),
            step.opacity_penalty,
            int(optimiser.sparse_updates),
            rasteriser.binning_status,
            self._completed_steps,
        )
        for component in components:
            component.finish_step(step)

    def _get_render_settings(self, index: int) -> RenderSettings:
        schedule, model = self.config.schedule, self.config.model
        return RenderSettings(
            outputs="geometry" if any(component.needs_geometry(index) for component in self.components) else "colour",
            projection=model.projection,
            near=self._near_plane,
            sh_degree=min(schedule.get_max_sh_degree(index), model.sh_degree),
            plane_normals=model.plane_normals,
            min_gradient_transmittance=model.min_gradient_transmittance,
        )

    def _render_step(self) -> Step:
        index, schedule, model, views = self.step, self.config.schedule, self.config.model, self.views
        partition_index, epoch_index = select_view(tuple(map(len, self._epochs)), index, schedule.seed)
        cache_index = self._epochs[partition_index][epoch_index]
        view_index, level = views.partitions[partition_index][cache_index], schedule.get_pyramid_level(index)
        images, camera = views.load_partition(partition_index), scale_camera_to_level(views.cameras[view_index], level)
        settings = self._get_render_settings(index)
        if model.scale_filter_with_level:
            settings = replace(settings, filter_variance=settings.filter_variance / 4**level)
        self.model.rasteriser.forward(camera, settings)
        region, thickness = images.get_region(cache_index, level), model.surface_thickness / camera.fx
        rasteriser, seed = self.model.rasteriser, schedule.get_step_seed(index)
        return Step(index, view_index, camera, level, images, cache_index, region, thickness, rasteriser, seed=seed)
