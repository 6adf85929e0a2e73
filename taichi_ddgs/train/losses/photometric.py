"""The gradient of the colour losses: L1, SSIM, and L1 of the error's first differences and Laplacian.

Both images count as zero beyond their edges. In the GPU kernels here, a workgroup takes one channel of one tile.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from taichi_ddgs.device.language import Array, OutputArray, Vector, is_gpu, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.workgroup import WorkgroupArray, barrier, count_lane_items
from taichi_ddgs.images.cache import ImageRegion
from taichi_ddgs.render.layout import RGB
from taichi_ddgs.train.losses.loss_tiles import (
    END_COLUMN,
    FIRST_COLUMN,
    ROW_COUNT,
    count_tiles,
    get_thread_range,
    get_thread_row,
    get_tile_origin,
    get_tile_shape,
)
from taichi_ddgs.train.losses.photometric_cpu import differentiate_colour_losses
from taichi_ddgs.train.losses.photometric_terms import (
    C1,
    C2,
    HALO,
    SSIM_WEIGHT,
    WINDOW,
    Weights,
    apply_window,
    compute_local_gradient,
    compute_moments,
    differentiate_ssim,
)
from taichi_ddgs.train.pixel_pairs import SAMPLE_COUNT, get_image_size, load_gain, load_pixel_pair, sample_pixel
from taichi_ddgs.train.settings import Fraction, NonNegative

_LOCAL_PLANE = 3
"""Each channel has four planes in `work`: SSIM's derivatives by three moments, and then the other terms' gradient."""


@dataclass(frozen=True)
class PhotometricConfig:
    """Photometric loss"""

    ssim_weight: Fraction = 0.2
    """The weight of 1 − SSIM. L1 is weighted by 1 minus this."""
    image_gradient_weight: NonNegative = 0.0
    """The weight of the L1 of the error's forward differences."""
    laplacian_weight: NonNegative = 0.0
    """The weight of the L1 of the error's five-point Laplacian."""


def set_colour_gradient(
    config: PhotometricConfig,
    image: Any,
    colours: Any,
    region: Any,
    gains: Any,
    view_index: int,
    work: Any,
    gradient: Any,
) -> None:
    """Sets the colour channels of `gradient`."""
    weights = config.ssim_weight, config.image_gradient_weight, config.laplacian_weight
    if is_gpu():
        _differentiate_windows(image, colours, region, gains, view_index, weights, work)
        _gather_window_gradients(image, colours, region, gains, view_index, work, gradient)
    else:
        differentiate_colour_losses(image, colours, region, gains, view_index, weights, gradient)


def measure_colour_losses(
    config: PhotometricConfig, image: Any, colours: Any, region: Any, gains: Any, view_index: int, seed: int
) -> dict[str, float]:
    """The weighted value of each enabled term, estimated from `SAMPLE_COUNT` windows. It waits for the device."""
    samples = np.empty((SAMPLE_COUNT, 4), np.float32)
    _sample_colour_losses(image, colours, region, gains, view_index, seed, samples)
    weights = {
        "l1": 1 - config.ssim_weight,
        "ssim": config.ssim_weight,
        "image_gradient": config.image_gradient_weight,
        "laplacian": config.laplacian_weight,
    }
    means = dict(zip(weights, samples.mean(axis=0), strict=True))
    return {name: weight * float(means[name]) for name, weight in weights.items() if weight}


