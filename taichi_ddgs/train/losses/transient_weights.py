"""Down-weights whatever one photograph shows and the others do not, such as a passer-by.

Such a region differs from the render in its mean colour over a whole neighbourhood, unlike detail that is not yet
learnt, and stereo has matched none of it. Where every view is down-weighted alike, Adam's normalisation cancels the
weight, so the region is still learnt.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.ndimage import median_filter

from taichi_ddgs.device.buffers import upload_array
from taichi_ddgs.device.language import Array, Static, Vector, is_gpu, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.geometry.normalisation import project_into_image
from taichi_ddgs.images.cache import HEIGHT, WIDTH, ImageRegion
from taichi_ddgs.stereo.data_types import StereoMap, sample_measured_points
from taichi_ddgs.train.component import Component, Step, TrainingContext
from taichi_ddgs.train.pixel_pairs import get_image_size, load_gain, load_pixel_pair
from taichi_ddgs.train.settings import NonNegative

CELLS_PER_SIDE = 64
"""Along the image's longer side. Smaller cells follow outlines more closely, and mistake more detail for transients."""
MIN_THRESHOLD = 0.04
"""On a cell's colour error, from 0 to 1. Lower finds fainter transients, and also reflections."""
MIN_WEIGHT = 0.01
MIN_OUTLIER_COUNT = 20
"""Of the 5×5 cells around the core of a transient. Fewer find narrower ones, and also misplaced outlines."""
_STATIC_GRID_SIZE, _MIN_MEASURED_FRACTION = 48, 0.3
"""A cell is static if stereo matched this fraction of it. Lower protects weaker texture, and transients' outlines."""
_SURFACE_SAMPLE_COUNT = 200_000
_SAMPLES_PER_SIDE = 4
# The planes of `work`, after the sum of the errors.
_ERROR, _IS_CORE = range(2)


@ti.func
def _get_cell_index(grid: Vector, column: int, row: int, plane: int) -> int:
    """Clamped to the grid."""
    return 1 + (plane * grid.y + ti.math.clamp(row, 0, grid.y - 1)) * grid.x + ti.math.clamp(column, 0, grid.x - 1)


@ti.func
def _sum_neighbourhood(work: Static, grid: Vector, column: int, row: int, plane: int, threshold: float) -> int:
    """How many of the 5×5 cells around (column, row) exceed `threshold`."""
    count = 0
    for index in range(25):
        value = work[_get_cell_index(grid, column + index % 5 - 2, row + index // 5 - 2, plane)]
        count += ti.select(value > threshold, 1, 0)
    return count


@kernel
def downweight_transients(
    image: Array,
    colours: Array,
    region: ImageRegion,
    gains: Array,
    view_index: int,
    relative_threshold: float,
    is_static: Array,
    work: Array,
    gradient: Array,
):
    """Scales `gradient` by `MIN_WEIGHT` within two cells of the core of a transient.

    `is_static` is (view, row, column) over the whole image, and not 0 where the gradient is kept regardless.
    """
    cell_size = ti.max(get_image_size(region).max() // CELLS_PER_SIDE, 2)
    grid = (get_image_size(region) + cell_size - 1) // cell_size
    for row, column in ti.ndrange(grid.y, grid.x):
        total = ti.Vector([0.0, 0.0, 0.0])
        for index in range(_SAMPLES_PER_SIDE**2):
            offset = ti.Vector([index % _SAMPLES_PER_SIDE, index // _SAMPLES_PER_SIDE]) * cell_size // _SAMPLES_PER_SIDE
            x, y = ti.min(ti.Vector([column, row]) * cell_size + offset, get_image_size(region) - 1)
            for c in ti.static(range(3)):
                rendered, target, _ = load_pixel_pair(image, colours, region, load_gain(gains, view_index, c), c, x, y)
                total[c] += rendered - target
        work[_get_cell_index(grid, column, row, _ERROR)] = ti.abs(total).sum() / (3 * _SAMPLES_PER_SIDE**2)
        work[0] = 0.0
    ti.loop_config(serialize=ti.static(not is_gpu()))  # a fixed order of summation
    for row in range(grid.y):
        root_sum = 0.0  # a mean of roots is less affected by the transients themselves
        for column in range(grid.x):
            root_sum += ti.sqrt(work[_get_cell_index(grid, column, row, _ERROR)])
        work[0] += root_sum / (grid.x * grid.y)
    for row, column in ti.ndrange(grid.y, grid.x):
        threshold = ti.max(relative_threshold * work[0] ** 2, MIN_THRESHOLD)
        outlier_count = _sum_neighbourhood(work, grid, column, row, _ERROR, threshold)
        work[_get_cell_index(grid, column, row, _IS_CORE)] = ti.select(outlier_count >= MIN_OUTLIER_COUNT, 1.0, 0.0)
    for row, column in ti.ndrange(grid.y, grid.x):
        is_transient = _sum_neighbourhood(work, grid, column, row, _IS_CORE, 0.5) > 0
        static_cell = (2 * ti.Vector([column, row]) + 1) * is_static.shape[1] // (2 * grid)
        is_transient = is_transient and is_static[view_index, static_cell.y, static_cell.x] == 0
        for channel in range(ti.select(is_transient, gradient.shape[0], 0)):
            for y in range(row * cell_size, ti.min((row + 1) * cell_size, region[HEIGHT])):
                for x in range(column * cell_size, ti.min((column + 1) * cell_size, region[WIDTH])):
                    gradient[channel, y, x] = MIN_WEIGHT * gradient[channel, y, x]


def find_static_cells(maps: Sequence[StereoMap]) -> np.ndarray:
    """(view, row, column): where no transient can be recognised, as stereo matched the cell, or it hides no surface."""
    points, grids = sample_measured_points(maps, _SURFACE_SAMPLE_COUNT), []
    for view in maps:
        is_in_image, pixels, _ = project_into_image(view.camera, points)
        columns, rows = (pixels[is_in_image] * _STATIC_GRID_SIZE / view.depth.shape[::-1]).astype(int).T
        has_surface = np.zeros((_STATIC_GRID_SIZE,) * 2, bool)
        has_surface[rows, columns] = True
        fractions = Image.fromarray(view.is_measured.astype(np.float32)).resize(has_surface.shape, Image.Resampling.BOX)
        grids.append((np.array(fractions) > _MIN_MEASURED_FRACTION) | ~median_filter(has_surface, 3))
    return np.array(grids)


class TransientWeights(Component):
    needs_stereo = True

    @dataclass(frozen=True)
    class Config:
        """Transient weights"""

        transient_threshold: NonNegative = 0.0
        """A region whose mean colour error is this many times the photograph's typical one is down-weighted, as a
        passer-by. 0 disables it."""

        @property
        def is_enabled(self) -> bool:
            return self.transient_threshold > 0

    def __init__(self, config: Config, context: TrainingContext) -> None:
        super().__init__(config, context)
        assert context.views.stereo is not None
        self._is_static = upload_array(find_static_cells(context.views.stereo.maps).astype(np.int32))

    def weight_gradient(self, step: Step) -> None:
        context, rasteriser = self.context, step.rasteriser
        comparison = rasteriser.image, step.images.colours, step.region, context.gains, step.view_index
        downweight_transients(
            *comparison, self.config.transient_threshold, self._is_static, context.work, rasteriser.grad_image
        )
