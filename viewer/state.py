"""The viewer's state and the user's actions on it. It is independent of the window."""

import importlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.model import Photo
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.geometry.framing import FIELD_OF_VIEW
from taichi_ddgs.pipeline.run import write_json
from taichi_ddgs.render.palette import Mode

from .controls import Orbit
from .device_scene import DeviceScene
from .image_files import find_unused_path, save_image
from .render_options import MODES, RenderOptions
from .scene_source import fit_camera_to_size, set_field_of_view

_UP_AXES = {"-Y": (0, -1, 0), "+Z": (0, 0, 1), "+Y": (0, 1, 0), "-Z": (0, 0, -1), "+X": (1, 0, 0), "-X": (-1, 0, 0)}
_MIN_PIVOT_DISTANCE, _MAX_PIVOT_DISTANCE = 0.03, 1000
"""In subject radii. A wider range allows more dollying, but flying speed follows the distance."""


class ViewerState:
    orbit: Orbit
    fov_degrees: float | None
    """None keeps the field of view of the camera that the orbit started from."""

    def __init__(self, device_scene: DeviceScene, options: RenderOptions, viewport_size: tuple[int, int]) -> None:
        self.device_scene, self.source, self.options = device_scene, device_scene.source, options
        self.viewport_size = viewport_size
        self.message = ""
        """A pending notification, which the event loop displays and clears."""
        self.is_paused: bool | None = None
        """None unless the scene is being trained."""
        self.view_index: int | None = None
        """The index of the view whose photograph is shown."""
        self.photograph_future: Future[Photo] | None = None
        self.shows_error = self.shows_frusta = False
        self._last_view_index: int | None = None
        self._photograph_loader = ThreadPoolExecutor(1)
        self._mode_before_dimension: Mode = "colour"
        self._keyframes: list[Camera] = []
        self._keyframe_path: Path | None = None
        self.reset_camera()

    @property
    def modes(self) -> list[Mode]:
        return [mode for mode in MODES if mode != "mesh" or self.source.mesh_path]

    @property
    def camera(self) -> Camera:
        if self.view_index is not None:
            return self.source.views[self.view_index].camera.resized(*self.viewport_size)
        base_camera = fit_camera_to_size(self._base_camera, *self.viewport_size)
        return self.orbit.to_camera(set_field_of_view(base_camera, self.fov_degrees))

    def update_options(self, **changes: Any) -> None:
        options = replace(self.options, **changes)
        if options.mode == "mesh" and changes.keys() & {"mode", "mesh_surface"}:
            self.message = f"{self.device_scene.get_mesh_rasteriser(options).face_count:,} triangles"
        self.options = options

    def set_field_of_view(self, fov_degrees: float) -> None:
        self.fov_degrees, self.view_index = fov_degrees, None

    def set_up_direction(self, up: np.ndarray) -> None:
        """Keeps the pivot and the viewing direction, and removes the camera's roll."""
        self._up, orbit = up, self.orbit
        rolled_orbit = Orbit.from_camera(self.camera, orbit.pivot, up, orbit.distance_range)
        self.set_orbit(replace(rolled_orbit, roll=0.0))

    def set_orbit(self, orbit: Orbit) -> None:
        if orbit is not self.orbit:
            self.orbit, self.view_index = orbit, None

    def reset_camera(self) -> None:
        self._up, self.fov_degrees = self.source.up, self.source.fov_degrees
        self._set_camera(self.source.stored_camera or self._frame_subject())

    def cycle_up_axis(self) -> None:
        axes = np.array(list(_UP_AXES.values()), np.float64)
        index = (int((axes @ self._up).argmax()) + 1) % len(axes)
        self._up, self.message = axes[index], f"Up is {list(_UP_AXES)[index]}"
        self._set_camera(self._frame_subject())

    def pick_surface_point(self, pixel: np.ndarray) -> np.ndarray:
        point = self.device_scene.pick_surface_point(self.camera, self.options, pixel)
        if point is None:
            raise DdgsError("there is no surface under the cursor")
        return point

    def focus_on_pixel(self, pixel: np.ndarray) -> None:
        self.set_orbit(self.orbit.focus_on(self.pick_surface_point(pixel)))

    def set_error_visibility(self, shows_error: bool) -> None:
        self.shows_error = shows_error
        if self.view_index is None:
            self.cycle_view(0)

    def cycle_view(self, step: int) -> None:
        """Advances by `step` views. If no view is shown, returns to the last one that was."""
        views = self.source.views
        if not views:
            self.message = "Only a run has cameras to step through"
            return
        index = self._last_view_index or 0 if self.view_index is None else (self.view_index + step) % len(views)
        self._set_camera(views[index].camera)
        self.view_index = self._last_view_index = index
        self.fov_degrees = None
        if self.photograph_future is not None:
            self.photograph_future.cancel()
        if self.source.load_photograph is not None:
            # The loader and the editing tools import SciPy on first use, which fails if two threads start it at once.
            importlib.import_module("scipy.linalg")
            self.photograph_future = self._photograph_loader.submit(self.source.load_photograph, index)

    def toggle_dimension(self) -> None:
        mode = self.options.mode
        self.update_options(mode=self._mode_before_dimension if mode == "dimension" else "dimension")
        self._mode_before_dimension = "colour" if mode == "dimension" else mode

    def save_screenshot(self) -> None:
        path = find_unused_path(self.source.name, "screenshot", ".png")
        save_image(self.device_scene.render_image(self.camera, self.options), path)
        self.message = f"Saved {path}"

    def add_keyframe(self) -> None:
        """Adds the camera to a path for `ddgs-render --path`."""
        self._keyframe_path = self._keyframe_path or find_unused_path(self.source.name, "path", ".json")
        write_json(self._keyframe_path, [camera.to_json() for camera in (*self._keyframes, self.camera)])
        self._keyframes.append(self.camera)
        self.message = f"Saved keyframe {len(self._keyframes)} in {self._keyframe_path}"

    def _frame_subject(self) -> Camera:
        return self.source.subject.compute_camera(self._up, *self.viewport_size, self.fov_degrees or FIELD_OF_VIEW)

    def _set_camera(self, camera: Camera) -> None:
        subject = self.source.subject
        distance_range = _MIN_PIVOT_DISTANCE * subject.radius, _MAX_PIVOT_DISTANCE * subject.radius
        self._base_camera, self.view_index = camera, None
        self.orbit = Orbit.from_camera(camera, self.source.compute_pivot(camera), self._up, distance_range)
