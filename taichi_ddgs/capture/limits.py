"""Limits on the size of a capture."""

from taichi_ddgs.errors import DdgsError

MIN_VIEWS = 3
MAX_VIEWS = 50_000
MAX_UNPOSED_VIEWS = 3_000
MAX_PIXELS = 300_000_000
"""In one photograph or mask"""
MAX_POINTS = 500_000
"""Larger sparse point clouds are subsampled to this count, which bounds memory and initialisation time"""
DEFAULT_LONG_SIDE = 1600
"""In pixels, as in 3DGS. Training time and memory grow with its square."""
MIN_IMAGE_SIDE = 8
"""In pixels, at the working resolution"""


def check_view_count(count: int, source: object) -> None:
    if count > MAX_VIEWS:
        raise DdgsError(f"{source} has {count:,} views, and the limit is {MAX_VIEWS:,}")
