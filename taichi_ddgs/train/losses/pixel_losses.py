"""The one kernel that evaluates the gradients of all per-pixel losses."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.device.language import Array, OutputArray, Static, Vector, clamp_min, logical_and, ti
from taichi_ddgs.device.launch import Kernel, kernel
from taichi_ddgs.device.workgroup import WorkgroupArray, barrier, count_lane_items
from taichi_ddgs.images.cache import IGNORED, ImageRegion, load_pixel, unpack_bytes
from taichi_ddgs.render.confidence import compute_depth_confidence
from taichi_ddgs.render.layout import ALPHA, CHANNEL_COUNTS, DEPTH, DISTORTION, MEDIAN_DEPTH, slice_vector
from taichi_ddgs.render.rasteriser import Rasteriser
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
from taichi_ddgs.train.pixel_pairs import SAMPLE_COUNT, get_image_size, sample_pixel

NEIGHBOUR_OFFSETS = ((1, 0), (-1, 0), (0, 1), (0, -1))
NEIGHBOUR_DEPTHS = tuple(CHANNEL_COUNTS["all"] + k for k in range(len(NEIGHBOUR_OFFSETS)))
"""Slots for the gradient by the surface depth of the four neighbouring pixels."""
SHARED_DEPTH_CHANNELS = ALPHA, DEPTH, MEDIAN_DEPTH

# The `view` vector that a term receives.
FOCAL_LENGTHS, PRINCIPAL_POINT, SURFACE_THICKNESS, _VIEW_LENGTH = 0, 2, 4, 5
_View: Any = ti.types.vector(_VIEW_LENGTH, ti.f32)


@dataclass(frozen=True)
class PixelTerm:
    """A loss that is the mean over pixels of a function of one pixel and, at most, its four neighbours."""

    compute_gradient: Any
    """A `ti.func` of (image, colours, region, view, parameters, x, y), without branches, so that a CPU vectorises it.
    It returns the gradient of that pixel's loss by each of `slots`."""
    slots: tuple[int, ...]
    """Channels of `render.layout`, or `NEIGHBOUR_DEPTHS`."""
    parameter_count: int
    reads_neighbours: bool = False
    """If so, the outermost pixels of the image have no loss."""
    name: str | None = None
    """If set, the term is logged under this name, and `compute_gradient` appends the pixel's loss to its result."""


def set_pixel_gradients(
    terms: Sequence[tuple[PixelTerm, Sequence[float]]],
    rasteriser: Rasteriser,
    colours: Any,
    region: Any,
    camera: Camera,
    surface_thickness: float,
) -> None:
    """Sets the frame's gradient, from ALPHA on, to the sum of the terms', and adds theirs to the colour channels."""
    view = camera.fx, camera.fy, camera.cx, camera.cy, surface_thickness
    parameters = [value for _, values in terms for value in values] or [0.0]
    sum_terms = _build_kernel(tuple(term for term, _ in terms), rasteriser.frame_shape[0])
    sum_terms(rasteriser.image, colours, region, view, parameters, rasteriser.grad_image)


def measure_pixel_losses(
    terms: Sequence[tuple[PixelTerm, Sequence[float]]],
    rasteriser: Rasteriser,
    colours: Any,
    region: Any,
    camera: Camera,
    surface_thickness: float,
    seed: int,
) -> dict[str, float]:
    """The value of each named term, estimated from `SAMPLE_COUNT` pixels. It waits for the device."""
    view, losses = (camera.fx, camera.fy, camera.cx, camera.cy, surface_thickness), {}
    samples = np.empty(SAMPLE_COUNT, np.float32)
    for term, parameters in terms:
        if term.name is not None:
            _build_sampling_kernel(term)(rasteriser.image, colours, region, view, list(parameters), seed, samples)
            losses[term.name] = float(samples.mean())
    return losses


@ti.func
def has_surface(image: Static, colours: Static, region: Vector, x: int, y: int) -> bool:
    """Whether something is drawn at a pixel that is not ignored."""
    return logical_and(image[ALPHA, y, x] > 0.01, unpack_bytes(load_pixel(colours, region, x, y))[3] != IGNORED)


@ti.func
def distribute_depth_gradient(image: Static, x: int, y: int, grad_depth: float, thickness: float) -> Any:
    """A gradient by the surface depth, as gradients by `SHARED_DEPTH_CHANNELS`.

    Within one surface it acts on the mean depth, which all splats share; at an outline, on the median depth alone.
    """
    inverse_alpha = 1 / clamp_min(image[ALPHA, y, x], 0.5)
    shared_fraction = compute_depth_confidence(image[DEPTH, y, x], image[DISTORTION, y, x], thickness) ** 2
    grad_sum = shared_fraction * grad_depth * inverse_alpha
    return ti.Vector([-grad_sum * image[DEPTH, y, x] * inverse_alpha, grad_sum, (1 - shared_fraction) * grad_depth])


