"""INRIA's Gaussian PLY, its two-scale 2DGS variant, and our `scene.ply`, which extends INRIA's layout.

In `scene.ply` a 2D Gaussian has its normal in `nx ny nz` and a tiny scale on its flat axis. A 3D one has a zero normal.
"""

import re
from pathlib import Path

import numpy as np

from taichi_ddgs.formats import settings
from taichi_ddgs.formats.blocks import process_in_blocks
from taichi_ddgs.formats.parameters import (
    FLAT_AXIS_RATIO,
    POINT_LOG_SCALE,
    allocate_gaussians,
    limit_sh_coefficient_count,
    make_log_scales_finite,
    normalise_quaternions,
    set_scene_positions,
)
from taichi_ddgs.formats.ply_container import PlyFile, require_properties, stack_properties, write_ply_blocks
from taichi_ddgs.formats.report import Report
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.host.threads import map_in_parallel

POSITION = ["x", "y", "z"]
NORMAL = ["nx", "ny", "nz"]
BASE_COLOUR = ["f_dc_0", "f_dc_1", "f_dc_2"]
SCALE = ["scale_0", "scale_1", "scale_2"]
ROTATION = ["rot_0", "rot_1", "rot_2", "rot_3"]

_FILTER_3D = "filter_3D"
_EDITOR_PREFIX = re.compile(r"^(?:scalar_|scal_)+")
"""CloudCompare saves a scalar field as `scalar_NAME`; 3dgsconverter prepares its input as `scal_NAME`."""

_READ_BLOCK_ROWS = 2048
_WRITE_BLOCK_ROWS = 4096
"""Smaller blocks stay in the L2 cache; larger ones amortise the cost of NumPy calls."""


def list_sh_rest_names(coefficient_count: int) -> list[str]:
    """The properties of all SH coefficients but the constant one, in the file's channel-major order."""
    return [f"f_rest_{index}" for index in range(3 * (coefficient_count - 1))]


