"""`ddgs-train` on one capture, as a user runs it."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import trimesh
from click.testing import CliRunner
from PIL import Image

from taichi_ddgs.capture import demo
from taichi_ddgs.cli.evaluate import main as evaluate_main
from taichi_ddgs.cli.train import main
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.images import psnr
from taichi_ddgs.formats import load_scene, save_scene
from taichi_ddgs.mesh import depth_maps
from taichi_ddgs.pipeline import reconstruct
from taichi_ddgs.pipeline.history import read_history
from taichi_ddgs.pipeline.run import Run
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.train import pose_alignment
from taichi_ddgs.train.trainer import Trainer
from tests.conftest import skip_or_fail

SHORT_RUN_OPTIONS = ["--device", "cpu", "--holdout", "6", "--steps", "150"]
KILL_COUNT = int(os.environ.get("DDGS_TEST_KILLS", 3))


def run_train(*arguments, expected_status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result.output


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    directory = tmp_path_factory.mktemp("captures") / "still life é"
    demo.write_demo_capture(directory, views=18, width=112, height=84)
    return directory


@pytest.fixture(scope="module")
def finished_run(capture, tmp_path_factory):
    directory, before = tmp_path_factory.mktemp("runs") / "finished", read_files(capture)
    output = run_train(capture, "--out", directory, *SHORT_RUN_OPTIONS)
    assert read_files(capture) == before
    return directory, output


def test_run_writes_its_outputs_in_the_capture_frame(finished_run):
    directory, output = finished_run
    assert {path.name for path in directory.iterdir()} == {
        *("scene.ply", "mesh.ply", "mesh.glb", "preview.png", "metrics.json", "settings.json", "cameras.json"),
        *("stages", "history.csv", "report.html"),
    }
    assert "Device: cpu" in output and "Quality standard" in output and "18 used, 3 of them held out" in output
    metrics, gaussians = read_metrics(directory), load_scene(directory).gaussians
    assert (metrics["gaussians_2d"], metrics["gaussians_3d"]) == (gaussians.is_flat.sum(), (~gaussians.is_flat).sum())
    assert metrics["seconds"] > 0 and metrics["train_psnr"] > metrics["test_psnr"] > 22
    mesh = trimesh.load(directory / "mesh.ply")
    assert np.median(demo.surface_distance(mesh.vertices)) < 0.6  # a pixel covers 1.9
    assert np.ptp(mesh.visual.vertex_colors[:, :3], axis=0).min() > 100
    assert Image.open(directory / "preview.png").size == (3 * 112, 84)


def test_history_follows_the_run_to_its_final_metrics(finished_run):
    rows, metrics = read_history(finished_run[0] / "history.csv"), read_metrics(finished_run[0])
    assert [row["step"] for row in rows] == list(range(10, 151, 10))
    assert [row["step"] for row in rows if "test_ssim" in row] == [100, 150]
    assert rows[-1]["test_psnr"] == pytest.approx(metrics["test_psnr"], abs=3)  # one view of the three
    assert rows[-1]["gaussians_2d"] == metrics["gaussians_2d"] and rows[-1]["loss_l1"] < rows[0]["loss_l1"]
    assert rows[-1]["seconds"] < metrics["training_seconds"] - metrics["training_compile_seconds"]
    assert 0 <= metrics["training_compile_seconds"] <= metrics["compile_seconds"] < metrics["seconds"]


def test_run_continues_from_a_saved_run_and_logs_to_tensorboard(capture, finished_run, tmp_path):
    if not find_spec("tensorboard"):
        skip_or_fail("TensorBoard is not installed")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    options = capture, "--out", tmp_path, *SHORT_RUN_OPTIONS[:-1], 20, "--no-mesh", "--tensorboard"
    run_train(*options, "--init-scene", finished_run[0])
    rows, first_rows = read_history(tmp_path / "history.csv"), read_history(finished_run[0] / "history.csv")
    assert rows[0]["train_psnr"] > first_rows[0]["train_psnr"] + 2
    assert finished_run[0].name not in (tmp_path / "settings.json").read_text()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("loss/l1")
    logged_losses = {event.step: float(make_ndarray(event.tensor_proto)) for event in events}
    assert logged_losses == pytest.approx({row["step"]: row["loss_l1"] for row in rows})
    assert "initial_scene was" in run_train(*options, "--resume", expected_status=1)


@pytest.fixture
def inria_output(finished_run, tmp_path):
    """The finished run in the layout of 3DGS's output, with an unreadable earlier iteration."""
    directory, entries = tmp_path / "3dgs", []
    for iteration in (7000, 30000):
        (directory / f"point_cloud/iteration_{iteration}").mkdir(parents=True)
    (directory / "point_cloud/iteration_7000/point_cloud.ply").write_text("not the last")
    shutil.copy(finished_run[0] / "scene.ply", directory / "point_cloud/iteration_30000/point_cloud.ply")
    for index, view in enumerate(Run(finished_run[0]).read_views()):
        pose = np.linalg.inv(view.camera.camera_from_world)
        entry = {name: getattr(view.camera, name) for name in ("width", "height", "fx", "fy")}
        entry |= {"position": pose[:3, 3].tolist(), "rotation": pose[:3, :3].tolist()}
        entries.append(entry | {"id": index, "img_name": f"../{view.name}"})
    (directory / "cameras.json").write_text(json.dumps(entries))
    return directory


