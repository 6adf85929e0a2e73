"""A signed distance field that follows an open surface where there is one, and closes it smoothly elsewhere.

Screened Poisson reconstruction on a coarse grid decides what is inside. Each finer grid interpolates the previous one,
and takes the distance to the surface in the cells beside it. Cell (i, j, k) is centred at (i, j, k) + 0.5.
"""

import numpy as np
from scipy import fft, ndimage
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg
from scipy.spatial import KDTree

from taichi_ddgs.mesh.clean import compute_vertex_area_vectors, find_boundary_vertices

_SCREENING_WEIGHT = 4.0
"""Per square cell of surface. Higher follows the surface more closely, and needs more iterations."""
_MAX_ITERATION_COUNT = 40
_BAND = 2.5
"""In cells: how far from the surface its distance replaces the coarser field. Wider opens deeper crevices, gives
sheets that were seen from one side more thickness, and needs more queries."""


def compute_solid_field(
    vertices: np.ndarray, faces: np.ndarray, coarse_shape: tuple[int, ...], level_count: int
) -> np.ndarray:
    """A float32 grid of `coarse_shape * 2**level_count` cells, negative inside. `vertices` are in units of its cells.

    The solid does not touch the grid's sides or top. It may touch its bottom, z = 0, which it meets at a right angle.
    """
    area_vectors = compute_vertex_area_vectors(vertices, faces)
    normals = area_vectors / np.linalg.norm(area_vectors, axis=1, keepdims=True).clip(min=1e-300)
    indicator = _solve_indicator(vertices / 2**level_count, area_vectors / 4**level_count, coarse_shape)
    slopes = np.linalg.norm(np.gradient(indicator), axis=0).clip(min=1e-6)
    field = ((0.5 - indicator) / slopes).clip(-_BAND, _BAND)
    tree = KDTree(vertices, balanced_tree=False, compact_nodes=False)
    is_boundary = find_boundary_vertices(faces, len(vertices))
    for level in reversed(range(level_count + 1)):
        _blend_surface_distances(field, tree, normals, is_boundary, 2**level)
        if level:
            field = _upsample(2 * field)
    return field


def _solve_indicator(points: np.ndarray, area_vectors: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """About 1 inside, 0 outside, and 0.5 at `points`."""
    interpolation = _build_interpolation(points, shape)
    components = (interpolation.T @ area_vectors).T.reshape(3, *shape)
    divergence = np.sum([np.gradient(component, axis=axis) for axis, component in enumerate(components)], axis=0)
    weights = _SCREENING_WEIGHT * np.linalg.norm(area_vectors, axis=1)
    screening = (interpolation.T @ interpolation.multiply(weights[:, None])).tocsr().astype(np.float32)
    # The Laplacian is diagonal in these bases: sines vanish at both ends, and type 4 cosines only at the top.
    x, y, z = (np.pi * (np.arange(size) + shift) / size for size, shift in zip(shape, (1, 1, 0.5), strict=True))
    eigenvalues = (6 - 2 * (np.cos(x)[:, None, None] + np.cos(y)[:, None] + np.cos(z))).astype(np.float32)
    inverse_root = eigenvalues**-0.5

    def to_grid(coefficients: np.ndarray) -> np.ndarray:
        grid = fft.idstn(coefficients.reshape(shape) * inverse_root, 2, axes=(0, 1), norm="ortho")
        return fft.idct(grid, 4, norm="ortho").ravel()

    def to_coefficients(grid: np.ndarray) -> np.ndarray:
        coefficients = fft.dstn(grid.reshape(shape), 2, axes=(0, 1), norm="ortho")
        return (fft.dct(coefficients, 4, norm="ortho") * inverse_root).ravel()

    size = eigenvalues.size
    system = LinearOperator((size, size), lambda c: c + to_coefficients(screening @ to_grid(c)), dtype=np.float32)
    right_side = to_coefficients((divergence.ravel() + 0.5 * (interpolation.T @ weights)).astype(np.float32))
    return to_grid(cg(system, right_side, rtol=1e-3, maxiter=_MAX_ITERATION_COUNT)[0]).reshape(shape)


def _build_interpolation(points: np.ndarray, shape: tuple[int, ...]) -> csr_array:
    """The matrix of trilinear weights from the cells to `points`."""
    low = np.floor(points - 0.5).astype(np.int32)
    fractions, columns, weights = (points - 0.5 - low).astype(np.float32), [], []
    for corner in np.ndindex(2, 2, 2):
        columns.append(np.ravel_multi_index(tuple((low + corner).T), shape, mode="clip"))
        weights.append(np.where(corner, fractions, 1 - fractions).prod(axis=1))
    entries = np.stack(weights, axis=1).ravel(), np.stack(columns, axis=1).ravel(), 8 * np.arange(len(points) + 1)
    return csr_array(entries, shape=(len(points), int(np.prod(shape))))


def _blend_surface_distances(
    field: np.ndarray, tree: KDTree, normals: np.ndarray, is_boundary: np.ndarray, cell_size: int
) -> None:
    is_near = np.zeros(field.shape, bool)
    is_near[tuple((tree.data // cell_size).astype(int).clip(0, np.array(field.shape) - 1).T)] = True
    near_indices = np.flatnonzero(ndimage.maximum_filter(is_near, 2 * int(_BAND) + 1))
    for indices in np.array_split(near_indices, len(near_indices) // 2**19 + 1):
        centres = (np.stack(np.unravel_index(indices, field.shape), axis=1) + 0.5) * cell_size
        distances, nearest = tree.query(centres, distance_upper_bound=_BAND * cell_size, workers=-1)
        is_found = np.isfinite(distances)
        indices, distances, nearest = indices[is_found], distances[is_found] / cell_size, nearest[is_found]
        heights = np.vecdot(centres[is_found] - tree.data[nearest], normals[nearest]) / cell_size
        # A tangent plane says nothing about a cell that lies beyond the surface's boundary.
        overhangs = np.sqrt((distances**2 - heights**2).clip(min=0)) * is_boundary[nearest]
        weights = (_BAND - distances).clip(0, 1) * (1.5 - overhangs).clip(0, 1)
        field.ravel()[indices] += weights * (heights - field.ravel()[indices])


def _upsample(field: np.ndarray) -> np.ndarray:
    """Linear interpolation to twice the resolution. `scipy.ndimage.zoom` is many times slower."""
    for axis in (2, 1, 0):
        result = np.repeat(0.75 * field, 2, axis)
        source, target = np.moveaxis(0.25 * field, axis, 0), np.moveaxis(result, axis, 0)
        target[2::2] += source[:-1]
        target[1:-1:2] += source[1:]
        target[[0, -1]] += source[[0, -1]]
        field = result
    return field