@kernel
def _sample_colour_losses(
    image: Array, colours: Array, region: ImageRegion, gains: Array, view_index: int, seed: int, samples: OutputArray
):
    """Each row gets the L1, 1 − SSIM, difference and Laplacian losses of one channel of one random pixel."""
    for sample_index in range(samples.shape[0]):
        centre, channel = sample_pixel(region, seed, sample_index), sample_index % 3
        moments, errors, window = ti.Vector.zero(ti.f32, 4), ti.Matrix.zero(ti.f32, 3, 3), ti.Vector(WINDOW)
        for dy in range(-HALO, HALO + 1):
            for dx in range(-HALO, HALO + 1):
                pixel = centre + ti.Vector([dx, dy])
                if (pixel >= 0).all() and (pixel < get_image_size(region)).all():
                    gain = load_gain(gains, view_index, channel)
                    a, b, _ = load_pixel_pair(image, colours, region, gain, channel, pixel.x, pixel.y)
                    moments += window[dy + HALO] * window[dx + HALO] * compute_moments(a, b)
                    if ti.max(ti.abs(dx), ti.abs(dy)) <= 1:
                        errors[dy + 1, dx + 1] = a - b
        product, power, error = moments[0] * moments[1], moments[:2].norm_sqr(), errors[1, 1]
        ssim = (2 * product + C1) * (2 * (moments[3] - product) + C2) / ((power + C1) * (moments[2] - power + C2))
        samples[sample_index, 0], samples[sample_index, 1] = ti.abs(error), 1 - ssim
        samples[sample_index, 2] = ti.abs(errors[1, 2] - error) + ti.abs(errors[2, 1] - error)
        samples[sample_index, 3] = ti.abs(errors[0, 1] + errors[1, 0] + errors[1, 2] + errors[2, 1] - 4 * error)


@ti.func
def _locate_thread(thread: int, size: Vector) -> Any:
    """Its lane, its colour channel and its tile's origin."""
    lane_count = ti.static(get_tile_shape(HALO)[3])
    return thread % lane_count, thread // lane_count % 3, get_tile_origin(thread // (3 * lane_count), size, HALO)


@ti.func
def _get_work_index(size: Vector, channel: int, plane: int, pixel: Vector) -> int:
    return ((4 * channel + plane) * size.y + pixel.y) * size.x + pixel.x


@kernel
def _differentiate_windows(
    image: Array,
    colours: Array,
    region: ImageRegion,
    gains: Array,
    view_index: int,
    weights: Weights,
    work: Array,
):
    """Writes SSIM's derivatives by each window's moments, and the gradient of the other terms, to `work`."""
    stride, row_count, cell_count, lane_count = ti.static(get_tile_shape(HALO))
    inner_count, inner_offset = ti.static(stride * row_count, stride * HALO + HALO)
    ti.loop_config(block_dim=lane_count)
    for thread in range(count_tiles(get_image_size(region), HALO) * 3 * lane_count):
        size = get_image_size(region)
        lane, channel, origin = _locate_thread(thread, size)
        errors = WorkgroupArray(cell_count + 2 * HALO)  # the rendered values, until the moments are computed
        target = WorkgroupArray(cell_count + 2 * HALO)
        row_moments = WorkgroupArray(4 * cell_count)
        results = WorkgroupArray(4 * inner_count)
        gain = load_gain(gains, view_index, channel)
        for iteration in range(count_lane_items(cell_count + 2 * HALO, lane, lane_count)):
            errors[lane + iteration * lane_count], target[lane + iteration * lane_count] = 0.0, 0.0
        barrier()
        cells = get_thread_range(lane, origin, size, HALO, 0, 0)
        for iteration in range(cells[ROW_COUNT]):
            row = get_thread_row(cells, iteration)
            for column in range(cells[FIRST_COLUMN], cells[END_COLUMN]):
                cell, x, y = row * stride + column, origin.x + column, origin.y + row
                errors[cell], target[cell], _ = load_pixel_pair(image, colours, region, gain, channel, x, y)
        barrier()
        for iteration in range(count_lane_items(cell_count, lane, lane_count)):
            cell = lane + iteration * lane_count
            moments = ti.Vector([0.0, 0.0, 0.0, 0.0])
            for k in ti.static(range(len(WINDOW))):
                a, b = errors[cell + k], target[cell + k]
                moments += WINDOW[k] * compute_moments(a, b)
            for k in ti.static(range(4)):
                row_moments[k * cell_count + cell] = moments[k]
        barrier()
        for iteration in range(count_lane_items(cell_count, lane, lane_count)):
            cell = lane + iteration * lane_count
            errors[cell] = errors[cell] - target[cell]
        barrier()
        for iteration in range(count_lane_items(inner_count, lane, lane_count)):
            cell = lane + iteration * lane_count
            moments = [apply_window(row_moments, k * cell_count + cell, stride) for k in ti.static(range(4))]
            derivatives = differentiate_ssim(moments, weights[SSIM_WEIGHT])
            for k in ti.static(range(3)):
                results[k * inner_count + cell] = derivatives[k]
            rows = ti.Vector([inner_offset + dy * stride for dy in ti.static(range(-2, 3))])
            results[_LOCAL_PLANE * inner_count + cell] = compute_local_gradient(errors, rows, cell, 1, weights)
        barrier()
        cells = get_thread_range(lane, origin, size, HALO, HALO, 0)
        for iteration in range(cells[ROW_COUNT]):
            row = get_thread_row(cells, iteration)
            for column in range(cells[FIRST_COLUMN], cells[END_COLUMN]):
                for k in ti.static(range(4)):
                    index = _get_work_index(size, channel, k, origin + ti.Vector([column, row]))
                    work[index] = results[k * inner_count + row * stride + column - inner_offset]
        barrier()