def test_3dgs_output_without_photographs_is_meshed_and_not_scored(inria_output, tmp_path):
    (inria_output / "cfg_args").write_text("Namespace(eval=True, resolution=-1, source_path='/absent/capture')")
    run_train("--import", inria_output, "--out", tmp_path / "run", "--device", "cpu", "--no-texture")
    assert np.median(demo.surface_distance(trimesh.load(tmp_path / "run/mesh.ply").vertices)) < 0.6
    assert "train_psnr" not in read_metrics(tmp_path / "run")
    assert "without photographs" in CliRunner().invoke(evaluate_main, [str(tmp_path / "run")]).output
    (inria_output / "cameras.json").write_text('[{"width": 3}]')
    assert "'height' is missing" in run_train("--import", inria_output, "--out", tmp_path / "bad", expected_status=1)


def test_3dgs_output_is_scored_on_its_recorded_capture_and_split(capture, inria_output, tmp_path):
    arguments = f"Namespace(eval=True, images='images', resolution=2, source_path={str(capture)!r})"
    (inria_output / "cfg_args").write_text(arguments, encoding="utf-8")
    run_train("--import", inria_output, "--out", tmp_path / "run", "--device", "cpu", "--no-mesh")
    metrics = read_metrics(tmp_path / "run")
    scores = json.loads(CliRunner().invoke(evaluate_main, [str(inria_output), "--json"]).stdout)
    assert (metrics["steps"], metrics["test_views"], metrics["width"]) == (0, scores["views"], 56) == (0, 3, 56)
    assert metrics["test_psnr"] == pytest.approx(scores["psnr"], abs=0.01)
    assert metrics["test_psnr"] > 20  # at half the size that it was trained at


def test_scene_in_another_frame_is_refused(capture, finished_run, tmp_path):
    scene = load_scene(finished_run[0])
    scene.gaussians.means[:, :2] *= -1
    save_scene(scene, tmp_path / "rotated.ply")
    options = "--import", tmp_path / "rotated.ply", "--out", tmp_path / "run", "--device", "cpu"
    assert "does not match the photographs" in run_train(capture, *options, expected_status=1)
    assert "give the capture" in run_train(*options, expected_status=2)


@pytest.mark.parametrize(
    ("override", "min_share", "max_share"),
    [("switch_end_fraction=0", 0, 0), ("switch_ratio=10", 0, 0.1), ("switch_ratio=1.5", 0.7, 1)],
)
def test_2d_share_follows_the_switch_settings(capture, tmp_path, override, min_share, max_share):
    run_train(capture, "--out", tmp_path, "--device", "cpu", "--steps", 60, "--no-mesh", "--set", override)
    metrics = read_metrics(tmp_path)
    assert min_share <= metrics["gaussians_2d"] / (metrics["gaussians_2d"] + metrics["gaussians_3d"]) <= max_share