@cache
def _build_sampling_kernel(term: PixelTerm) -> Kernel:
    Parameters: Any = ti.types.vector(term.parameter_count, ti.f32)
    border, loss_index = int(term.reads_neighbours), len(term.slots)

    @kernel
    def sample_pixel_term(
        image: Array,
        colours: Array,
        region: ImageRegion,
        view: _View,
        parameters: Parameters,
        seed: int,
        samples: OutputArray,
    ):
        for sample_index in samples:
            pixel, loss = sample_pixel(region, seed, sample_index), 0.0
            if (pixel >= border).all() and (pixel < get_image_size(region) - border).all():
                loss = term.compute_gradient(image, colours, region, view, parameters, pixel.x, pixel.y)[loss_index]
            samples[sample_index] = loss

    return sample_pixel_term


@cache
def _build_kernel(terms: tuple[PixelTerm, ...], channel_count: int) -> Kernel:
    slots = {slot for term in terms for slot in term.slots}
    has_neighbours = not slots.isdisjoint(NEIGHBOUR_DEPTHS)
    slots |= {*NEIGHBOUR_DEPTHS, *SHARED_DEPTH_CHANNELS} if has_neighbours else set()
    planes = {slot: plane for plane, slot in enumerate(sorted(slots))}
    """Each slot's plane in the workgroup's memory."""
    plane_count = max(len(planes), 1)
    *offsets, parameter_count = accumulate((term.parameter_count for term in terms), initial=0)
    Parameters: Any = ti.types.vector(max(parameter_count, 1), ti.f32)
    term_offsets = list(zip(terms, offsets, strict=True))
    summed_channels = [channel for channel in range(channel_count) if channel in planes]
    other_channels = [channel for channel in range(ALPHA, channel_count) if channel not in planes]

    @kernel
    def sum_pixel_terms(
        image: Array, colours: Array, region: ImageRegion, view: _View, parameters: Parameters, gradient: Array
    ):
        stride, _row_count, cell_count, lane_count = ti.static(get_tile_shape(1))
        ti.loop_config(block_dim=lane_count)
        for thread in range(count_tiles(get_image_size(region), 1) * lane_count):
            lane, size = thread % lane_count, get_image_size(region)
            origin, pixel_weight = get_tile_origin(thread // lane_count, size, 1), 1 / (size.x * size.y)
            sums = WorkgroupArray(plane_count * cell_count)
            for iteration in range(count_lane_items(plane_count * cell_count, lane, lane_count)):
                sums[lane + iteration * lane_count] = 0.0
            barrier()
            for term, offset in ti.static(term_offsets):
                radius = ti.static(int(term.reads_neighbours))
                cells = get_thread_range(lane, origin, size, 1, ti.static(1 - radius), radius)
                term_parameters = slice_vector(parameters, offset, term.parameter_count)
                for iteration in range(cells[ROW_COUNT]):
                    row = get_thread_row(cells, iteration)
                    for column in range(cells[FIRST_COLUMN], cells[END_COLUMN]):
                        x, y = origin.x + column, origin.y + row
                        values = term.compute_gradient(image, colours, region, view, term_parameters, x, y)
                        for k, slot in ti.static(enumerate(term.slots)):
                            index = ti.static(planes[slot] * cell_count) + row * stride + column
                            sums[index] = sums[index] + values[k]  # `+=` would be atomic
                barrier()
            cells = get_thread_range(lane, origin, size, 1, 1, 0)
            for iteration in range(cells[ROW_COUNT]):
                row = get_thread_row(cells, iteration)
                row_start, y = row * stride, origin.y + row
                if ti.static(has_neighbours):
                    for column in range(cells[FIRST_COLUMN], cells[END_COLUMN]):
                        cell, grad_depth = row_start + column, 0.0
                        for slot, shift in ti.static(zip(NEIGHBOUR_DEPTHS, NEIGHBOUR_OFFSETS)):  # noqa: B905
                            grad_depth += sums[
                                cell + ti.static(planes[slot] * cell_count - shift[1] * stride - shift[0])
                            ]
                        values = distribute_depth_gradient(
                            image, origin.x + column, y, grad_depth, view[SURFACE_THICKNESS]
                        )
                        for k, channel in ti.static(enumerate(SHARED_DEPTH_CHANNELS)):
                            index = cell + ti.static(planes[channel] * cell_count)
                            sums[index] = sums[index] + values[k]
                for column in range(cells[FIRST_COLUMN], cells[END_COLUMN]):
                    x = origin.x + column
                    for channel in ti.static(summed_channels):
                        value = pixel_weight * sums[ti.static(planes[channel] * cell_count) + row_start + column]
                        gradient[channel, y, x] = (
                            value + gradient[channel, y, x] if ti.static(channel < ALPHA) else value
                        )
                    for channel in ti.static(other_channels):
                        gradient[channel, y, x] = 0.0
            barrier()

    return sum_pixel_terms
