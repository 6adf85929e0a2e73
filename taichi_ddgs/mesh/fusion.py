"""TSDF fusion of depth maps into a coloured mesh: one pass to allocate voxel blocks, and one to integrate."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import trimesh

from taichi_ddgs.device import runtime
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.mesh.block_layout import plan_block_layout
from taichi_ddgs.mesh.clean import remove_overlap, remove_small_components
from taichi_ddgs.mesh.extract import Surface, extract_surface
from taichi_ddgs.mesh.limits import check_options
from taichi_ddgs.mesh.occupancy import estimate_occupancy
from taichi_ddgs.mesh.sampling import DepthMap, upload_depth_map
from taichi_ddgs.mesh.tsdf import TRUNCATION, TsdfVolume

DEFAULT_MEMORY = 2 << 30
MIN_MEMORY = 1 << 20
BYTES_PER_BLOCK = 4096
"""Half is for a block's voxels on the device; the rest is for their host copy and their part of the mesh."""
CELLS_PER_BLOCK = 3
"""Occupancy cells per block of the budget. More fit the blocks to the surface more tightly, and use more memory."""


def fuse(
    maps: Sequence[DepthMap],
    *,
    voxel: float | None = None,
    crop: np.ndarray | None = None,
    memory: int = DEFAULT_MEMORY,
    noise_ratio: float = 1.0,
    require_two_views: bool = True,
    progress: Progress = ignore_progress,
) -> trimesh.Trimesh:
    """Fuses `maps` into a mesh with vertex colours. Its `metadata["voxel"]` is the voxel size used.

    `voxel`, `crop` (a box's minimum and maximum corner) and the result are in the maps' frame and units. The default
    voxel is about `noise_ratio` pixel footprints on the subject, or as fine as `memory` bytes allow. Each map is
    fetched twice. With `require_two_views`, and over three maps, surface that only one map has is left out.
    """
    crop = None if crop is None else np.asarray(crop, np.float64)
    check_options(voxel, crop)
    if memory < MIN_MEMORY:
        raise DdgsError(f"the memory budget must be at least {MIN_MEMORY} bytes, not {memory}")

    max_block_count = memory // BYTES_PER_BLOCK
    min_view_count = 2 if require_two_views and len(maps) > 3 else 1
    occupancy = estimate_occupancy(maps, crop, CELLS_PER_BLOCK * max_block_count, progress)
    if voxel is None:
        occupancy = replace(occupancy, subject_footprint=noise_ratio * occupancy.subject_footprint)
    layout = plan_block_layout(occupancy, voxel, max_block_count, require_two_views=min_view_count > 1)
    if not layout.levels:
        raise DdgsError("the mesh is empty: no two views see the same surface")

    runtime.start()
    volumes = [TsdfVolume(keys, scale, occupancy.depth_noise) for scale, keys in layout.levels.items()]
    for index in range(len(maps)):
        device_map = upload_depth_map(maps[index], layout.origin, layout.voxel_size)
        for volume in volumes:
            volume.integrate(*device_map)
        progress("Fusing depth", index + 1, len(maps))

    surface = Surface.concatenate([])
    for volume in volumes:
        voxel_size = volume.voxel_size * layout.voxel_size
        level = extract_surface(volume.move_to_host(min_view_count), progress)
        level = replace(level, vertices=layout.origin + level.vertices * voxel_size)
        level = remove_small_components(remove_overlap(level, surface, TRUNCATION * voxel_size))
        surface = Surface.concatenate([surface, level])
    if crop is not None:
        is_inside = ((surface.vertices >= crop[0]) & (surface.vertices <= crop[1])).all(axis=1)
        surface = surface.select_faces(is_inside[surface.faces].all(axis=1))
    if not len(surface.faces):
        raise DdgsError(
            f"the mesh is empty: the views agree on no surface wider than a few voxels of {layout.voxel_size:.3g}"
        )
    return surface.to_trimesh({"voxel": layout.voxel_size})
