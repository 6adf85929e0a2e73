"""Pinhole cameras, in COLMAP's convention: x right, y down, z forward, first pixel's centre at (0.5, 0.5)."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class Camera:
    """An image size, intrinsics in pixels and a rigid 4×4 pose in float64."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    camera_from_world: np.ndarray = field(default_factory=lambda: np.eye(4))
    display_rotation: int = 0
    """Clockwise rotation that displays the image upright: 0, 90, 180 or 270 degrees. It does not affect projection."""

    @classmethod
    def look_at(
        cls, eye: ArrayLike, target: ArrayLike, up: ArrayLike, width: int, height: int, fov_degrees: float = 50.0
    ) -> Self:
        """A camera at `eye` that faces `target`; `fov_degrees` spans the image's height."""
        eye = np.asarray(eye, np.float64)
        forward = np.asarray(target, np.float64) - eye
        right = np.cross(forward, np.asarray(up, np.float64))
        rotation = np.array([right, np.cross(forward, right), forward])
        rotation /= np.linalg.norm(rotation, axis=1, keepdims=True)
        pose = np.eye(4)
        pose[:3] = np.c_[rotation, -rotation @ eye]
        focal = float(height / 2 / np.tan(np.radians(fov_degrees) / 2))
        return cls(width, height, focal, focal, width / 2, height / 2, pose)

    @property
    def rotation(self) -> np.ndarray:
        """World to camera; its rows are the camera's right, down and forward directions."""
        return self.camera_from_world[:3, :3]

    @property
    def position(self) -> np.ndarray:
        return -self.rotation.T @ self.camera_from_world[:3, 3]

    @property
    def intrinsics(self) -> np.ndarray:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]], np.float64)

    def resized(self, width: int, height: int) -> Self:
        """The camera of the same image resampled to another size."""
        x, y = width / self.width, height / self.height
        return replace(self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y)

    def downscaled(self, factor: float) -> Self:
        return self.resized(max(1, round(self.width / factor)), max(1, round(self.height / factor)))

    def to_upright(self) -> Self:
        """The camera of the image after `display_rotation` is applied to its pixels."""
        camera = replace(self, display_rotation=0)
        for _ in range(self.display_rotation // 90):
            right, down, *other_rows = camera.camera_from_world
            pose = np.array([-down, right, *other_rows])
            camera = type(self)(
                camera.height, camera.width, camera.fy, camera.fx, camera.height - camera.cy, camera.cx, pose
            )
        return camera

    def recentred(self, origin: ArrayLike, unit: float = 1.0) -> Self:
        """The same camera in the frame whose points are `(world - origin) / unit`."""
        pose = self.camera_from_world.copy()
        pose[:3, 3] = (pose[:3, 3] + self.rotation @ np.asarray(origin, np.float64)) / unit
        return replace(self, camera_from_world=pose)

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pixel positions (..., 2) and depths (...) of world points. Positions mean nothing where depth ≤ 0."""
        local = points @ self.rotation.T + self.camera_from_world[:3, 3]
        depth = local[..., 2]
        slopes = local[..., :2] / np.where(depth > 0, depth, 1)[..., None]
        return slopes * (self.fx, self.fy) + (self.cx, self.cy), depth

    def unproject(self, pixels: np.ndarray, depth: ArrayLike) -> np.ndarray:
        """World points at the given pixel positions (..., 2) and depths along z."""
        slopes = (pixels - (self.cx, self.cy)) / (self.fx, self.fy)
        rays = np.concatenate([slopes, np.ones_like(slopes[..., :1])], axis=-1)
        return (rays * np.asarray(depth)[..., None]) @ self.rotation + self.position

    def pixel_centres(self) -> np.ndarray:
        """Every pixel's position, shaped (height, width, 2)."""
        return np.stack(np.meshgrid(np.arange(self.width) + 0.5, np.arange(self.height) + 0.5), axis=-1)

    def to_json(self) -> dict[str, Any]:
        lens = {name: float(getattr(self, name)) for name in ("fx", "fy", "cx", "cy")}
        size = {"width": int(self.width), "height": int(self.height)}
        rotation = {"display_rotation": self.display_rotation} if self.display_rotation else {}
        return size | lens | {"camera_from_world": self.camera_from_world.tolist()} | rotation

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        fx, fy, cx, cy = (float(data[name]) for name in ("fx", "fy", "cx", "cy"))
        pose = np.array(data["camera_from_world"], np.float64).reshape(4, 4)
        display_rotation = data.get("display_rotation", 0)
        if display_rotation not in (0, 90, 180, 270):
            raise ValueError(f"display_rotation must be 0, 90, 180 or 270, not {display_rotation!r}")
        return cls(int(data["width"]), int(data["height"]), fx, fy, cx, cy, pose, int(display_rotation))
