"""PlayCanvas's compressed PLY: 16 bytes for each Gaussian, relative to the bounds of its chunk of 256."""

from pathlib import Path

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import losses, settings
from taichi_ddgs.formats.blocks import for_blocks
from taichi_ddgs.formats.parameters import (
    centre_and_spread,
    empty_gaussians,
    finite_log_scales,
    logits,
    sh_from_colours,
    unit_quaternions,
)
from taichi_ddgs.formats.ply import rest_columns, rest_names
from taichi_ddgs.formats.ply_container import PlyFile, named_columns, table_of, write_ply
from taichi_ddgs.formats.quantise import (
    SMALLER_COMPONENT_LIMIT,
    join_largest,
    pack_bits,
    split_largest,
    to_bytes,
    unpack_bits,
)
from taichi_ddgs.formats.report import Report
from taichi_ddgs.gaussians import Scene

CHUNK = 256

_PACKED = ["packed_position", "packed_rotation", "packed_scale", "packed_color"]
_POSITION_BOUNDS = [f"{end}_{axis}" for end in ("min", "max") for axis in "xyz"]
_SCALE_BOUNDS = [f"{end}_scale_{axis}" for end in ("min", "max") for axis in "xyz"]
_COLOUR_BOUNDS = [f"{end}_{channel}" for end in ("min", "max") for channel in "rgb"]
_VECTOR_BITS, _ROTATION_BITS, _COLOUR_BITS = (11, 10, 11), (2, 10, 10, 10), (8, 8, 8, 8)
_VECTOR_STEPS = np.array([2047, 1023, 2047], np.float32)
_SH_LIMIT = 4
_LOG_SCALE_LIMIT = 40
"""Keeps one degenerate Gaussian from taking all the precision of its chunk."""


def holds_gaussians(file: PlyFile) -> bool:
    return _PACKED[0] in file.properties("vertex")


