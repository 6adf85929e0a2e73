"""The viewer's event loop: polls input, redraws only what changed, and restores full detail when motion stops."""

import time
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from taichi_ddgs.device import runtime
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.render.palette import DEPTH_RAMP, ERROR_RAMP

from . import annotations, overlay, panel
from .comparison import MAX_ERROR, build_comparison_image
from .compositor import Compositor, Rect
from .controls import InputState
from .device_scene import DeviceScene
from .editor import Editor
from .input_handler import DragHandler, InputHandler
from .level_of_detail import LevelOfDetail
from .overlay_canvas import OverlayCanvas
from .panel_rows import build_panel_rows, build_tab_buttons
from .render_options import RenderOptions
from .state import ViewerState
from .window import Window

_MOTION_TIMEOUT_SECONDS = 0.2
"""The delay before a full-detail frame. Lower refines sooner, but a slow frame then interrupts drags that pause."""
_MESSAGE_SECONDS = 4.0
"""Higher gives more time to read a message, which covers part of the scene."""
_SAVE_RETRY_SECONDS = 2.0
"""After a failure to save the edits, as while another command locks the run. Lower saves sooner once it ends."""
_IDLE_SLEEP_SECONDS = 0.015
"""Higher uses less CPU time when idle, and adds input latency."""
_REPAINT_SECONDS = 1.0
"""Taichi reports no expose events, so an idle window repaints at this interval. Lower uses more CPU time."""
_INITIAL_CPU_SPLAT_COUNT = 100_000
"""Splats drawn during motion until frame times are measured. Higher shows more, but delays the first frame."""


def _compute_content_rect(window: Window, is_panel_visible: bool) -> Rect:
    """The region of the window that the panel does not cover."""
    width, height = window.size
    left = min(is_panel_visible * panel.PANEL_WIDTH * window.pixel_ratio, width - 1)
    return Rect(left, 0, width - left, height)


