"""`--overwrite` and the run lock. Training is replaced by a fake, so that every failure point can be tried."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from click.testing import CliRunner

from taichi_ddgs.capture import demo
from taichi_ddgs.cli import mesh, train
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.locking import LOCK_NAME
from taichi_ddgs.pipeline import reconstruct
from taichi_ddgs.pipeline.batch import plan_tasks
from taichi_ddgs.pipeline.run import Run

OUTPUT_NAMES = {"scene.ply", "preview.png", "metrics.json", "cameras.json", "settings.json"}


class SimulatedKill(BaseException):
    pass


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, cpu):
    """A capture, and a finished run of one step. The scene and preview of a run contain its step count."""

    def fake_run_training(job, run, capture, config, initial_scene, listener, stopwatch):
        return str(config.schedule.steps), []

    def fake_evaluate_scene(scene, capture, preview_path, progress):
        preview_path.write_text(scene)
        return {"train_psnr": 0, "gaussians_2d": 0, "gaussians_3d": 0}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reconstruct, "_run_training", fake_run_training)
    monkeypatch.setattr(reconstruct, "evaluate_scene", fake_evaluate_scene)
    monkeypatch.setattr(reconstruct, "save_scene", lambda scene, path: path.write_text(scene))
    demo.write_demo_capture("capture", views=6, width=32, height=24)
    run_train("--steps 1")


def run_train(options, expected_status=0, capture="capture", out="--out run"):
    arguments = f"{capture} {out} --device cpu --no-mesh {options}".split()
    result = CliRunner().invoke(train.main, arguments, catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result.output


def read_files(directory="run"):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def read_step_counts():
    """The step count according to each output that exists."""
    readers = {
        "scene.ply": int,
        "preview.png": int,
        "metrics.json": lambda data: json.loads(data)["steps"],
        "settings.json": lambda data: json.loads(data)["asked"]["steps"],
    }
    return {readers[name](data) for name, data in read_files().items() if name in readers}


def make_raiser(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


def install_simulated_kill(patch, kill_index):
    """Makes file operation number `kill_index` fail, and every later one, so that no cleanup takes effect."""
    operation_indices = count(1)

    def wrap_operation(operation):
        def run_or_kill(path, *arguments, **options):
            if path.exists() and path.name != LOCK_NAME and next(operation_indices) >= kill_index:
                raise SimulatedKill
            return operation(path, *arguments, **options)

        return run_or_kill

    for name in ("rename", "replace", "unlink", "rmdir"):
        patch.setattr(Path, name, wrap_operation(getattr(Path, name)))


def test_invalid_input_leaves_the_old_run_unchanged(monkeypatch):
    expected = read_files()
    monkeypatch.setattr(reconstruct, "_run_training", make_raiser(DdgsError("cannot read 004.png")))
    assert "004.png" in run_train("--steps 2 --overwrite", 1)
    assert read_files() == expected and not Run(Path("run")).replacement.directory.exists()


def test_discarding_a_replacement_keeps_user_files_in_it(monkeypatch):
    user_file = Run(Path("run")).replacement.directory / "notes.txt"
    user_file.parent.mkdir()
    user_file.touch()
    monkeypatch.setattr(reconstruct, "_run_training", make_raiser(DdgsError("cannot read 004.png")))
    run_train("--steps 2 --overwrite", 1)
    assert list(user_file.parent.iterdir()) == [user_file]


@pytest.mark.parametrize(
    "stage", [(reconstruct.CaptureSource, "load"), (reconstruct, "_run_training"), (reconstruct, "evaluate_scene")]
)
@pytest.mark.parametrize(
    ("error", "expected_status"),
    [(KeyboardInterrupt(), 130), (MemoryError(), 1), (OSError(errno.ENOSPC, "No space left on device"), 1)],
)
def test_resume_continues_a_stopped_overwrite(monkeypatch, stage, error, expected_status):
    expected = read_files()
    with monkeypatch.context() as patch:
        patch.setattr(*stage, make_raiser(error))
        output = run_train("--steps 2 --overwrite", expected_status)
    assert expected_status == 130 or "--resume in place of --overwrite" in output.splitlines()[-1]
    run_train("--steps 1 --resume")
    assert "cannot resume" in run_train("--steps 3 --resume", 1)
    assert read_files() == expected
    run_train("--steps 2 --resume")
    assert read_step_counts() == {2} and {path.name for path in Path("run").iterdir()} == OUTPUT_NAMES


def test_a_kill_at_any_file_operation_neither_mixes_nor_loses_runs(monkeypatch):
    shutil.copytree("run", "original")
    for kill_index in count(2):  # the first operation records that a replacement was requested
        with monkeypatch.context() as patch:
            install_simulated_kill(patch, kill_index)
            try:
                run_train("--steps 2 --overwrite")
                break
            except SimulatedKill:
                pass
        assert len(read_step_counts()) == 1 and list(Path("run").rglob("scene.ply"))
        run_train("--steps 2 --resume")
        assert read_step_counts() == {2} and {path.name for path in Path("run").iterdir()} == OUTPUT_NAMES
        shutil.rmtree("run")
        shutil.copytree("original", "run")
    assert kill_index > 12


def test_overwrite_archives_extra_meshes_and_keeps_other_files():
    for name in ("mesh.ply", "mesh-2.ply", "mesh.obj", "notes.txt"):
        Path("run", name).write_text(name)
    run_train("--steps 2 --overwrite")
    assert set(read_files()) == OUTPUT_NAMES | {"notes.txt"}
    assert read_files("run/previous-meshes") == {"mesh-2.ply": b"mesh-2.ply", "mesh.obj": b"mesh.obj"}


def test_a_locked_run_is_refused_until_its_process_is_killed():
    program = (
        "import pathlib, sys; from taichi_ddgs.host.locking import lock_directory\n"
        "with lock_directory(pathlib.Path('run')): print(flush=True); sys.stdin.read()"
    )
    expected = read_files()
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        for option in ("", "--resume", "--overwrite"):
            assert "in use by another command" in run_train(f"--steps 1 {option}", 1)
        assert "in use by another command" in CliRunner().invoke(mesh.main, ["run"]).output
        holder.kill()
    assert read_files() == expected | {LOCK_NAME: b""}
    run_train("--steps 2 --overwrite")
    assert read_step_counts() == {2} and set(read_files()) == OUTPUT_NAMES


def test_a_batch_keeps_a_run_that_appeared_after_it_was_planned():
    (task,) = plan_tasks([reconstruct.Job(Path("capture"), overrides={"steps": 2}, mesh=False)], Path("batch"))
    run_train("--steps 3", out="--out batch/capture")
    assert "holds an earlier run" in task.execute_attempt(reconstruct.Listener()).error
    assert task.run.scene_path.read_text() == "3"


@pytest.mark.parametrize("option", ["--resume", "--overwrite"])
def test_a_batch_keeps_a_results_file_that_it_did_not_write(option):
    Path("batch").mkdir()
    Path("batch/results.csv").write_text("name,score\n")
    run_train(f"--steps 1 {option}", capture="capture capture", out="--out batch")
    assert Path("batch/results.csv").read_text() == "name,score\n" and Path("batch/results-2.csv").exists()


def test_an_interrupted_batch_removes_the_directories_that_it_did_not_use(monkeypatch):
    shutil.copytree("capture", "other")
    monkeypatch.setattr(reconstruct, "_run_training", lambda *_: signal.raise_signal(signal.SIGTERM))
    run_train("--steps 1", 130, capture="capture other", out="--out batch")
    assert [path.name for path in Path("batch").iterdir()] == ["capture"]


def test_a_moved_project_resumes_its_own_runs(monkeypatch, tmp_path):
    for name in ("a", "b"):
        shutil.copytree("capture", f"project/{name}/scan")
    monkeypatch.chdir("project")
    run_train("--steps 1", capture="a/scan", out="")
    run_train("--steps 1", capture="a/scan b/scan", out="--out batch")
    expected = sorted(Path().glob("*/*"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.chdir(Path("project").rename("moved"))
    monkeypatch.delattr(reconstruct, "_run_training")
    run_train("--steps 1 --resume", capture="a/scan", out="")
    run_train("--steps 1 --resume", capture="a/scan b/scan", out="--out batch")
    assert sorted(Path().glob("*/*")) == expected