def test_affine_3d_rendering_loses_less_than_one_decibel(finished_run, cpu):
    run = Run(finished_run[0])
    saved_scene, views = load_scene(run.scene_path), run.load_capture().test_views
    gaussians = saved_scene.gaussians[:]
    min_log_scales = np.sort(gaussians.log_scales, axis=1)[:, 1:2] - np.log(1000)
    exported_scene = replace(
        saved_scene,
        gaussians=replace(gaussians, log_scales=np.maximum(gaussians.log_scales, min_log_scales)),
        projection="affine",
    )
    scores = []
    for scene in (saved_scene, exported_scene):
        images = [Renderer(scene).render(view.camera, "colour").colour.clip(0, 1) for view in views]
        scores.append(np.mean([psnr(image, view.load().rgb / 255) for image, view in zip(images, views, strict=True)]))
    assert scores[0] == pytest.approx(read_metrics(run.directory)["test_psnr"], abs=0.01)
    assert scores[1] > scores[0] - 1


def test_existing_run_is_unchanged_without_overwrite(capture, finished_run):
    directory, before = finished_run[0], read_files(finished_run[0])
    assert "--overwrite" in run_train(capture, "--out", directory, *SHORT_RUN_OPTIONS, expected_status=1)
    assert "steps was 150, and is now 151" in run_train(
        capture, "--out", directory, *SHORT_RUN_OPTIONS[:-1], 151, "--resume", expected_status=1
    )
    assert "not a capture" in run_train(
        capture / "sparse/0/cameras.txt", "--out", directory.parent / "x", expected_status=1
    )
    assert "Finished" in run_train(capture, "--out", directory, *SHORT_RUN_OPTIONS, "--resume")
    assert read_files(directory) == before
    assert not (directory.parent / "x").exists()


def test_resuming_on_other_photographs_is_refused(capture, finished_run, tmp_path):
    shutil.copytree(capture, tmp_path / "copy")
    Image.new("RGB", (112, 84), "red").save(tmp_path / "copy/images/003.png")
    assert "are different" in run_train(
        tmp_path / "copy", "--out", finished_run[0], *SHORT_RUN_OPTIONS, "--resume", expected_status=1
    )


