"""Depth maps without the pixels that deleted Gaussians cover."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from taichi_ddgs.capture import View
from taichi_ddgs.gaussians import SH_DC, Scene
from taichi_ddgs.mesh.depth_maps import DepthMaps
from taichi_ddgs.render.renderer import Renderer


class MaskedDepthMaps(DepthMaps):
    """A pixel has no confidence if the deleted Gaussians of `scene` make up most of it.

    Rendering depth without them would not do: the photographs still show what was deleted, and it would be painted
    onto whatever lies behind.
    """

    def __init__(self, file: Path, views: Sequence[View], scene: Scene, is_deleted: np.ndarray) -> None:
        sh = np.broadcast_to(((is_deleted - 0.5) / SH_DC)[:, None, None], (len(is_deleted), 1, 3))
        renderer = Renderer(replace(scene, gaussians=replace(scene.gaussians, sh=sh)))
        super().__init__(file, views)
        # Rendered now, because maps are fetched on worker threads, which cannot launch kernels.
        frames = (renderer.render(view.camera) for view in self._views)
        self._packed_masks = [np.packbits(frame.colour[..., 0] > 0.5 * frame.alpha) for frame in frames]

    def __getitem__(self, index: Any) -> Any:
        depth_map = super().__getitem__(index)
        is_deleted = np.unpackbits(self._packed_masks[index], count=depth_map.depth.size).reshape(depth_map.depth.shape)
        return replace(depth_map, confidence=depth_map.confidence * (is_deleted == 0))
