"""Photometric refinement of a rendered depth map, by Gauss-Newton steps on the NCC with its source views."""

from typing import Any

import numpy as np

from taichi_ddgs.device.language import Array, OutputArray, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.images.cache import ImageCache, get_image_region, get_intrinsics
from taichi_ddgs.render.layout import MEDIAN_DEPTH
from taichi_ddgs.stereo.patch import create_patch, fit_patch_to_depth, load_reference_patch, solve_inverse_depth_step

MATCH_STRIDE = 2
"""In pixels. Adjacent patches share most of their pixels, so matching every one adds little but time."""
_MAX_ITERATIONS = 2
"""More correct larger errors; each matches the patch in every source view."""
_MAX_STEP = 1.5
"""In pixel footprints. Larger converges sooner, but may overshoot into another local maximum of the NCC."""
_CONVERGED_STEP = 0.3
"""In pixel footprints. Smaller is more precise, and makes more pixels iterate again."""


def match_depths(image_cache: ImageCache, view: int, image: Any, depth_scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The offset from the rendered depth to the best match (positive: further), and its inverse variance.

    They are of the pixels `[::MATCH_STRIDE, ::MATCH_STRIDE]`. Lengths are in pixel footprints. `image` is the view's
    render, with depths `depth_scale` times the cache's. Both results are 0 where there is no depth or no texture.
    """
    camera = image_cache.cameras[view]
    matches = np.empty((2, -(-camera.height // MATCH_STRIDE), -(-camera.width // MATCH_STRIDE)), np.float32)
    _match_depths(image_cache.greys, image_cache.view_pairs, view, image, depth_scale, matches)
    return matches[0], matches[1]


@kernel
def _match_depths(greys: Array, view_pairs: Array, view: int, image: Array, depth_scale: float, out: OutputArray):
    for row, column in ti.ndrange(out.shape[1], out.shape[2]):
        patch, x, y = create_patch(), MATCH_STRIDE * column, MATCH_STRIDE * row
        out[0, row, column], out[1, row, column] = 0.0, 0.0
        if image[MEDIAN_DEPTH, y, x] > 0:
            image_region, intrinsics = get_image_region(view_pairs, view, 0, 0), get_intrinsics(view_pairs, view, 0)
            plane = fit_patch_to_depth(patch, image, 0, depth_scale, image_region, intrinsics, ti.Vector([x, y]))
            if load_reference_patch(patch, greys, image_region, x, y) > 0:
                initial_q, q_per_footprint = plane[0], plane[0] / intrinsics[0]
                for _ in range(_MAX_ITERATIONS):
                    step, information = solve_inverse_depth_step(patch, greys, view_pairs, view, 0, x, y, plane)
                    plane[0] += ti.math.clamp(step, -_MAX_STEP * q_per_footprint, _MAX_STEP * q_per_footprint)
                    out[0, row, column] = (initial_q - plane[0]) / q_per_footprint
                    out[1, row, column] = information * q_per_footprint**2
                    if ti.abs(step) < _CONVERGED_STEP * q_per_footprint:
                        break
