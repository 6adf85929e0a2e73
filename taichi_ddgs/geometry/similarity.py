"""Similarity transforms between coordinate frames."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from taichi_ddgs.camera import Camera


@dataclass(frozen=True, eq=False)
class Similarity:
    """The map `scale * rotation @ (point - origin)`. Subtracting first keeps the precision of geographic inputs."""

    rotation: np.ndarray = field(default_factory=lambda: np.eye(3))
    origin: np.ndarray = field(default_factory=lambda: np.zeros(3))
    scale: float = 1.0

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Self:
        """From a 3×4 or 4×4 matrix."""
        linear, translation = np.split(np.asarray(matrix, np.float64)[:3], [3], axis=1)
        scale = float(np.cbrt(np.linalg.det(linear)))
        return cls(linear / scale, -np.linalg.solve(linear, translation[:, 0]), scale)

    @property
    def matrix(self) -> np.ndarray:
        """3×4."""
        linear = self.scale * self.rotation
        return np.c_[linear, -linear @ self.origin] + 0.0  # adding zero removes negative zeros

    @property
    def is_identity(self) -> bool:
        return np.array_equal(self.matrix, np.eye(3, 4))

    def invert(self) -> Self:
        return type(self)(self.rotation.T, self.matrix[:, 3], 1 / self.scale)

    def __matmul__(self, first: "Similarity") -> Self:
        """The transform that applies `first` and then this one."""
        origin = first.invert().transform_points(self.origin)
        return type(self)(self.rotation @ first.rotation, origin, self.scale * first.scale)

    def transform_points(self, points: ArrayLike) -> np.ndarray:
        return (np.asarray(points, np.float64) - self.origin) @ (self.scale * self.rotation.T)

    def transform_box(self, box: ArrayLike) -> np.ndarray:
        """The axis-aligned bounds of the transformed `box`. Both are a lowest and a highest corner."""
        corners = self.transform_points(list(product(*np.transpose(box))))
        return np.array([corners.min(axis=0), corners.max(axis=0)])

    def transform_camera(self, camera: Camera) -> Camera:
        pose = camera.recentred(self.origin, 1 / self.scale).camera_from_world
        pose[:3, :3] = camera.rotation @ self.rotation.T
        return replace(camera, camera_from_world=pose)
