"""Tests the event loop with a scripted window and a fake clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.framing import Subject
from taichi_ddgs.pipeline.edits import Edits
from taichi_ddgs.viewer import event_loop, live, window
from taichi_ddgs.viewer.device_scene import DeviceScene
from taichi_ddgs.viewer.level_of_detail import TARGET_FRAME_SECONDS, LevelOfDetail, order_by_importance
from taichi_ddgs.viewer.panel import PANEL_WIDTH, Panel
from taichi_ddgs.viewer.render_options import RenderOptions
from taichi_ddgs.viewer.scene_source import SceneSource
from tests.scenes import make_random_gaussians
from tests.viewer.scene_fixtures import BALL_CENTRE, BALL_RADIUS, make_plate_and_ball_scene
from tests.viewer.scripted_window import ScriptedWindow, press_keys


@pytest.fixture
def clock(monkeypatch, cpu):
    """A fake clock on which a full-resolution frame takes 0.25 s. `widths` records the width of each frame drawn."""
    clock = SimpleNamespace(now=100.0, widths=[])

    def sleep(seconds):
        clock.now += seconds

    for module in (live, event_loop, window):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now, sleep=sleep))
    draw = DeviceScene.draw

    def draw_with_delay(device_scene, camera, *args, **kwargs):
        clock.widths.append(camera.width)
        clock.now += 0.25 * (camera.width / 160) ** 2
        return draw(device_scene, camera, *args, **kwargs)

    monkeypatch.setattr(DeviceScene, "draw", draw_with_delay)
    return clock


@pytest.fixture
def viewer(clock):
    viewer = event_loop.Viewer(
        ScriptedWindow(), DeviceScene(SceneSource("toy", make_plate_and_ball_scene())), RenderOptions()
    )
    viewer.tick()
    return viewer


def test_detail_drops_during_motion_and_is_restored_once_when_idle(viewer, clock):
    viewer.window.pending_events = [("a", True)]
    for _ in range(12):
        viewer.tick()
    assert 0.25 * (clock.widths[-1] / 160) ** 2 == pytest.approx(TARGET_FRAME_SECONDS, rel=0.2)
    viewer.window.pending_events = [("a", False)]
    viewer.tick()
    clock.widths.clear()
    for _ in range(100):
        clock.now += 0.1
        viewer.tick()
    assert clock.widths == [160]


def test_double_click_focuses_and_miss_shows_message(viewer):
    initial_orbit = viewer.state.orbit
    viewer.window.cursor = PANEL_WIDTH + 1, 1
    press_keys(viewer, "f")
    assert viewer.state.orbit is initial_orbit and "no surface" in viewer._message
    viewer.window.cursor = viewer.state.camera.project(BALL_CENTRE)[0] + (PANEL_WIDTH, 0)
    press_keys(viewer, "LMB")
    assert viewer.state.orbit is initial_orbit
    press_keys(viewer, "LMB")
    assert np.linalg.norm(viewer.state.orbit.pivot - BALL_CENTRE) == pytest.approx(BALL_RADIUS, abs=3)


def test_ratio_slider_updates_dimension_counts(viewer):
    viewer.state.update_options(mode="dimension", scale_ratio=10.0)
    viewer.tick()
    assert viewer.state.device_scene.dimension_counts == (400, 600)
    viewer.window.cursor = Panel.get_control_point(3, 0.1)
    press_keys(viewer, "LMB")
    assert viewer.state.options.scale_ratio == 3 and viewer.state.device_scene.dimension_counts == (700, 300)


def test_keys_cycle_option_values(viewer):
    for key, name, values in (("x", "projection", ["affine", None]), ("h", "sh_degree", [0, 3])):
        for value in values:
            press_keys(viewer, key)
            assert getattr(viewer.state.options, name) == value
    press_keys(viewer, "u")
    assert viewer.state.camera.rotation[1] @ (0, 1, 0) < -0.9


def test_reset_restores_the_up_axis_with_the_camera(viewer):
    initial_orbit = viewer.state.orbit
    press_keys(viewer, "u", "r")
    assert viewer.state.orbit.up == pytest.approx(initial_orbit.up)
    assert viewer.state.orbit.rotate(1, 0).eye == pytest.approx(initial_orbit.rotate(1, 0).eye)


def test_saving_never_overwrites_and_failure_keeps_window_open(viewer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    press_keys(viewer, "p", "p")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["toy-screenshot-1.png", "toy-screenshot-2.png"]
    viewer.editor.apply_edits(Edits(crop=((500, 0, 0), (600, 1, 1))))
    press_keys(viewer, "Return")
    assert "empty" in viewer._message and viewer.is_open


@pytest.mark.parametrize("size", [(1, 1), (PANEL_WIDTH, 40), (PANEL_WIDTH + 30, 2)])
def test_tiny_window_presents_frame(viewer, size):
    viewer.window.size = size
    press_keys(viewer, "c", "t")
    assert viewer.window.frame.shape == size


def test_live_view_overhead_is_below_ten_percent(clock, monkeypatch):
    monkeypatch.setattr(live, "require_display", lambda _: None)
    monkeypatch.setattr(live, "open_window", lambda *_: ScriptedWindow())
    view, scene, start_time = live.LiveView(), make_plate_and_ball_scene(), clock.now
    for _ in range(600):
        clock.now += 0.1
        view.update(lambda: scene)
    assert len(clock.widths) > 10 and clock.now - start_time < 1.1 * 60


def test_detail_recovers_when_frames_are_fast_and_ignores_one_stall():
    level_of_detail = LevelOfDetail(0.1)
    assert (level_of_detail.get_splat_count(10**6), level_of_detail.get_splat_count(5000)) == (10**5, 5000)
    level_of_detail.record_frame_time(30.0)
    assert level_of_detail.work_fraction > 0.05
    for _ in range(30):
        level_of_detail.record_frame_time(0.001)
    assert (level_of_detail.work_fraction, level_of_detail.downscale) == (1, 1)


def test_large_opaque_gaussians_are_ordered_first():
    gaussians = make_random_gaussians(0, 50_000, 0)
    order = order_by_importance(Scene(gaussians), Subject.from_scene(Scene(gaussians)))
    coverage = np.exp(np.sort(gaussians.log_scales)[:, 1:].sum(axis=1)) * gaussians.opacities
    assert np.array_equal(np.sort(order), np.arange(50_000))
    for count in (300, 1000, 7500):
        assert coverage[order[:count]].sum() > 0.9 * np.sort(coverage)[-count:].sum()