class Viewer:
    def __init__(self, window: Window, device_scene: DeviceScene, options: RenderOptions) -> None:
        self.window, self._compositor = window, Compositor()
        self.status = ""
        """Replaces the scene's description in the panel, unless empty."""
        self.state = ViewerState(device_scene, options, _compute_content_rect(window, is_panel_visible=True)[2:])
        self.editor = Editor(self.state)
        self._input_handler = InputHandler(self.editor, self._press_panel)
        self._edits_at_last_warning: object = None
        self._device = runtime.start()
        self._motion_detail = LevelOfDetail(
            1.0 if self._device.is_gpu else min(1.0, _INITIAL_CPU_SPLAT_COUNT / len(device_scene.scene.gaussians))
        )
        self._frame: Any = None
        self._scene_key: tuple[Any, ...] = ()
        self._overlay_key: tuple[Any, ...] = ()
        self._is_full_detail = False
        self._last_motion_time = self._last_present_time = self._last_save_time = -np.inf
        self._message_time = self._fps_update_time = -np.inf
        self._message, self._fps_text = "", ""
        self._frame_seconds: deque[float] = deque(maxlen=9)
        self._comparison: tuple[Image.Image | None, str] = None, ""
        self._comparison_key: tuple[Any, ...] = ()

    @property
    def is_open(self) -> bool:
        return not self._input_handler.is_close_requested and self.window.is_open

    @property
    def is_moving(self) -> bool:
        return time.perf_counter() < self._last_motion_time + _MOTION_TIMEOUT_SECONDS

    def run(self) -> None:
        while self.is_open:
            self.tick(sleep_if_idle=True)
            if not self.is_open:
                self._confirm_close()

    def tick(self, sleep_if_idle: bool = False) -> None:
        """Handles pending input and updates the window. `sleep_if_idle` prevents busy-waiting when called in a loop."""
        start_time, previous_options = time.perf_counter(), self.state.options
        try:
            self._handle_input(self.window.poll())
        except DdgsError as error:
            self.state.message = str(error)
        viewports, options = self._get_viewports(), self.state.options
        self.state.viewport_size = viewports[0][2:]
        drawn_detail = self._draw_scene()
        has_changed = self._draw_overlay(viewports) or drawn_detail is not None
        if has_changed:
            if self._frame is None or self._frame.shape != self.window.size:
                self._frame = self.window.allocate_frame()
            self._compositor.composite(self._frame, viewports[0])
        if has_changed or start_time > self._last_present_time + _REPAINT_SECONDS:
            self.window.present(self._frame)
            self._last_present_time = time.perf_counter()
        elif sleep_if_idle:
            time.sleep(_IDLE_SLEEP_SECONDS)
        if drawn_detail is self._motion_detail:
            # The first frame in a new mode or projection is dominated by kernel compilation, so it is not timed.
            uses_same_kernels = (
                previous_options.mode == options.mode and previous_options.projection == options.projection
            )
            if self._last_motion_time > 0 and uses_same_kernels:
                self._frame_seconds.append(self._last_present_time - start_time)
                self._motion_detail.record_frame_time(self._frame_seconds[-1])
            self._last_motion_time = self._last_present_time

    def _get_content_rect(self) -> Rect:
        return _compute_content_rect(self.window, self._input_handler.is_panel_visible)

    def _get_viewports(self) -> tuple[Rect, ...]:
        """The scene's viewport, followed by the photograph's if one is shown."""
        state = self.state
        if state.view_index is None:
            return (self._get_content_rect(),)
        return overlay.layout_comparison(state.source.views[state.view_index].camera, self._get_content_rect())

    def _handle_input(self, input_state: InputState) -> None:
        editor, history, now = self.editor, self.editor.history, time.perf_counter()
        previous_save_error = history.save_error
        if input_state.pressed_keys or input_state.typed_text:
            with suppress(DdgsError):  # an unreadable file must not block the input; saving reports it
                if history.reload():
                    self.state.message = "Loaded the edits that another program saved: Z undoes them"
                    editor.sync_scene()
        self._input_handler.handle_input(input_state, self._get_viewports())
        if history.save_error and now > self._last_save_time + _SAVE_RETRY_SECONDS:
            self._last_save_time = now
            history.save()
            editor.sync_scene()
        if history.save_error and history.save_error != previous_save_error:
            self.state.message = f"The edits are not saved: {history.save_error}"

    def _confirm_close(self) -> None:
        """Cancels the first request to close with unsaved edits."""
        history = self.editor.history
        if not history.is_saved:
            history.save()
        if not history.is_saved and self._edits_at_last_warning is not history.current:
            self._edits_at_last_warning, self._input_handler.is_close_requested = history.current, False
            self.window.cancel_close()
            self.state.message = "The edits are not saved: export them, or close again to discard them"

    def _press_panel(self, cursor: np.ndarray) -> DragHandler | None:
        if cursor[0] >= self._get_content_rect().x:
            return None
        pixel_ratio = self.window.pixel_ratio
        drag_handler = self._build_panel().handle_press(cursor / pixel_ratio)
        return lambda cursor: drag_handler(cursor / pixel_ratio)

    def _draw_scene(self) -> LevelOfDetail | None:
        """Draws the scene if it is stale or below full detail. Returns the level of detail used, or None."""
        state, device_scene = self.state, self.state.device_scene
        motion_key = state.orbit, state.fov_degrees, state.viewport_size, state.options, device_scene.crop_box
        key = motion_key, device_scene.revision, device_scene.selection_revision
        if key[:1] != self._scene_key[:1]:
            detail = self._motion_detail
        elif key != self._scene_key or not (self._is_full_detail or self.is_moving):
            detail = LevelOfDetail()
        else:
            return None
        camera = state.camera.downscaled(detail.downscale)
        image = device_scene.draw(camera, state.options, detail, show_selection=True)
        self._compositor.set_scene(image, camera, state.options)
        self._scene_key, self._is_full_detail = key, detail.work_fraction == 1
        return detail

    def _build_panel(self) -> panel.Panel:
        state, now = self.state, time.perf_counter()
        if self._frame_seconds and now > self._fps_update_time + 0.5:
            self._fps_text, self._fps_update_time = f"{1 / np.median(self._frame_seconds):.0f} FPS", now
        description = f"{len(state.device_scene.scene.gaussians):,} Gaussians on {self._device}"
        return panel.Panel(
            state.source.name,
            self._fps_text,
            self.status or description,
            state.device_scene.dimension_counts,
            build_tab_buttons(self.editor),
            build_panel_rows(self.editor),
        )

    def _draw_overlay(self, viewports: tuple[Rect, ...]) -> bool:
        """Redraws the overlay if it is stale, and returns whether it was."""
        state, size, pixel_ratio, now = self.state, self.window.size, self.window.pixel_ratio, time.perf_counter()
        if state.message or now > self._message_time + _MESSAGE_SECONDS:
            self._message, self._message_time, state.message = state.message, now, ""
        editor, side_panel = self.editor, self._build_panel()
        self._update_comparison()
        has_annotations = bool(editor.edits.crop or editor.points or state.shows_frusta)
        key = (
            (size, viewports, side_panel, self._message, self._compositor.depth_range, self._comparison_key),
            (state.options, state.shows_frusta, editor.edits, editor.region, tuple(map(tuple, editor.points))),
            has_annotations and (state.orbit, state.fov_degrees),
        )
        if key == self._overlay_key:
            return False
        self._overlay_key = key
        image = overlay.create_overlay(size, viewports[0])
        canvas, content_rect = OverlayCanvas(image, pixel_ratio), self._get_content_rect()
        annotations.draw_annotations(canvas, viewports[0], editor)
        if state.view_index is not None:
            self._draw_comparison(canvas, viewports, state.view_index)
        for viewport in viewports:
            annotations.draw_picked_points(canvas, viewport, editor)
        self._draw_legend(canvas, size[0] / pixel_ratio, size[1] / pixel_ratio)
        if self._message:
            text = canvas.truncate_text(self._message, content_rect.width / pixel_ratio - 50)
            overlay.draw_label(canvas, (content_rect.x + content_rect.width / 2) / pixel_ratio, 30, text, 0.5)
        if self._input_handler.is_panel_visible:
            side_panel.draw(canvas, size[1] / pixel_ratio)
        self._compositor.set_overlay(image)
        return True

    def _draw_legend(self, canvas: OverlayCanvas, right: float, bottom: float) -> None:
        state = self.state
        if state.shows_error and state.view_index is not None:
            overlay.draw_ramp_legend(canvas, right, bottom, ERROR_RAMP, "no error", f"{MAX_ERROR} of 255, or more")
            bottom -= 70
        if state.options.mode == "depth":
            transform, unit = self.editor.edits.transform, " m" * bool(self.editor.edits.scale)
            near, far = (f"{transform.scale * depth:.4g}{unit}" for depth in self._compositor.depth_range)
            overlay.draw_ramp_legend(canvas, right, bottom, DEPTH_RAMP, f"near  {near}", f"far  {far}")
        elif state.options.mode == "dimension":
            overlay.draw_dimension_legend(canvas, right, bottom, state.options, state.device_scene.dimension_counts)

    def _update_comparison(self) -> None:
        """An error map needs a full-detail render, so it is not updated while a crop slider moves."""
        state, future = self.state, self.state.photograph_future
        scene_key = state.shows_error and (state.device_scene.revision, state.device_scene.crop_box)
        key = state.view_index, future is not None and future.done(), scene_key
        is_deferred = self._input_handler.is_dragging_control and key[:2] == self._comparison_key[:2]
        if key != self._comparison_key and not is_deferred:
            self._comparison_key = key
            if state.view_index is not None:
                self._comparison = build_comparison_image(state, state.view_index)

    def _draw_comparison(self, canvas: OverlayCanvas, viewports: tuple[Rect, ...], index: int) -> None:
        views, (image, image_caption) = self.state.source.views, self._comparison
        if image is not None:
            canvas.image.paste(image.resize(viewports[1][2:]), viewports[1][:2])
        captions = f"View {index + 1} of {len(views)}{', held out' * views[index].held_out}", image_caption
        for viewport, caption in zip(viewports, captions, strict=True):
            x, y, width, _ = np.divide(viewport, self.window.pixel_ratio)
            overlay.draw_label(canvas, x + 8, y + 22, canvas.truncate_text(caption, width - 40))
