"""Down-weights specular highlights. To reproduce one, the surface would sink to the depth of the lamp's reflection."""

from dataclasses import dataclass

from taichi_ddgs.device.language import Array, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.images.cache import HEIGHT, WIDTH, ImageRegion
from taichi_ddgs.images.highlights import (
    CONTRAST,
    SPARE,
    get_cell_index,
    get_cell_size,
    get_grid_size,
    measure_spot_contrast,
)
from taichi_ddgs.train.component import Component, Step
from taichi_ddgs.train.pixel_pairs import load_gain, load_pixel_pair
from taichi_ddgs.train.settings import Fraction

_RING_RADIUS = 4
"""In cells of `images.highlights`. A highlight is a spot within a ring of this radius, and its glow fills the ring."""
HALF_WEIGHT_CONTRAST = 0.05
"""A spot that exceeds both its ring and the render by this much has half weight."""
_STRENGTH = SPARE


@kernel
def downweight_highlights(
    image: Array, colours: Array, region: ImageRegion, gains: Array, view_index: int, work: Array, gradient: Array
):
    """Scales `gradient` down around white spots of the photograph that the render lacks."""
    measure_spot_contrast(colours, region, _RING_RADIUS, work)
    for row, column in ti.ndrange(get_grid_size(region).y, get_grid_size(region).x):
        contrast, cell_size = work[get_cell_index(region, column, row, CONTRAST)], get_cell_size(region)
        if contrast > 0:
            mean_residual = 0.0
            for y in range(row * cell_size, ti.min((row + 1) * cell_size, region[HEIGHT])):
                for x in range(column * cell_size, ti.min((column + 1) * cell_size, region[WIDTH])):
                    for c in ti.static(range(3)):
                        rendered, target, _ = load_pixel_pair(
                            image, colours, region, load_gain(gains, view_index, c), c, x, y
                        )
                        mean_residual += (target - rendered) / (3 * cell_size**2)
            if mean_residual > HALF_WEIGHT_CONTRAST / 6:  # below this, the weight is over 0.999
                for dy, dx in ti.ndrange((-_RING_RADIUS, _RING_RADIUS + 1), (-_RING_RADIUS, _RING_RADIUS + 1)):
                    if dx * dx + dy * dy < (_RING_RADIUS - 0.5) ** 2:
                        index = get_cell_index(region, column + dx, row + dy, _STRENGTH)
                        ti.atomic_max(work[index], ti.min(contrast, mean_residual))
    for row, column in ti.ndrange(get_grid_size(region).y, get_grid_size(region).x):
        strength, cell_size = work[get_cell_index(region, column, row, _STRENGTH)], get_cell_size(region)
        weight = 1 / (1 + (strength / HALF_WEIGHT_CONTRAST) ** 4)
        for channel in range(ti.select(weight < 0.999, gradient.shape[0], 0)):
            for y in range(row * cell_size, ti.min((row + 1) * cell_size, region[HEIGHT])):
                for x in range(column * cell_size, ti.min((column + 1) * cell_size, region[WIDTH])):
                    gradient[channel, y, x] = weight * gradient[channel, y, x]


class HighlightWeights(Component):
    @dataclass(frozen=True)
    class Config:
        """Highlight weights"""

        highlight_mask_end_fraction: Fraction = 0.0
        """Until when gradients at specular highlights are down-weighted, so that the geometry converges first. 0
        disables it."""

        @property
        def is_enabled(self) -> bool:
            return self.highlight_mask_end_fraction > 0

    def weight_gradient(self, step: Step) -> None:
        context, rasteriser = self.context, step.rasteriser
        if not context.schedule.has_reached(self.config.highlight_mask_end_fraction, step.index):
            comparison = rasteriser.image, step.images.colours, step.region, context.gains, step.view_index
            downweight_highlights(*comparison, context.work, rasteriser.grad_image)