def select_sh_rest_names(property_names: list[str], report: Report) -> list[str]:
    """Those of a file's `f_rest` properties that are read, in the coefficient-major order of `Gaussians.sh`."""
    count_per_channel = -(-sum(name.startswith("f_rest_") for name in property_names) // 3)
    kept_count = limit_sh_coefficient_count(count_per_channel + 1, report)
    return [f"f_rest_{channel * count_per_channel + index}" for index in range(kept_count - 1) for channel in range(3)]


def contains_gaussians(file: PlyFile) -> bool:
    return not {*SCALE, *ROTATION}.isdisjoint(_map_property_names(file))


def read_scene(file: PlyFile, report: Report) -> Scene:
    stored_names = _map_property_names(file)
    scale_names = SCALE if SCALE[2] in stored_names else SCALE[:2]
    sh_names = BASE_COLOUR + select_sh_rest_names(list(stored_names), report)
    normal_names = NORMAL if set(NORMAL) <= set(stored_names) else []
    names = [*POSITION, *scale_names, *ROTATION, "opacity", *sh_names]
    require_properties(list(stored_names), names)
    (vertices,) = file.read_elements("vertex")
    # Rows of float32 only are indexed in place; any others are converted block by block.
    is_all_float32 = all(vertices.dtype[name] == np.float32 for name in file.list_properties("vertex"))
    column_names = (
        file.list_properties("vertex") if is_all_float32 else [stored_names[name] for name in names + normal_names]
    )

    def find_columns(names: list[str]) -> np.ndarray:
        return np.array([column_names.index(stored_names[name]) for name in names], np.intp)

    gaussians = allocate_gaussians(len(vertices), len(sh_names) // 3)
    copies = [
        (destination.reshape(len(vertices), -1), find_columns(source_names))
        for destination, source_names in [
            (gaussians.sh, sh_names),
            (gaussians.means, POSITION),
            (gaussians.log_scales[:, : len(scale_names)], scale_names),
            (gaussians.rotations_wxyz, ROTATION),
            (gaussians.opacity_logits, ["opacity"]),
        ]
    ]
    normal_columns = find_columns(normal_names)
    normals_mark_flat_axes = bool(settings.parse_comments(file.comments) and normal_names)
    has_ignored_normals = False

    def decode_block(rows: slice) -> None:
        nonlocal has_ignored_normals
        block = vertices[rows]
        table = (
            block.view(np.float32).reshape(len(block), -1) if is_all_float32 else stack_properties(block, column_names)
        )
        for destination, columns in copies:
            table.take(columns, axis=1, out=destination[rows], mode="wrap")
        normals = table.take(normal_columns, axis=1)
        if normals_mark_flat_axes:
            _restore_flat_axes(gaussians.log_scales[rows], normals)
        elif normals.any():  # INRIA's trainer writes zeros, which carry no information
            has_ignored_normals = True

    process_in_blocks(decode_block, len(vertices), _READ_BLOCK_ROWS)
    scene = settings.build_scene_from_comments(gaussians, file.comments)
    if len(scale_names) == 2:
        settings.convert_to_2dgs(scene)
    if _FILTER_3D in stored_names:
        _apply_3d_filter(gaussians, vertices[stored_names[_FILTER_3D]])
    if vertices.dtype[stored_names["x"]].itemsize == 8:
        set_scene_positions(scene, stack_properties(vertices, [stored_names[name] for name in POSITION], np.float64))
    used_names = {*names, _FILTER_3D, *([] if has_ignored_normals else normal_names)}
    used_names |= {name for name in stored_names if name.startswith("f_rest_")}  # degree 4 is reported separately
    file.report_unused({"vertex": [stored for name, stored in stored_names.items() if name in used_names]}, report)
    return scene


def write_scene(scene: Scene, path: Path, report: Report) -> None:
    gaussians = scene.gaussians
    coefficient_count = gaussians.sh.shape[1]
    names = [*POSITION, *NORMAL, *BASE_COLOUR, *list_sh_rest_names(coefficient_count), "opacity", *SCALE, *ROTATION]

    def encode_block(start: int) -> np.ndarray:
        block = gaussians[start : start + _WRITE_BLOCK_ROWS]
        table = np.empty((len(block), len(names)), "<f4")
        _copy_columns(block.means, table[:, 0:3])
        _copy_columns(block.sh[:, 0], table[:, 6:9])
        table[:, 9:-8].reshape(len(block), 3, coefficient_count - 1)[:] = block.sh[:, 1:].transpose(0, 2, 1)
        table[:, -8] = block.opacity_logits
        _copy_columns(make_log_scales_finite(block.log_scales), table[:, -7:-4])
        _copy_columns(block.rotations_wxyz, table[:, -4:])
        _copy_columns(_compute_flat_normals(block.log_scales, block.rotations_wxyz), table[:, 3:6])
        return table

    # One thread encodes the next blocks while this one writes.
    blocks = map_in_parallel(encode_block, range(0, len(gaussians), _WRITE_BLOCK_ROWS), 2)
    write_ply_blocks(path, names, len(gaussians), blocks, settings.encode_comments(scene))


def _map_property_names(file: PlyFile) -> dict[str, str]:
    """Maps each vertex property's name without an editor's prefix to its stored name. The shortest stored name wins."""
    return {
        _EDITOR_PREFIX.sub("", name): name for name in sorted(file.list_properties("vertex"), key=len, reverse=True)
    }


def _apply_3d_filter(gaussians: Gaussians, filter_scales: np.ndarray) -> None:
    """Convolves each Gaussian with Mip-Splatting's isotropic filter, preserving its integral. Flat axes stay flat."""

    def filter_block(rows: slice) -> None:
        log_scales = gaussians.log_scales[rows].astype(np.float64)
        log_filter_variances = np.log(np.square(filter_scales[rows, None], dtype=np.float64))
        log_growth = np.where(log_scales == -np.inf, 0, np.logaddexp(0, log_filter_variances - 2 * log_scales) / 2)
        log_opacities = -np.logaddexp(0, -gaussians.opacity_logits[rows], dtype=np.float64) - log_growth.sum(axis=1)
        gaussians.log_scales[rows] = log_scales + log_growth
        gaussians.opacity_logits[rows] = log_opacities - np.log(-np.expm1(log_opacities))

    process_in_blocks(filter_block, len(gaussians), 16384)


def _copy_columns(source: np.ndarray, destination: np.ndarray) -> None:
    """Copies a narrow array column by column, which avoids NumPy's per-row loop overhead."""
    for source_column, destination_column in zip(source.T, destination.T, strict=True):
        destination_column[:] = source_column


def _compute_flat_normals(log_scales: np.ndarray, rotations_wxyz: np.ndarray) -> np.ndarray:
    """The world direction of each Gaussian's first flat axis, or zero if it has none."""
    flat_x, flat_y, flat_z = np.ascontiguousarray(log_scales.T) == -np.inf
    axis_masks = flat_x, flat_y & ~flat_x, flat_z & ~(flat_x | flat_y)
    normals = np.zeros((3, len(log_scales)), np.float32)
    if any(mask.any() for mask in axis_masks):
        w, *vector = normalise_quaternions(rotations_wxyz).T.astype(np.float32, order="C")
        for axis, mask in enumerate(axis_masks):
            if mask.any():  # adds column `axis` of the rotation matrix
                second, third = (axis + 1) % 3, (axis + 2) % 3
                a, b, c = vector[axis], vector[second], vector[third]
                normals[axis] += mask * (1 - 2 * (b * b + c * c))
                normals[second] += mask * (2 * (a * b + w * c))
                normals[third] += mask * (2 * (a * c - w * b))
    return normals.T


def _restore_flat_axes(log_scales: np.ndarray, normals: np.ndarray) -> None:
    """Reverts `make_log_scales_finite` for thin Gaussians with a normal. Editors may add normals to any Gaussian."""
    x, y, z = log_scales.T
    has_normal = (normals[:, 0] != 0) | (normals[:, 1] != 0) | (normals[:, 2] != 0)
    shortest, longest = np.minimum(np.minimum(x, y), z), np.maximum(np.maximum(x, y), z)
    is_thin = (longest - shortest > np.log(FLAT_AXIS_RATIO / 2)) | (longest == POINT_LOG_SCALE)
    flat_scale = np.where(has_normal & is_thin, shortest, np.nan)
    for axis in (x, y, z):
        np.putmask(axis, axis == flat_scale, -np.inf)
