"""The switch from 3D to 2D, which defines DDGS."""

from dataclasses import dataclass
from math import log
from typing import Annotated

from msgspec import Meta

from taichi_ddgs.device.language import Array, Static, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.geometry.normalisation import project_into_image
from taichi_ddgs.images.cache import ImageRegion
from taichi_ddgs.render.layout import CENTRE, FLAT_LOG_SCALE, LOG_SCALE, MEDIAN_DEPTH, compute_median3, load_columns
from taichi_ddgs.stereo.data_types import sample_measured_points
from taichi_ddgs.train.component import Component, Step, TrainingContext
from taichi_ddgs.train.model import GaussianModel
from taichi_ddgs.train.pixel_pairs import get_image_size
from taichi_ddgs.train.schedule import Schedule
from taichi_ddgs.train.settings import Count, Fraction, NonNegative

_PLANARITY_RADIUS, _PLANARITY_TOLERANCE = 12, 1.2
"""A surface is planar if its depth's second difference, this many pixels to each side, is under this many pixel
widths. A larger radius keeps gentler curves 3D, and with them more of the margins of flat faces."""
_MIN_SWITCH_INTERVAL = 10
"""In steps. Each switch waits for the device."""


@kernel
def convert_gaussians_to_2d(buffers: Static, count: int, log_ratio: float) -> float:
    """Makes 2D, for good, each Gaussian whose middle scale is `exp(log_ratio)` times its smallest. Counts the 2D."""
    flat_count = 0.0  # see `allocate_counters`
    for i in range(count):
        log_scales = load_columns(buffers.parameters, i, LOG_SCALE, 3)
        smallest = log_scales.min()
        if smallest <= FLAT_LOG_SCALE or compute_median3(log_scales) - smallest >= log_ratio:
            flat_count += 1.0
            for k in ti.static(range(3)):
                if log_scales[k] == smallest:
                    buffers.parameters[i][LOG_SCALE + k] = FLAT_LOG_SCALE
    return flat_count


def count_2d_gaussians(model: GaussianModel) -> int:
    return int(convert_gaussians_to_2d(model.buffers, model.count, 1e9))


@kernel
def decay_min_log_scale(buffers: Static, image: Array, region: ImageRegion, level: int, focal: float, decay: float):
    """Lowers the smallest log-scale of each touched Gaussian by up to `decay`, as far as the depth around it is planar.

    `focal` is that of the full-size view, or less for a wider tolerance. Small Gaussians on a finely textured plane
    would otherwise stay 3D.
    """
    for i in range(buffers.count[None]):
        if buffers.has_gradient[i]:
            radius = _PLANARITY_RADIUS >> level
            pixel = ti.Vector([buffers.splats[i, CENTRE], buffers.splats[i, CENTRE + 1]])
            if (pixel >= radius).all() and (pixel < get_image_size(region) - radius).all():
                x, y = ti.cast(pixel, ti.i32)
                depth = image[MEDIAN_DEPTH, y, x]
                before = ti.Vector([image[MEDIAN_DEPTH, y, x - radius], image[MEDIAN_DEPTH, y - radius, x]])
                after = ti.Vector([image[MEDIAN_DEPTH, y, x + radius], image[MEDIAN_DEPTH, y + radius, x]])
                if ti.min(depth, before.min(), after.min()) > 0:
                    curvature = (depth / before + depth / after - 2) * focal / _PLANARITY_TOLERANCE
                    log_scales = load_columns(buffers.parameters, i, LOG_SCALE, 3)
                    for k in ti.static(range(3)):
                        if log_scales[k] == log_scales.min() and log_scales[k] > FLAT_LOG_SCALE:
                            buffers.parameters[i][LOG_SCALE + k] = log_scales[k] - decay * ti.exp(-curvature.norm_sqr())


class DimensionSwitch(Component):
    @dataclass(frozen=True)
    class Config:
        """Switch to 2D"""

        switch_end_fraction: Fraction = 0.0
        """Until when Gaussians may become 2D. 0 disables the switch."""
        switch_ratio: Annotated[float, Meta(gt=1, le=1e30)] = 10.0
        """A Gaussian becomes 2D once its middle scale is this many times its smallest."""
        switch_interval: Count = 100
        """Steps between two tests against `switch_ratio`."""
        min_log_scale_decay: NonNegative = 0.0
        """The total by which the smallest log-scale of a Gaussian on a planar surface is lowered before the switch
        ends."""
        short_run_log_scale_decay: NonNegative = 16.0
        """A lower bound on `min_log_scale_decay` in a very short run, in which nothing would flatten otherwise. It
        falls linearly to 0 as `steps` approaches `reference_step_count`."""

        @property
        def is_enabled(self) -> bool:
            return self.switch_end_fraction > 0

        def compute_step_decay(self, schedule: Schedule, step_index: int) -> float:
            span = self.switch_end_fraction * schedule.steps
            short_run_decay = self.short_run_log_scale_decay * (1 - schedule.steps / schedule.reference_step_count)
            return max(self.min_log_scale_decay, short_run_decay) / span if step_index < span else 0.0

        def is_switch_due(self, schedule: Schedule, step_count: int) -> bool:
            interval = schedule.scale_interval(self.switch_interval, _MIN_SWITCH_INTERVAL)
            return step_count / schedule.steps <= self.switch_end_fraction and step_count % interval == 0

    def __init__(self, config: Config, context: TrainingContext) -> None:
        super().__init__(config, context)
        self._noise_ratio, self._visible_fraction = 1.0, 1.0
        if config.min_log_scale_decay and (stereo := context.views.stereo) is not None:
            points = sample_measured_points(stereo.maps, 5000)
            visible_count = sum(project_into_image(view.camera, points)[0].sum() for view in stereo.maps)
            self._visible_fraction = max(float(visible_count) / max(len(points) * len(stereo.maps), 1), 0.1)
            self._noise_ratio = stereo.noise_ratio

    def needs_geometry(self, step_index: int) -> bool:
        return self.config.compute_step_decay(self.context.schedule, step_index) > 0

    def finish_step(self, step: Step) -> None:
        if decay := self.config.compute_step_decay(self.context.schedule, step.index):
            focal = self.context.views.cameras[step.view_index].fx / self._noise_ratio
            decay /= self._visible_fraction  # in a room, few of the steps touch any one Gaussian
            decay_min_log_scale(step.rasteriser.buffers, step.rasteriser.image, step.region, step.level, focal, decay)

    def has_event(self, step_count: int) -> bool:
        return self.config.is_switch_due(self.context.schedule, step_count)

    def apply_event(self, step_count: int) -> None:
        model = self.context.model
        convert_gaussians_to_2d(model.buffers, model.count, log(self.config.switch_ratio))
