"""Gaussians on the device, with their projected splats and gradients."""

import gc
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from taichi_ddgs.device import runtime
from taichi_ddgs.device.language import Array, OutputArray, Static, get_session, is_gpu, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.tables import FieldArena, select_columns
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import MAX_GAUSSIANS, Gaussians
from taichi_ddgs.render.footprint import FOOTPRINT_WIDTH
from taichi_ddgs.render.layout import (
    FLAT_LOG_SCALE,
    GRADIENT_WIDTH,
    LOG_SCALE,
    MEAN,
    OPACITY_LOGIT,
    ROTATION,
    SH,
    SPLAT_WIDTH,
    UNIFORM_COUNT,
    count_parameters,
)
from taichi_ddgs.render.project import POSE_BLOCK_LENGTH, load_gradient

MIN_CAPACITY = 2**15
"""In Gaussians. All smaller scenes share one set of compiled kernels, at the cost of about 15 MB."""
_ROWS_PER_COPY = 2**18
"""Larger copies need fewer launches; smaller ones need less staging memory (62 MB at SH degree 3)."""


class GaussianBuffers:
    """Fields for up to `capacity` Gaussians.

    They are fields because Vulkan's autodiff corrupts ndarrays. Kernels are compiled per field and its shape, so
    capacities are powers of two, counts are run-time values, and instances are pooled (see `acquire_buffers`).
    """

    def __init__(self, capacity: int, sh_degree: int, differentiable: bool) -> None:
        self.capacity, self.sh_degree, self.differentiable = capacity, sh_degree, differentiable
        self.parameter_count = count_parameters(sh_degree)
        if runtime.start().backend in ("vulkan", "metal") and 4 * capacity * self.parameter_count >= 2**32:
            raise DdgsError(f"over {capacity // 2:,} Gaussians need a buffer past 4 GB; use --device cuda or cpu")
        self.splats = ti.field(ti.f32)
        self.footprints = ti.Vector.field(FOOTPRINT_WIDTH, ti.f32)
        self.is_visible, self.has_gradient, self.large_indices = (ti.field(ti.i32) for _ in range(3))
        """Flags for passing culling and for having a gradient, and the indices of the splats that a whole warp bins."""
        self.count = ti.field(ti.i32)
        self.uniforms = ti.Vector.field(UNIFORM_COUNT, ti.f32)
        self.pose, self.pose_offsets = (ti.Vector.field(12, ti.f32) for _ in range(2))
        """A 3×4 matrix, and zeros whose gradients sum to its own. Autodiff spends atomics on any field that has one."""

        self._arena = FieldArena()
        builder = ti.FieldsBuilder()
        builder.dense(ti.ij, (capacity, SPLAT_WIDTH)).place(self.splats)
        for field in (self.footprints, self.is_visible, self.has_gradient, self.large_indices):
            builder.dense(ti.i, capacity).place(field)
        if differentiable:
            builder.dense(ti.ij, (capacity, SPLAT_WIDTH)).place(self.splats.grad)
        for field in (self.pose_offsets, self.pose_offsets.grad)[: 1 + differentiable]:
            (builder if is_gpu() else builder.dense(ti.i, capacity // POSE_BLOCK_LENGTH)).place(field)
        builder.place(self.count, self.uniforms, self.pose)  # last, so that each splat is aligned to a cache line
        self._arena.finalize_builder(builder)
        self._auxiliary_buffers: dict[tuple[str, int], Any] = {}
        self.parameters = self._arena.place_table(ti.Vector.field(self.parameter_count, ti.f32), capacity)
        if differentiable:
            self.gradients = self._arena.place_table(select_columns(self.parameters.grad, GRADIENT_WIDTH), capacity)
            """Excludes the SH coefficients above degree 0: see `project.load_gradient`."""

    def get_auxiliary_buffer(self, name: str, width: int) -> Any:
        """A table of `width` columns for each Gaussian, one per `name`. Its initial contents are undefined."""
        if (name, width) not in self._auxiliary_buffers:
            table = ti.Vector.field(width, ti.f32)
            self._auxiliary_buffers[name, width] = self._arena.place_table(table, self.capacity)
        return self._auxiliary_buffers[name, width]

    def upload(self, gaussians: Gaussians) -> None:
        """Replaces the parameters of the first `len(gaussians)` rows. Missing SH coefficients become zero."""
        for first_row in range(0, len(gaussians), _ROWS_PER_COPY):
            _write_rows(
                self.parameters,
                pack_rows(gaussians[first_row : first_row + _ROWS_PER_COPY], self.parameter_count),
                first_row,
            )

    def download(self, count: int) -> Gaussians:
        gaussians = _unpack_rows(read_rows(self.parameters, count))
        gaussians.log_scales[gaussians.log_scales <= FLAT_LOG_SCALE] = -np.inf
        return gaussians

    def download_gradients(self, count: int) -> Gaussians:
        rows = np.empty((count, self.parameter_count), np.float32)
        self.read_gradients(rows)
        return _unpack_rows(rows)

    def read_gradients(self, rows: Any) -> None:
        """Fills a contiguous float32 array or tensor with the last frame's gradient of every parameter."""
        for first_row in range(0, len(rows), _ROWS_PER_COPY):
            _read_gradient_rows(self, rows[first_row : first_row + _ROWS_PER_COPY], first_row)


def pack_rows(gaussians: Gaussians, width: int) -> np.ndarray:
    """The rows of a parameter table of `width` columns, with infinities replaced by finite values."""
    rows = np.zeros((len(gaussians), width), np.float32)
    rows[:, MEAN:LOG_SCALE] = gaussians.means
    rows[:, LOG_SCALE:ROTATION] = np.maximum(gaussians.log_scales, FLAT_LOG_SCALE)
    rows[:, ROTATION:OPACITY_LOGIT] = gaussians.rotations_wxyz
    rows[:, OPACITY_LOGIT] = gaussians.opacity_logits.clip(-50, 50)
    rows[:, SH : count_parameters(gaussians.sh_degree)] = gaussians.sh.reshape(len(gaussians), -1)
    return rows


def _unpack_rows(rows: np.ndarray) -> Gaussians:
    means, log_scales, rotations, logits, sh = np.split(rows, [LOG_SCALE, ROTATION, OPACITY_LOGIT, SH], axis=1)
    return Gaussians(means, log_scales, rotations, logits[:, 0], sh.reshape(len(rows), sh.shape[1] // 3, 3))


def read_rows(table: Any, count: int) -> np.ndarray:
    rows = np.empty((count, table.n), np.float32)
    copy_rows(table, rows, to_table=False)
    return rows


def write_rows(table: Any, rows: np.ndarray) -> None:
    copy_rows(table, np.ascontiguousarray(rows, np.float32), to_table=True)


def copy_rows(table: Any, rows: Any, *, to_table: bool) -> None:
    """Copies between a table and a contiguous float32 array or tensor."""
    for first_row in range(0, len(rows), _ROWS_PER_COPY):
        (_write_rows if to_table else _read_rows)(table, rows[first_row : first_row + _ROWS_PER_COPY], first_row)


@kernel
def _write_rows(table: Static, rows: Array, first_row: int):
    for i in range(rows.shape[0]):
        for k in ti.static(range(table.n)):
            table[first_row + i][k] = rows[i, k]


@kernel
def _read_rows(table: Static, rows: OutputArray, first_row: int):
    for i in range(rows.shape[0]):
        for k in ti.static(range(table.n)):
            rows[i, k] = table[first_row + i][k]


@kernel
def _read_gradient_rows(buffers: Static, rows: OutputArray, first_row: int):
    for i in range(rows.shape[0]):
        gradient = load_gradient(buffers, first_row + i)
        for k in ti.static(range(buffers.parameter_count)):
            rows[i, k] = gradient[k]


_idle_buffers: weakref.WeakKeyDictionary[object, dict[tuple[int, int, bool], list[GaussianBuffers]]] = (
    weakref.WeakKeyDictionary()
)
_pool_finalisers: weakref.WeakKeyDictionary[GaussianBuffers, Any] = weakref.WeakKeyDictionary()


def compute_capacity(count: int) -> int:
    return max(MIN_CAPACITY, 1 << (count - 1).bit_length())


def acquire_buffers(owner: object, count: int, sh_degree: int, differentiable: bool) -> GaussianBuffers:
    """Buffers for at least `count` Gaussians. They return to a pool, with their kernels, when `owner` is collected."""
    if count > MAX_GAUSSIANS:
        raise DdgsError(f"{count:,} Gaussians are more than the limit of {MAX_GAUSSIANS:,}")
    key = compute_capacity(count), sh_degree, differentiable
    idle = _idle_buffers.setdefault(get_session(), defaultdict(list))
    if not idle[key]:
        gc.collect()  # a previous owner may be kept alive only by a reference cycle
    buffers = idle[key].pop() if idle[key] else GaussianBuffers(*key)
    _pool_finalisers[buffers] = weakref.finalize(owner, idle[key].append, buffers)
    return buffers


def free_buffers(buffers: GaussianBuffers) -> None:
    """Frees acquired buffers that their owner has outgrown. They and their auxiliary buffers must not be used again.

    Where Taichi cannot free them (see `FieldArena`), they return to the pool instead. Capacities are powers of two,
    so the smaller ones then total less than the current one.
    """
    return_to_pool = _pool_finalisers.pop(buffers)
    if buffers._arena.try_free_fields():
        return_to_pool.detach()
        vars(buffers).clear()  # a later use then raises AttributeError, instead of reading freed memory
    else:
        return_to_pool()
