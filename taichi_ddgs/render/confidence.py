"""The confidence that a pixel's blended depths belong to one surface."""

from typing import Any

from taichi_ddgs.device.language import ti

_Values: Any = float
"""A float to Taichi. Called from Python, the function also takes NumPy arrays."""


@ti.pyfunc
def compute_depth_confidence(weighted_depth: _Values, distortion: _Values, relative_thickness: float) -> Any:
    """1 on a thin surface, 0.5 where the depths' standard deviation is `relative_thickness` times their mean, and
    towards 0 at a silhouette.

    `weighted_depth` and `distortion` are the DEPTH and DISTORTION channels.
    """
    max_distortion = (relative_thickness * weighted_depth) ** 2
    return max_distortion / (max_distortion + distortion + 1e-37)
