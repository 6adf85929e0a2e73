"""Qualities, and the estimate of a run's duration."""

import pytest
from click.testing import CliRunner

from taichi_ddgs.camera import Camera
from taichi_ddgs.cli.train import main
from taichi_ddgs.device.hardware import Device
from taichi_ddgs.device.speed import measure_relative_speed
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.pipeline.forecast import estimate_run_seconds, format_duration
from taichi_ddgs.train.presets import PRESETS, QUALITY_OVERRIDES, resolve_preset_name, select_preset_name

DEVICES = Device("cpu", "", 2**34), Device("vulkan", "", 2**34, emulated=True), Device("cuda", "", 2**34)


def resolve_on_each_device(preset, quality):
    return [resolve_preset_name(select_preset_name(preset, quality), device) for device in DEVICES]


def test_only_the_default_quality_depends_on_the_device():
    assert resolve_on_each_device("default", None) == ["standard", "standard", "best"]
    assert resolve_on_each_device("light", None) == ["standard"] * 3
    for quality in QUALITY_OVERRIDES:
        assert resolve_on_each_device("default", quality) == [quality] * 3


def test_command_offers_every_quality_and_rejects_one_with_a_published_preset(tmp_path):
    option = next(parameter for parameter in main.params if parameter.name == "qualities")
    assert list(option.type.choices) == list(QUALITY_OVERRIDES)
    arguments = [str(tmp_path), "--out", str(tmp_path / "run"), "--quality", "best", "--preset", "2dgs"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1 and "quality best applies only to the default preset" in result.output
    assert not (tmp_path / "run").exists()
    with pytest.raises(DdgsError, match="unknown quality 'high'"):
        select_preset_name("default", "high")


def test_estimate_grows_with_the_work_and_falls_with_the_speed():
    def estimate_seconds(preset="standard", view_count=40, speed=1, with_mesh=True):
        cameras = [Camera(800, 600, 1000.0, 1000.0, 400.0, 300.0)] * view_count
        return estimate_run_seconds(PRESETS[preset], cameras, 2**34, speed, with_mesh=with_mesh)

    assert estimate_seconds("draft") < estimate_seconds() < estimate_seconds("best") < estimate_seconds("paper")
    assert estimate_seconds(with_mesh=False) < estimate_seconds() < estimate_seconds(view_count=80)
    assert estimate_seconds() / 4 < estimate_seconds(speed=4) < estimate_seconds() / 2
    assert [format_duration(seconds) for seconds in (3, 44, 200, 9000)] == ["10 s", "40 s", "3 min", "2.5 h"]


def test_measured_speed_is_within_the_range_of_real_devices(device):
    assert 1e-3 < measure_relative_speed() < 1e4