def read(file: PlyFile, report: Report) -> Scene:
    count = file.counts["vertex"]
    if file.counts.get("chunk", 0) * CHUNK < count or file.counts.get("sh", count) != count:
        raise DdgsError(f"its chunk or sh rows do not match its {count:,} Gaussians")
    rest = rest_columns(file.properties("sh"), report)
    chunks, vertices, *harmonics = file.read("chunk", "vertex", *(["sh"] if rest else []))
    position_bounds, scale_bounds = table_of(chunks, _POSITION_BOUNDS), table_of(chunks, _SCALE_BOUNDS)
    if _COLOUR_BOUNDS[0] in file.properties("chunk"):
        colour_bounds = table_of(chunks, _COLOUR_BOUNDS)
    else:
        colour_bounds = np.tile(np.array([0, 0, 0, 1, 1, 1], np.float32), (len(chunks), 1))
    sh_levels = ((np.r_[0, np.arange(1, 255) + 0.5, 256] / 128 - 1) * _SH_LIMIT).astype(np.float32)
    gaussians = empty_gaussians(count, 1 + len(rest) // 3)

    def unpack(rows: slice) -> None:
        position, rotation, scale, colour = table_of(vertices[rows], _PACKED, np.uint32).T
        chunk = np.arange(rows.start, rows.stop) // CHUNK
        rgba = unpack_bits(colour, _COLOUR_BITS).astype(np.float32) / 255
        fields = unpack_bits(rotation, _ROTATION_BITS)
        others = (fields[:, 1:].astype(np.float32) * (2 / 1023) - 1) * SMALLER_COMPONENT_LIMIT
        gaussians.means[rows] = _between(position_bounds[chunk], _fractions(position))
        gaussians.log_scales[rows] = _between(scale_bounds[chunk], _fractions(scale))
        gaussians.rotations_wxyz[rows] = join_largest(fields[:, 0], others)
        gaussians.opacity_logits[rows] = logits(rgba[:, 3])
        gaussians.sh[rows, 0] = sh_from_colours(_between(colour_bounds[chunk], rgba[:, :3]))
        if rest:
            levels = table_of(harmonics[0][rows], rest, np.uint8)
            gaussians.sh[rows, 1:] = sh_levels.take(levels).reshape(len(levels), -1, 3)

    for_blocks(unpack, count, 16384)
    return settings.from_comments(gaussians, file.comments)


def write(scene: Scene, path: Path, report: Report) -> None:
    gaussians = scene.gaussians[_morton_order(scene.gaussians.means)]
    log_scales = np.clip(finite_log_scales(gaussians.log_scales), -_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT)
    position_bounds, positions = _quantise(gaussians.means, _VECTOR_STEPS)
    scale_bounds, scales = _quantise(log_scales, _VECTOR_STEPS)
    colour_bounds, colours = _quantise(gaussians.colours, 255)
    largest, others = split_largest(unit_quaternions(gaussians.rotations_wxyz))
    packed = [
        pack_bits(positions, _VECTOR_BITS),
        pack_bits(np.c_[largest, np.rint((others / SMALLER_COMPONENT_LIMIT + 1) * 1023 / 2)], _ROTATION_BITS),
        pack_bits(scales, _VECTOR_BITS),
        pack_bits(np.c_[colours, to_bytes(255 * gaussians.opacities)], _COLOUR_BITS),
    ]
    stored = _between(position_bounds[np.arange(len(gaussians)) // CHUNK], positions / _VECTOR_STEPS)
    # Ten bits always cost a small scene, whose chunks span all of it, up to a two-hundredth of its size.
    losses.check_displacement(gaussians, stored - gaussians.means, report, centre_and_spread(gaussians.means)[1] / 100)
    losses.report_flat_axes(gaussians, report)
    bounds = np.hstack([position_bounds, scale_bounds, colour_bounds])
    elements = {
        "chunk": named_columns(bounds, _POSITION_BOUNDS + _SCALE_BOUNDS + _COLOUR_BOUNDS),
        "vertex": named_columns(np.stack(packed, axis=1), _PACKED),
    }
    if gaussians.sh_degree:
        rest = gaussians.sh[:, 1:]
        losses.report_clipped_colours(rest, -_SH_LIMIT, _SH_LIMIT, report)
        levels = to_bytes(rest * (128 / _SH_LIMIT) + 127.5).transpose(0, 2, 1).reshape(len(rest), -1)
        elements["sh"] = named_columns(levels, rest_names(gaussians.sh.shape[1]))
    write_ply(path, elements, settings.to_comments(scene))


def _fractions(packed: np.ndarray) -> np.ndarray:
    return unpack_bits(packed, _VECTOR_BITS).astype(np.float32) / _VECTOR_STEPS


def _between(bounds: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    return bounds[:, :3] * (1 - fractions) + bounds[:, 3:] * fractions


def _quantise(values: np.ndarray, steps: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's minima and maxima, and every value's step between them."""
    starts, chunk = np.arange(0, len(values), CHUNK), np.arange(len(values)) // CHUNK
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    span = np.where(high > low, high - low, 1)
    return np.hstack([low, high]), np.rint((values - low[chunk]) / span[chunk] * steps)


def _morton_order(means: np.ndarray) -> np.ndarray:
    """An order in which neighbours are close, so that chunks are small. Far strays are squeezed towards the rest."""
    centre, spread = centre_and_spread(means)
    cells = ((np.arctan((means - centre) / (4 * spread or 1)) / np.pi + 0.5) * 0xFFFF).astype(np.uint16)
    levels = np.arange(2**16, dtype=np.int64)
    spaced = np.sum([(levels >> bit & 1) << 3 * bit for bit in range(16)], axis=0)
    return np.argsort(spaced[cells[:, 0]] | spaced[cells[:, 1]] << 1 | spaced[cells[:, 2]] << 2)
