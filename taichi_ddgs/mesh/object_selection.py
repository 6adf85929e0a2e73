"""Finds the object that the cameras circle, and separates it from the table that it stands on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull, KDTree
from scipy.spatial.transform import Rotation
from trimesh.bounds import oriented_bounds_2D

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.geometry.attention import Attention
from taichi_ddgs.geometry.planes import Plane, fit_plane_ransac
from taichi_ddgs.geometry.similarity import Similarity
from taichi_ddgs.mesh.clean import MIN_COMPONENT_FACES, compute_vertex_normals, label_components
from taichi_ddgs.mesh.extract import Surface

_SAMPLE_COUNT, _RANSAC_POINT_COUNT, _RANSAC_TRIAL_COUNT, _MAX_PLANE_COUNT = 100_000, 4000, 150, 4
"""More of each finds smaller tables among more clutter, in proportionally more time."""
_GRID_SIZE = 256
"""Cells along the searched cube. Parts in adjacent cells are one cluster, so more separates closer neighbours."""
_PLANE_TOLERANCE = 0.015
"""In field radii. Higher accepts a rougher table, and merges it with a flatter object."""
_MIN_LEVEL_COSINE = np.cos(np.radians(35))
"""Between a table and the cameras' up direction, and between its faces and itself. Lower accepts slopes."""
_MAX_TABLE_RELIEF = 0.1
"""In field radii: the height to which a table may rise gently, as cloth or a false bump does. Higher also removes
more of an object that slopes down to the table."""
_MIN_CLUSTER_ATTENTION = 0.1
"""Relative to the cluster with the most. Lower keeps more of a group of objects, and more clutter beside one."""
_MIN_ATTENTION_ABOVE = 0.3
"""The share of the attention above a table. Lower mistakes an object's flat top for a table under its handle."""
_MAX_PASSING_RATIO = 0.25
"""Around an object's contact with a table: the steep surface just below the table, relative to the table's own. Higher
tolerates a noisier table, and lets a plane that fits something else cut through the object."""
_MIN_PLINTH_SIDES = 0.1
"""The area of a plinth's sides, relative to its top. Lower keeps thinner plinths, and ragged patches of table."""
_MAX_PLINTH_WIDTH = 2.5
"""Relative to what stands on it. Higher keeps wider plinths, and turntables."""
_MIN_PLINTH_FRAMING = 0.8
"""How often a support's outskirts are in the frame, relative to those of what stands on it. From this value it is a
plinth that the photographer included, and is kept. Lower keeps small tables."""
_MIN_RECTANGULARITY = 0.9
"""The footprint's area over that of its smallest rectangle, from which its sides set the heading. A circle has 0.79.
Lower also turns rounded objects away from the first camera."""


@dataclass(frozen=True, eq=False)
class ObjectSelection:
    surface: Surface
    is_selected: np.ndarray
    """Per face of `surface`."""
    transform: Similarity
    """Rigid. It stands the object on the origin, with +Z up and the first camera roughly towards -Y."""
    margin: float
    """The gap that separates the object from its neighbours."""

    def compute_bounds(self) -> np.ndarray:
        """A box in the levelled frame that contains the object and the margin."""
        vertices = self.transform.transform_points(self.surface.select_faces(self.is_selected).vertices)
        return np.array([vertices.min(axis=0) - self.margin, vertices.max(axis=0) + self.margin])

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """A mask of the points that are nearer to the object than to the rest of `surface`, and on or inside it."""
        vertices, faces = self.surface.vertices, self.surface.faces
        is_object = np.zeros(len(vertices), bool)
        is_object[faces[self.is_selected]] = True
        (low, high), level_points = self.compute_bounds(), self.transform.transform_points(points)
        is_contained = ((level_points > low) & (level_points < high)).all(axis=1)
        points = points[is_contained]
        distances, nearest = KDTree(vertices, balanced_tree=False, compact_nodes=False).query(points, workers=-1)
        is_inside = np.vecdot(points - vertices[nearest], compute_vertex_normals(vertices, faces)[nearest]) < 0
        is_contained[is_contained] = is_object[nearest] & (is_inside | (distances < 2 * self.margin))
        return is_contained


