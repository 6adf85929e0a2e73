"""Source view selection: for each reference view, the other views to match it against."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import distance_transform_edt

from taichi_ddgs.camera import Camera
from taichi_ddgs.geometry.normalisation import project_into_image

GRID_SIZE = 6
"""Sample points along each side of a reference view. More resolve partial overlaps better, in quadratic time."""
_MIN_CELL_POINT_COUNT = 5
"""A cell with fewer sparse points may have only outliers, and takes the depth of the nearest other cell."""
_BEST_ANGLE = 14.0
"""The preferred triangulation angle, in degrees. A wider one gives more precise depth, but fewer patches match."""
_ANGLE_DECAY = 20.0
"""In degrees beyond `_BEST_ANGLE`: the score falls by a factor of e. Larger favours wide baselines."""
_MIN_ANGLE, _MAX_ANGLE = 0.1, 75.0
"""In degrees. Below this range there is no parallax, and above it patches are too foreshortened to match."""
_SAME_DIRECTION_PENALTY = 0.4
"""The fraction of its score lost by a view whose baseline parallels a chosen one's. Trades overlap for diversity."""
_COVERED_POINT_FACTOR = 0.5
"""On a point's scores, for each chosen view that sees it. Lower covers the image's margins at its centre's expense."""


def choose_neighbours(cameras: Sequence[Camera], depths: np.ndarray, count: int) -> list[list[int]]:
    """Up to `count` source views for each view, best first, so that every part of the view has some.

    `depths` holds each view's typical depth, or a (GRID_SIZE, GRID_SIZE) depth map of it.
    """
    cell_centres = (np.dstack(np.meshgrid(*[np.arange(GRID_SIZE)] * 2)).reshape(-1, 2) + 0.5) / GRID_SIZE
    positions = np.array([camera.position for camera in cameras])
    projections = np.array([camera.intrinsics @ camera.camera_from_world[:3] for camera in cameras])
    projections[:, :2] /= np.array([(camera.width, camera.height) for camera in cameras])[..., None]
    neighbours = []
    for view, camera in enumerate(cameras):
        cell_depths = np.broadcast_to(np.ravel(depths[view]), len(cell_centres))
        points = camera.unproject(cell_centres * (camera.width, camera.height), cell_depths)
        x, y, z = (projections[..., :3] @ points.T + projections[..., 3:]).transpose(1, 0, 2)
        is_in_image = (x > 0) & (y > 0) & (x < z) & (y < z)
        candidates = np.flatnonzero(is_in_image.any(axis=1))
        scores = is_in_image[candidates] * _score_triangulation(points, camera.position, positions[candidates])
        baselines = (positions[candidates] - camera.position) @ camera.rotation[:2].T
        neighbours.append(candidates[_select_greedily(scores, baselines, count)].tolist())
    return neighbours


def estimate_depth_grid(camera: Camera, points: np.ndarray, default_depth: float) -> np.ndarray:
    """For `choose_neighbours`, from sparse points. Many that project into a cell are occluded, so the nearer count."""
    is_in_image, pixels, depths = project_into_image(camera, points)
    columns, rows = (pixels[is_in_image] * GRID_SIZE / (camera.width, camera.height)).astype(int).T
    cells, depths = rows * GRID_SIZE + columns, depths[is_in_image]
    counts = np.bincount(cells, minlength=GRID_SIZE**2)
    is_empty = counts.reshape(GRID_SIZE, GRID_SIZE) < _MIN_CELL_POINT_COUNT
    if is_empty.all():
        return np.full(is_empty.shape, default_depth)
    grid = depths[np.lexsort((depths, cells))].take(counts.cumsum() - counts + counts // 5, mode="clip")
    nearest_cells = distance_transform_edt(is_empty, return_distances=False, return_indices=True)
    return grid.reshape(is_empty.shape)[tuple(nearest_cells)]


def compute_depth_grid(depth: np.ndarray, default_depths: np.ndarray | float) -> np.ndarray:
    """For `choose_neighbours`: each cell's median of `depth`, which is 0 where unknown, or else `default_depths`."""
    grid = np.full((GRID_SIZE, GRID_SIZE), default_depths)
    for row, band in enumerate(np.array_split(depth, GRID_SIZE)):
        for column, cell in enumerate(np.array_split(band, GRID_SIZE, axis=1)):
            if 4 * np.count_nonzero(cell) > cell.size:
                grid[row, column] = np.median(cell[cell > 0])
    return grid


def _score_triangulation(points: np.ndarray, reference_position: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """(source view, point), from 0 to 1."""
    reference_rays, rays = points - reference_position, points - positions[:, None]
    reference_distances, distances = np.linalg.norm(reference_rays, axis=-1), np.linalg.norm(rays, axis=-1) + 1e-30
    cosines = (rays * reference_rays).sum(axis=-1) / (distances * reference_distances)
    angles = np.degrees(np.arccos(cosines.clip(-1, 1)))
    scores = np.where(
        angles < _BEST_ANGLE, np.sqrt(angles / _BEST_ANGLE), np.exp(-(angles - _BEST_ANGLE) / _ANGLE_DECAY)
    )
    scale_ratios = np.minimum(distances / reference_distances, reference_distances / distances)
    return scores * scale_ratios**2 * ((angles > _MIN_ANGLE) & (angles < _MAX_ANGLE))


def _select_greedily(scores: np.ndarray, baselines: np.ndarray, count: int) -> list[int]:
    """Rows of `scores`. A point counts for less with each chosen view that sees it."""
    # Baselines in different directions see past different occluders, and constrain edges of different orientations.
    directions = baselines / (np.linalg.norm(baselines, axis=1, keepdims=True) + 1e-30)
    scores, chosen = scores.copy(), list[int]()
    while len(chosen) < count and (totals := scores.sum(axis=1)).max(initial=0) > 0:
        # The tolerance makes ties in a regular rig resolve by index rather than by rounding error.
        best = int((totals >= 0.9999 * totals.max()).argmax())
        chosen.append(best)
        parallel_factors = 1 - _SAME_DIRECTION_PENALTY * (directions @ directions[best]).clip(0) ** 4
        scores *= np.where(scores[best] > 0, _COVERED_POINT_FACTOR * parallel_factors[:, None], 1)
        scores[best] = 0
    return chosen
