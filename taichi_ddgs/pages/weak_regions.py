"""The parts of a mesh that were interpolated rather than measured, and the photographs that see them."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

import numpy as np
from scipy.spatial import KDTree
from trimesh import Trimesh

from taichi_ddgs.pages.photo_scores import PhotoScore

_MIN_MEASURED_SUPPORT = 0.5
_MAX_FACE_COUNT, _SAMPLE_COUNT = 100_000, 10_000
"""The faces that are considered, and the points drawn from them by area. More of either find smaller regions."""
_RADIUS_PER_DIAGONAL, _RADIUS_PER_DISTANCE = 0.06, 0.4
"""A region's radius is the smaller of these fractions of the mesh's diagonal and of its distance from the cameras.

Higher merges neighbouring regions, and locates each less precisely.
"""
_MIN_REGION_FRACTION = 0.005
"""Of the mesh's area. Lower also reports regions that are too small to be worth another photograph."""
_MIN_VIEW_QUALITY = 0.2
"""The visible fraction of a region times its cosine to the camera. Lower counts more grazing and occluded views."""
_MAX_REGION_COUNT = 3
"""More make the report longer."""


@dataclass(frozen=True, eq=False)
class WeakRegion:
    label: str
    centre: np.ndarray
    radius: float
    area_fraction: float
    """The interpolated area within `radius` of `centre`, as a fraction of the mesh's area."""
    observers: list[PhotoScore]
    """The training photographs that see it clearly, best first. Never empty."""


def find_weak_regions(mesh: Trimesh, scores: Sequence[PhotoScore]) -> tuple[float, list[WeakRegion]]:
    """Returns the measured fraction of the area, and the largest regions of the rest that a photograph sees."""
    rng = np.random.default_rng(0)
    faces = np.asarray(mesh.faces)[rng.integers(len(mesh.faces), size=_MAX_FACE_COUNT)]
    corners = np.asarray(mesh.vertices)[faces]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    areas = np.linalg.norm(normals, axis=1)
    indices = rng.choice(len(faces), _SAMPLE_COUNT, p=areas / areas.sum())
    points = corners[indices].mean(axis=1)
    is_measured = mesh.vertex_attributes["support"][faces[indices]].mean(axis=1) >= _MIN_MEASURED_SUPPORT
    diagonal = np.linalg.norm(np.ptp(np.percentile(points, (1, 99), axis=0), axis=0))
    camera_distance = np.median(KDTree([score.view.camera.position for score in scores]).query(points)[0])
    radius = float(min(_RADIUS_PER_DIAGONAL * diagonal, _RADIUS_PER_DISTANCE * camera_distance))

    weak_points, weak_normals = points[~is_measured], (normals[indices] / areas[indices, None])[~is_measured]
    counts = KDTree(weak_points).query_ball_point(weak_points, radius, return_length=True)
    regions: list[WeakRegion] = []
    while len(regions) < _MAX_REGION_COUNT and counts.max(initial=0) >= _MIN_REGION_FRACTION * _SAMPLE_COUNT:
        centre = weak_points[counts.argmax()]
        distances = np.linalg.norm(weak_points - centre, axis=1)
        if observers := _find_observers(weak_points[distances <= radius], weak_normals[distances <= radius], scores):
            label = ascii_uppercase[len(regions)]
            regions.append(WeakRegion(label, centre, radius, counts.max() / _SAMPLE_COUNT, observers))
        counts[distances <= 2 * radius] = 0
    return float(is_measured.mean()), regions


def _find_observers(points: np.ndarray, normals: np.ndarray, scores: Sequence[PhotoScore]) -> list[PhotoScore]:
    """The best one is included even if it sees too little, since the region must be shown in some photograph."""
    qualities = {}
    for score in scores:
        if not score.view.held_out:
            rays = score.view.camera.position - points
            cosines = np.einsum("ni,ni->n", rays, normals) / np.linalg.norm(rays, axis=1)
            qualities[score] = np.mean(cosines.clip(min=0) * score.compute_visibility(points))
    ranking = sorted((score for score in qualities if qualities[score] > 0), key=qualities.__getitem__, reverse=True)
    return ranking[:1] + [score for score in ranking[1:] if qualities[score] >= _MIN_VIEW_QUALITY]