def test_default_directories_are_numbered_and_resume_selects_the_latest(capture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for extra in ([], [], ["--resume"]):
        output = run_train(capture, "--device", "cpu", "--steps", 2, "--no-mesh", *extra)
    assert sorted(path.name for path in Path("runs").iterdir()) == [capture.name, f"{capture.name}-2"]
    assert f"{capture.name}-2 holds" in output


def test_unusable_output_directories_are_rejected(capture, tmp_path):
    (tmp_path / "file").write_text("user data")
    (tmp_path / "mesh.ply").write_text("user data")
    assert "inside the capture" in run_train(capture, "--out", capture / "runs", expected_status=1)
    assert "cannot write" in run_train(capture, "--out", tmp_path / "file/run", expected_status=1)
    assert "already holds mesh.ply" in run_train(capture, "--out", tmp_path, "--resume", expected_status=1)
    assert (tmp_path / "mesh.ply").read_text() == "user data" and not (capture / "runs").exists()


def test_run_resumes_after_a_full_disk_and_a_meshing_failure(capture, finished_run, tmp_path, monkeypatch):
    arguments, save, calls = (capture, "--out", tmp_path, *SHORT_RUN_OPTIONS, "--no-texture", "--resume"), np.savez, []

    def save_until_disk_is_full(path, **arrays):
        save(path, **arrays)
        calls.extend([path] if "checkpoint" in path.name else [])
        if len(calls) == 4:
            os.truncate(path, 1000)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def raise_error(*_, **__):
        raise DdgsError("the mesh is empty")

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", save_until_disk_is_full)
        patch.setattr(depth_maps, "fuse", raise_error)
        assert "No space left" in run_train(*arguments, "--checkpoint-every", 0, expected_status=1)
        output = run_train(*arguments, expected_status=1)
        assert "Resuming at step" in output and "the scene is saved" in output
    scene = (tmp_path / "scene.ply").read_bytes()
    monkeypatch.setattr(reconstruct, "create_trainer", raise_error)
    run_train(*arguments)
    assert (tmp_path / "scene.ply").read_bytes() == scene and (tmp_path / "mesh.ply").exists()
    assert read_metrics(tmp_path)["test_psnr"] == pytest.approx(read_metrics(finished_run[0])["test_psnr"], abs=0.3)


def test_run_resumes_on_another_back_end(capture, finished_run, tmp_path, monkeypatch, device):
    """Interrupted by SIGINT on this back end, and finished on the CPU."""
    run_steps = Trainer.run_steps

    def run_steps_and_interrupt(trainer, steps, measure_losses):
        run_steps(trainer, 10)
        signal.raise_signal(signal.SIGINT)

    arguments = capture, "--out", tmp_path, *SHORT_RUN_OPTIONS, "--no-mesh", "--preset", "light"
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_steps", run_steps_and_interrupt)
        assert "stopped at step 10" in run_train(*arguments, "--device", device.backend, expected_status=130)
    assert len(load_scene(tmp_path).gaussians) > 1000
    assert "Resuming at step 10" in run_train(*arguments, "--resume")
    assert read_metrics(tmp_path)["test_psnr"] == pytest.approx(read_metrics(finished_run[0])["test_psnr"], abs=0.3)


def test_run_resumes_after_kills_at_random_times(capture, finished_run, tmp_path):
    rng, run, kill_count = np.random.default_rng(0), Run(tmp_path / "0"), 0
    program = [
        sys.executable,
        "-c",
        "from taichi_ddgs.cli.train import main; main()",
        capture,
        *SHORT_RUN_OPTIONS,
        "--no-texture",
    ]
    while True:
        checkpoint_time = run.checkpoint_path.stat().st_mtime_ns if run.checkpoint_path.exists() else 0
        command = [*program, "--out", run.directory, "--resume", "--checkpoint-every", "0"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            if kill_count < KILL_COUNT:
                # Waits for a new checkpoint, or for a random time, so that start-up is interrupted too.
                while rng.random() > 0.002 and process.poll() is None and not run.metrics_path.exists():
                    if run.checkpoint_path.exists() and run.checkpoint_path.stat().st_mtime_ns != checkpoint_time:
                        break
                    time.sleep(0.02)
                time.sleep(rng.exponential(0.7))
                process.kill()
            errors = process.communicate()[1]
        if process.returncode:
            assert kill_count < KILL_COUNT and "Error" not in errors, errors
            kill_count += 1
            continue
        assert read_metrics(run.directory)["test_psnr"] == pytest.approx(
            read_metrics(finished_run[0])["test_psnr"], abs=0.3
        )
        assert len(trimesh.load(run.mesh_path).faces) > 1000 and not list(run.directory.glob(".partial*"))
        if kill_count == KILL_COUNT:
            break
        run = Run(tmp_path / str(int(run.directory.name) + 1))


def test_refined_poses_are_saved_after_an_interrupt_and_resume(capture, finished_run, tmp_path, monkeypatch):
    arguments, save = (
        (capture, "--out", tmp_path, *SHORT_RUN_OPTIONS, "--refine-poses", "--no-mesh", "--resume"),
        np.savez,
    )

    def save_and_interrupt(path, **arrays):
        save(path, **arrays)
        if "checkpoint" in path.name and not (tmp_path / "scene.ply").exists():
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(pose_alignment, "_STEPS_PER_VIEW", 25)
        patch.setattr(np, "savez", save_and_interrupt)
        run_train(*arguments, "--checkpoint-every", 0, expected_status=130)
    assert "Resuming" in run_train(*arguments)
    points = demo.surface_points(300)
    for refined, original in zip(Run(tmp_path).read_views(), Run(finished_run[0]).read_views(), strict=True):
        displacement = np.linalg.norm(
            refined.camera.project(points)[0] - original.camera.project(points)[0], axis=1
        ).mean()
        assert displacement == 0 if refined.held_out else 0 < displacement < 0.5


def test_the_demo_prints_its_error(tmp_path):
    output = run_train("--demo", "--out", tmp_path, "--device", "cpu", "--steps", 100, "--downscale", 2, "--no-texture")
    assert f"chamfer {read_metrics(tmp_path)['chamfer']:.3f}" in output
    assert read_metrics(tmp_path)["chamfer"] < 0.8  # a pixel covers 1.6
