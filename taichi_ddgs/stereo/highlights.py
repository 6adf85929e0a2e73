"""Specular highlights in stereo depth maps.

The virtual image of a light lies behind a glossy surface and is consistent across views, so the geometric consistency
filter does not reject it.
"""

import numpy as np
from scipy.ndimage import binary_dilation, white_tophat

from taichi_ddgs.stereo.data_types import MIN_DEPTH_TOLERANCE

RING_RADIUS = 6
"""For `compute_spot_contrast`, in cells. Higher finds broader highlights, but also bright objects seen through
openings.
"""
_MAX_WIDTH_FRACTION = 1 / 16
"""Of the image's longer side: the ring's diameter, and the width of the widest depression that counts."""
_MIN_CONTRAST = 0.12
"""Of a spot over its ring, from 0 to 1. Lower finds highlights on paler surfaces, and noise."""


def compute_highlight_mask(depth: np.ndarray, spot_contrast: np.ndarray, focal_length: float) -> np.ndarray:
    """Small regions that are both deeper and whiter than their surround. A real concavity is darker."""
    is_spot = spot_contrast > _MIN_CONTRAST
    if not is_spot.any():
        return is_spot
    window_size = max(round(_MAX_WIDTH_FRACTION * max(depth.shape)), 3)
    excess_depth = white_tophat(np.where(depth > 0, depth, 2 * depth.max()), window_size)
    is_concave = excess_depth * focal_length > 2 * MIN_DEPTH_TOLERANCE * depth
    return binary_dilation(is_spot & is_concave, iterations=window_size // 2, mask=is_concave)
