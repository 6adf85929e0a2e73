"""Applies render options to the Gaussians on the device, so that moving a slider needs no upload."""

from dataclasses import dataclass
from math import log
from typing import Any, Self

import numpy as np

from taichi_ddgs.device.buffers import DeviceArray, allocate_zeros, upload_array
from taichi_ddgs.device.language import Array, Static, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.gaussians import SH_DC, Gaussians
from taichi_ddgs.geometry.oriented_box import OrientedBox
from taichi_ddgs.render.layout import FLAT_LOG_SCALE, LOG_SCALE, MEAN, OPACITY_LOGIT, SH, compute_median3, load_columns
from taichi_ddgs.render.palette import SELECTION_COLOUR

from .render_options import Dimensions, RenderOptions

_HIDDEN_LOGIT, _OPAQUE_LOGIT = -50.0, 5.0
_MIN_POINT_LOGIT = log(0.05 / 0.95)
"""The points mode hides Gaussians below 5% opacity. Lower shows more of them, including invisible floaters."""
_POINT_LOG_SCALE = -50.0
_NO_SCALE_RATIO = 1e37
"""Makes no Gaussian 2D, and is still finite in float32."""
_SELECTED, _DELETED = 1, 2
_SELECTION_SH = tuple((channel / 255 - 0.5) / SH_DC for channel in SELECTION_COLOUR)
_SELECTION_TINT = 0.7
"""The weight of the selection's colour. Higher is easier to see, and hides the scene's texture."""
_MIN_SELECTED_LOGIT = -1.0
"""Higher shows faint selected Gaussians better, and hides more of the scene behind them."""


@dataclass(frozen=True)
class GaussianEdit:
    """The part of a `RenderOptions` that modifies Gaussian parameters. The default is the identity."""

    dimensions: Dimensions = "both"
    scale_ratio: float | None = None
    flatten: bool = False
    """Zero the smallest scale of the Gaussians that `scale_ratio` classifies as 2D."""
    splat_scale: float = 1.0
    as_points: bool = False
    crop: OrientedBox | None = None
    show_selection: bool = False

    @classmethod
    def from_options(cls, options: RenderOptions, crop: OrientedBox | None, show_selection: bool) -> Self:
        flatten = options.mode == "dimension" and options.scale_ratio is not None
        scale_ratio = options.scale_ratio if flatten or options.dimensions != "both" else None
        return cls(
            options.dimensions,
            scale_ratio,
            flatten,
            options.splat_scale,
            options.mode == "points",
            crop,
            show_selection,
        )


class GaussianEditor:
    """Overwrites scales, opacities and colours in `buffers`, and keeps the originals so that edits do not add up."""

    def __init__(self, buffers: Any, gaussians: Gaussians, offset: np.ndarray) -> None:
        self._buffers, self._count, self._offset = buffers, len(gaussians), offset
        self._originals: Any = None
        self._flags: Any = None
        self._is_visible: Any = None
        self._current_edit: GaussianEdit | None = GaussianEdit()
        flat_count = int(np.count_nonzero(gaussians.is_flat))
        self.dimension_counts = flat_count, len(gaussians) - flat_count
        """The numbers of 2D and 3D Gaussians in the crop box that are not deleted."""

    def set_masks(self, is_selected: np.ndarray, is_deleted: np.ndarray) -> None:
        """The masks are in the order of `buffers`, and take effect at the next `apply`."""
        self._flags = upload_array(np.where(is_deleted, np.int32(_DELETED), np.int32(_SELECTED) * is_selected))
        self._current_edit = None

    def read_visibility(self) -> np.ndarray:
        """A mask of the Gaussians that the last `apply` did not hide."""
        return np.ones(self._count, bool) if self._is_visible is None else self._is_visible.to_numpy() != 0

    def apply(self, edit: GaussianEdit) -> None:
        if edit == self._current_edit:
            return
        if self._originals is None:
            self._originals = DeviceArray(ti.f32, (self._count, 7))
            self._is_visible = DeviceArray(ti.i32, self._count)
            _save_originals(self._buffers, self._originals)
        if self._flags is None:
            self._flags = allocate_zeros(ti.i32, self._count)
        box = (edit.crop or OrientedBox()).to_frame(np.eye(3), self._offset)
        partial_counts = _apply_edit(
            self._buffers,
            self._originals,
            self._flags,
            self._is_visible,
            ti.Matrix(box.axes.tolist()),
            *map(ti.Vector, box.bounds.tolist()),
            log(edit.scale_ratio or _NO_SCALE_RATIO),
            log(edit.splat_scale),
            int(edit.show_selection),
            ti.Vector(
                [int(flag) for flag in (edit.dimensions != "3d", edit.dimensions != "2d", edit.flatten, edit.as_points)]
            ),
        )
        first_2d, first_3d, rest_2d, rest_3d = (int(partial_counts[k]) for k in range(4))
        self._current_edit, self.dimension_counts = edit, (first_2d + rest_2d, first_3d + rest_3d)


