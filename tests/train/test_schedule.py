import json
from collections import Counter
from dataclasses import fields
from types import SimpleNamespace

import pytest

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.train.config import SECTION_TYPES, TrainingConfig, apply_overrides, scale_config_to_view_count
from taichi_ddgs.train.losses.distortion import DistortionLoss
from taichi_ddgs.train.losses.normal import NormalLoss
from taichi_ddgs.train.migration import RENAMED_SETTINGS
from taichi_ddgs.train.presets import PRESETS
from taichi_ddgs.train.schedule import select_view
from taichi_ddgs.train.strategy.densification import Densification
from taichi_ddgs.train.strategy.dimension_switch import DimensionSwitch


def list_events(config):
    """The step counts after which Gaussians are switched, densified and reset."""
    switch, density = config.get_section(DimensionSwitch.Config), config.get_section(Densification.Config)
    predicates = switch.is_switch_due, density.is_densification_due, density.is_reset_due
    return [[k for k in range(1, config.schedule.steps + 1) if is_due(config.schedule, k)] for is_due in predicates]


def test_paper_preset_has_the_published_schedule():
    paper = PRESETS["paper"]
    schedule, normal_start = paper.schedule, paper.get_section(NormalLoss.Config).normal_start_fraction
    assert list_events(paper) == [[*range(100, 12_001, 100)], [*range(600, 15_000, 100)], [3000, 6000, 9000, 12_000]]
    assert paper.get_section(DimensionSwitch.Config).compute_step_decay(schedule, 0) == 0
    assert [schedule.get_max_sh_degree(step) for step in (999, 1000, 2999, 3000)] == [0, 1, 2, 3]
    assert [schedule.has_reached(normal_start, step) for step in (6999, 7001)] == [False, True]
    expected_rates = [3.2e-6, 0, 0, 5e-3, 1e-3, 0.05, 2.5e-3, 1.25e-4]
    assert paper.optimiser.compute_rates(schedule, 30_000, 2.0, 1.0) == pytest.approx(expected_rates)


@pytest.mark.parametrize(("steps", "expected"), [(300, 150), (1000, 500), (30_000, 3000)])
def test_distortion_waits_for_the_initial_gaussians_to_shrink(steps, expected):
    config = apply_overrides(PRESETS["paper"], {"steps": steps})
    loss = DistortionLoss(config.get_section(DistortionLoss.Config), SimpleNamespace(schedule=config.schedule))
    assert next(filter(loss.needs_geometry, range(steps))) == expected


def test_published_presets_hold_only_published_components():
    components = {name: {type(section) for section in config.components} for name, config in PRESETS.items()}
    assert components["3dgs"] == {Densification.Config}
    assert components["2dgs"] == components["3dgs"] | {DistortionLoss.Config, NormalLoss.Config}
    assert components["paper"] == components["2dgs"] | {DimensionSwitch.Config}


@pytest.mark.parametrize("steps", [1300, 4321, 10_000, 11_000, 13_000, 45_000])
def test_opacities_get_100_steps_to_recover_from_a_reset(steps):
    _, densifications, resets = list_events(apply_overrides(PRESETS["paper"], {"steps": steps}))
    assert resets and densifications
    assert not [(reset, step) for reset in resets for step in densifications if 0 < step - reset < 100]


@pytest.mark.parametrize("preset", PRESETS)
def test_short_run_keeps_its_phases_and_minimum_intervals(preset):
    switches, densifications, resets = list_events(apply_overrides(PRESETS[preset], {"steps": 300}))
    assert len(densifications) >= 3 and densifications[1] - densifications[0] >= 30
    assert not resets
    assert bool(switches) == (preset not in ("2dgs", "3dgs"))


def test_large_capture_gets_more_steps_unless_they_are_given():
    light = PRESETS["standard"]
    assert [scale_config_to_view_count(light, count, {}).schedule.steps for count in (50, 1000)] == [1600, 10_000]
    large, capped = (scale_config_to_view_count(PRESETS["best"], 300, given) for given in ({}, {"max_gaussians": 1}))
    assert (large.schedule.steps, large.model.max_gaussians, capped.model.max_gaussians) == (9000, 1_200_000, 200_000)
    assert scale_config_to_view_count(light, 1000, {"steps": 1600}) == light


def test_every_view_is_selected_equally_often():
    expected = {(partition, view): 6 for partition, size in enumerate((3, 4)) for view in range(size)}
    assert Counter(select_view((3, 4), step) for step in range(42)) == expected


@pytest.mark.parametrize("preset", PRESETS)
def test_config_survives_json(preset):
    assert apply_overrides(TrainingConfig(), json.loads(json.dumps(PRESETS[preset].to_settings()))) == PRESETS[preset]


def test_setting_adds_its_component():
    config = apply_overrides(PRESETS["3dgs"], {"normal_weight": 0.1})
    assert config.components == (*PRESETS["3dgs"].components, NormalLoss.Config(normal_weight=0.1))


def test_setting_names_are_unique():
    names = [setting.name for section in SECTION_TYPES for setting in fields(section)]
    assert len(set(names)) == len(names)
    assert set(RENAMED_SETTINGS.values()) <= set(names) and not set(RENAMED_SETTINGS) & set(names)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("stps", 1, "did you mean steps"),
        ("glare_until", 0.5, "now called highlight_mask_end_fraction"),
        ("steps", 0, ">= 1"),
        ("steps", 1.5, "int"),
        ("sh_degree", 4, "<= 3"),
        ("init_method", "x", "sparse"),
        ("scale_lr", -1, ">= 0"),
        ("scale_lr", float("nan"), "nan"),
        ("scale_lr", float("inf"), "inf"),
        ("position_lr_range", [1], "length 2"),
        ("exposure", 1, "bool"),
    ],
)
def test_bad_setting_is_refused_by_name(name, value, message):
    with pytest.raises(DdgsError, match=f"{name}.*{message}"):
        apply_overrides(TrainingConfig(), {name: value})


def test_default_measures_distortion_in_pixels_and_paper_does_not():
    default, paper = (PRESETS[name].get_section(DistortionLoss.Config) for name in ("best", "paper"))
    assert default.compute_weight(1000) == pytest.approx(4 * default.compute_weight(500))
    assert paper.compute_weight(500) == paper.compute_weight(1000) == 8.6
