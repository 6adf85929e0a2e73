"""Voxel sizes and block allocation: one fine level for the subject, and coarser levels for the background."""

from dataclasses import dataclass

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.mesh.occupancy import CoarseOccupancy, OccupiedCells, group_equal_keys

BLOCK_SIZE = 4
"""Voxels along a block's edge. Larger blocks need fewer keys, but hold more voxels far from the surface."""
DEFAULT_VOXEL_SIZE = 1.2
"""In pixel footprints on the subject. Smaller keeps more detail and noise; the face count grows quadratically."""
BACKGROUND_FOOTPRINT_RATIOS = (3.0, 2.0, 1.4)
"""Surface whose smallest pixel footprint exceeds this multiple of the subject's is background. Each later ratio is
used if the budget is exceeded, which coarsens the surroundings before the subject."""
BACKGROUND_BLOCK_FRACTION = 0.25
"""Of the block budget. Higher refines the background at the subject's expense."""
MAX_VOXELS_PER_FOOTPRINT = 8
"""Finer voxels add no detail, only time and memory."""
MAX_OCTAVE = 20
"""Depth whose footprint exceeds 2 to this power voxels is treated as infinite, and not meshed."""

_BITS_PER_AXIS = 21
_COORDINATE_BIAS = 1 << _BITS_PER_AXIS - 1
_KEY_STRIDES = np.array([1 << 2 * _BITS_PER_AXIS, 1 << _BITS_PER_AXIS, 1])


@dataclass(frozen=True)
class BlockLayout:
    origin: np.ndarray
    voxel_size: float
    levels: dict[int, np.ndarray]
    """From a level's multiple of `voxel_size` to its sorted block keys, finest level first."""


def pack_keys(coordinates: np.ndarray) -> np.ndarray:
    """One int64 key for each triple of signed block coordinates. Keys sort lexicographically."""
    return (coordinates + _COORDINATE_BIAS) @ _KEY_STRIDES


def unpack_keys(keys: np.ndarray) -> np.ndarray:
    return keys[:, None] // _KEY_STRIDES % (1 << _BITS_PER_AXIS) - _COORDINATE_BIAS


def plan_block_layout(
    occupancy: CoarseOccupancy, requested_size: float | None, max_block_count: int, require_two_views: bool
) -> BlockLayout:
    """Covers the occupied cells with at most `max_block_count` blocks, with voxels of `requested_size` if given."""
    cells, footprint = occupancy.cells, occupancy.subject_footprint
    origin = np.median(cells.centres[cells.footprints <= BACKGROUND_FOOTPRINT_RATIOS[-1] * footprint], axis=0)
    voxel_size = DEFAULT_VOXEL_SIZE * footprint
    if requested_size is not None:
        voxel_size = max(requested_size, footprint / MAX_VOXELS_PER_FOOTPRINT)
    subject_budget, ratios = (1 - BACKGROUND_BLOCK_FRACTION) * max_block_count, list(BACKGROUND_FOOTPRINT_RATIOS)
    while True:
        is_subject = cells.footprints <= max(ratios[0] * footprint, voxel_size)
        subject_keys = _allocate_blocks(cells[is_subject], origin, voxel_size, require_two_views, subject_budget)
        if subject_keys is not None and len(subject_keys) <= subject_budget:
            break
        if len(ratios) > 1:
            del ratios[0]
        else:  # a surface's block count is inversely proportional to the squared voxel size
            voxel_size *= 1.5 if subject_keys is None else 1.03 * float(np.sqrt(len(subject_keys) / subject_budget))
    if requested_size is not None and voxel_size > requested_size:
        raise DdgsError(
            f"a voxel of {requested_size:g} is too fine for these photographs and the memory budget: "
            f"use {1.01 * voxel_size:.3g} or more, or a smaller crop box"
        )
    background_budget = BACKGROUND_BLOCK_FRACTION * max_block_count
    background = _allocate_background(cells[~is_subject], origin, voxel_size, require_two_views, background_budget)
    levels = {1: subject_keys} | background
    return BlockLayout(origin, voxel_size, {scale: keys for scale, keys in levels.items() if len(keys)})


def _allocate_background(
    cells: OccupiedCells, origin: np.ndarray, voxel_size: float, require_two_views: bool, block_budget: float
) -> dict[int, np.ndarray]:
    """Levels with voxels of one to two pixel footprints, doubled until they fit; failing that, the nearest levels."""
    octaves = np.ceil(np.log2(cells.footprints / voxel_size)).astype(int)
    for doubling_count in range(8):
        levels, remaining = {}, block_budget
        for octave in np.unique(octaves[octaves <= MAX_OCTAVE]).tolist():
            scale = 1 << octave + doubling_count
            keys = _allocate_blocks(cells[octaves == octave], origin, voxel_size * scale, require_two_views, remaining)
            if keys is None or len(keys) > remaining:
                break
            levels[scale], remaining = keys, remaining - len(keys)
        else:
            break
    return levels


def _allocate_blocks(
    cells: OccupiedCells, origin: np.ndarray, voxel_size: float, require_two_views: bool, block_budget: float
) -> np.ndarray | None:
    """The sorted keys of the blocks on or near any cell. None if they would far exceed `block_budget`."""
    centres = (cells.centres - origin) / voxel_size
    radii = (cells.sizes / 2 + np.maximum(1.5 * voxel_size, 1.5 * cells.footprints))[:, None] / voxel_size
    is_addressable = (abs(centres) + radii < BLOCK_SIZE * (_COORDINATE_BIAS - 64)).all(axis=1)
    cells, centres, radii = cells[is_addressable], centres[is_addressable], radii[is_addressable]
    min_corners = np.floor(np.ceil(centres - radii) / BLOCK_SIZE).astype(np.int64)
    extents = np.floor((centres + radii) / BLOCK_SIZE).astype(np.int64) - min_corners + 1
    keys, first_views, last_views = pack_keys(min_corners), cells.first_views, cells.last_views
    # Expanding the boxes one axis at a time, and merging those with equal corners, keeps the intermediates small.
    for axis in range(3):
        if extents[:, axis].sum() > 64 * block_budget:
            return None
        box_indices = np.repeat(np.arange(len(keys)), extents[:, axis])
        steps = np.arange(len(box_indices)) - (np.cumsum(extents[:, axis]) - extents[:, axis])[box_indices]
        keys = keys[box_indices] + steps * _KEY_STRIDES[axis]
        order, group_starts = group_equal_keys(keys)
        keys, box_indices = keys[order[group_starts]], box_indices[order]
        extents = np.maximum.reduceat(extents[box_indices], group_starts)
        first_views = np.minimum.reduceat(first_views[box_indices], group_starts)
        last_views = np.maximum.reduceat(last_views[box_indices], group_starts)
    return keys[first_views < last_views] if require_two_views else keys
