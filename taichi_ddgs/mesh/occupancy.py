"""The first pass of fusion: estimates occupancy, pixel footprints and depth noise, in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.progress import Progress
from taichi_ddgs.host.threads import DEPTH_MAP_THREAD_COUNT, map_in_parallel
from taichi_ddgs.mesh.sampling import MAX_DEPTH_STEP, DepthMap

MAX_DEPTH_RESIDUAL = 20
"""In pixel footprints. Larger residuals count as occlusion. Higher measures noisier maps, and mistakes more edges."""
_HASH_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], "u8")
_EMPTY_CAUSES = (
    "no view has any depth",
    "all the depth is masked out, or matches in no other photograph",
    "the crop box holds no surface",
)
"""In the order in which the filters apply."""


@dataclass(frozen=True)
class OccupiedCells:
    """Cubes that contain depth samples."""

    centres: np.ndarray
    sizes: np.ndarray
    footprints: np.ndarray
    """The smallest pixel footprint among each cell's samples."""
    first_views: np.ndarray
    last_views: np.ndarray
    """The minimum and maximum index of the views with a sample in each cell. They differ if two views have one."""

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: np.ndarray) -> "OccupiedCells":
        return OccupiedCells(*(column[rows] for column in vars(self).values()))


@dataclass(frozen=True)
class CoarseOccupancy:
    cells: OccupiedCells
    subject_footprint: float
    """The width of a pixel on the subject, in scene units."""
    depth_noise: float
    """In pixel footprints: the median over successive pairs of maps of the 75th percentile of their depth residuals."""


