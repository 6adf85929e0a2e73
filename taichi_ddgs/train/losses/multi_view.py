"""A Huber loss on the distance from the rendered depth to the depth at which neighbouring photographs match best."""

from dataclasses import dataclass

from taichi_ddgs.device.language import Array, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.rng import sample_uniform
from taichi_ddgs.images.cache import IGNORED, ImageRegion, get_intrinsics, load_pixel_clamped, unpack_bytes
from taichi_ddgs.render.layout import MEDIAN_DEPTH
from taichi_ddgs.stereo.patch import create_patch, fit_patch_to_depth, load_reference_patch, solve_inverse_depth_step
from taichi_ddgs.train.component import Component, Step
from taichi_ddgs.train.losses.pixel_losses import SHARED_DEPTH_CHANNELS, distribute_depth_gradient
from taichi_ddgs.train.pixel_pairs import get_image_size
from taichi_ddgs.train.settings import Fraction, NonNegative

SAMPLE_SPACING = 6
"""In pixels of the full-size photograph: one is sampled in each square of this side. Closer is slower and less
noisy.
"""
HUBER_DELTA = 0.5
"""In pixel widths. The loss is quadratic within this distance, and halved for a match that is this uncertain."""


@kernel
def add_multi_view_gradient(
    image: Array,
    colours: Array,
    greys: Array,
    view_pairs: Array,
    full_region: ImageRegion,
    cache_index: int,
    level: int,
    seed: int,
    weight: float,
    thickness: float,
    gradient: Array,
):
    """`image` is drawn at `level`. Patches are matched at full size."""
    for row, column in ti.ndrange(
        get_image_size(full_region).y // SAMPLE_SPACING, get_image_size(full_region).x // SAMPLE_SPACING
    ):
        size, intrinsics = get_image_size(full_region), get_intrinsics(view_pairs, cache_index, 0)
        jitter = sample_uniform(seed, row * size.x + column, 2)
        x, y = ti.Vector([column, row]) * SAMPLE_SPACING + ti.cast(jitter * SAMPLE_SPACING, ti.i32)
        u, v = x >> level, y >> level
        patch, depth = create_patch(), 0.0
        if u < size.x >> level and v < size.y >> level:
            depth = image[MEDIAN_DEPTH, v, u]
        if depth > 0 and unpack_bytes(load_pixel_clamped(colours, full_region, x, y))[3] != IGNORED:
            plane = fit_patch_to_depth(patch, image, level, 1.0, full_region, intrinsics, ti.Vector([x, y]))
            if load_reference_patch(patch, greys, full_region, x, y) > 0:
                step, inverse_variance = solve_inverse_depth_step(patch, greys, view_pairs, cache_index, 0, x, y, plane)
                delta = HUBER_DELTA / (depth * intrinsics[0])  # as a change in inverse depth
                certainty = inverse_variance * delta**2
                slope = ti.math.clamp(step / delta, -1, 1) * certainty / (1 + certainty)
                sample_weight = weight * SAMPLE_SPACING**2 / (size.x * size.y)
                values = distribute_depth_gradient(
                    image, u, v, sample_weight * slope * intrinsics[0] / depth, thickness
                )
                for k, channel in ti.static(enumerate(SHARED_DEPTH_CHANNELS)):
                    gradient[channel, v, u] += values[k]


class MultiViewLoss(Component):
    @dataclass(frozen=True)
    class Config:
        """Multi-view loss"""

        match_weight: NonNegative = 0.0
        """The weight of the loss on the distance from the rendered depth to the best multi-view match. 0 disables
        it."""
        match_start_fraction: Fraction = 0.0
        """When the multi-view loss starts."""

        @property
        def is_enabled(self) -> bool:
            return self.match_weight > 0

    def needs_geometry(self, step_index: int) -> bool:
        return self.context.schedule.has_reached(self.config.match_start_fraction, step_index)

    def add_gradient(self, step: Step) -> None:
        if self.needs_geometry(step.index):
            images = step.images
            add_multi_view_gradient(
                step.rasteriser.image,
                images.colours,
                images.greys,
                images.view_pairs,
                images.get_region(step.cache_index, 0),
                step.cache_index,
                step.level,
                step.seed,
                self.config.match_weight,
                step.surface_thickness,
                step.rasteriser.grad_image,
            )
