import os
import subprocess
import sys
from dataclasses import replace

import pytest

from taichi_ddgs.device import verification
from taichi_ddgs.device.hardware import Device
from taichi_ddgs.device.launch import Kernel
from taichi_ddgs.pipeline import self_test

DEVICE = Device("cuda", "a card", 2**30, driver_version="1")
START_AUTO = [sys.executable, "-c", "import taichi_ddgs; print(taichi_ddgs.start().backend)"]


@pytest.fixture
def use_script(monkeypatch, tmp_path):
    """Replaces the self-test with a script, and returns a function that counts its runs."""
    monkeypatch.setenv("TI_OFFLINE_CACHE_FILE_PATH", str(tmp_path))
    log = tmp_path / "runs"

    def use(code):
        prologue = f"""open({str(log)!r}, 'a').write('x'); print('{{"check": "sort"}}', flush=True)\n"""
        monkeypatch.setattr(verification, "SELF_TEST_COMMAND", (sys.executable, "-c", prologue + code))
        return lambda: len(log.read_text())

    return use


@pytest.mark.parametrize("name", self_test.CHECKS)
def test_checks_pass(device, name):
    assert self_test.CHECKS[name]() is None


@pytest.mark.parametrize(
    ("name", "broken_kernel"),
    [
        ("frame", "blend_splats"),
        ("gradient", "project_gaussians.grad"),
        ("sort", "sort_on_cpu"),
        ("stereo", "update_planes"),
    ],
)
def test_checks_detect_a_kernel_that_does_nothing(cpu, monkeypatch, name, broken_kernel):
    launch = Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda k, *args: None if k.name == broken_kernel else launch(k, *args))
    with pytest.raises(self_test.MismatchError):
        self_test.CHECKS[name]()


def test_a_verdict_is_kept_for_each_driver_version(use_script):
    count_runs = use_script("""print('{"check": "sort", "milliseconds": 2.5}')""")
    for _ in range(2):
        verdict = verification.verify_device(DEVICE)
        assert (verdict.failure, verdict.milliseconds, count_runs()) == ("", {"sort": 2.5}, 1)
    verification.verify_device(replace(DEVICE, driver_version="2"))
    verification.verify_device(DEVICE, refresh=True)
    assert count_runs() == 3


def test_a_crash_is_named_and_tested_again_later(use_script, monkeypatch):
    count_runs = use_script("import os; os._exit(7)")
    for _ in range(2):
        failure = verification.verify_device(DEVICE).failure
        assert (failure, count_runs()) == ("the sort check of its self-test crashed with exit status 7", 1)
    monkeypatch.setattr(verification, "_FAILURE_LIFETIME_SECONDS", 0)
    verification.verify_device(DEVICE)
    assert count_runs() == 2


def test_a_hang_is_ended(use_script, monkeypatch):
    use_script("import time; time.sleep(600)")
    monkeypatch.setattr(verification, "TIMEOUT_SECONDS", 2)
    assert verification.verify_device(DEVICE).failure.endswith("did not finish within 2 s")


def test_a_gpu_with_wrong_results_is_skipped_with_one_line(mock_cuda_environment):
    for expected_line_count in (2, 1):  # the first start also announces the test
        result = subprocess.run(START_AUTO, env=mock_cuda_environment, capture_output=True, text=True, check=True)
        assert result.stdout == "cpu\n"
        assert len(result.stderr.splitlines()) == expected_line_count
        assert "cuda (Mock GPU) cannot be used: the frame check of its self-test gave a colour wrong" in result.stderr


def test_a_driver_that_taichi_cannot_load_is_explained(mock_cuda_environment, mock_cuda_directory, tmp_path):
    """As under WSL2, where the loader finds only libcuda.so.1."""
    if subprocess.run([sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so')"]).returncode == 0:
        pytest.skip("this machine has a real CUDA driver")
    os.link(mock_cuda_directory / "libcuda.so.1", tmp_path / "libcuda.so.1")
    environment = mock_cuda_environment | {"LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run(START_AUTO, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout == "cpu\n"
    assert f"ln -s {tmp_path}/libcuda.so.1 ~/lib/libcuda.so" in result.stderr


def test_the_report_gives_each_verdict(use_script, monkeypatch):
    from click.testing import CliRunner

    from taichi_ddgs.cli.train import main
    from taichi_ddgs.device import report

    use_script("""import sys; print('{"check": "sort", "milliseconds": 2.5}'); sys.exit(sys.argv[1] == 'cuda')""")
    monkeypatch.setattr(report, "find_device", {"cuda": DEVICE, "cpu": Device("cpu", "2 cores", 2**31)}.get)
    lines = CliRunner().invoke(main, ["--check"]).output.splitlines()
    assert lines[0].startswith("taichi-ddgs 0.") and "Taichi 1.7." in lines[0]
    assert lines[2:] == [
        "cuda: a card, 1.0 GiB, driver 1",
        "  FAILED: the sort check of its self-test crashed with exit status 1",
        "  sort 2.5 ms",
        "metal: no device",
        "vulkan: no device",
        "cpu: 2 cores, 2.0 GiB",
        "  passed",
        "  sort 2.5 ms",
    ]
