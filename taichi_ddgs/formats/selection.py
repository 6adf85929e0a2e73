"""Filtering of Gaussians by position and opacity."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from taichi_ddgs.gaussians import Scene


def filter_scene(scene: Scene, *, box: tuple[ArrayLike, ArrayLike] | None = None, min_opacity: float = 0.0) -> Scene:
    """The Gaussians with at least `min_opacity` whose centres lie in `box`: opposite corners in world space."""
    is_kept = scene.gaussians.opacities >= min_opacity
    if box is not None:
        low, high = np.sort(np.array(box, np.float64), axis=0) - scene.offset
        is_kept &= ((scene.gaussians.means >= low) & (scene.gaussians.means <= high)).all(axis=1)
    return replace(scene, gaussians=scene.gaussians if is_kept.all() else scene.gaussians[is_kept])
