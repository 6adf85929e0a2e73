"""Splits a whole run's time, stage by stage, into kernels, compilation, and time with no kernel running."""

import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import psutil

from benchmarks.measure import print_table
from taichi_ddgs.cli.console import Command, device_option
from taichi_ddgs.device import runtime
from taichi_ddgs.device.language import ti
from taichi_ddgs.device.launch import Kernel, get_compile_seconds
from taichi_ddgs.pipeline.reconstruct import Job, Listener, reconstruct_capture
from taichi_ddgs.pipeline.run import Run
from taichi_ddgs.train.presets import QUALITY_OVERRIDES

_COLUMNS = "Kernels", "First launches", "No kernel"


class Timeline:
    """Assigns each interval between two progress reports to the stage of the later one."""

    def __init__(self, read_clock: Callable[[], float]) -> None:
        """`read_clock` gives the seconds since the process started."""
        self.stage_seconds: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(_COLUMNS, 0.0))
        self.kernel_seconds: dict[str, float] = defaultdict(float)
        self.first_launch_times: dict[str, float] = {}
        self._read_clock, self._last_time, self._launch_kernel = read_clock, 0.0, Kernel.__call__
        self._pending_seconds: dict[str, float] = defaultdict(float)

    def time_launch(self, kernel: Kernel, *arguments: Any) -> Any:
        """Waits for the kernel, so on a GPU the run loses the overlap of host and device."""
        start_time, compile_seconds = self._read_clock(), get_compile_seconds()
        self.first_launch_times.setdefault(kernel.name, start_time)
        result = self._launch_kernel(kernel, *arguments)
        ti.sync()
        seconds, is_first = self._read_clock() - start_time, get_compile_seconds() > compile_seconds
        self._pending_seconds["First launches" if is_first else "Kernels"] += seconds
        self.kernel_seconds[kernel.name] += 0 if is_first else seconds
        return result

    def end_interval(self, stage: str, *_counts: int) -> None:
        previous_time, self._last_time = self._last_time, self._read_clock()
        self._pending_seconds["No kernel"] = self._last_time - previous_time - sum(self._pending_seconds.values())
        for column, seconds in self._pending_seconds.items():
            self.stage_seconds[stage][column] += seconds
        self._pending_seconds.clear()


@click.command(cls=Command)
@click.argument("capture", type=click.Path(exists=True, path_type=Path))
@click.option("--quality", type=click.Choice(list(QUALITY_OVERRIDES)), help="[default: the device's]")
@click.option("--steps", type=int, help="Fewer steps hardly change the time outside kernels. [default: the quality's]")
@click.option("--cpu-time", is_flag=True, help="Report CPU time, which other programs disturb less.")
@device_option
def main(capture: Path, quality: str | None, steps: int | None, cpu_time: bool, device: str) -> None:
    """Run CAPTURE to mesh.glb. Run it twice for the times with a warm kernel cache."""
    start_time = psutil.Process().create_time()
    timeline = Timeline(time.process_time if cpu_time else lambda: time.time() - start_time)
    runtime.start(device)
    timeline.end_interval("Imports and device")
    listener = Listener(print, timeline.end_interval, lambda _: timeline.end_interval("Training"))
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(Kernel, "__call__", lambda *arguments: timeline.time_launch(*arguments)),
    ):
        job = Job(capture, preset=quality or "default", overrides={"steps": steps} if steps else {})
        reconstruct_capture(job, Run(Path(directory)), listener=listener)
        timeline.end_interval("Saving")
    rows = [[stage, *seconds.values()] for stage, seconds in timeline.stage_seconds.items()]
    totals = [sum(seconds[column] for seconds in timeline.stage_seconds.values()) for column in _COLUMNS]
    print_table(["Seconds up to the end of", *_COLUMNS], [*rows, ["All", *totals]])
    print_table(["Kernel", "Seconds"], Counter(timeline.kernel_seconds).most_common(20))
    if stereo_time := timeline.first_launch_times.get("initialise_planes"):
        print(f"The first stereo kernel started after {stereo_time:.1f} s.")


if __name__ == "__main__":
    main()
