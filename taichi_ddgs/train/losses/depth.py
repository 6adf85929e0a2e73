"""A robust loss on the distance from the rendered depth to stereo's.

Where the photographs are plain, any depth reproduces them, and the other losses would smooth the surface into a sheet.
"""

from dataclasses import dataclass

import numpy as np

from taichi_ddgs.device.buffers import upload_array
from taichi_ddgs.device.language import Array, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.images.cache import HEIGHT, UNKNOWN, WIDTH, ImageRegion, load_pixel
from taichi_ddgs.render.layout import MEDIAN_DEPTH
from taichi_ddgs.stereo.data_types import StereoMap
from taichi_ddgs.train.component import Component, Step, TrainingContext
from taichi_ddgs.train.losses.pixel_losses import SHARED_DEPTH_CHANNELS, distribute_depth_gradient
from taichi_ddgs.train.settings import NonNegative


@kernel
def add_depth_gradient(
    image: Array,
    region: ImageRegion,
    depths: Array,
    depth_region: ImageRegion,
    level_scale: float,
    tolerance: float,
    weight: float,
    thickness: float,
    gradient: Array,
):
    """Of the mean over pixels of `weight` × √(1 + r²), where r is the relative depth error over `tolerance`.

    `level_scale` is the size of `depth_region` over that of `region`. Each pixel of the smaller one is a sample.
    """
    stride, depth_stride = ti.max(int(1 / level_scale), 1), ti.max(int(level_scale), 1)
    for row, column in ti.ndrange(
        ti.min(region[HEIGHT], depth_region[HEIGHT]), ti.min(region[WIDTH], depth_region[WIDTH])
    ):
        # The centre of a block of pixels lies between these two on its diagonal.
        x, y = ti.Vector([column, row]) * stride + (stride - 1) // 2
        u, v = ti.Vector([column, row]) * depth_stride + (depth_stride - 1) // 2
        shift, depth_shift = 1 - stride % 2, 1 - depth_stride % 2
        rendered = ti.Vector([image[MEDIAN_DEPTH, y + k * shift, x + k * shift] for k in ti.static(range(2))])
        targets = ti.Vector(
            [load_pixel(depths, depth_region, u + k * depth_shift, v + k * depth_shift) for k in ti.static(range(2))]
        )
        if ti.min(rendered, targets).min() > 0:
            residual = (rendered.sum() / targets.sum() - 1) / tolerance
            sample_weight = weight * stride**2 / (region[WIDTH] * region[HEIGHT])
            slope = sample_weight * residual * ti.rsqrt(1 + residual**2) / (targets.sum() * tolerance)
            for index in range(2):
                offset = index * shift
                values = distribute_depth_gradient(image, x + offset, y + offset, slope, thickness)
                for k, channel in ti.static(enumerate(SHARED_DEPTH_CHANNELS)):
                    gradient[channel, y + offset, x + offset] = gradient[channel, y + offset, x + offset] + values[k]


def _select_targets(view: StereoMap, has_sensor_depth: bool) -> np.ndarray:
    """A mask already keeps its subject from becoming a sheet, so there stereo would only add its own errors."""
    return view.remove_depth_edges() * (has_sensor_depth | (view.colours[..., 3] == UNKNOWN))


class DepthLoss(Component):
    needs_stereo = True

    @dataclass(frozen=True)
    class Config:
        """Depth loss"""

        depth_weight: NonNegative = 0.0
        """The weight of the loss on the distance from the rendered depth to stereo's, in units of twice stereo's
        tolerance. 0 disables it."""

        @property
        def is_enabled(self) -> bool:
            return self.depth_weight > 0

    def __init__(self, config: Config, context: TrainingContext) -> None:
        super().__init__(config, context)
        assert context.views.stereo is not None
        self._stereo = context.views.stereo
        sizes = np.array([view.depth.shape[::-1] for view in self._stereo.maps])
        self._regions = np.c_[sizes.prod(axis=1).cumsum() - sizes.prod(axis=1), sizes].tolist()
        self._depths = upload_array(
            np.concatenate(
                [_select_targets(view, self._stereo.has_sensor_depth) for view in self._stereo.maps], axis=None
            )
        )

    def needs_geometry(self, step_index: int) -> bool:
        return True

    def add_gradient(self, step: Step) -> None:
        focal_length = self._stereo.maps[step.view_index].camera.fx
        add_depth_gradient(
            step.rasteriser.image,
            step.region,
            self._depths,
            self._regions[step.view_index],
            focal_length / step.camera.fx,
            2 * self._stereo.tolerance / focal_length,
            self.config.depth_weight,
            step.surface_thickness,
            step.rasteriser.grad_image,
        )
