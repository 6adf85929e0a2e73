"""`ddgs-train` on several captures, locally and on Ray."""

import csv
import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import trimesh
from click.testing import CliRunner
from scipy.io import savemat

from taichi_ddgs.capture import demo
from taichi_ddgs.cli.train import main
from taichi_ddgs.evaluate import images
from taichi_ddgs.pipeline import batch, cluster, reconstruct
from taichi_ddgs.pipeline.batch import TaskResult, plan_tasks
from taichi_ddgs.pipeline.reconstruct import Job, Listener
from taichi_ddgs.pipeline.results import format_table, write_csv
from taichi_ddgs.pipeline.run import Run
from taichi_ddgs.train.checkpoint import load_checkpoint
from tests.conftest import skip_or_fail

CAPTURE_SIZE = {"views": 8, "width": 96, "height": 72}
SHORT_RUN_OPTIONS = "--steps 10 --no-mesh"


@pytest.fixture(scope="module")
def original_capture(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    demo.write_demo_capture(directory, **CAPTURE_SIZE)
    return directory


@pytest.fixture
def copy_captures(original_capture, tmp_path, monkeypatch):
    """Returns a function that copies one capture. The directory `bad` is not a capture."""
    monkeypatch.chdir(tmp_path)
    Path("bad").mkdir()
    return lambda *names: [shutil.copytree(original_capture, Path(name)) for name in names]


def run_train(arguments):
    return CliRunner().invoke(main, [*arguments.split(), "--device", "cpu"], catch_exceptions=False)


def read_csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_batch_with_invalid_and_same_named_captures_completes_and_resumes(copy_captures):
    copy_captures("a/scan", "b/scan")
    result = run_train(f"a/scan bad missing b/scan a/../a/scan --out out --holdout 4 {SHORT_RUN_OPTIONS}")
    assert result.exit_code == 1 and "2 of 4 captures failed" in result.output
    first, bad, missing, second, mean = read_csv_rows("out/results.csv")
    assert "not a capture" in bad["error"] and "does not exist" in missing["error"]
    assert sorted(path.name for path in Path("out").iterdir()) == sorted([first["run"], second["run"], "results.csv"])
    for row, capture in ((first, "a/scan"), (second, "b/scan")):
        run = Run(Path("out", row["run"]))
        assert Path(run.read_source().path).samefile(capture)
        assert float(row["test_psnr"]) == json.loads(run.metrics_path.read_bytes())["test_psnr"] > 15
    assert float(mean["seconds"]) == pytest.approx((float(first["seconds"]) + float(second["seconds"])) / 2)
    assert f"{float(mean['test_psnr']):.2f}" in next(line for line in result.output.splitlines() if "Mean of 2" in line)

    scene = Path("out", second["run"], "scene.ply")
    modification_time = scene.stat().st_mtime_ns
    assert "holds an earlier run" in run_train(f"a/scan b/scan --out out --holdout 4 {SHORT_RUN_OPTIONS}").output
    assert len(read_csv_rows("out/results.csv")) == 5
    copy_captures("c/other")
    assert run_train(f"c/other b/scan --out out --holdout 4 --resume {SHORT_RUN_OPTIONS}").exit_code == 0
    assert [row["run"] for row in read_csv_rows("out/results.csv")] == ["other", second["run"], "Mean of 2"]
    assert scene.stat().st_mtime_ns == modification_time


def test_each_preset_gets_a_run_a_row_and_a_mean(copy_captures, monkeypatch):
    copy_captures("scan")
    monkeypatch.setattr(reconstruct, "load_network", lambda spatial: None)
    monkeypatch.setitem(images.METRICS, "lpips", lambda image, reference, valid: np.abs(image - reference).mean())
    result = run_train(f"scan --preset default --preset light --holdout 4 --lpips {SHORT_RUN_OPTIONS}")
    assert result.exit_code == 0 and "SSIM" in result.output and "LPIPS" in result.output
    *rows, mean = read_csv_rows("runs/results.csv")
    assert [row["preset"] for row in rows] == ["standard", "standard"] and mean["run"] == "Mean of 2"
    for row, preset in zip(rows, ("default", "light"), strict=True):
        metrics = json.loads(Path(f"runs/{preset}/scan/metrics.json").read_bytes())
        assert float(row["test_lpips"]) == metrics["test_lpips"] > 0
    results = [TaskResult("a", None, {"test_psnr": value}, preset=name) for name, value in (("2dgs", 1), ("paper", 2))]
    assert format_table(results).splitlines()[3:] == ["Mean of 1  2dgs         1.00", "Mean of 1  paper        2.00"]


def test_later_batch_does_not_reuse_the_directory_of_another_capture(cpu, copy_captures):
    first, second = copy_captures("a/scan", "b/scan")
    (task,) = plan_tasks([Job(first, overrides={"steps": 2}, mesh=False)], Path("out"))
    assert not task.execute_attempt(Listener()).error and task.run.directory.name == "scan"
    assert plan_tasks([Job(second)], Path("out"), overwrite=True)[0].run != task.run
    assert plan_tasks([Job(second), Job(first)], Path("out"), resume=True)[1].run == task.run


def test_retry_of_an_overwrite_resumes_the_first_attempt(cpu, copy_captures):
    job = Job(*copy_captures("scan"), overrides={"steps": 2}, mesh=False)
    old = plan_tasks([job], Path("out"))[0].execute_attempt(Listener())
    (task,) = plan_tasks([job], Path("out"), overwrite=True)
    new = task.execute_attempt(Listener())
    assert new.metrics["seconds"] != old.metrics["seconds"]
    assert task.execute_attempt(Listener()) == new


def test_unexpected_error_fails_only_its_capture(copy_captures, monkeypatch):
    copy_captures("a", "b")
    monkeypatch.setattr(batch, "reconstruct_capture", lambda job, *_, **__: {"seconds": 1 / (job.capture.name == "b")})
    result = run_train("a b")
    assert result.exit_code == 1 and "a: ZeroDivisionError" in result.output
    assert [row["seconds"] for row in read_csv_rows("runs/results.csv")] == ["", "1.0", "1.0"]


def write_dtu_files(original_capture):
    """Writes the demo as DTU's scan 7, with evaluation files in the official layout."""
    shutil.copytree(original_capture / "images", "scan7/image")
    shutil.copytree(original_capture / "mask", "scan7/mask")
    matrices = {}
    for index, camera in enumerate(demo.demo_cameras(**CAPTURE_SIZE)):
        matrices[f"world_mat_{index}"] = camera.camera_from_world.copy()
        matrices[f"world_mat_{index}"][:3] = (
            camera.intrinsics - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
        ) @ camera.camera_from_world[:3]
        matrices[f"scale_mat_{index}"] = np.diag([100.0, 100, 100, 1])
    np.savez("scan7/cameras.npz", **matrices)
    for directory in ("dtu/ObsMask", "dtu/Points/stl"):
        Path(directory).mkdir(parents=True)
    trimesh.PointCloud(demo.surface_points()).export("dtu/Points/stl/stl007_total.ply")
    savemat(
        "dtu/ObsMask/ObsMask7_10.mat",
        {"ObsMask": np.ones((21, 21, 21), bool), "BB": [[-100] * 3, [100] * 3], "Res": 10.0},
    )
    savemat("dtu/ObsMask/Plane7.mat", {"P": [[0], [0], [1], [1000]]})


def test_dtu_scores_appear_in_the_table(copy_captures, original_capture):
    write_dtu_files(original_capture)
    result = run_train("scan7 --dtu dtu --steps 60 --no-texture")
    assert result.exit_code == 0, result.output
    row, mean = read_csv_rows("runs/results.csv")
    assert 0.2 < float(row["dtu_chamfer"]) == float(mean["dtu_chamfer"]) < 4
    assert "Chamfer (mm)" in result.output and f"{float(mean['dtu_chamfer']):.3f}" in result.output


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("scan8 bad --out bad/runs", "never written to"),
        ("scan8 bad --set speed=1", "no setting 'speed'"),
        ("scan8 --dtu bad", "ObsMask8_10.mat"),
        ("bad --dtu bad", "scan's number"),
        ("scan8 --dtu bad --no-mesh", "exclude each other"),
        ("scan8 --ray local --view", "exclude each other"),
        ("--demo --ray local", "exclude each other"),
        ("missing", "does not exist"),
    ],
)
def test_invalid_batch_options_fail_before_any_run(copy_captures, arguments, expected_message):
    copy_captures("scan8")
    result = run_train(arguments)
    assert result.exit_code != 0 and expected_message in result.output
    assert not list(Path().rglob("runs"))


