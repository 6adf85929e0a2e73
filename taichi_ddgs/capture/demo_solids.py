"""The demo's object: a slab that carries a box, a sphere and a torus. Millimetres, with z up.

Points and directions here are shaped (3, n), which NumPy handles several times faster than (n, 3).
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

Vector = tuple[float, float, float]


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt((vectors * vectors).sum(axis=0))


def _make_column(vector: Vector, reference_array: np.ndarray) -> np.ndarray:
    return np.array(vector, reference_array.dtype)[:, None]


@dataclass(frozen=True)
class Box:
    centre: Vector
    half_size: Vector
    degrees_about_z: float = 0.0

    def _rotate_to_local(self, vectors: np.ndarray) -> np.ndarray:
        cos, sin = np.cos(np.radians(self.degrees_about_z)), np.sin(np.radians(self.degrees_about_z))
        return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]], vectors.dtype) @ vectors

    def transform_to_local(self, points: np.ndarray) -> np.ndarray:
        return self._rotate_to_local(points - _make_column(self.centre, points))

    def compute_signed_distance(self, points: np.ndarray) -> np.ndarray:
        excess = np.abs(self.transform_to_local(points)) - _make_column(self.half_size, points)
        return _compute_norms(np.maximum(excess, 0)) + np.minimum(excess.max(axis=0), 0)

    def compute_face_distance(self, points: np.ndarray, axis: int, side: int) -> np.ndarray:
        local = self.transform_to_local(points)
        excess = np.maximum(np.abs(local) - _make_column(self.half_size, points), 0)
        excess[axis] = local[axis] - side * self.half_size[axis]
        return _compute_norms(excess)

    def compute_ray_interval(self, origins: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distances at which each ray enters and leaves the box (the slab test)."""
        directions = self._rotate_to_local(directions)
        inverse = 1 / np.where(directions == 0, 1e-20, directions)
        middle, half_length = (
            -self.transform_to_local(origins) * inverse,
            _make_column(self.half_size, origins) * np.abs(inverse),
        )
        return (middle - half_length).max(axis=0), (middle + half_length).min(axis=0)

    def intersect_rays(self, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        near, far = self.compute_ray_interval(origins, directions)
        return np.where((near > 0) & (near < far), near, np.inf)


@dataclass(frozen=True)
class Sphere:
    centre: Vector
    radius: float

    def compute_signed_distance(self, points: np.ndarray) -> np.ndarray:
        return _compute_norms(points - _make_column(self.centre, points)) - self.radius

    def intersect_rays(self, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        to_centre = _make_column(self.centre, origins) - origins
        closest = (to_centre * directions).sum(axis=0)
        half_chord_squared = self.radius**2 - ((to_centre - closest * directions) ** 2).sum(axis=0)
        near = closest - np.sqrt(np.abs(half_chord_squared))
        return np.where((half_chord_squared > 0) & (near > 0), near, np.inf)


@dataclass(frozen=True)
class Torus:
    """Its axis is z."""

    centre: Vector
    ring_radius: float
    tube_radius: float

    def compute_signed_distance(self, points: np.ndarray) -> np.ndarray:
        x, y, z = points - _make_column(self.centre, points)
        return np.sqrt((np.sqrt(x * x + y * y) - self.ring_radius) ** 2 + z * z) - self.tube_radius

    def intersect_rays(self, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Sphere tracing, to a tolerance of 0.002 mm."""
        outer = self.ring_radius + self.tube_radius
        near, far = Box(self.centre, (outer, outer, self.tube_radius)).compute_ray_interval(origins, directions)
        origins = np.broadcast_to(origins, directions.shape)
        hits = np.full_like(near, np.inf)
        rays = np.flatnonzero(np.maximum(near, 0) < far)
        ray_distances = np.maximum(near[rays], 0)
        while len(rays):
            step = self.compute_signed_distance(
                origins.take(rays, axis=1) + ray_distances * directions.take(rays, axis=1)
            )
            ray_distances += step
            has_converged = step < 2e-3
            hits[rays[has_converged]] = ray_distances[has_converged]
            is_active = ~has_converged & (ray_distances < far[rays])
            rays, ray_distances = rays[is_active], ray_distances[is_active]
        return hits


Solid = Box | Sphere | Torus

SLAB = Box((0, 0, -5), (62, 52, 5))
BOX = Box((-29, 19, 21), (18, 15, 21), degrees_about_z=25)
SPHERE = Sphere((30, 17, 22), 22)
TORUS = Torus((-3, -24, 8), 17, 8)
SOLIDS: tuple[Solid, ...] = (SLAB, BOX, SPHERE, TORUS)
BOUNDS = ((-62, -52, -10), (62, 52, 44))


def trace_rays(origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """The distance along each unit ray to its first intersection with the object, or infinity."""
    return reduce(np.minimum, (solid.intersect_rays(origins, directions) for solid in SOLIDS))


def compute_normals(solid: Solid, points: np.ndarray) -> np.ndarray:
    steps = 0.01 * np.eye(3, dtype=points.dtype)[..., None]
    gradient = np.array(
        [solid.compute_signed_distance(points + step) - solid.compute_signed_distance(points - step) for step in steps]
    )
    return gradient / _compute_norms(gradient)


def compute_unsigned_distance(points: np.ndarray) -> np.ndarray:
    """The distance to the object's surface, which excludes the contact area of the box and the slab."""
    faces = [(axis, side) for axis in range(3) for side in (-1, 1)]
    is_under_box = (np.abs(BOX.transform_to_local(points)) < _make_column(BOX.half_size, points))[:2].all(axis=0)
    distances = [np.where(is_under_box, np.inf, SLAB.compute_face_distance(points, 2, 1))]
    distances += [SLAB.compute_face_distance(points, *face) for face in faces if face != (2, 1)]
    distances += [BOX.compute_face_distance(points, *face) for face in faces if face != (2, -1)]
    distances += [np.abs(solid.compute_signed_distance(points)) for solid in (SPHERE, TORUS)]
    return reduce(np.minimum, distances)
