"""Batches of captures. Each has its own directory and result, so that one failure does not stop the others."""

import glob
import hashlib
import re
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from taichi_ddgs.errors import DdgsError, describe_error
from taichi_ddgs.host.interrupts import is_interrupted
from taichi_ddgs.host.locking import lock_directory, remove_if_empty
from taichi_ddgs.pipeline.reconstruct import Job, Listener, reconstruct_capture
from taichi_ddgs.pipeline.run import Run, write_json
from taichi_ddgs.pipeline.run_choice import claim_run, get_capture_name, get_capture_root


@dataclass(frozen=True)
class TaskResult:
    name: str
    capture: Path | None
    metrics: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    preset: str = ""
    """The preset that was used, such as `standard` for `default` on a CPU; after a failure, the requested one."""


@dataclass(frozen=True)
class Task:
    """One capture's run. Its paths are absolute, so that it can be retried on any node."""

    job: Job
    run: Run
    dtu_directory: Path | None = None
    resume: bool = False
    overwrite: bool = False
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    """Lets a retry identify the run that an earlier attempt started."""

    def make_failure_result(self, error: BaseException) -> TaskResult:
        message = describe_error(error) or repr(error)
        return TaskResult(self.run.directory.name, self.job.capture, error=message, preset=self.job.preset)

    def execute_attempt(self, listener: Listener, lock_timeout_seconds: float = 0) -> TaskResult:
        """Raises only KeyboardInterrupt."""
        try:
            with lock_directory(self.run.directory, lock_timeout_seconds):
                metrics = reconstruct_capture(
                    self.job,
                    self.run,
                    resume=self.resume,
                    overwrite=self.overwrite,
                    run_id=self.run_id,
                    listener=listener,
                )
                if self.dtu_directory is not None:
                    listener.log_message("Scoring on DTU.")
                    metrics |= _score_on_dtu(self.run, self.job.capture, self.dtu_directory)
                    write_json(self.run.metrics_path, metrics)
                preset = self.run.read_settings()["preset"] if self.run.settings_path.exists() else self.job.preset
        except Exception as error:  # no failure may stop the other captures
            if is_interrupted():  # extension modules may convert KeyboardInterrupt to another exception
                raise KeyboardInterrupt from error
            remove_if_empty(self.run.directory)
            return self.make_failure_result(error)
        return TaskResult(self.run.directory.name, self.job.capture, metrics, preset=preset)


def plan_tasks(
    jobs: Sequence[Job],
    parent_directory: Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    dtu_directory: Path | None = None,
) -> list[Task | TaskResult]:
    """Creates a directory for each job. A job that cannot start gives a failed result.

    With several presets, each has a subdirectory of `parent_directory` for its runs.
    """
    jobs = list({(job.capture.resolve(), job.preset): job for job in jobs}.values())
    has_several_presets = len({job.preset for job in jobs}) > 1
    for job in jobs:
        if parent_directory.resolve().is_relative_to(get_capture_root(job.capture)):
            raise DdgsError(
                f"{parent_directory} is inside {job.capture}, and a capture is never written to: use another --out"
            )
        if dtu_directory is not None and job.capture.exists():
            _check_dtu_files(job.capture, dtu_directory)
    name_counts = Counter((get_capture_name(job.capture).casefold(), job.preset) for job in jobs)
    entries: list[Task | TaskResult] = []
    for job in jobs:
        name = get_capture_name(job.capture)
        try:
            if not job.capture.exists():
                raise DdgsError(f"{job.capture} does not exist")
            preset_directory = parent_directory / job.preset if has_several_presets else parent_directory
            directory = _choose_directory(
                job.capture, preset_directory, is_name_shared=name_counts[name.casefold(), job.preset] > 1
            )
            run = Run(claim_run(job.capture, directory, resume=resume, overwrite=overwrite).directory.absolute())
            run.directory.mkdir(parents=True, exist_ok=True)  # a Ray worker checks that its node can access it
            job = replace(job, capture=job.capture.absolute())
            entries.append(Task(job, run, dtu_directory and dtu_directory.absolute(), resume, overwrite))
        except DdgsError as error:
            entries.append(TaskResult(name, job.capture.absolute(), error=str(error), preset=job.preset))
    return entries


def _choose_directory(capture: Path, parent_directory: Path, is_name_shared: bool) -> Path:
    """Named after the capture, with a digest of its path if another has that name, in this batch or an earlier one."""
    name = get_capture_name(capture)
    # The digest changes when the batch is moved, so earlier runs are recognised by the capture that they record.
    for directory in sorted(parent_directory.glob(f"{glob.escape(name)}-{'[0-9a-f]' * 6}")):
        if (
            (run := Run.find_containing(directory))
            and (recorded_capture := run.find_capture())
            and recorded_capture.samefile(capture)
        ):
            return directory
    suffixed_directory = parent_directory / f"{name}-{hashlib.sha256(bytes(capture.resolve())).hexdigest()[:6]}"
    if suffixed_directory.exists():
        return suffixed_directory
    if (run := Run.find_containing(parent_directory / name)) and (recorded_capture := run.find_capture()):
        is_name_shared = not recorded_capture.samefile(capture)
    return suffixed_directory if is_name_shared else parent_directory / name


def _parse_scan_number(capture: Path) -> int:
    name = get_capture_name(capture)
    if not (match := re.search(r"scan[_-]?(\d+)", name, re.IGNORECASE) or re.fullmatch(r"\D*(\d+)\D*", name)):
        raise DdgsError(
            f"--dtu takes each scan's number from its directory's name, such as scan24; {capture} gives none"
        )
    return int(match[1])


def _check_dtu_files(capture: Path, dtu_directory: Path) -> None:
    scan_number = _parse_scan_number(capture)
    for file in (
        f"ObsMask/ObsMask{scan_number}_10.mat",
        f"ObsMask/Plane{scan_number}.mat",
        f"Points/stl/stl{scan_number:03}_total.ply",
    ):
        if not (dtu_directory / file).is_file():
            raise DdgsError(f"{capture} cannot be scored: {dtu_directory} has no {file}")


def _score_on_dtu(run: Run, capture: Path, dtu_directory: Path) -> dict[str, float]:
    from taichi_ddgs.evaluate.dtu import score_dtu
    from taichi_ddgs.evaluate.geometry_files import load_mesh

    scores = score_dtu(load_mesh(run.mesh_path), dtu_directory, _parse_scan_number(capture), capture)
    return {f"dtu_{name}": float(value) for name, value in scores.items()}
