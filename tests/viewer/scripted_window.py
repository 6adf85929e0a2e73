"""A window without a display, whose input a test supplies."""

from taichi_ddgs.viewer import window
from taichi_ddgs.viewer.panel import PANEL_WIDTH


class ScriptedWindow(window.Window):
    size, is_open = (PANEL_WIDTH + 160, 120), True

    def __init__(self):
        super().__init__()
        self.pending_events, self.pending_text, self.cursor = [], "", (PANEL_WIDTH + 80, 60)

    def present(self, frame):
        self.frame = frame

    def cancel_close(self):
        self.is_open = True

    def close(self):
        self.is_open = False

    def _read_events(self):
        events, self.pending_events = self.pending_events, []
        return events

    def _read_wheel_and_text(self):
        text, self.pending_text = self.pending_text, ""
        return 0, text

    def _get_normalised_cursor(self):
        return self.cursor[0] / self.size[0], 1 - self.cursor[1] / self.size[1]


def press_keys(viewer, *keys):
    viewer.window.pending_events = [(key, is_down) for key in keys for is_down in (True, False)]
    viewer.tick()
