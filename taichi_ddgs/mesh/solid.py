"""One closed, manifold, outward-facing solid from an open surface that stands on the plane z = 0."""

import numpy as np
from manifold3d import Manifold, OpType
from scipy import fft
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.mesh.repair import build_manifold, get_manifold_arrays
from taichi_ddgs.mesh.solid_field import compute_solid_field

MAX_CELL_COUNT = 100_000_000
"""A larger object gets cells wider than a voxel. Each cell takes about 10 bytes at the peak."""
_MAX_COARSE_CELL_COUNT = 2_000_000
"""Of the Poisson solve. More closes holes in finer detail, in proportionally more time."""
_MARGIN = 0.08
"""Around the surface, as a fraction of its longest side. More lets large holes close with a rounder cap."""
_SIMPLIFICATION_TOLERANCE = 0.1
"""In voxels. Higher gives fewer faces, and moves the surface further."""
_MIN_PART_AREA = 200
"""In square cells. A smaller part, about eight cells across, is removed. Lower keeps more, each on a strut."""
_MIN_PLATE_PART_FRACTION = 0.02
"""Of the largest part's area. A smaller standing part gets a strut. Lower adds a plate for a stray fragment."""
_JOINT_THICKNESS = 0.012
"""Of the struts and the plate, as a fraction of the longest side: 1.2 mm in a print of 10 cm."""


def build_solid(
    vertices: np.ndarray, faces: np.ndarray, voxel: float, progress: Progress = ignore_progress
) -> tuple[np.ndarray, np.ndarray]:
    """Returns its vertices and faces. Separate parts are joined by a plate below z = 0, or else by struts."""
    progress("Closing the surface", 0, 3)
    low, high = vertices.min(axis=0), vertices.max(axis=0)
    margin = max(_MARGIN * (high - low).max(), 6 * voxel)
    origin = np.r_[low[:2] - margin, 0]
    extents = high + margin - origin
    cell_size = max(voxel, float(np.cbrt(extents.prod() / MAX_CELL_COUNT)))
    level_count = max(0, int(np.ceil(np.log2(extents.prod() / cell_size**3 / _MAX_COARSE_CELL_COUNT) / 3)))
    shape = tuple(fft.next_fast_len(int(extent / cell_size / 2**level_count) + 2) for extent in extents)
    field = compute_solid_field((vertices - origin) / cell_size, faces, shape, level_count)
    progress("Closing the surface", 1, 3)
    solid = build_manifold(*_extract_closed_surface(field))
    del field
    progress("Closing the surface", 2, 3)
    parts = _list_parts(solid)
    if not parts:
        raise DdgsError("cannot make a solid: the surface encloses no volume")
    solid = _join_parts(parts, max(_JOINT_THICKNESS * (high - low).max() / cell_size, 2))
    solid_vertices, solid_faces = get_manifold_arrays(solid)
    progress("Closing the surface", 3, 3)
    return origin + cell_size * solid_vertices, solid_faces


