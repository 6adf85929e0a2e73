"""UV unwrapping into a square texture atlas, with xatlas."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xatlas

from taichi_ddgs.mesh.clean import compute_vertex_normals
from taichi_ddgs.mesh.decimate import DecimatedLevel

MAX_PATCH_FACES = 1000
"""Faces per input to xatlas, whose time is superlinear in chart size. Fewer is faster, but makes more seams."""
MAX_PACKING_SIZE = 1024
"""In texels. Larger atlases are packed at this size and scaled up, which is faster but widens the gutters."""


@dataclass(frozen=True)
class UnwrappedMesh:
    """A mesh whose vertices are duplicated along chart seams."""

    vertices: np.ndarray
    normals: np.ndarray
    """Equal on both sides of a seam."""
    uv: np.ndarray
    """From 0 to 1, with v upwards."""
    source_edge_lengths: np.ndarray
    """Each vertex's `DecimatedLevel.source_edge_length`."""
    faces: np.ndarray


def unwrap_mesh(levels: list[DecimatedLevel], texture_size: int) -> UnwrappedMesh:
    """Each level's texel size is proportional to its source edge length, so a coarse background uses few texels."""
    atlas, patches = xatlas.Atlas(), []
    for level in levels:
        normals = compute_vertex_normals(level.vertices, level.faces)
        for face_indices in _partition_faces(level.vertices[level.faces].mean(axis=1), np.arange(len(level.faces))):
            vertex_indices, faces = np.unique(level.faces[face_indices], return_inverse=True)
            vertices = level.vertices[vertex_indices]
            normalised_vertices = (vertices - vertices.mean(axis=0)) / level.source_edge_length
            atlas.add_mesh(normalised_vertices.astype(np.float32), faces.reshape(-1, 3).astype(np.uint32))
            patches.append((vertices, normals[vertex_indices], level.source_edge_length))
    options = xatlas.PackOptions()
    options.resolution = min(texture_size, MAX_PACKING_SIZE)
    options.padding = 1 if texture_size > MAX_PACKING_SIZE else 2
    chart_options = xatlas.ChartOptions()
    chart_options.max_iterations = 0  # regrowing the charts takes 60% longer, for 2% fewer vertices and the same area
    atlas.generate(chart_options, options)

    parts, vertex_offset = [], 0
    for index, (vertices, normals, edge_length) in enumerate(patches):
        vertex_indices, faces, uv = atlas[index]
        uv = 0.5 + (uv - 0.5) * (1 - 2 / texture_size)  # samplers wrap around, so no chart may touch the border
        edge_lengths = np.full(len(uv), edge_length)
        parts.append((vertices[vertex_indices], normals[vertex_indices], uv, edge_lengths, faces + vertex_offset))
        vertex_offset += len(uv)
    return UnwrappedMesh(*map(np.concatenate, zip(*parts, strict=True)))


def _partition_faces(centroids: np.ndarray, face_indices: np.ndarray) -> Iterator[np.ndarray]:
    """Splits at the median of the axis of greatest variance, recursively, down to `MAX_PATCH_FACES`."""
    if len(face_indices) <= MAX_PATCH_FACES:
        yield face_indices
    else:
        axis = centroids[face_indices].std(axis=0).argmax()
        for half in np.array_split(face_indices[np.argsort(centroids[face_indices, axis])], 2):
            yield from _partition_faces(centroids, half)
