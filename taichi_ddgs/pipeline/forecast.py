"""An estimate of a run's duration, from a linear model of its work and the device's measured speed.

The costs are in seconds on two Zen 3 cores. `python -m benchmarks.timeline` prints the stage times that they model.
"""

from collections.abc import Sequence

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.train.config import TrainingConfig
from taichi_ddgs.train.strategy.densification import Densification

_STEREO_SECONDS_PER_PIXEL = 3.3e-6
_STEP_SECONDS_PER_PIXEL = 2.2e-7
_STEP_SECONDS_PER_GAUSSIAN = 4.3e-7
_MESHING_SECONDS_PER_PIXEL = 1e-6
_HOST_SECONDS_PER_STEP = 1e-3
_HOST_SECONDS_PER_PIXEL = 4e-7
_MESHING_HOST_SECONDS_PER_PIXEL = 1.2e-6
_HOST_SECONDS = 8.0
_GAUSSIANS_PER_VIEW_PIXEL = 0.7
"""Roughly where densification by a gradient threshold ends: 2DGS has 323,000 Gaussians for scan24 at 800×600."""


def estimate_run_seconds(
    config: TrainingConfig, cameras: Sequence[Camera], memory_bytes: int, relative_speed: float, *, with_mesh: bool
) -> float:
    """`relative_speed` is that of `measure_relative_speed`. Posing and kernel compilation are not included."""
    schedule, pixel_count = config.schedule, sum(camera.width * camera.height for camera in cameras)
    view_pixel_count = pixel_count / len(cameras)
    gaussian_count: float = config.model.compute_budget(pixel_count, memory_bytes)
    if not config.get_section(Densification.Config).use_linear_growth:
        gaussian_count = min(gaussian_count, _GAUSSIANS_PER_VIEW_PIXEL * view_pixel_count)
    levels = np.array([schedule.get_pyramid_level(int(index)) for index in np.linspace(0, schedule.steps - 1, 100)])
    step_seconds = _STEP_SECONDS_PER_PIXEL * view_pixel_count * np.mean(0.25**levels)
    step_seconds += _STEP_SECONDS_PER_GAUSSIAN * gaussian_count
    stereo_pixel_count = min(pixel_count, len(cameras) * config.initialisation.stereo_max_pixel_count)
    kernel_seconds = schedule.steps * step_seconds + _STEREO_SECONDS_PER_PIXEL * stereo_pixel_count
    host_seconds = _HOST_SECONDS + _HOST_SECONDS_PER_STEP * schedule.steps + _HOST_SECONDS_PER_PIXEL * pixel_count
    if with_mesh:
        kernel_seconds += _MESHING_SECONDS_PER_PIXEL * pixel_count
        host_seconds += _MESHING_HOST_SECONDS_PER_PIXEL * pixel_count
    return float(kernel_seconds / relative_speed + host_seconds)


def format_duration(seconds: float) -> str:
    """Rounded to about the precision of an estimate."""
    if seconds < 90:
        return f"{max(round(seconds, -1), 10):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
