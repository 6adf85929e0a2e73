"""Pruning, cloning and splitting Gaussians, with all their attributes. `is_visible` and `large_indices` are work
space.

A CPU runs the loops that allocate rows serially, since a Gaussian's row selects its random numbers.
"""

from math import exp, log

import numpy as np
import scipy

from taichi_ddgs.device.buffers import allocate_counters
from taichi_ddgs.device.language import Array, Static, is_gpu, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.rng import sample_normal3
from taichi_ddgs.render.gaussian_buffers import read_rows, write_rows
from taichi_ddgs.render.layout import FLAT_LOG_SCALE, LOG_SCALE, MEAN, OPACITY_LOGIT, ROTATION, load_columns
from taichi_ddgs.render.project import compute_linear_scales, compute_rotation_matrix
from taichi_ddgs.train.model import GaussianModel
from taichi_ddgs.train.optimiser import MOMENTS
from taichi_ddgs.train.strategy.densification_scores import SCORE_SUM, SCORES, VISIBLE_COUNT

_BIN_COUNT, _BINS_PER_OCTAVE = 512, 32
"""Scores are ranked by a histogram, to 2%, which needs no sort."""
_MORTON_BITS = 10
_LOG_SPLIT_FACTOR = log(1.6)
_SURVIVOR_COUNT, _GAP_COUNT, _MOVED_COUNT = range(3)


def reset_opacity(model: GaussianModel, max_opacity: float) -> None:
    """Caps every opacity, and zeroes its moments."""
    _cap_opacity(model.buffers, model.attributes[MOMENTS], model.count, float(scipy.special.logit(max_opacity)))


def compute_typical_scale(model: GaussianModel) -> float:
    """The geometric mean of the Gaussians' largest scales."""
    return exp(_sum_max_log_scales(model.buffers, model.count) / model.count)


def prune_gaussians(model: GaussianModel, min_opacity: float, max_scale: float) -> None:
    counters, limits = allocate_counters(3), (float(scipy.special.logit(min_opacity)), log(max_scale))
    _compact_rows(model.buffers, tuple(model.attributes.values()), model.count, *limits, counters)
    model.count = int(counters[_SURVIVOR_COUNT])


def densify_gaussians(
    model: GaussianModel, max_count: int, threshold: float, split_scale: float, seed: int, *, inherit_moments: bool
) -> None:
    """Clones or splits the Gaussians whose mean score reaches `threshold`, highest first, and resets the scores."""
    histogram, added_count = allocate_counters(_BIN_COUNT), allocate_counters(1)
    _bin_scores(model.buffers, model.attributes[SCORES], model.count, threshold, histogram)
    counts_from_bin = histogram.to_numpy()[::-1].cumsum()[::-1]
    first_bin = int(np.count_nonzero(counts_from_bin > max_count - model.count))
    tables = model.buffers, tuple(model.attributes.values()), model.attributes[MOMENTS]
    _append_rows(*tables, model.count, first_bin, log(split_scale), seed, int(inherit_moments), added_count)
    model.count += int(added_count[0])


def sort_gaussians_spatially(model: GaussianModel) -> None:
    """On a CPU, reorders the rows along a Morton curve, so that consecutive Gaussians read the same cache lines."""
    if is_gpu():  # the copies through the host would take longer than many steps
        return
    order = None
    for table in (model.buffers.parameters, *model.attributes.values()):
        rows = read_rows(table, model.count)
        order = _compute_morton_order(rows[:, MEAN:LOG_SCALE]) if order is None else order
        write_rows(table, rows[order])


def _compute_morton_order(points: np.ndarray) -> np.ndarray:
    """Coordinates are replaced by their ranks, so that a distant background takes no resolution from the subject."""
    codes = np.zeros(len(points), np.int64)
    cells = np.arange(len(points)) * 2**_MORTON_BITS // len(points)
    spread_cells = sum(((cells >> bit) & 1) << 3 * bit for bit in range(_MORTON_BITS))
    for axis in range(3):
        codes[np.argsort(points[:, axis])] |= spread_cells << axis
    return np.argsort(codes, kind="stable")


@kernel
def _sum_max_log_scales(buffers: Static, count: int) -> float:
    total = 0.0
    ti.loop_config(serialize=ti.static(not is_gpu()))
    for i in range(count):
        total += load_columns(buffers.parameters, i, LOG_SCALE, 3).max()
    return total


