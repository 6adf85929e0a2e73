"""Everything that needs a GPU, in one command: the tests, the rasteriser against gsplat, and full runs."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import click
import psutil

from taichi_ddgs.cli.console import Command
from taichi_ddgs.device.hardware import BACKENDS

_EXISTING_PATH = click.Path(exists=True, path_type=Path)
_TRAIN = ("-c", "from taichi_ddgs.cli.train import main; main()")
_KERNEL_TESTS = [f"tests/{name}" for name in ("device", "render", "stereo", "train", "mesh", "library")]
_KERNEL_TESTS += ["tests/viewer/test_kernels.py"]


@dataclass(frozen=True)
class SuitePart:
    name: str
    arguments: Sequence[object]
    """The arguments of the Python interpreter."""
    cache_directory: Path
    """Its kernel cache. Processes that run at the same time do not share one."""
    metrics_path: Path | None = None


def run_part(part: SuitePart, output_directory: Path, deadline: float) -> bool:
    """Writes the part's output to its log unbuffered, and then its result to results.jsonl."""
    start_time = time.monotonic()
    environment = os.environ | {"TI_OFFLINE_CACHE_FILE_PATH": str(part.cache_directory), "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-X", "faulthandler", *map(str, part.arguments)]
    status: int | str
    with (output_directory / f"{part.name}.log").open("wb") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            status = int(process.wait(max(deadline - start_time, 0)))
        except psutil.TimeoutExpired:
            status = "timeout"
            for running_process in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    running_process.kill()
    result = {"part": part.name, "status": status, "seconds": round(time.monotonic() - start_time, 1)}
    click.echo(" ".join(map(str, result.values())))
    if part.metrics_path and part.metrics_path.exists():
        result["metrics"] = json.loads(part.metrics_path.read_bytes())
    with (output_directory / "results.jsonl").open("a", encoding="utf-8") as results:
        results.write(json.dumps(result) + "\n")
    return status == 0


def plan_parts(
    device: str, capture: Path, scene: Path | None, work_directory: Path, *, small: bool
) -> tuple[list[SuitePart], list[SuitePart]]:
    """The parts that compile and may run together, and the timed parts, which reuse their kernel caches."""
    benchmark = ["-m", "benchmarks.rasteriser", *([scene] if scene else []), "--device", device]
    benchmark += ["--case", 100, 1, "--no-viewer"] if small else []
    tests = ["-m", "pytest", "-q", "-k", f"[{device}", *(["tests/render"] if small else _KERNEL_TESTS)]
    tests += [] if small else ["--numprocesses", 5]
    training = [*_TRAIN, capture, "--holdout", 8, "--device", device]
    training += ["--downscale", 8, "--steps", 50] if small else []

    def plan_run(name: str) -> SuitePart:
        run_directory = work_directory / name
        return SuitePart(
            name, [*training, "--out", run_directory], work_directory / "run", run_directory / "metrics.json"
        )

    concurrent = [
        SuitePart(f"{device}-tests", tests, work_directory / "tests"),
        SuitePart(f"{device}-rasteriser-warm-up", benchmark, work_directory / "rasteriser"),
        plan_run(f"{device}-run-cold"),
    ]
    return concurrent, [
        plan_run(f"{device}-run-warm"),
        SuitePart(f"{device}-rasteriser", benchmark, work_directory / "rasteriser"),
    ]


@click.command(cls=Command)
@click.argument("capture", type=_EXISTING_PATH)
@click.option("--scene", type=_EXISTING_PATH, help="A run directory or an .npz of arrays, for the rasteriser.")
@click.option("--device", "devices", multiple=True, type=click.Choice(BACKENDS), default=["cuda", "vulkan"])
@click.option("--out", "output_directory", required=True, type=click.Path(path_type=Path), help="A new directory.")
@click.option("--timeout", "timeout_seconds", default=570.0, show_default=True, help="For all parts, in seconds.")
@click.option("--small", is_flag=True, help="Shrink every part, for a trial with --device cpu.")
def main(
    capture: Path, scene: Path | None, devices: list[str], output_directory: Path, timeout_seconds: float, small: bool
) -> None:
    """Test and time each device. A part that fails or hangs loses only its own result."""
    output_directory.mkdir(parents=True)
    start_time = time.monotonic()
    plans = [plan_parts(name, capture, scene, output_directory / name, small=small) for name in devices]
    concurrent, timed = ([part for plan in plans for part in plan[phase]] for phase in range(2))
    with ThreadPoolExecutor(len(concurrent)) as pool:
        passed = list(
            pool.map(lambda part: run_part(part, output_directory, start_time + 0.55 * timeout_seconds), concurrent)
        )
    for index, part in enumerate(timed):  # each may take twice its share of the remaining time
        remaining_seconds = start_time + timeout_seconds - time.monotonic()
        deadline = time.monotonic() + remaining_seconds * min(2 / (len(timed) - index), 1)
        passed.append(run_part(part, output_directory, deadline))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