def select_object(surface: Surface, cameras: Sequence[Camera], up: np.ndarray, voxel: float) -> ObjectSelection:
    """`up` may be some tens of degrees off; the table's normal replaces it."""
    search = _ObjectSearch(surface, cameras, voxel)
    is_object, table = search.select_clusters(np.ones(len(surface.vertices), bool)), None
    for plane in search.find_level_planes(up):
        is_above = search.select_above(plane, is_object)
        # Of the planes that lie clear below the object, the widest has the most accurate normal.
        if table is not None and plane.deviations[1] < table.deviations[1] and is_above[is_object].all():
            continue
        if search.is_support(plane, is_above, is_object):
            up = plane.normal
            if not search.is_plinth(plane, is_above, is_object):
                is_object, table = is_above, plane
    is_selected = _remove_fragments(surface, is_object[surface.faces].all(axis=1))
    if not is_selected.any():
        raise DdgsError("cannot find an object: the cameras do not converge on any part of the mesh")

    vertices = surface.select_faces(is_selected).vertices
    up = up if table is None else table.normal
    right = np.cross(search.attention.focus - cameras[0].position, up)
    if np.linalg.norm(right) < 0.1 * search.attention.camera_distance:  # the first camera looks straight down
        right = np.cross(np.cross(up, cameras[0].rotation[0]), up)
    right /= np.linalg.norm(right)
    rotation = np.array([right, np.cross(up, right), up])
    rotation = _align_with_footprint(rotation, vertices - search.attention.focus)
    points = (vertices - search.attention.focus) @ rotation.T
    base = np.r_[(points.min(axis=0) + points.max(axis=0))[:2] / 2, points[:, 2].min()]
    return ObjectSelection(
        surface, is_selected, Similarity(rotation, search.attention.focus + base @ rotation), search.cell_size
    )