def simplify_solid(
    vertices: np.ndarray, faces: np.ndarray, voxel: float, max_face_count: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Merges faces where that moves the surface by a small fraction of `voxel`, or by more to meet `max_face_count`.

    The frame is that of `build_solid`. Quadric decimation is faster, but it severs thin parts.
    """
    vertices, tolerance = vertices / voxel, _SIMPLIFICATION_TOLERANCE
    extent, base_height = float(np.ptp(vertices, axis=0).max()), vertices[:, 2].min()
    # Simplification would warp the base, so it is extruded first and cut off again afterwards.
    vertices[vertices[:, 2] < base_height + 1e-3, 2] -= 0.1 * extent
    solid = build_manifold(vertices, faces).simplify(tolerance)
    while max_face_count and solid.num_tri() > max_face_count and tolerance < extent:
        # The face count falls at most with the square of the tolerance, so this step does not overshoot.
        tolerance *= max(np.cbrt(solid.num_tri() / max_face_count), 1.05)
        solid = solid.simplify(tolerance)
    solid = solid.trim_by_plane((0, 0, 1), base_height)
    if not (parts := _list_parts(solid, 0)):
        raise DdgsError(f"cannot make a solid of {max_face_count} faces: use more")
    vertices, faces = get_manifold_arrays(_join_parts(parts, max(_JOINT_THICKNESS * extent, 2)))
    return voxel * vertices, faces


def _extract_closed_surface(field: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    field = np.pad(field, 1, constant_values=1)
    for layer in field:  # a value of zero would put several vertices at the same grid point
        np.copysign(np.maximum(abs(layer), 0.02), layer, out=layer)
    field[:, :, 0] = abs(field[:, :, 1])  # the zero crossing is then exactly halfway, at z = 0
    if field.min() > 0:
        raise DdgsError("cannot make a solid: the surface encloses no volume")
    vertices, faces = marching_cubes(field, 0.0)[:2]
    return vertices.astype(np.float64) - 0.5, faces


def _list_parts(solid: Manifold, min_area: float = _MIN_PART_AREA) -> list[Manifold]:
    """The outer shells, which excludes cavities, largest first."""
    vertices, faces = get_manifold_arrays(solid)
    edges = coo_array(
        (np.ones(2 * len(faces), bool), (faces[:, :2].ravel(), faces[:, 1:].ravel())), (len(vertices),) * 2
    )
    labels = connected_components(edges, directed=False)[1][faces[:, 0]]
    a, b, c = vertices[faces.T]
    area_vectors = np.cross(b - a, c - a) / 2
    volumes = np.bincount(labels, np.vecdot(a, area_vectors))
    areas = np.bincount(labels, np.linalg.norm(area_vectors, axis=1))
    parts = []
    for label in np.argsort(-volumes):
        if volumes[label] > 0 and areas[label] >= min_area:
            indices, part_faces = np.unique(faces[labels == label], return_inverse=True)
            parts.append(build_manifold(vertices[indices], part_faces.reshape(-1, 3)))
    return parts


def _join_parts(parts: list[Manifold], thickness: float) -> Manifold:
    if len(parts) == 1:
        return parts[0]
    points = [get_manifold_arrays(part)[0] for part in parts]
    min_area = _MIN_PLATE_PART_FRACTION * parts[0].surface_area()
    joined = {
        index for index, part in enumerate(parts) if points[index][:, 2].min() < 1e-3 and part.surface_area() > min_area
    }
    joints = []
    if len(joined) > 1:
        outline = np.concatenate([points[index] for index in joined])[:, :2]
        layers = [np.c_[outline, np.full(len(outline), height)] for height in (-thickness, 0.1)]
        joints.append(Manifold.hull_points(np.concatenate(layers)))
    # Prim's algorithm: the nearest loose part gets a strut to the parts that are already joined.
    added = joined or {0}
    gaps: dict[int, tuple[float, np.ndarray, np.ndarray]] = {}
    loose = set(range(len(parts))) - added
    ball = get_manifold_arrays(Manifold.sphere(thickness / 2, 8))[0]
    while loose:
        tree = KDTree(np.concatenate([points[index] for index in added]))
        for index in loose:
            candidates = points[index][:: len(points[index]) // 200 + 1]
            distances, nearest = tree.query(candidates)
            best = distances.argmin()
            if index not in gaps or distances[best] < gaps[index][0]:
                gaps[index] = distances[best], candidates[best], tree.data[nearest[best]]
        added = {min(loose, key=lambda index: gaps[index][0])}
        loose -= added
        strut = np.concatenate([ball + end for end in gaps[min(added)][1:]])
        joints.append(Manifold.hull_points(np.maximum(strut, (-np.inf, -np.inf, 0))))
    return _list_parts(Manifold.batch_boolean([*parts, *joints], OpType.Add), 0)[0]  # a union can enclose cavities
