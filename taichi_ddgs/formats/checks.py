"""Validation shared by all formats: of sizes before allocation, and of values before use."""

from pathlib import Path, PureWindowsPath

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.blocks import process_in_blocks
from taichi_ddgs.gaussians import MAX_GAUSSIANS, Gaussians

MAX_JSON_BYTES = 2**24
"""The limit for JSON that contains only metadata."""

_RATIO_CHECK_MIN_COUNT = 2**20
"""Scenes up to this size are cheap to allocate, so any compression ratio is accepted."""


def check_gaussian_count(count: int, stored_byte_count: int | None = None) -> None:
    """Rejects a `count` of zero, above the limit, or above `stored_byte_count`, which indicates a forged header."""
    if count <= 0:
        raise DdgsError("the scene has no Gaussians")
    if count > MAX_GAUSSIANS:
        raise DdgsError(f"the scene has {count:,} Gaussians, and the limit is {MAX_GAUSSIANS:,}")
    if stored_byte_count is not None and count > max(stored_byte_count, _RATIO_CHECK_MIN_COUNT):
        raise DdgsError(f"the file declares {count:,} Gaussians in only {stored_byte_count:,} bytes")


def check_byte_count(required_count: int, available_count: int) -> None:
    if required_count > available_count:
        raise DdgsError(f"the file is truncated: expected {required_count:,} bytes, found {available_count:,}")


def resolve_linked_file(directory: Path, name: str) -> Path:
    """The path of the file `name` that a scene refers to, which must be in or below `directory`."""
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise DdgsError(f"the file refers to {name!r}, which is outside its directory")
    if not (directory / name).is_file():
        raise DdgsError(f"the file needs {name!r}, which is missing from {directory}")
    return directory / name


def find_valid_rows(gaussians: Gaussians) -> np.ndarray:
    """A mask of the Gaussians with no NaN, and no infinity except a log-scale of -inf or an opacity logit of ±inf."""
    is_valid = ~np.isnan(gaussians.opacity_logits)

    def check_block(rows: slice) -> None:
        finite_masks = (np.isfinite(array[rows]) for array in (gaussians.means, gaussians.rotations_wxyz, gaussians.sh))
        for is_valid_entry in (*finite_masks, gaussians.log_scales[rows] < np.inf):
            if not is_valid_entry.all():
                is_valid[rows] &= is_valid_entry.reshape(len(is_valid_entry), -1).all(axis=1)

    process_in_blocks(check_block, len(gaussians), 16384)
    return is_valid