class _ObjectSearch:
    """Its masks are over the vertices of `surface`."""

    def __init__(self, surface: Surface, cameras: Sequence[Camera], voxel: float) -> None:
        self._surface, self._voxel = surface, voxel
        self._normals = compute_vertex_normals(surface.vertices, surface.faces)
        self._samples = np.random.default_rng(0).permutation(len(surface.vertices))[:_SAMPLE_COUNT]
        self.attention = Attention.from_points(surface.vertices[self._samples], cameras)
        self._tolerance = max(_PLANE_TOLERANCE * self.attention.field_radius, voxel)
        half_side = min(self.attention.camera_distance, 4 * self.attention.field_radius)
        self.cell_size = max(2 * half_side / _GRID_SIZE, 1.5 * voxel)
        self._grid_shape = (int(2 * half_side / self.cell_size) + 1,) * 3
        cells = np.floor((surface.vertices - self.attention.focus + half_side) / self.cell_size).astype(np.int64)
        self._is_in_grid = ((cells >= 0) & (cells < self._grid_shape)).all(axis=1)
        self._cells = np.ravel_multi_index(tuple(cells.T), self._grid_shape, mode="clip")

    def select_clusters(self, is_candidate: np.ndarray) -> np.ndarray:
        """The candidates in the spatial clusters that get the most attention."""
        is_candidate = is_candidate & self._is_in_grid
        labels = (
            ndimage.label(self._mark_cells(is_candidate), np.ones((3, 3, 3)))[0].ravel()[self._cells] * is_candidate
        )
        weights = np.bincount(labels[self._samples], self.attention.weights, labels.max() + 1)
        weights[0] = 0
        return (weights > _MIN_CLUSTER_ATTENTION * weights.max())[labels]

    def find_level_planes(self, up: np.ndarray) -> list[Plane]:
        """The largest upward-facing planes around the focus, lowest first."""
        is_level = self._is_in_grid & (self._normals @ up > _MIN_LEVEL_COSINE)
        indices = self._samples[is_level[self._samples]][:_RANSAC_POINT_COUNT]
        points, normals = self._surface.vertices[indices], self._normals[indices]
        min_inlier_count, planes = max(len(points) // 50, 20), []

        def is_eligible(plane: Plane, _sample_index: int) -> np.ndarray:
            return (abs(normals @ plane.normal) > _MIN_LEVEL_COSINE) & (abs(plane.normal @ up) > _MIN_LEVEL_COSINE)

        for _ in range(_MAX_PLANE_COUNT):
            fit = fit_plane_ransac(points, self._tolerance, min_inlier_count, _RANSAC_TRIAL_COUNT, is_eligible)
            if fit is None:
                break
            plane, inliers = fit[0], points[fit[1]]
            # A wide table is seldom flat, and only its part around the object matters.
            is_near = np.linalg.norm(inliers - self.attention.focus, axis=1) < self.attention.field_radius
            inliers = inliers[is_near] if is_near.sum() >= min_inlier_count else inliers
            for _ in range(3):  # trimming removes the bias from low objects and from the table's edges
                distances = abs(plane.compute_signed_distances(inliers))
                plane = Plane.from_points(inliers[distances <= 4 * np.median(distances)])
            planes.append(replace(plane, normal=plane.normal * np.sign(plane.normal @ up)))
            is_left = abs(plane.compute_signed_distances(points)) > 2 * self._tolerance
            points, normals = points[is_left], normals[is_left]
        return sorted(planes, key=lambda plane: -plane.compute_signed_distances(self.attention.focus))

    def select_above(self, plane: Plane, is_candidate: np.ndarray) -> np.ndarray:
        """The clusters that remain when `plane` is removed as a table."""
        heights, noise = plane.compute_signed_distances(self._surface.vertices), 4 * plane.deviations[2] + self._voxel
        is_level = self._normals @ plane.normal > _MIN_LEVEL_COSINE
        is_gentle = is_level & (abs(heights) < _MAX_TABLE_RELIEF * self.attention.field_radius)
        faces = self._surface.faces
        labels = label_components(replace(self._surface, faces=faces[is_gentle[faces].all(axis=1)]))
        is_candidate = is_candidate & ~np.isin(labels, labels[is_level & (abs(heights) < noise / 2)])
        is_clear = self.select_clusters(is_candidate & (heights > noise + self._tolerance))
        # The object continues down into the table's noise.
        is_near = self._dilate(is_clear, noise + self._tolerance)
        return is_clear | (is_candidate & is_near & (heights > 0) & (heights <= noise + self._tolerance))

    def is_support(self, plane: Plane, is_above: np.ndarray, is_object: np.ndarray) -> bool:
        """Whether much of the object is above `plane`, and stands on it instead of passing through it."""
        weights, is_on_plane = self.attention.weights, self._select_plane(plane)
        total_weight = weights[(is_object & ~is_on_plane)[self._samples]].sum()
        if weights[is_above[self._samples]].sum() <= _MIN_ATTENTION_ABOVE * total_weight:
            return False
        heights, depth = plane.compute_signed_distances(self._surface.vertices), 2 * self._tolerance
        is_contact = self._dilate(is_above & (heights < depth), 2 * depth)
        is_passing = self._select_sides(plane, is_object) & (heights > -depth)
        return bool(
            np.count_nonzero(is_contact & is_passing) <= _MAX_PASSING_RATIO * np.count_nonzero(is_contact & is_on_plane)
        )

    def is_plinth(self, plane: Plane, is_above: np.ndarray, is_object: np.ndarray) -> bool:
        """Whether `plane` is the top of a block that is framed as what stands on it is, and is not much wider."""
        is_on_plane = self._select_plane(plane)
        if np.count_nonzero(self._select_sides(plane, is_object)) <= _MIN_PLINTH_SIDES * np.count_nonzero(is_on_plane):
            return False
        points = self._surface.vertices[self._samples[is_above[self._samples]]]
        footprint = points - np.outer(plane.compute_signed_distances(points), plane.normal)
        top = self._surface.vertices[is_on_plane]
        if np.linalg.norm(top.std(axis=0)) > _MAX_PLINTH_WIDTH * np.linalg.norm(footprint.std(axis=0)):
            return False
        below, above = (
            np.quantile(self.attention.framed_fractions[mask[self._samples]], 0.05)
            for mask in ((is_object & ~is_above) | is_on_plane, is_above)
        )
        return bool(below >= _MIN_PLINTH_FRAMING * above)

    def _select_sides(self, plane: Plane, is_object: np.ndarray) -> np.ndarray:
        """The object's steep surface below `plane`."""
        is_below = plane.compute_signed_distances(self._surface.vertices) < -self._tolerance / 2
        return is_object & is_below & (abs(self._normals @ plane.normal) < 0.5)

    def _dilate(self, mask: np.ndarray, distance: float) -> np.ndarray:
        size = 2 * int(np.ceil(distance / self.cell_size)) + 1
        return ndimage.maximum_filter(self._mark_cells(mask), size).ravel()[self._cells] & self._is_in_grid

    def _select_plane(self, plane: Plane) -> np.ndarray:
        is_near = abs(plane.compute_signed_distances(self._surface.vertices)) < self._tolerance
        return is_near & self._is_in_grid & (self._normals @ plane.normal > _MIN_LEVEL_COSINE)

    def _mark_cells(self, mask: np.ndarray) -> np.ndarray:
        grid = np.zeros(self._grid_shape, bool)
        grid.ravel()[self._cells[mask]] = True
        return grid


def _align_with_footprint(rotation: np.ndarray, points: np.ndarray) -> np.ndarray:
    """If `points` have a rectangular footprint, turns `rotation` about Z to its sides, by at most 45°."""
    hull = ConvexHull(points @ rotation[:2].T, qhull_options="QJ")  # joggling accepts a footprint that is a line
    transform, extents = oriented_bounds_2D(hull.points[hull.vertices])
    if hull.volume < _MIN_RECTANGULARITY * extents.prod():
        return rotation
    angle = (np.arctan2(transform[1, 0], transform[0, 0]) + np.pi / 4) % (np.pi / 2) - np.pi / 4
    return Rotation.from_euler("z", angle).as_matrix() @ rotation


def _remove_fragments(surface: Surface, is_selected: np.ndarray) -> np.ndarray:
    labels = label_components(replace(surface, faces=surface.faces[is_selected]))[surface.faces[:, 0]]
    return is_selected & (np.bincount(labels, is_selected)[labels] >= MIN_COMPONENT_FACES)
