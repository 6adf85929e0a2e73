import pytest

from taichi_ddgs.device import runtime
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.viewer.live import LiveView
from taichi_ddgs.viewer.panel import PANEL_WIDTH, Panel
from tests.conftest import skip_or_fail
from tests.viewer.desktop import TIMEOUT_SECONDS
from tests.viewer.scene_fixtures import count_pixels

TRAINER_CODE = "from tests.viewer.fake_trainer import main; main('vulkan')"


def test_training_is_displayed_pauses_and_continues_after_window_closes(desktop, tmp_path):
    """On Vulkan, where the window and the kernels share a device."""
    try:
        runtime.start("vulkan")
    except DdgsError as error:
        skip_or_fail(str(error))
    runtime.start("cpu")
    (working_directory := tmp_path / "work").mkdir()

    def count_steps():
        return (working_directory / "steps").stat().st_size

    def count_scene_pixels(image, hue):
        return count_pixels(image[:600:4, PANEL_WIDTH::4], hue)

    def is_paused(image):
        x, y = map(round, Panel.get_control_point(0, 0.55))
        return image[y, x].min() > 200

    with desktop.launch(TRAINER_CODE, [], "fake training", working_directory) as window:
        window.move_cursor(800, 300)
        window.wait_for_image(
            lambda image: count_scene_pixels(image, "orange") > 200 and count_scene_pixels(image, "sky_blue") > 200
        )
        (working_directory / "flatten").touch()
        window.wait_for_image(
            lambda image: count_scene_pixels(image, "orange") > 400 and not count_scene_pixels(image, "sky_blue")
        )

        window.xdotool("key", "space")
        window.wait_for_image(is_paused)
        paused_step_count = count_steps()
        window.xdotool("key", "b", "b")
        window.wait_for_image(lambda image: (image[5, -5] == 255).all())
        assert count_steps() == paused_step_count

        window.xdotool("key", "Escape")
        window.wait_until(lambda: not window.find_windows() and count_steps() > paused_step_count + 5)
        (working_directory / "finish").touch()
        assert window.process.wait(TIMEOUT_SECONDS) == 0


def test_missing_display_fails_before_training(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.delenv("DISPLAY", raising=False)
    with pytest.raises(DdgsError, match=r"no display.*without --view"):
        LiveView()