@kernel
def _cap_opacity(buffers: Static, moments: Static, count: int, max_logit: float):
    for i in range(count):
        buffers.parameters[i][OPACITY_LOGIT] = ti.min(buffers.parameters[i][OPACITY_LOGIT], max_logit)
        moments[i][2 * OPACITY_LOGIT], moments[i][2 * OPACITY_LOGIT + 1] = 0.0, 0.0


@ti.func
def _copy_row(buffers: Static, attributes: Static, source: int, target: int):
    buffers.parameters[target] = buffers.parameters[source]
    for table in ti.static(attributes):
        table[target] = table[source]


@kernel
def _compact_rows(
    buffers: Static, attributes: Static, count: int, min_logit: float, max_log_scale: float, counters: Array
):
    """Survivors beyond the new count move into the gaps before it."""
    for i in range(count):
        log_scale = load_columns(buffers.parameters, i, LOG_SCALE, 3).max()
        survives = buffers.parameters[i][OPACITY_LOGIT] >= min_logit and log_scale <= max_log_scale
        buffers.is_visible[i] = ti.select(survives, 1, 0)
        counters[_SURVIVOR_COUNT] += buffers.is_visible[i]
    ti.loop_config(serialize=ti.static(not is_gpu()))
    for i in range(int(counters[_SURVIVOR_COUNT])):
        if not buffers.is_visible[i]:
            buffers.large_indices[int(ti.atomic_add(counters[_GAP_COUNT], 1))] = i
    ti.loop_config(serialize=ti.static(not is_gpu()))
    for i in range(int(counters[_SURVIVOR_COUNT]), count):
        if buffers.is_visible[i]:
            _copy_row(buffers, attributes, i, buffers.large_indices[int(ti.atomic_add(counters[_MOVED_COUNT], 1))])


@kernel
def _bin_scores(buffers: Static, scores: Static, count: int, threshold: float, histogram: Array):
    """Leaves each Gaussian's bin, or -1 if it is below the threshold, in `large_indices`."""
    for i in range(count):
        ratio, bin_index = scores[i][SCORE_SUM] / (ti.max(scores[i][VISIBLE_COUNT], 1) * threshold), -1
        if ratio >= 1:
            bin_index = int(ti.min(ti.log(ratio) * (_BINS_PER_OCTAVE / ti.static(log(2))), _BIN_COUNT - 1))
            histogram[bin_index] += 1
        buffers.large_indices[i], scores[i] = bin_index, ti.Vector([0.0, 0.0])


@kernel
def _append_rows(
    buffers: Static,
    attributes: Static,
    moments: Static,
    count: int,
    first_bin: int,
    log_split_scale: float,
    seed: int,
    inherit_moments: int,
    added_count: Array,
):
    ti.loop_config(serialize=ti.static(not is_gpu()))
    for i in range(count):
        if buffers.large_indices[i] >= first_bin:
            clone_index = count + int(ti.atomic_add(added_count[0], 1))
            _copy_row(buffers, attributes, i, clone_index)
            log_scales = load_columns(buffers.parameters, i, LOG_SCALE, 3)
            is_split = log_scales.max() > log_split_scale
            if inherit_moments:
                for k in ti.static(
                    range(buffers.parameter_count)
                ):  # without momentum, a clone separates from its parent
                    moments[clone_index][2 * k] = 0.0
            else:
                for child in range(ti.select(is_split, 2, 1)):
                    moments[ti.select(child == 0, clone_index, i)] = ti.Vector.zero(ti.f32, moments.n)
            if is_split:
                axes = compute_rotation_matrix(load_columns(buffers.parameters, i, ROTATION, 4))
                for child in range(2):
                    row = ti.select(child == 0, i, clone_index)
                    offset = axes @ (compute_linear_scales(log_scales) * sample_normal3(seed, 2 * i + child))
                    for k in ti.static(range(3)):
                        buffers.parameters[row][MEAN + k] = buffers.parameters[row][MEAN + k] + offset[k]
                        buffers.parameters[row][LOG_SCALE + k] = ti.max(
                            log_scales[k] - _LOG_SPLIT_FACTOR, FLAT_LOG_SCALE
                        )