def group_equal_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The permutation that sorts `keys`, and the index in it at which each group of equal keys starts."""
    order = np.argsort(keys)
    sorted_keys = keys[order]
    return order, np.flatnonzero(np.r_[True, sorted_keys[1:] != sorted_keys[:-1]][: len(keys)])


def estimate_occupancy(
    maps: Sequence[DepthMap], crop: np.ndarray | None, max_cell_count: int, progress: Progress
) -> CoarseOccupancy:
    """Doubles the cell size as often as needed to return at most twice `max_cell_count` cells."""
    parts: list[OccupiedCells] = []
    subject_footprints: list[float] = []
    noise_estimates: list[float] = []
    grid_origin, base_footprint, pixels_per_cell, empty_cause_index = np.zeros(3), 0.0, 2, 0

    def sample_maps() -> Iterator[tuple[int, np.ndarray, np.ndarray, float, int]]:
        nonlocal grid_origin, base_footprint, empty_cause_index
        previous_points, loaded_maps = np.zeros((0, 3)), (maps[index] for index in range(len(maps)))
        samples = map_in_parallel(
            lambda depth_map: (depth_map, *_sample_points(depth_map, crop)), loaded_maps, DEPTH_MAP_THREAD_COUNT
        )
        for index, (depth_map, points, footprints, passed_filter_count) in enumerate(samples):
            residuals = _compute_depth_residuals(previous_points[:: len(previous_points) // 4000 + 1], depth_map)
            if len(residuals) > 50:
                noise_estimates.append(float(np.percentile(residuals, 75)))
            previous_points, empty_cause_index = points, max(empty_cause_index, passed_filter_count)
            if len(points):
                subject_footprints.append(_estimate_subject_footprint(footprints[:: len(points) // 20_000 + 1]))
                if not base_footprint:
                    grid_origin, base_footprint = points[0], subject_footprints[0]
                yield index, points, footprints, subject_footprints[-1], pixels_per_cell
            progress("Finding the surface", index + 1, len(maps))

    def make_cells(
        view_index: int, points: np.ndarray, footprints: np.ndarray, min_footprint: float, cell_pixels: int
    ) -> tuple[OccupiedCells, int]:
        octaves = np.round(np.log2(np.maximum(footprints, min_footprint) / base_footprint))
        sizes = cell_pixels * base_footprint * np.exp2(octaves, dtype=np.float64)
        views = np.full(len(points), view_index, np.int32)
        return _merge_cells([OccupiedCells(points, sizes, footprints, views, views)], grid_origin), cell_pixels

    for cells, cell_pixels in map_in_parallel(
        lambda samples: make_cells(*samples), sample_maps(), DEPTH_MAP_THREAD_COUNT
    ):
        size_factor = pixels_per_cell // cell_pixels  # over 1 if the cell size doubled while a thread made `cells`
        parts.append(cells if size_factor == 1 else _merge_cells([cells], grid_origin, size_factor))
        if sum(map(len, parts)) > 2 * max_cell_count:
            parts = [_merge_cells(parts, grid_origin)]
            while len(parts[0]) > max_cell_count:
                pixels_per_cell *= 2
                parts = [_merge_cells(parts, grid_origin, size_factor=2)]
    if not parts:
        raise DdgsError(f"the mesh is empty: {_EMPTY_CAUSES[empty_cause_index]}")
    return CoarseOccupancy(
        _merge_cells(parts, grid_origin), float(np.median(subject_footprints)), float(np.median(noise_estimates or [0]))
    )


def _estimate_subject_footprint(footprints: np.ndarray) -> float:
    """The lower quartile within 4 times the second percentile, so that the amount of background has no effect."""
    return float(np.percentile(footprints[footprints <= 4 * np.percentile(footprints, 2)], 25))


def _compute_depth_residuals(points: np.ndarray, depth_map: DepthMap) -> np.ndarray:
    """The absolute depth differences between `points` and the map, in pixel footprints, up to `MAX_DEPTH_RESIDUAL`."""
    pixels, depths = depth_map.camera.project(points)
    is_in_image = (depths > 0) & ((pixels >= 0) & (pixels < depth_map.depth.shape[::-1])).all(axis=1)
    columns, rows = pixels[is_in_image].astype(int).T
    residuals = abs(depth_map.depth[rows, columns] / depths[is_in_image] - 1) * depth_map.camera.fx
    return residuals[residuals < MAX_DEPTH_RESIDUAL]


def _sample_points(depth_map: DepthMap, crop: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, int]:
    """Points about two pixel footprints apart, their footprints, and the index into `_EMPTY_CAUSES` if none remain."""
    camera, is_valid = depth_map.camera, depth_map.compute_valid_mask() & (depth_map.compute_subject_votes() > 0)
    passed_filter_count = 2 if is_valid.any() else int((depth_map.depth > 0).any())
    focal_length = float(np.sqrt(camera.fx * camera.fy))
    samples = _sample_depth_adaptively(np.where(is_valid, depth_map.depth, np.float32(np.nan)), focal_length)
    points = camera.unproject(samples[:, :2] + 0.5, samples[:, 2])
    selection = slice(None) if crop is None else ((points >= crop[0]) & (points <= crop[1])).all(axis=1)
    return points[selection], samples[selection, 2] / focal_length, passed_filter_count


def _sample_depth_adaptively(depth: np.ndarray, focal_length: float) -> np.ndarray:
    """Rows of (column, row, depth): every second pixel, every pixel at edges, and sub-pixel samples on steep slopes."""
    padded = np.pad(depth, 1, constant_values=np.nan)
    right, down, left, up = (  # the depth steps to the four neighbours, in pixel footprints
        abs(neighbour - depth) / depth * focal_length
        for neighbour in (padded[1:-1, 2:], padded[2:, 1:-1], padded[1:-1, :-2], padded[:-2, 1:-1])
    )
    is_sampled = ~(np.maximum(np.maximum(right, down), np.maximum(left, up)) < 1.5)  # true next to NaN too
    is_sampled[::2, ::2] = True
    has_tangent_plane = (np.fmin(left, right) <= MAX_DEPTH_STEP) & (np.fmin(up, down) <= MAX_DEPTH_STEP)
    rows, columns = np.nonzero(is_sampled & has_tangent_plane)
    samples = [np.c_[columns, rows, depth[rows, columns]]]
    for steps, (dx, dy) in ((right, (1, 0)), (down, (0, 1))):
        rows, columns = np.nonzero((steps > 2.5) & (steps <= MAX_DEPTH_STEP))
        start = np.c_[columns, rows, depth[rows, columns]]
        end = np.c_[columns + dx, rows + dy, depth[rows + dy, columns + dx]]
        samples += [start + fraction * (end - start) for fraction in (1 / 3, 2 / 3)]
    return np.concatenate(samples)


def _merge_cells(parts: list[OccupiedCells], grid_origin: np.ndarray, size_factor: int = 1) -> OccupiedCells:
    """Scales the cells by `size_factor`, snaps each to the grid of its size, and merges those that coincide."""
    cells = OccupiedCells(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))
    sizes = size_factor * cells.sizes
    coordinates = np.floor((cells.centres - grid_origin) / sizes[:, None])
    hashes = np.c_[coordinates, np.frexp(sizes)[1]].astype(np.int64).view(np.uint64) @ _HASH_MULTIPLIERS
    order, group_starts = group_equal_keys(hashes)
    first_indices = order[group_starts]
    return OccupiedCells(
        grid_origin + (coordinates[first_indices] + 0.5) * sizes[first_indices, None],
        sizes[first_indices],
        np.minimum.reduceat(cells.footprints[order], group_starts),
        np.minimum.reduceat(cells.first_views[order], group_starts),
        np.maximum.reduceat(cells.last_views[order], group_starts),
    )
