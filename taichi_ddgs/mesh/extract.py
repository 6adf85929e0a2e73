"""Marching cubes over sparse voxel blocks, one dense chunk at a time, welded into one surface."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import trimesh
from skimage.measure import marching_cubes

from taichi_ddgs.host.progress import Progress
from taichi_ddgs.host.threads import map_in_parallel
from taichi_ddgs.mesh.block_layout import BLOCK_SIZE, pack_keys, unpack_keys
from taichi_ddgs.mesh.tsdf import CONFIRMED, FREE_SPACE, MAX_SUPPORT, VoxelBlocks

CHUNK_BLOCKS = 8
"""Blocks along a chunk's edge. More means fewer marching cubes calls, but more empty voxels in each."""
_CHUNK_VOXELS = CHUNK_BLOCKS * BLOCK_SIZE
_BLOCK_OFFSETS = np.moveaxis(np.indices((CHUNK_BLOCKS + 1,) * 3), 0, -1)
"""One more than a chunk along each axis, because its last cubes have corners in the next chunk."""


@dataclass(frozen=True)
class Surface:
    """A triangle mesh with 8-bit vertex colours, without the caching and validation overhead of a `Trimesh`."""

    vertices: np.ndarray
    faces: np.ndarray
    colours: np.ndarray
    support: np.ndarray
    """float32 per vertex: the weighted fraction of its views that measured it, rather than interpolated it."""

    @staticmethod
    def from_trimesh(mesh: trimesh.Trimesh) -> "Surface":
        visual = mesh.visual.to_color() if mesh.visual.kind == "texture" else mesh.visual
        support = mesh.vertex_attributes.get("support", np.ones(len(mesh.vertices), np.float32))
        colours = np.asarray(visual.vertex_colors)[:, :3]
        return Surface(np.asarray(mesh.vertices), np.asarray(mesh.faces), colours, support)

    @staticmethod
    def concatenate(parts: list["Surface"]) -> "Surface":
        empty = Surface(np.zeros((0, 3)), np.zeros((0, 3), np.int32), np.zeros((0, 3), np.uint8), np.zeros(0, "f4"))
        parts = [empty, *parts]
        vertex_offsets = np.cumsum([0, *(len(part.vertices) for part in parts[:-1])]).tolist()
        return Surface(
            np.concatenate([part.vertices for part in parts]),
            np.concatenate([part.faces + offset for part, offset in zip(parts, vertex_offsets, strict=True)]),
            np.concatenate([part.colours for part in parts]),
            np.concatenate([part.support for part in parts]),
        )

    def select_faces(self, selection: np.ndarray | slice) -> "Surface":
        """The selected faces, with unreferenced vertices removed."""
        faces = self.faces[selection]
        is_used = np.zeros(len(self.vertices), bool)
        is_used[faces] = True
        faces = (np.cumsum(is_used, dtype=np.int32) - 1)[faces]
        return Surface(self.vertices[is_used], faces, self.colours[is_used], self.support[is_used])

    def to_trimesh(self, metadata: dict[str, Any] | None = None) -> trimesh.Trimesh:
        mesh = trimesh.Trimesh(self.vertices, self.faces, vertex_colors=self.colours, metadata=metadata, process=False)
        mesh.vertex_attributes["support"] = self.support
        return mesh


def extract_surface(blocks: VoxelBlocks, progress: Progress) -> Surface:
    """The zero level set, in voxel coordinates, with normals towards positive distances."""
    chunk_origins = unpack_keys(np.unique(pack_keys(unpack_keys(blocks.keys) // CHUNK_BLOCKS))) * CHUNK_BLOCKS
    parts = []
    for done_count, part in enumerate(map_in_parallel(lambda origin: _extract_chunk(blocks, origin), chunk_origins), 1):
        if part is not None:
            parts.append(part)
        progress("Extracting the surface", done_count, len(chunk_origins))
    return _weld_chunks(Surface.concatenate(parts))


def _extract_chunk(blocks: VoxelBlocks, origin: np.ndarray) -> Surface | None:
    """`origin` is in block coordinates."""
    keys = pack_keys(origin + _BLOCK_OFFSETS)
    block_indices = np.searchsorted(blocks.keys, keys).clip(max=len(blocks.keys) - 1)
    distances = blocks.distances[block_indices]
    distances[blocks.keys[block_indices] != keys] = np.nan
    distances = distances.transpose(0, 3, 1, 4, 2, 5).reshape((_CHUNK_VOXELS + BLOCK_SIZE,) * 3)
    distances = distances[: _CHUNK_VOXELS + 1, : _CHUNK_VOXELS + 1, : _CHUNK_VOXELS + 1]
    if (triangulation := _run_marching_cubes(distances)) is None:
        return None
    vertices, faces = triangulation
    # Each vertex lies on the grid edge between one inner (negative) and one outer voxel.
    low, high = np.floor(vertices).astype(int).T, np.ceil(vertices).astype(int).T
    is_low_inner = distances[tuple(low)] < 0
    inner, outer = (
        (block_indices[tuple(voxels // BLOCK_SIZE)], *voxels % BLOCK_SIZE)
        for voxels in (np.where(is_low_inner, low, high), np.where(is_low_inner, high, low))
    )
    # A jump from far inside to free space is an occlusion boundary, not a zero crossing of the distance.
    is_discontinuity = (blocks.states[outer] == FREE_SPACE) & (blocks.distances[inner] < -blocks.truncation * 0.4)
    is_valid = ((blocks.states[inner] == CONFIRMED) | (blocks.states[outer] == CONFIRMED)) & ~is_discontinuity
    faces = faces[is_valid[faces].any(axis=1)]
    support = blocks.support[inner] / np.float32(MAX_SUPPORT)
    return Surface(vertices + BLOCK_SIZE * origin.astype(np.float64), faces, blocks.colours[inner], support)


def _run_marching_cubes(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The vertices, and the faces of the cubes that have no NaN corner. None if there are no such faces."""
    is_known = ~np.isnan(distances)
    all_known, any_inside, any_outside = is_known, distances < 0, distances >= 0
    for _ in range(3):
        all_known = np.moveaxis(all_known[1:] & all_known[:-1], 0, -1)
        any_inside, any_outside = (np.moveaxis(mask[1:] | mask[:-1], 0, -1) for mask in (any_inside, any_outside))
    if not (all_known & any_inside & any_outside).any():
        return None
    # A distance of zero would put the vertices of several edges at the same grid point.
    field = np.where(distances < 0, np.minimum(distances, -0.01), np.fmax(distances, 0.01))
    vertices, faces = marching_cubes(field, 0.0, mask=is_known)[:2]
    face_cubes = vertices[faces.T].mean(axis=0).astype(int).clip(max=_CHUNK_VOXELS - 1)
    return vertices, faces[all_known[tuple(face_cubes.T)]]


def _weld_chunks(surface: Surface) -> Surface:
    """Merges duplicate vertices on chunk borders. Both chunks compute them bit-identically."""
    border_indices = np.flatnonzero((surface.vertices % _CHUNK_VOXELS == 0).any(axis=1))
    _, first, inverse = np.unique(surface.vertices[border_indices], axis=0, return_index=True, return_inverse=True)
    new_indices = np.arange(len(surface.vertices), dtype=np.int32)
    new_indices[border_indices] = border_indices[first][inverse.ravel()]
    return replace(surface, faces=new_indices[surface.faces]).select_faces(slice(None))
