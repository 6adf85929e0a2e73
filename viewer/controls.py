"""Orbit, pan, dolly and fly controls. They are independent of the window, so they can be tested without a display."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.geometry.framing import compute_level_axes

DELETE_CHARACTER = "\x7f"
_ORBIT_SENSITIVITY = 4.0
"""Radians per viewport height of drag. Higher is faster and less precise."""
_DOLLY_SENSITIVITY = 3.0
"""Change in log distance per viewport height of drag. Higher is faster and less precise."""
_WHEEL_SENSITIVITY = 0.12
"""Change in log distance per step of the wheel. Higher is faster and less precise."""
_FLY_SPEED, _SHIFT_SPEED_FACTOR = 0.6, 4.0
"""In pivot distances per second, so that speed is independent of the frame rate and of the scene's units.

Higher crosses a scene sooner, and overshoots more.
"""
_MAX_PITCH = np.radians(89)
"""Below 90°, where yaw is undefined."""
_FLY_DIRECTIONS = {"d": (1, 0, 0), "a": (-1, 0, 0), "w": (0, 1, 0), "s": (0, -1, 0), "e": (0, 0, 1), "q": (0, 0, -1)}


@dataclass(frozen=True, eq=False)
class InputState:
    """The input since the previous poll. Keys have Taichi's names, and mouse buttons count as keys."""

    pressed_keys: tuple[str, ...] = ()
    held_keys: frozenset[str] = frozenset()
    """The keys that were down at any time in the interval."""
    cursor: np.ndarray = field(default_factory=lambda: np.zeros(2))
    """In pixels from the window's top left corner."""
    drag: np.ndarray = field(default_factory=lambda: np.zeros(2))
    """The cursor's displacement in pixels while a button was down."""
    elapsed_seconds: float = 0.0
    wheel_steps: float = 0.0
    """Positive is away from the user."""
    typed_text: str = ""
    """Includes Backspace, Enter and Delete, as their ASCII control characters."""
    released_keys: frozenset[str] = frozenset()
    """Those of `held_keys` that are up at the end of the interval."""


@dataclass(frozen=True, eq=False)
class Orbit:
    """A camera that turns about a pivot. Its methods return a modified copy."""

    pivot: np.ndarray
    distance: float
    """The pivot's depth."""
    up: np.ndarray
    yaw: float
    pitch: float
    roll: float
    """About the optical axis, from a training camera. It decays to zero as the user orbits."""
    distance_range: tuple[float, float] = (0.0, np.inf)
    """The minimum and maximum `distance` that dollying can reach."""
    pivot_slopes: tuple[float, float] = (0.0, 0.0)
    """The pivot's x and y in camera coordinates, divided by its depth. Orbiting keeps its position in the image."""

    @classmethod
    def from_camera(
        cls, camera: Camera, pivot: np.ndarray, up: np.ndarray, distance_range: tuple[float, float] = (0.0, np.inf)
    ) -> Self:
        """`pivot` must be in front of `camera`."""
        right, _, forward = camera.rotation
        pivot_x, pivot_y, distance = (camera.rotation @ (pivot - camera.position)).tolist()
        x, y, z = compute_level_axes(up) @ forward
        yaw, pitch = float(np.arctan2(x, y)), float(np.arctan2(z, np.hypot(x, y)))
        level_orbit = cls(
            pivot, distance, up, yaw, pitch, 0.0, distance_range, (pivot_x / distance, pivot_y / distance)
        )
        return replace(
            level_orbit, roll=float(np.arctan2(right @ level_orbit.rotation[1], right @ level_orbit.rotation[0]))
        )

    @property
    def rotation(self) -> np.ndarray:
        """The rows are the camera's right, down and forward directions."""
        x_axis, y_axis, up = compute_level_axes(self.up)
        right = np.cos(self.yaw) * x_axis - np.sin(self.yaw) * y_axis
        forward = np.cos(self.pitch) * np.cross(up, right) + np.sin(self.pitch) * up
        right = np.cos(self.roll) * right + np.sin(self.roll) * np.cross(forward, right)
        return np.array([right, np.cross(forward, right), forward])

    @property
    def eye(self) -> np.ndarray:
        return self.pivot - self.distance * np.array([*self.pivot_slopes, 1]) @ self.rotation

    def to_camera(self, base_camera: Camera) -> Camera:
        """`base_camera` supplies the image size and the intrinsics."""
        camera_from_world = np.eye(4)
        camera_from_world[:3] = np.c_[self.rotation, -self.rotation @ self.eye]
        return replace(base_camera, camera_from_world=camera_from_world)

    def rotate(self, yaw: float, pitch: float) -> Self:
        roll = self.roll * float(np.exp(-4 * np.hypot(yaw, pitch)))
        return replace(self, yaw=self.yaw + yaw, pitch=np.clip(self.pitch + pitch, -_MAX_PITCH, _MAX_PITCH), roll=roll)

    def translate(self, translation: np.ndarray) -> Self:
        return replace(self, pivot=self.pivot + translation)

    def dolly(self, factor: float) -> Self:
        min_distance = min(self.distance_range[0], self.distance)
        max_distance = max(self.distance_range[1], self.distance)
        return replace(self, distance=float(np.clip(self.distance * factor, min_distance, max_distance)))

    def focus_on(self, point: np.ndarray) -> Self:
        """Makes `point` the pivot and centres it in the image. Keeps the eye position."""
        x, y, z = compute_level_axes(self.up) @ (point - self.eye)
        yaw, pitch = np.arctan2(x, y), np.arctan2(z, np.hypot(x, y))
        distance = float(np.linalg.norm([x, y, z]))
        return replace(self, pivot=point, distance=distance, yaw=yaw, pitch=pitch, pivot_slopes=(0.0, 0.0))


def update_orbit(orbit: Orbit, input_state: InputState, base_camera: Camera) -> Orbit:
    """Applies `input_state`. Returns `orbit` itself if nothing moves, so that callers can compare by identity."""
    held_keys = input_state.held_keys
    if input_state.drag.any():
        drag_x, drag_y = input_state.drag / base_camera.height
        if "MMB" in held_keys or {"LMB", "Control"} <= held_keys:
            orbit = orbit.dolly(np.exp(_DOLLY_SENSITIVITY * drag_y))
        elif "RMB" in held_keys or {"LMB", "Shift"} <= held_keys:
            orbit = orbit.translate(
                -orbit.distance * (input_state.drag / (base_camera.fx, base_camera.fy)) @ orbit.rotation[:2]
            )
        elif "LMB" in held_keys:
            orbit = orbit.rotate(_ORBIT_SENSITIVITY * drag_x, -_ORBIT_SENSITIVITY * drag_y)
    if input_state.wheel_steps:
        orbit = orbit.dolly(np.exp(-_WHEEL_SENSITIVITY * input_state.wheel_steps))
    step = input_state.elapsed_seconds * _FLY_SPEED * (_SHIFT_SPEED_FACTOR if "Shift" in held_keys else 1)
    direction = np.sum([(0, 0, 0), *(_FLY_DIRECTIONS[key] for key in held_keys & _FLY_DIRECTIONS.keys())], axis=0)
    if direction.any():
        right, _, forward = orbit.rotation
        orbit = orbit.translate(
            step * orbit.distance * direction / np.linalg.norm(direction) @ [right, forward, orbit.up]
        )
    if dolly_sign := ("Down" in held_keys) - ("Up" in held_keys):
        orbit = orbit.dolly(np.exp(2 * step * dolly_sign))
    return orbit
