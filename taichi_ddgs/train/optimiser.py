"""Adam on the Gaussians' parameters."""

from dataclasses import dataclass
from typing import Any, Literal

from taichi_ddgs.device.language import Array, Static, Vector, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.render.layout import (
    FLAT_LOG_SCALE,
    GRADIENT_WIDTH,
    LOG_SCALE,
    MEAN,
    OPACITY,
    OPACITY_LOGIT,
    ROTATION,
    SH,
    Z,
    compute_median3,
    load_columns,
    slice_vector,
)
from taichi_ddgs.render.project import load_gradient
from taichi_ddgs.render.tiles import REQUIRED_CAPACITY
from taichi_ddgs.train.schedule import Schedule
from taichi_ddgs.train.settings import NonNegative, RateRange

BETA1, BETA2 = 0.9, 0.999
MOMENTS = "adam_moments"
"""The attribute that holds the first and second moment of parameter k, in columns 2k and 2k + 1."""

# The learning rates, with the bias correction. A position's is POSITION_LR + LR_PER_DEPTH × depth, or LR_PER_SCALE ×
# the middle scale if that is more.
POSITION_LR, LR_PER_DEPTH, LR_PER_SCALE, SCALE_LR, ROTATION_LR, OPACITY_LR, SH_DC_LR, SH_REST_LR, _RATE_COUNT = range(9)
_Rates: Any = ti.types.vector(_RATE_COUNT, ti.f32)
_LOG_SCALE_RANGE = (-14.0, 2.0)
"""In the normalised frame: from far below a pixel to several times the distance of the cameras."""
_OPACITY_LOGIT_RANGE = (-12.0, 8.0)
"""Beyond these, the sigmoid's gradient is too small for a Gaussian to return."""
_GROUP_WIDTH = 16
"""Parameters are loaded and updated this many at a time: more overlap their loads, and fewer need fewer registers."""


@dataclass(frozen=True)
class OptimiserConfig:
    """Optimiser"""

    position_lr_range: RateRange = (1.6e-4, 1.6e-6)
    """The first and last learning rate of positions. It decays exponentially between them."""
    position_lr_unit: Literal["extent", "pixel"] = "extent"
    """The unit of `position_lr_range`: `extent` of the cameras, or the `pixel` width at the Gaussian's depth."""
    min_position_lr_per_scale: NonNegative = 0.0
    """The minimum learning rate of a position, as a fraction of the Gaussian's middle scale: large ones have further to
    move."""
    scale_lr: NonNegative = 5e-3
    """The learning rate of log-scales."""
    rotation_lr: NonNegative = 1e-3
    """The learning rate of rotation quaternions."""
    opacity_lr: NonNegative = 0.05
    """The learning rate of opacity logits."""
    sh_dc_lr: NonNegative = 2.5e-3
    """The learning rate of the constant term of the spherical harmonics."""
    sh_rest_lr: NonNegative = 1.25e-4
    """The learning rate of the higher spherical harmonics."""
    final_lr_ratio: NonNegative = 1.0
    """The factor by which the learning rates other than `position_lr_range` have decayed at the last step."""
    sparse_updates: bool = True
    """Update only the Gaussians that have a gradient in the step. This is faster than dense Adam, but rarely visible
    ones learn more slowly."""

    def compute_rates(self, schedule: Schedule, step_index: int, extent: float, focal_length: float) -> list[float]:
        factor = compute_bias_correction(step_index) * schedule.lr_scale
        position = factor * schedule.interpolate_rate(self.position_lr_range, step_index)
        positions = (position * extent, 0.0) if self.position_lr_unit == "extent" else (0.0, position / focal_length)
        factor *= self.final_lr_ratio ** ((step_index / schedule.steps) ** 2)
        others = self.scale_lr, self.rotation_lr, self.opacity_lr, self.sh_dc_lr, self.sh_rest_lr
        return [*positions, *(factor * rate for rate in (self.min_position_lr_per_scale, *others))]


def compute_bias_correction(step_index: int) -> float:
    return float((1 - BETA2 ** (step_index + 1)) ** 0.5 / (1 - BETA1 ** (step_index + 1)))


def _get_rate_index(parameter: int) -> int:
    starts = {MEAN: POSITION_LR, LOG_SCALE: SCALE_LR, ROTATION: ROTATION_LR, OPACITY_LOGIT: OPACITY_LR}
    starts |= {SH: SH_DC_LR, SH + 3: SH_REST_LR}
    return starts[max(start for start in starts if start <= parameter)]


@kernel
def update_parameters(
    buffers: Static,
    moments: Static,
    rates: _Rates,
    opacity_penalty: float,
    is_sparse: int,
    status: Array,
    completed_steps: Array,
):
    """Takes one step, and zeroes the gradients. After an overflow of the intersections, the step is not counted."""
    for _ in range(1):
        completed_steps[0] = completed_steps[0] + ti.select(status[REQUIRED_CAPACITY] == 0, 1, 0)
    for i in range(buffers.count[None]):
        if buffers.has_gradient[i] != 0 or (is_sparse == 0 and status[REQUIRED_CAPACITY] == 0):
            gradient, depth = load_gradient(buffers, i), 0.0
            if buffers.has_gradient[i]:
                buffers.gradients[i] = ti.Vector.zero(ti.f32, GRADIENT_WIDTH)
                opacity, depth = buffers.splats[i, OPACITY], ti.abs(buffers.splats[i, Z])
                gradient[OPACITY_LOGIT] += opacity_penalty * opacity * (1 - opacity)
            if ti.abs(slice_vector(gradient, 0, GRADIENT_WIDTH)).sum() < 1e15:  # false for NaN too
                scale, own_rates = ti.exp(compute_median3(load_columns(buffers.parameters, i, LOG_SCALE, 3))), rates
                own_rates[POSITION_LR] = ti.max(
                    rates[POSITION_LR] + rates[LR_PER_DEPTH] * depth, rates[LR_PER_SCALE] * scale
                )
                for first in ti.static(range(0, buffers.parameter_count, _GROUP_WIDTH)):
                    _update_group(buffers, moments, i, gradient, own_rates, first)


@ti.func
def _update_group(buffers: Static, moments: Static, i: int, gradient: Vector, rates: Vector, first: Static):
    count = ti.static(min(_GROUP_WIDTH, buffers.parameter_count - first))
    values, state = load_columns(buffers.parameters, i, first, count), load_columns(moments, i, 2 * first, 2 * count)
    for k in ti.static(range(count)):
        column = ti.static(first + k)
        # The tiny terms keep the moments from becoming denormal, which is slow.
        mean = BETA1 * state[2 * k] + (1 - BETA1) * gradient[column] + 1e-30
        mean_square = BETA2 * state[2 * k + 1] + (1 - BETA2) * gradient[column] ** 2 + 1e-33
        value = values[k] - rates[ti.static(_get_rate_index(column))] * mean * ti.rsqrt(mean_square)
        if ti.static(LOG_SCALE <= column < ROTATION):
            value = ti.select(values[k] > FLAT_LOG_SCALE, ti.math.clamp(value, *_LOG_SCALE_RANGE), values[k])
        if ti.static(column == OPACITY_LOGIT):
            value = ti.math.clamp(value, *_OPACITY_LOGIT_RANGE)
        values[k], state[2 * k], state[2 * k + 1] = value, mean, mean_square
    for k in ti.static(range(count)):
        buffers.parameters[i][first + k] = values[k]
    for k in ti.static(range(2 * count)):
        moments[i][2 * first + k] = state[k]