def test_missing_ray_error_names_the_extra(copy_captures, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "--extra ray" in run_train("bad --ray auto").output


def test_unreachable_address_is_rejected_before_ray_connects(copy_captures, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(shutdown=int, exceptions=SimpleNamespace(RayError=OSError)))
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        assert (
            "cannot use Ray at 127.0.0.1" in run_train(f"bad --ray 127.0.0.1:{reserved_socket.getsockname()[1]}").output
        )


def test_tables_exclude_failures_from_the_mean_and_escape_formulas(tmp_path):
    times = {"compile_seconds": 10, "training_seconds": 6, "training_compile_seconds": 5, "omissions": ["text"]}
    results = [
        TaskResult("=1+1", None, times | {"seconds": 12, "test_psnr": 30.0}, preset="2dgs"),
        TaskResult("b", None, times | {"seconds": 14}, preset="2dgs"),
        TaskResult("c", None, error="no, really\nmore", preset="2dgs"),
    ]
    assert format_table(results).splitlines() == [
        "Capture    Preset  Test PSNR  Training (s)  Total (s)",
        "=1+1       2dgs        30.00             1          2",
        "b          2dgs            -             1          4",
        "c          2dgs            -             -          -  failed",
        "Mean of 2  2dgs            -             1          3",
        "c: no, really",
    ]
    write_csv(results, tmp_path / "table.csv")
    assert [(row["run"], row["error"]) for row in read_csv_rows(tmp_path / "table.csv")][::2] == [
        ("'=1+1", ""),
        ("c", "no, really\nmore"),
    ]


def test_task_reserves_one_gpu_or_a_whole_node():
    nodes = [{"memory": 1}, {"CPU": 8}, {"CPU": 64, "GPU": 4}, {"CPU": 12, "GPU": 1}]
    assert cluster.compute_task_resources(nodes, "auto") == (12, 1)
    assert cluster.compute_task_resources(nodes, "cpu") == cluster.compute_task_resources(nodes[:2], "auto") == (8, 0)


@pytest.mark.parametrize(("is_worker_lost", "expected_attempts"), [(True, 1 + cluster.MAX_RETRY_COUNT), (False, 1)])
def test_a_task_that_always_fails_is_attempted_a_bounded_number_of_times(
    copy_captures, is_worker_lost, expected_attempts
):
    if not find_spec("ray"):
        skip_or_fail("Ray is not installed")
    from ray import exceptions

    submissions = []

    def configure_remote(max_retries, **_):
        assert max_retries == 0  # any other value makes Ray retry an out-of-memory task without limit
        return lambda function: SimpleNamespace(remote=lambda *_, **__: submissions.append(object()) or submissions[-1])

    def get_result(reference):
        if is_worker_lost:
            raise exceptions.OutOfMemoryError("the node is low on memory")
        raise exceptions.RayTaskError("_train_capture", "traceback", ValueError("a bug"))

    ray = SimpleNamespace(
        nodes=list, remote=configure_remote, wait=lambda pending, timeout: (pending, []), get=get_result
    )
    ray.exceptions = exceptions
    ((_, result),) = cluster.dispatch_tasks(ray, plan_tasks([Job(*copy_captures("scan"))], Path("out")), "cpu")
    assert len(submissions) == expected_attempts
    assert ("OutOfMemoryError" if is_worker_lost else "ValueError") in result.error


def assert_loopback_only(processes):
    """Every socket is on loopback, and the dashboard process, which queries cloud metadata, is not running."""
    addresses = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            assert not any(argument.endswith("dashboard.py") for argument in process.cmdline())
            addresses += [
                endpoint.ip
                for connection in process.net_connections()
                for endpoint in (connection.laddr, connection.raddr)
                if endpoint
            ]
    assert addresses and all(ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)


def test_a_worker_killed_on_a_local_ray_resumes_from_its_checkpoint(copy_captures, tmp_path):
    if not find_spec("ray"):
        skip_or_fail("Ray is not installed")
    copy_captures("good")
    arguments = "good bad --ray local --device cpu --preset 3dgs --set sh_degree=0 --steps 400 --no-mesh"
    command = [sys.executable, "-c", "from taichi_ddgs.cli.train import main; main()", *arguments.split()]
    run, log = Run(Path("runs/good")), tmp_path / "log"
    with log.open("w") as file:
        driver = subprocess.Popen([*command, "--checkpoint-every", "0"], stdout=file, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 600
        while not run.checkpoint_path.exists():
            assert driver.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        descendants = psutil.Process(driver.pid).children(recursive=True)
        (worker,) = [
            process
            for process in descendants
            if process.status() != "zombie" and "_train_capture" in process.cmdline()[0]
        ]
        worker.suspend()
        assert_loopback_only([psutil.Process(driver.pid), *descendants])
        step = int(load_checkpoint(run.checkpoint_path)["step"])
        worker.kill()
        assert driver.wait(600) == 1, log.read_text()
    finally:
        driver.kill()

    assert 0 < step < 400 and f"good: Resuming at step {step}." in log.read_text()
    good, bad, _ = read_csv_rows("runs/results.csv")
    assert not good["error"] and float(good["train_psnr"]) > 20 and "not a capture" in bad["error"]
    assert not [process for process in psutil.wait_procs(descendants, timeout=60)[1] if process.status() != "zombie"]
