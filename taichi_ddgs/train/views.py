"""The training views in the normalised frame, with their photographs on the device."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from taichi_ddgs.capture import Capture, View
from taichi_ddgs.geometry.normalisation import (
    compute_camera_extent,
    estimate_depth_ranges,
    estimate_normalisation,
)
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.images.cache import LEVEL_COUNT, ImageCache, partition_views
from taichi_ddgs.images.neighbours import compute_depth_grid, estimate_depth_grid
from taichi_ddgs.stereo.data_types import StereoResult
from taichi_ddgs.stereo.depth_estimation import estimate_depth_maps

_MAX_SPARSE_POINT_COUNT = 20_000
_BUDGET_VIEW_RANGE = 50, 100
"""Stereo's pixel budget is that of a number of views in this range. Fewer views get more pixels each, and more views
share it, which bounds time and memory at the expense of precision."""


def identify_views(views: Sequence[View]) -> list[object]:
    """Equal for two lists of the same photographs, with the same cameras."""
    return [(view.name, view.camera.to_json()) for view in views]


class TrainingViews:
    """What initialisation and training share. One partition of the photographs is on the device at a time."""

    def __init__(
        self, capture: Capture, poses: np.ndarray | None = None, supervise_alpha_in_mask: bool = False
    ) -> None:
        """`poses` replace the `camera_from_world` of the capture's training views."""
        self.views, self.supervise_alpha_in_mask = capture.training_views, supervise_alpha_in_mask
        self.initial_poses = (
            np.array([view.camera.camera_from_world for view in self.views]) if poses is None else poses
        )
        pairs = zip(self.views, self.initial_poses, strict=True)
        world_cameras = [replace(view.camera, camera_from_world=pose) for view, pose in pairs]
        self.normalisation = estimate_normalisation(world_cameras, capture.points)
        self.cameras = [self.normalisation.normalise_camera(camera) for camera in world_cameras]
        """Pose refinement replaces them."""
        self.points, self.point_colours = (
            self.normalisation.normalise_points(capture.points),
            capture.point_colours / 255,
        )
        self.depth_ranges = estimate_depth_ranges(self.cameras, self.points)
        """Each view's nearest, typical and furthest depth."""
        self.extent = max(compute_camera_extent(self.cameras), 0.22)
        """The scene size that 3DGS scales its position rate and densification by."""
        self.partitions = partition_views(self.cameras)
        """The view indices of each partition."""
        self.stereo: StereoResult | None = None
        """Set before training if the initialisation or a loss needs it."""
        self._loaded: tuple[int, ImageCache] | None = None

    @property
    def pixel_count(self) -> int:
        return sum(camera.width * camera.height for camera in self.cameras)

    def estimate_depth_grids(self) -> np.ndarray:
        """For the choice of source views: from `stereo` if it is set, and else from the sparse points."""
        points = self.points[:: len(self.points) // _MAX_SPARSE_POINT_COUNT + 1]
        pairs = zip(self.cameras, self.depth_ranges[:, 1], strict=True)
        grids = [estimate_depth_grid(camera, points, depth) for camera, depth in pairs]
        if self.stereo is not None:
            grids = [compute_depth_grid(view.depth[::4, ::4], grids[k]) for k, view in enumerate(self.stereo.maps)]
        return np.array(grids)

    def estimate_stereo(self, max_pixel_count: int, progress: Progress = ignore_progress) -> StereoResult:
        """Over all partitions together, on photographs halved to about `max_pixel_count` pixels or fewer."""
        pixel_count = self.pixel_count / np.clip(len(self.cameras), *_BUDGET_VIEW_RANGE)
        level = int(np.clip(np.ceil(np.log2(pixel_count / max_pixel_count) / 2), 0, LEVEL_COUNT - 1))
        images = ImageCache(self.views, self.cameras, self.estimate_depth_grids(), True, progress, finest_level=level)
        stereo = estimate_depth_maps(images, level, self.depth_ranges, progress)
        return replace(stereo, scene_scale=self.normalisation.scene_scale)

    def load_partition(self, partition_index: int, progress: Progress = ignore_progress) -> ImageCache:
        if self._loaded is None or self._loaded[0] != partition_index:
            self._loaded = None  # frees its memory first
            indices = self.partitions[partition_index]
            views, cameras = [self.views[k] for k in indices], [self.cameras[k] for k in indices]
            depths = self.estimate_depth_grids()[indices]
            images = ImageCache(views, cameras, depths, self.supervise_alpha_in_mask, progress)
            self._loaded = partition_index, images
        return self._loaded[1]

    def upload_cameras(self) -> None:
        """Passes changed `cameras` on to the partition that is on the device."""
        if self._loaded is not None:
            self._loaded[1].set_cameras([self.cameras[k] for k in self.partitions[self._loaded[0]]])
