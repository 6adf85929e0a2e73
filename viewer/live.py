"""Shows a scene in a window during training."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.model import Photo
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.host.interrupts import is_interrupted
from taichi_ddgs.pipeline.run import RunView

from .device_scene import DeviceScene
from .display import WINDOW_SIZE, require_display
from .event_loop import Viewer
from .level_of_detail import TARGET_FRAME_SECONDS
from .render_options import RenderOptions
from .scene_source import SceneSource
from .window import open_window

_TRAINING_TO_REFRESH_RATIO = 15
"""Seconds of training per second of refreshing the window. Higher slows training less, and refreshes less often."""
_MIN_REFRESH_INTERVAL_SECONDS = 0.1
"""Lower is smoother on a fast device, but downloads the scene more often."""


class LiveView:
    """A window that the training loop drives by calling `update`. It opens at the first call."""

    def __init__(
        self,
        up: ArrayLike | None = None,
        cameras: Sequence[Camera] = (),
        *,
        capacity: int = 0,
        name: str = "training",
        photograph: Callable[[int], np.ndarray] | None = None,
    ) -> None:
        """`capacity` is the maximum Gaussian count. `photograph(index)` loads a camera's image on a worker thread."""
        require_display("train without --view")
        views = [RunView(f"Photograph {number}", camera, False) for number, camera in enumerate(cameras, 1)]
        direction = None if up is None else np.asarray(up, np.float64) / np.linalg.norm(np.asarray(up))
        self._name = name
        load_photo = None if photograph is None else lambda index: Photo(photograph(index))
        self._create_device_scene = lambda scene: DeviceScene(
            SceneSource(name, scene, views, load_photo, up_override=direction), capacity
        )
        self._viewer: Viewer | None = None
        self._is_closed = False
        self._next_refresh_time = self._last_return_time = self._last_refresh_seconds = 0.0

    def update(self, get_scene: Callable[[], Scene], status: str = "") -> None:
        """Handles input, and periodically displays `get_scene()`. Blocks while the user has paused training."""
        if self._is_closed:
            return
        start_time = time.perf_counter()
        if self._viewer is None:
            self._viewer = Viewer(
                open_window(self._name, WINDOW_SIZE), self._create_device_scene(get_scene()), RenderOptions("dimension")
            )
            self._viewer.state.is_paused, self._viewer.status = False, status
            self._last_return_time = start_time
        viewer = self._viewer
        viewer.tick()
        if viewer.is_open and (
            viewer.state.is_paused or (start_time >= self._next_refresh_time and not viewer.is_moving)
        ):
            self._refresh(viewer, get_scene, status)
        # Training steps longer than a frame would make camera motion stutter, so they wait until it stops.
        is_step_slow = start_time - self._last_return_time > TARGET_FRAME_SECONDS
        while (
            viewer.is_open and not is_interrupted() and (viewer.state.is_paused or (is_step_slow and viewer.is_moving))
        ):
            viewer.tick(sleep_if_idle=True)
        if not viewer.is_open:
            self.close()
        self._last_return_time = time.perf_counter()

    def close(self) -> None:
        if self._viewer is not None:
            self._viewer.window.close()
        self._viewer, self._is_closed = None, True

    def _refresh(self, viewer: Viewer, get_scene: Callable[[], Scene], status: str) -> None:
        start_time = time.perf_counter()
        viewer.state.device_scene.set_scene(get_scene())
        viewer.status = status
        viewer.tick()
        refresh_seconds = time.perf_counter() - start_time
        # The minimum of two durations, because one may include kernel compilation.
        interval_seconds = _TRAINING_TO_REFRESH_RATIO * min(refresh_seconds, self._last_refresh_seconds)
        self._next_refresh_time = start_time + refresh_seconds + max(_MIN_REFRESH_INTERVAL_SECONDS, interval_seconds)
        self._last_refresh_seconds = refresh_seconds
