"""Times the commands as users run them, each in a process of its own."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import click

from benchmarks.measure import print_table
from taichi_ddgs.capture.demo import write_demo_capture
from taichi_ddgs.cli.console import Command, device_option
from taichi_ddgs.device import runtime

_COMMANDS = ("ddgs-train", "ddgs-mesh", "ddgs-eval", "ddgs-convert", "ddgs-view", "ddgs-render")
_TRAIN_ONE_STEP = """
import os
from taichi_ddgs.cli.train import main
from taichi_ddgs.train.trainer import Trainer

def run_one_step(trainer, **_):
    trainer.run_steps(1)
    os._exit(0) if "WARM" in os.environ else exit()  # an orderly exit saves the kernel cache

Trainer.iterate_time_slices = run_one_step
main()
"""


def _time_command(command: Sequence[object], **environment: str) -> float:
    start_time = time.perf_counter()
    subprocess.run(list(map(str, command)), env=os.environ | environment, check=True, capture_output=True)
    return time.perf_counter() - start_time


def _measure_rows(capture: Path, work_directory: Path, device: str, include_full_runs: bool) -> Iterator[list[object]]:
    script_directory = Path(sys.executable).parent
    help_seconds = (min(_time_command([script_directory / name, "--help"]) for _ in range(3)) for name in _COMMANDS)
    yield ["`--help`, the slowest command", max(help_seconds)]

    options = [capture, "--device", device, "--out", work_directory / "run", "--overwrite"]
    time_cached = partial(_time_command, TI_OFFLINE_CACHE_FILE_PATH=str(work_directory))
    first_step = [sys.executable, "-c", _TRAIN_ONE_STEP, *options]
    yield ["To the first step, cold kernel cache", time_cached(first_step)]
    yield ["The same, warm", time_cached(first_step, WARM="1")]
    yield ["Warm, at another size (`--downscale 3`)", time_cached([*first_step, "--downscale", 3], WARM="1")]
    paper_first_step = [*first_step, "--preset", "paper"]
    time_cached(paper_first_step)
    yield ["Warm, `--preset paper`", time_cached(paper_first_step, WARM="1")]
    if include_full_runs:
        for label, run_options in (
            ("The default preset, to `mesh.ply`", ["--no-texture"]),
            ("`--preset paper --no-mesh`", ["--preset", "paper", "--no-mesh"]),
        ):
            command = [script_directory / "ddgs-train", *options, *run_options]
            time_cached(command)  # fills the kernel cache
            yield [label, time_cached(command)]


@click.command(cls=Command)
@click.argument("capture", required=False, type=click.Path(exists=True, path_type=Path))
@device_option
def main(capture: Path | None, device: str) -> None:
    """Time the start of training on CAPTURE, or on a generated one; on a hardware GPU, full runs too."""
    active_device = runtime.start(device)
    with tempfile.TemporaryDirectory() as directory:
        if capture is None:
            write_demo_capture(capture := Path(directory, "capture"))
        is_hardware_gpu = active_device.is_gpu and not active_device.emulated
        rows = _measure_rows(capture, Path(directory), active_device.backend, is_hardware_gpu)
        print_table(["Command", "Seconds"], rows)


if __name__ == "__main__":
    main()
