"""Turns keys, clicks and drags into camera motion and actions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from taichi_ddgs.errors import DdgsError

from .compositor import Rect
from .controls import DELETE_CHARACTER, InputState, update_orbit
from .editor import Editor
from .panel_rows import build_panel_rows, build_view_rows
from .widgets import ButtonGroup

DragHandler = Callable[[np.ndarray], object]

_DOUBLE_CLICK_SECONDS, _CLICK_PIXELS = 0.4, 4
"""Higher accepts slower and less precise clicks, but mistakes short drags for them."""


class InputHandler:
    def __init__(self, editor: Editor, press_panel: Callable[[np.ndarray], DragHandler | None]) -> None:
        """`press_panel(cursor)` returns None if the panel is not under the cursor."""
        self._editor, self._state, self._press_panel = editor, editor.state, press_panel
        self.is_panel_visible, self.is_close_requested = True, False
        self._panel_drag_handler: DragHandler | None = None
        self._is_click = False
        """Whether the left button is down, and the cursor is still where it was pressed."""
        self._press_cursor, self._seconds_since_press = np.zeros(2), np.inf
        self._viewports: Sequence[Rect] = ()

    @property
    def is_dragging_control(self) -> bool:
        return self._panel_drag_handler is not None

    def handle_input(self, input_state: InputState, viewports: Sequence[Rect]) -> None:
        """`viewports` are the scene's, and the photograph's if one is shown."""
        self._viewports, cursor, editor = viewports, input_state.cursor, self._editor
        self._seconds_since_press += input_state.elapsed_seconds
        self._is_click &= bool(np.abs(cursor - self._press_cursor).max() < _CLICK_PIXELS)
        self._move_camera(input_state)
        for key in input_state.pressed_keys:
            with self._perform_action():
                self._handle_key(key, cursor)
        for character in input_state.typed_text:
            with self._perform_action():
                if editor.tab == "measure":
                    editor.type_distance(character)
                elif editor.tab == "select" and character == DELETE_CHARACTER:
                    editor.delete_selection()
        if self._panel_drag_handler is not None:
            with self._perform_action():
                self._panel_drag_handler(cursor)
        elif editor.region is not None:
            editor.region = editor.region.extend_path(cursor - viewports[0][:2])
        if "LMB" in input_state.released_keys:
            with self._perform_action():
                self._handle_release(input_state.held_keys)

    @contextmanager
    def _perform_action(self) -> Iterator[None]:
        """Commits the block's edits, and displays its error so that the remaining input is still handled."""
        try:
            yield
            if not self.is_dragging_control:  # a whole drag of a slider is one step of the history
                self._editor.history.commit()
            self._editor.sync_scene()
        except DdgsError as error:
            self._state.message = str(error)

    def _move_camera(self, input_state: InputState) -> None:
        editor, held_keys = self._editor, input_state.held_keys
        if editor.region is not None or not (held_keys or input_state.wheel_steps):
            return
        if self.is_dragging_control or (self._is_click and editor.is_picking):
            input_state = replace(input_state, drag=np.zeros(2))
        elif editor.tab == "select":  # the left button selects, so the right one takes its role
            held_keys = frozenset("LMB" if key == "RMB" else key for key in held_keys - {"LMB"})
            input_state = replace(input_state, held_keys=held_keys)
        self._state.set_orbit(update_orbit(self._state.orbit, input_state, self._state.camera))

    def _get_pixel(self, cursor: np.ndarray) -> np.ndarray:
        """In the scene's viewport. A position on the photograph maps to the same position on the render."""
        corner = self._viewports[-1][:2]
        return cursor - (corner if (cursor >= corner).all() else self._viewports[0][:2])

    def _handle_key(self, key: str, cursor: np.ndarray) -> None:
        state, editor, modes, tabs = self._state, self._editor, self._state.modes, self._editor.tabs
        actions: dict[str, Callable[[], object]] = {
            "LMB": lambda: self._handle_press(cursor),
            "f": lambda: state.focus_on_pixel(self._get_pixel(cursor)),
            "m": lambda: state.update_options(mode=modes[(modes.index(state.options.mode) + 1) % len(modes)]),
            "t": state.toggle_dimension,
            "r": state.reset_camera,
            "u": state.cycle_up_axis,
            "p": state.save_screenshot,
            "k": state.add_keyframe,
            "Left": lambda: state.cycle_view(-1),
            "Right": lambda: state.cycle_view(1),
            "v": lambda: editor.set_tab(tabs[(tabs.index(editor.tab) + 1) % len(tabs)]),
            "c": lambda: editor.set_cropping(editor.edits.crop is None),
            "z": editor.history.undo,
            "y": editor.history.redo,
        }
        if editor.tab == "select":
            actions |= {"BackSpace": editor.delete_selection, "i": editor.invert_selection}
        if editor.tab != "measure":
            actions["Return"] = editor.export_scene
        if key in actions:
            actions[key]()
        elif key == "Tab":
            self.is_panel_visible = not self.is_panel_visible
        elif key == "Escape":
            self.is_close_requested = not editor.cancel_tool()
        elif key == " " and state.is_paused is not None:
            state.is_paused = not state.is_paused
        else:
            for row in (*build_view_rows(state), *build_panel_rows(editor)):
                if isinstance(row, ButtonGroup) and row.key == key:
                    row.on_select(0 if row.selected_index is None else (row.selected_index + 1) % len(row.names))
                    break

    def _handle_press(self, cursor: np.ndarray) -> None:
        editor = self._editor
        is_double_click = (
            self._seconds_since_press < _DOUBLE_CLICK_SECONDS
            and np.abs(cursor - self._press_cursor).max() < _CLICK_PIXELS
        )
        self._press_cursor, self._seconds_since_press = cursor, np.inf if is_double_click else 0.0
        self._is_click, self._panel_drag_handler = False, None
        if drag_handler := self._press_panel(cursor):
            self._panel_drag_handler = drag_handler
        elif is_double_click and not editor.is_picking:
            self._state.focus_on_pixel(self._get_pixel(cursor))
        elif editor.tab == "select":
            editor.begin_region(cursor - self._viewports[0][:2])
        else:
            self._is_click = True

    def _handle_release(self, held_keys: frozenset[str]) -> None:
        editor, is_click = self._editor, self._is_click
        self._is_click, self._panel_drag_handler = False, None
        if is_click and editor.is_picking:
            editor.pick_point(self._get_pixel(self._press_cursor))
        editor.finish_region("add" if "Shift" in held_keys else "subtract" if "Control" in held_keys else "replace")
