"""What meshing must know of how a scene was trained."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from taichi_ddgs.camera import Camera


@dataclass(eq=False)
class TrainingRecord:
    max_image_size: int
    """The longest side of the photographs as they were trained on."""
    refine_depth_maps: bool
    stereo: Any = field(default=None, repr=False)
    """The `StereoResult` of the training views, if there is one, so that meshing need not compute it again."""
    stereo_views: list[object] = field(default_factory=list, repr=False)
    """Identifies the views of `stereo`."""
    _corrected_poses: dict[bytes, np.ndarray] = field(default_factory=dict, repr=False)
    """By the original pose, so that a camera which the user has replaced, or corrected already, is left alone."""

    def add_corrected_camera(self, original: Camera, corrected: Camera) -> None:
        self._corrected_poses[original.camera_from_world.tobytes()] = corrected.camera_from_world

    def correct_camera(self, camera: Camera) -> Camera:
        """`camera` with the pose that the scene was fitted to."""
        pose = self._corrected_poses.get(camera.camera_from_world.tobytes())
        return camera if pose is None else replace(camera, camera_from_world=pose)
