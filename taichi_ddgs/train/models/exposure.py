"""A gain for each channel of each photograph, fitted by least squares."""

from dataclasses import dataclass

import numpy as np

from taichi_ddgs.device.language import Array, is_gpu, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.images.cache import ImageRegion
from taichi_ddgs.render.tiles import REQUIRED_CAPACITY
from taichi_ddgs.train.component import Component, Step
from taichi_ddgs.train.pixel_pairs import (
    SAMPLE_COUNT,
    SAMPLES_PER_THREAD,
    VIGNETTING,
    load_gain,
    load_pixel_pair,
    sample_pixel,
)

_UPDATE_RATE = 0.5
"""The fraction of the way to its least-squares value that a log-gain moves in a step. Less averages out more noise."""


@kernel
def update_gains(
    image: Array,
    colours: Array,
    region: ImageRegion,
    gains: Array,
    view_index: int,
    seed: int,
    status: Array,
    sums: Array,
):
    """`sums` is work space for each channel's Σ rendered·target and Σ rendered²."""
    for k in range(6):
        sums[k] = 0.0
    ti.loop_config(serialize=ti.static(not is_gpu()))  # a fixed order of summation
    for thread in range(SAMPLE_COUNT // SAMPLES_PER_THREAD):
        own_sums = ti.Vector.zero(ti.f32, 6)
        for sample_index in range(thread * SAMPLES_PER_THREAD, (thread + 1) * SAMPLES_PER_THREAD):
            x, y = sample_pixel(region, seed, sample_index)
            for c in ti.static(range(3)):
                rendered, target, slope = load_pixel_pair(
                    image, colours, region, load_gain(gains, view_index, c), c, x, y
                )
                # Clipped pixels and outliers say nothing of the exposure.
                if slope > 0 and target < 0.98 and ti.abs(rendered - target) < 0.05 + 0.3 * target:
                    own_sums[c] += rendered * target
                    own_sums[3 + c] += rendered * rendered
        for k in ti.static(range(6)):
            sums[k] += own_sums[k]
    for c in range(3):
        if status[REQUIRED_CAPACITY] == 0:
            gains[view_index, c] = gains[view_index, c] * ((sums[c] + 1) / (sums[3 + c] + 1)) ** _UPDATE_RATE
            mean_log_gain = 0.0  # it is kept at 0, so that the scene has the photographs' mean exposure
            for other in range(gains.shape[0]):
                mean_log_gain += ti.log(gains[other, c]) / gains.shape[0]
            for other in range(gains.shape[0]):
                gains[other, c] = gains[other, c] * ti.exp(-mean_log_gain)


class ExposureModel(Component):
    @dataclass(frozen=True)
    class Config:
        """Exposure"""

        exposure: bool = False
        """Fit a gain to each colour channel of each training photograph, throughout training."""

        @property
        def is_enabled(self) -> bool:
            return self.exposure

    def fit_appearance(self, step: Step) -> None:
        comparison = step.rasteriser.image, step.images.colours, step.region, self.context.gains, step.view_index
        update_gains(*comparison, step.seed, step.rasteriser.binning_status, self.context.work)

    def get_state(self) -> dict[str, np.ndarray]:
        return {"exposure_gains": self.context.gains.to_numpy()[:, :VIGNETTING]}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        gains = self.context.gains.to_numpy()
        gains[:, :VIGNETTING] = state["exposure_gains"]
        self.context.gains.from_numpy(gains)
