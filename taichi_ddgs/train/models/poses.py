"""Correcting camera poses by Adam on their gradients, in units that make each direction count alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.train.component import Component, Step, TrainingContext
from taichi_ddgs.train.settings import RateRange

_BETA1, _BETA2 = 0.6, 0.95
"""Lower than usual, since a pose is updated only once in each pass over the views."""
_RELATIVE_RELIEF = 0.2
"""A typical subject's depth extent over its distance, which sets how far an orbit around it moves the image."""
_WARM_UP_EPOCHS = 2
"""Passes over the views before poses move: until then there is no scene to align them to."""

# A view's row of state: a rotation about the camera and a translation that keeps the subject in view, both in pixels of
# image motion; their moments; and the number of updates.
_CORRECTION, _FIRST_MOMENT, _SECOND_MOMENT, _UPDATE_COUNT = np.s_[:6], np.s_[6:12], np.s_[12:18], 18
STATE_WIDTH = 19


class PoseOptimiser:
    def __init__(self, cameras: Sequence[Camera], depths: np.ndarray) -> None:
        """`depths` are each view's distance to its subject."""
        self._cameras, self._depths, self.state = list(cameras), depths, np.zeros((len(cameras), STATE_WIDTH))

    def get_camera(self, view_index: int) -> Camera:
        camera = self._cameras[view_index]
        rotation, translation = np.split(self._get_basis(view_index) @ self.state[view_index, _CORRECTION], 2)
        correction = np.eye(4)
        correction[:3] = np.c_[Rotation.from_rotvec(rotation).as_matrix(), translation]
        return replace(camera, camera_from_world=correction @ camera.camera_from_world)

    def update_pose(self, view_index: int, gradient: np.ndarray, rate: float) -> None:
        """`gradient` is by the 3×4 entries of the corrected pose, and `rate` is in pixels."""
        if not (np.isfinite(gradient).all() and gradient.any()):  # it is zero after an overflow of the intersections
            return
        grad_rotation = np.cross(self.get_camera(view_index).camera_from_world[:3].T, gradient.T).sum(axis=0)
        grad_correction = np.r_[grad_rotation, gradient[:, 3]] @ self._get_basis(view_index)
        row = self.state[view_index]
        row[_UPDATE_COUNT] += 1
        row[_FIRST_MOMENT] += (1 - _BETA1) * (grad_correction - row[_FIRST_MOMENT])
        row[_SECOND_MOMENT] += (1 - _BETA2) * (grad_correction**2 - row[_SECOND_MOMENT])
        mean = row[_FIRST_MOMENT] / (1 - _BETA1 ** row[_UPDATE_COUNT])
        mean_square = row[_SECOND_MOMENT] / (1 - _BETA2 ** row[_UPDATE_COUNT])
        row[_CORRECTION] -= rate * mean / (np.sqrt(mean_square) + 1e-15)

    def _get_basis(self, view_index: int) -> np.ndarray:
        """Columns: the rotation vector and translation, in the camera's frame, of one unit of each correction."""
        camera, depth = self._cameras[view_index], self._depths[view_index]
        pan, roll, orbit = 1 / camera.fx, 4 / np.hypot(camera.width, camera.height), 1 / (camera.fx * _RELATIVE_RELIEF)
        basis = np.diag([pan, pan, roll, depth * orbit, depth * orbit, depth * roll])
        basis[1, 3], basis[0, 4] = -orbit, orbit
        return basis


class PoseRefinement(Component):
    @dataclass(frozen=True)
    class Config:
        """Pose refinement"""

        refine_poses: bool = False
        """Correct the training views' poses, first on a coarse scene and then during training."""
        pose_lr_range: RateRange = (0.05, 0.005)
        """The first and last learning rate of the poses, in pixels of image motion."""

        @property
        def is_enabled(self) -> bool:
            return self.refine_poses

    needs_pose_gradient = True

    def __init__(self, config: Config, context: TrainingContext) -> None:
        super().__init__(config, context)
        self._optimiser = PoseOptimiser(context.views.cameras, context.views.depth_ranges[:, 1])

    def finish_step(self, step: Step) -> None:
        """Reads the pose's gradient back from the device."""
        views = self.context.views
        rate = self.context.schedule.interpolate_rate(self.config.pose_lr_range, step.index)
        rate *= step.index >= _WARM_UP_EPOCHS * len(views.cameras)
        self._optimiser.update_pose(step.view_index, step.rasteriser.pop_pose_gradient(), rate)
        views.cameras[step.view_index] = self._optimiser.get_camera(step.view_index)
        if step.index % len(step.images.cameras) == 0:
            views.upload_cameras()

    def get_state(self) -> dict[str, np.ndarray]:
        return {"initial_poses": self.context.views.initial_poses, "pose_corrections": self._optimiser.state.copy()}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        views = self.context.views
        self._optimiser.state[:] = state["pose_corrections"]
        views.cameras[:] = map(self._optimiser.get_camera, range(len(views.cameras)))
        views.upload_cameras()