@kernel
def _save_originals(buffers: Static, originals: Array):
    for i in range(originals.shape[0]):
        for k in ti.static(range(3)):
            originals[i, k] = buffers.parameters[i][LOG_SCALE + k]
            originals[i, 4 + k] = buffers.parameters[i][SH + k]
        originals[i, 3] = buffers.parameters[i][OPACITY_LOGIT]


@kernel
def _apply_edit(
    buffers: Static,
    originals: Array,
    gaussian_flags: Array,
    visibility: Array,
    box_axes: ti.math.mat3,
    box_min: ti.math.vec3,
    box_max: ti.math.vec3,
    log_ratio: float,
    log_factor: float,
    show_selection: int,
    flags: ti.math.ivec4,
) -> ti.math.vec4:
    """Returns the 2D and 3D counts in the box: of the first 2²⁴ Gaussians (float32's exact range), then the rest."""
    dimension_counts = ti.math.vec4(0.0)
    for i in range(originals.shape[0]):
        show_2d, show_3d, flatten, as_points = flags
        log_scales, opacity_logit = ti.Vector([originals[i, 0], originals[i, 1], originals[i, 2]]), originals[i, 3]
        min_log_scale = log_scales.min()
        is_flat = min_log_scale <= FLAT_LOG_SCALE or compute_median3(log_scales) - min_log_scale >= log_ratio
        mean = box_axes @ load_columns(buffers.parameters, i, MEAN, 3)
        is_inside = (mean >= box_min).all() and (mean <= box_max).all() and gaussian_flags[i] != _DELETED
        is_tinted = show_selection != 0 and gaussian_flags[i] == _SELECTED
        opacity_logit = ti.select(is_tinted, ti.max(opacity_logit, _MIN_SELECTED_LOGIT), opacity_logit)
        if is_inside:
            dimension_counts += ti.select(ti.Vector([0, 1, 2, 3]) == 2 * (i >> 24) + ti.select(is_flat, 0, 1), 1.0, 0.0)
        flat_threshold = ti.select(is_flat and flatten != 0, min_log_scale, FLAT_LOG_SCALE)
        log_scales = ti.select(log_scales <= flat_threshold, FLAT_LOG_SCALE, log_scales + log_factor)
        if as_points:
            log_scales = ti.Vector([_POINT_LOG_SCALE] * 3)
            opacity_logit = ti.select(opacity_logit > _MIN_POINT_LOGIT, _OPAQUE_LOGIT, _HIDDEN_LOGIT)
        for k in ti.static(range(3)):
            buffers.parameters[i][LOG_SCALE + k] = log_scales[k]
            buffers.parameters[i][SH + k] = ti.select(
                is_tinted, ti.math.mix(originals[i, 4 + k], _SELECTION_SH[k], _SELECTION_TINT), originals[i, 4 + k]
            )
        is_visible = is_inside and ti.select(is_flat, show_2d, show_3d) != 0
        buffers.parameters[i][OPACITY_LOGIT] = ti.select(is_visible, opacity_logit, _HIDDEN_LOGIT)
        visibility[i] = ti.select(is_visible, 1, 0)
    return dimension_counts
