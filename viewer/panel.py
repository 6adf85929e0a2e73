"""The side panel: counts, frame rate, controls and keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from taichi_ddgs.render.palette import COLOUR_2D, COLOUR_3D

from .overlay_canvas import CONTROL_COLOUR, PANEL_COLOUR, SECONDARY_COLOUR, TEXT_COLOUR, OverlayCanvas
from .widgets import ROW_HEIGHT, ButtonGroup, Row, Slider

PANEL_WIDTH = 328
_MARGIN, _CONTROLS_LEFT, _CONTROLS_WIDTH, _TABS_TOP, _ROWS_TOP = 14, 92, 200, 98, 138
_TABS_WIDTH = _CONTROLS_LEFT + _CONTROLS_WIDTH - _MARGIN
_NAVIGATION_HELP = (("Drag", "orbit"), ("Right or Shift drag", "pan"), ("Wheel or Ctrl drag", "dolly; also Up, Down"))
_EDIT_HELP = (("F", "focus under the cursor"), ("Z,  Y", "undo;  redo"))
_KEY_HELP = {
    "View": (
        *_NAVIGATION_HELP,
        ("W A S D,  Q E", "fly; Shift is faster"),
        ("F or double click", "focus under the cursor"),
        ("T", "2D / 3D colours"),
        ("R,  U", "reset;  next up axis"),
        ("P,  K", "screenshot;  keyframe"),
        ("Tab,  Esc", "hide panel;  close"),
    ),
    "Select": (
        ("Drag", "select"),
        ("Shift or Ctrl drag", "add;  subtract"),
        ("Right drag", "orbit; with Shift, pan"),
        ("Wheel", "dolly"),
        ("Delete or Backspace", "delete the selection"),
        ("I,  Esc", "invert;  deselect"),
        *_EDIT_HELP,
    ),
    "Crop": (*_NAVIGATION_HELP, *_EDIT_HELP, ("Enter", "export a PLY file")),
    "Measure": (("Click", "pick a point"), ("Esc", "discard the points"), *_NAVIGATION_HELP, *_EDIT_HELP),
}


@dataclass(frozen=True)
class Panel:
    """The panel's content. Equal instances render identically, so the overlay is redrawn only when one differs."""

    title: str
    fps_text: str
    status: str
    dimension_counts: tuple[int, int]
    tabs: ButtonGroup
    rows: Sequence[Row]

    def draw(self, canvas: OverlayCanvas, height: float) -> None:
        inner_width, right = PANEL_WIDTH - 2 * _MARGIN, PANEL_WIDTH - _MARGIN
        canvas.draw_box(0, 0, PANEL_WIDTH, height, PANEL_COLOUR, 0)
        canvas.draw_text(_MARGIN, 22, canvas.truncate_text(self.title, inner_width - 64, 17), font_size=17)
        canvas.draw_text(right, 23, self.fps_text, SECONDARY_COLOUR, 12, 1)
        canvas.draw_text(_MARGIN, 44, canvas.truncate_text(self.status, inner_width, 12), SECONDARY_COLOUR, 12)
        count_2d, count_3d = self.dimension_counts
        bar_2d_width = inner_width * count_2d / max(count_2d + count_3d, 1)
        canvas.draw_box(_MARGIN, 61, bar_2d_width, 6, COLOUR_2D, 0)
        canvas.draw_box(
            _MARGIN + bar_2d_width, 61, inner_width - bar_2d_width, 6, COLOUR_3D if count_3d else CONTROL_COLOUR, 0
        )
        canvas.draw_text(_MARGIN, 81, f"2D  {count_2d:,}", COLOUR_2D)
        canvas.draw_text(right, 81, f"3D  {count_3d:,}", COLOUR_3D, align=1)
        self.tabs.draw(canvas, _MARGIN, _TABS_TOP + ROW_HEIGHT / 2, _TABS_WIDTH)
        canvas.draw_text(right - 6, _TABS_TOP + ROW_HEIGHT / 2, self.tabs.key.upper(), SECONDARY_COLOUR, 12, 0.5)
        canvas.draw_box(_MARGIN, _ROWS_TOP - 6, inner_width, 1, CONTROL_COLOUR, 0)
        for index, row in enumerate(self.rows):
            x, y = self.get_control_point(index, 0)
            canvas.draw_text(_MARGIN, y, row.label, SECONDARY_COLOUR, 12)
            if isinstance(row, Slider):
                canvas.draw_text(x - 10, y, row.value_text, TEXT_COLOUR, 12, 1)
            row.draw(canvas, x, y, _CONTROLS_WIDTH)
            canvas.draw_text(right - 6, y, row.key.upper(), SECONDARY_COLOUR, 12, 0.5)
        key_help = _KEY_HELP[self.tabs.names[self.tabs.selected_index or 0]]
        top = max(_ROWS_TOP + len(self.rows) * ROW_HEIGHT + 6, height - 17 * len(key_help) - 20)
        canvas.draw_box(_MARGIN, top, inner_width, 1, CONTROL_COLOUR, 0)
        for index, (keys, effect) in enumerate(key_help):
            canvas.draw_text(_MARGIN, top + 18 + 17 * index, keys, TEXT_COLOUR, 12)
            canvas.draw_text(_MARGIN + 132, top + 18 + 17 * index, effect, SECONDARY_COLOUR, 12)

    @staticmethod
    def get_control_point(index: int, fraction: float) -> tuple[float, float]:
        """The window position, in points, at `fraction` (0 to 1) of the width of row `index`'s control."""
        return _CONTROLS_LEFT + fraction * _CONTROLS_WIDTH, _ROWS_TOP + (index + 0.5) * ROW_HEIGHT

    def handle_press(self, cursor: np.ndarray) -> Callable[[np.ndarray], object]:
        """Activates the control under `cursor`. Returns the handler of the drag that follows."""
        if 0 <= cursor[1] - _TABS_TOP < ROW_HEIGHT and 0 <= cursor[0] - _MARGIN < _TABS_WIDTH:
            self.tabs.handle_press((cursor[0] - _MARGIN) / _TABS_WIDTH)
        index, fraction = int((cursor[1] - _ROWS_TOP) // ROW_HEIGHT), _get_control_fraction(cursor)
        drag_handler = (
            self.rows[index].handle_press(max(fraction, 0))
            if 0 <= index < len(self.rows) and abs(fraction - 0.5) < 0.54
            else None
        )
        return lambda cursor: drag_handler and drag_handler(_get_control_fraction(cursor))


def _get_control_fraction(cursor: np.ndarray) -> float:
    return float(cursor[0] - _CONTROLS_LEFT) / _CONTROLS_WIDTH
