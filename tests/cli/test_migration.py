"""Runs of format version 1 open, mesh and resume.

Commit d68f150 wrote `version_1/`: a demo capture of 8 views, and two runs on it with `COMMON_OPTIONS`. The second
was interrupted at step 30, and also had `--refine-poses` and `VERSION_1_OVERRIDES`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from click.testing import CliRunner

from taichi_ddgs.capture import demo
from taichi_ddgs.cli import mesh, train
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import load_scene
from taichi_ddgs.pipeline.run import Run, write_json
from taichi_ddgs.pipeline.stage_store import StageStore
from taichi_ddgs.pipeline.training import create_trainer
from taichi_ddgs.train.checkpoint import load_checkpoint
from taichi_ddgs.train.config import TrainingConfig, apply_overrides
from taichi_ddgs.train.migration import RENAMED_SETTINGS

COMMON_OPTIONS = "--steps 60 --no-texture --set max_gaussians=400 --set pixels_per_gaussian=10 --set sh_degree=0"
VERSION_1_OVERRIDES = {"exposure": True, "colour_rate": 0.02, "start_gaussians": 300, "glare_until": 2, "thinning": 12}
MIGRATED_OVERRIDES = {
    "exposure": True,
    "sh_dc_lr": 0.02,
    "init_point_count": 300,
    "highlight_mask_end_fraction": 1,
    "min_log_scale_decay": 12,
}
FINISHED, INTERRUPTED = Run(Path("finished")), Run(Path("interrupted"))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "copy"))


def run_command(command, arguments, expected_status=0):
    result = CliRunner().invoke(command.main, [*arguments.split(), "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result.output


def resume_interrupted_run(overrides, expected_status=0):
    options = " ".join(f"--set {name}={json.dumps(value)}" for name, value in overrides.items())
    arguments = f"capture --out interrupted --resume --refine-poses {COMMON_OPTIONS} {options}"
    return run_command(train, arguments, expected_status)


def read_config(run):
    return apply_overrides(TrainingConfig(), run.read_settings()["recipe"])


def assert_matches_demo_surface(path):
    vertices = trimesh.load_mesh(path).vertices
    assert len(vertices) > 500 and np.median(demo.surface_distance(vertices)) < 2.5  # a pixel covers 3.3


@pytest.mark.parametrize(("run", "mesh_name"), [(FINISHED, "mesh.ply"), (INTERRUPTED, "unfinished-mesh.ply")])
def test_run_opens_and_meshes(run, mesh_name):
    assert len(load_scene(run.directory).gaussians) == 400
    assert len(run.read_views()) == len(run.load_capture().views) == 8
    run_command(mesh, str(run.directory))
    assert_matches_demo_surface(run.directory / mesh_name)


def test_resuming_the_finished_run_adds_only_the_mesh():
    expected_scene, expected_config = FINISHED.scene_path.read_bytes(), read_config(FINISHED)
    run_command(train, f"capture --out finished --resume {COMMON_OPTIONS}")
    assert FINISHED.scene_path.read_bytes() == expected_scene and read_config(FINISHED) == expected_config
    assert_matches_demo_surface(FINISHED.mesh_path)


def test_interrupted_run_resumes_with_the_new_setting_names():
    assert "colour_rate is now called sh_dc_lr" in resume_interrupted_run(VERSION_1_OVERRIDES, expected_status=1)
    assert "Resuming at step 30" in resume_interrupted_run(MIGRATED_OVERRIDES)
    actual, expected = (json.loads(run.metrics_path.read_bytes()) for run in (INTERRUPTED, FINISHED))
    assert actual["steps"] == 60 and actual["train_psnr"] > expected["train_psnr"] - 1
    assert_matches_demo_surface(INTERRUPTED.mesh_path)


def test_resumed_state_equals_the_stored_state(cpu, tmp_path):
    checkpoint, capture = load_checkpoint(INTERRUPTED.checkpoint_path), INTERRUPTED.load_capture()
    trainer = create_trainer(capture, read_config(INTERRUPTED), StageStore(tmp_path), checkpoint=checkpoint)
    state = trainer.get_state()
    actual = {
        "step": state["step"],
        "near": state["near_plane"],
        "values": state["parameters"],
        "optimiser": np.c_[state["densification_scores"], state["adam_moments"]],
        "tallies": np.c_[state["exposure_gains"], state["squared_errors"]],
        "poses": state["pose_corrections"],
        "aligned": state["initial_poses"],
    }
    with np.load(INTERRUPTED.checkpoint_path) as file:
        expected = dict(file) | {"tallies": file["tallies"][:, :4]}  # the other columns were per-step work space
    assert set(expected) - set(actual) == {"version", "seconds"}
    for name, array in actual.items():
        np.testing.assert_array_equal(array, expected[name], err_msg=name)
    # The scene that version 1 saved at the same step shows that the columns still have the same meaning.
    actual_gaussians, expected_gaussians = trainer.scene().gaussians, load_scene(INTERRUPTED.scene_path).gaussians
    for name in ("means", "log_scales", "opacities", "sh"):
        np.testing.assert_allclose(getattr(actual_gaussians, name), getattr(expected_gaussians, name), atol=1e-4)


@pytest.mark.parametrize("name", ["version", "step", "near", "values", "optimiser", "tallies", "poses", "aligned"])
def test_missing_checkpoint_array_is_named(name):
    with np.load(INTERRUPTED.checkpoint_path) as file:
        arrays = {key: array for key, array in file.items() if key != name}
    np.savez(INTERRUPTED.checkpoint_path, **arrays)
    with pytest.raises(DdgsError, match=f"has no array '{name}'; delete it"):
        load_checkpoint(INTERRUPTED.checkpoint_path)


def test_every_stored_setting_keeps_its_value():
    stored, actual = json.loads(FINISHED.settings_path.read_bytes())["recipe"], read_config(FINISHED).to_settings()
    for name, expected in stored.items():
        assert json.loads(json.dumps(actual[RENAMED_SETTINGS.get(name, name)])) == expected, name


@pytest.mark.parametrize("value", [0, 2, 1.5, 1e300])
def test_float_settings_open_over_the_whole_version_1_range(value):
    exclusive_limits = {"switch_ratio": (1, np.inf), "prune_opacity": (0, 1)}
    positive_names = "densify_threshold", "split_size", "position_rates", "pose_rates"
    exclusive_limits |= dict.fromkeys(positive_names, (0, np.inf))
    settings, defaults = json.loads(FINISHED.settings_path.read_bytes()), read_config(FINISHED).to_settings()
    for name in settings["recipe"]:
        default, (lower, upper) = defaults[RENAMED_SETTINGS.get(name, name)], exclusive_limits.get(name, (-1, np.inf))
        if isinstance(default, float | tuple) and lower < value < upper:
            settings["recipe"][name] = [value, value] if isinstance(default, tuple) else value
    write_json(FINISHED.settings_path, settings)
    actual = read_config(FINISHED).to_settings()
    assert actual["ssim_weight"] == actual["densify_end_fraction"] == min(value, 1)
    assert actual["alpha_weight"] == min(value, 1e30)