@kernel
def _gather_window_gradients(
    image: Array, colours: Array, region: ImageRegion, gains: Array, view_index: int, work: Array, gradient: Array
):
    """Applies the transpose of SSIM's window, which is the window."""
    stride, row_count, cell_count, lane_count = ti.static(get_tile_shape(HALO))
    inner_count, inner_offset = ti.static(stride * row_count, stride * HALO + HALO)
    ti.loop_config(block_dim=lane_count)
    for thread in range(count_tiles(get_image_size(region), HALO) * 3 * lane_count):
        size = get_image_size(region)
        lane, channel, origin = _locate_thread(thread, size)
        planes = WorkgroupArray(3 * cell_count + 2 * HALO)
        row_sums = WorkgroupArray(3 * cell_count)
        gain, element_weight = load_gain(gains, view_index, channel), 1 / (3 * size.x * size.y)
        for iteration in range(count_lane_items(3 * cell_count + 2 * HALO, lane, lane_count)):
            planes[lane + iteration * lane_count] = 0.0
        barrier()
        cells = get_thread_range(lane, origin, size, HALO, 0, 0)
        for iteration in range(cells[ROW_COUNT]):
            row = get_thread_row(cells, iteration)
            for column in range(cells[FIRST_COLUMN], cells[END_COLUMN]):
                for k in ti.static(range(3)):
                    index = _get_work_index(size, channel, k, origin + ti.Vector([column, row]))
                    planes[k * cell_count + row * stride + column] = work[index]
        barrier()
        for iteration in range(count_lane_items(3 * cell_count, lane, lane_count)):
            cell = lane + iteration * lane_count
            row_sums[cell] = apply_window(planes, cell, 1)
        barrier()
        for iteration in range(count_lane_items(inner_count, lane, lane_count)):
            cell = lane + iteration * lane_count
            for k in ti.static(range(3)):
                planes[k * cell_count + cell + inner_offset] = apply_window(row_sums, k * cell_count + cell, stride)
        barrier()
        cells = get_thread_range(lane, origin, size, HALO, HALO, 0)
        for iteration in range(cells[ROW_COUNT]):
            row = get_thread_row(cells, iteration)
            row_start, y = row * stride, origin.y + row
            for column in range(cells[FIRST_COLUMN], cells[END_COLUMN]):
                cell, x = row_start + column, origin.x + column
                rendered, target, slope = load_pixel_pair(image, colours, region, gain, channel, x, y)
                total = planes[cell] + rendered * planes[cell_count + cell] + target * planes[2 * cell_count + cell]
                total += work[_get_work_index(size, channel, _LOCAL_PLANE, ti.Vector([x, y]))]
                gradient[RGB + channel, y, x] = total * slope * element_weight
        barrier()
