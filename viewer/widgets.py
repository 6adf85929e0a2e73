"""The panel's widgets. Taichi's own do not work in `ti.GUI`, and do not report when they capture the mouse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .overlay_canvas import CONTROL_COLOUR, PANEL_COLOUR, SECONDARY_COLOUR, SELECTED_COLOUR, TEXT_COLOUR, OverlayCanvas

ROW_HEIGHT = 28
_BUTTON_HEIGHT = 23


@dataclass(frozen=True)
class ButtonGroup:
    """A row of buttons, of which at most one is selected. Equality compares appearance, not callbacks."""

    label: str
    names: Sequence[str]
    selected_index: int | None
    on_select: Callable[[int], object] = field(compare=False)
    key: str = ""

    def draw(self, canvas: OverlayCanvas, x: float, y: float, width: float) -> None:
        stride = (width + 3) / len(self.names)
        for index, name in enumerate(self.names):
            is_selected = index == self.selected_index
            canvas.draw_box(
                x + index * stride,
                y - _BUTTON_HEIGHT / 2,
                stride - 3,
                _BUTTON_HEIGHT,
                SELECTED_COLOUR if is_selected else CONTROL_COLOUR,
            )
            canvas.draw_text(
                x + (index + 0.5) * stride - 1, y, name, PANEL_COLOUR if is_selected else TEXT_COLOUR, 12, 0.5
            )

    def handle_press(self, fraction: float) -> Callable[[float], object] | None:
        self.on_select(min(int(fraction * len(self.names)), len(self.names) - 1))
        return None


@dataclass(frozen=True)
class Slider:
    """One handle, or two that bound a range, at positions from 0 to 1."""

    label: str
    positions: Sequence[float]
    value_text: str
    on_move: Callable[[int, float], object] = field(compare=False)
    key: str = ""
    end_texts: Sequence[str] = ()
    """A range's two values, which are drawn above the track."""

    def draw(self, canvas: OverlayCanvas, x: float, y: float, width: float) -> None:
        for side, text in enumerate(self.end_texts):
            canvas.draw_text(x + side * width, y - 6, text, TEXT_COLOUR, 11, side)
        y += 7 * bool(self.end_texts)
        start, end = (width * min(max(position, 0), 1) for position in (0, *self.positions)[-2:])
        canvas.draw_box(x, y - 2, width, 4, CONTROL_COLOUR, 2)
        canvas.draw_box(x + start, y - 2, end - start, 4, SECONDARY_COLOUR, 0)
        for handle_x in (start, end)[-len(self.positions) :]:
            canvas.draw_box(x + handle_x - 6, y - 6, 12, 12, SELECTED_COLOUR, 6)

    def handle_press(self, fraction: float) -> Callable[[float], object] | None:
        """Returns the drag handler of the handle nearest to `fraction`."""
        handle_index = int(len(self.positions) > 1 and fraction > sum(self.positions) / 2)
        return lambda position: self.on_move(handle_index, min(max(position, 0.0), 1.0))


@dataclass(frozen=True)
class TextRow:
    label: str
    text: str
    key: str = ""

    def draw(self, canvas: OverlayCanvas, x: float, y: float, width: float) -> None:
        canvas.draw_text(x, y, canvas.truncate_text(self.text, width + 20, 12), TEXT_COLOUR, 12)

    def handle_press(self, fraction: float) -> None:
        return None


Row = ButtonGroup | Slider | TextRow
