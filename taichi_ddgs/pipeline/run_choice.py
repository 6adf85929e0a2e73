"""Choosing the directory that a run writes to, without modifying a capture or an earlier run."""

import os
import re
from pathlib import Path

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.locking import LOCK_NAME, lock_directory
from taichi_ddgs.host.naming import create_numbered_directory, list_numbered_paths
from taichi_ddgs.pipeline.replacement import finish_commit
from taichi_ddgs.pipeline.run import STAGE_DIRECTORY_NAME, Run

DEFAULT_PARENT = Path("runs")
_INTERMEDIATE_NAME = re.compile(
    rf"\.partial-.*|[a-z]+-[0-9a-f]{{12,}}|demo_capture|{STAGE_DIRECTORY_NAME}|{re.escape(LOCK_NAME)}"
)
"""What a run without settings may contain, including the caches of poses, frames, archives and stage results."""


def get_capture_root(capture: Path) -> Path:
    """The directory or single file that holds the capture."""
    return (capture.parent if capture.suffix.lower() == ".json" else capture).resolve()


def get_capture_name(capture: Path) -> str:
    root = get_capture_root(capture)
    return root.name if root.is_dir() else root.stem


def claim_run(
    capture: Path | None, output_directory: Path | None, *, resume: bool = False, overwrite: bool = False
) -> Run:
    """Returns the run in `output_directory`, or else in a new, numbered `runs/<capture name>`.

    With `resume` or `overwrite` the directory may hold a run, and defaults to that of the capture's latest.
    A `capture` of None means the demo.
    """
    base_directory = output_directory or DEFAULT_PARENT / ("demo" if capture is None else get_capture_name(capture))
    if capture is not None and base_directory.resolve().is_relative_to(get_capture_root(capture)):
        raise DdgsError(
            f"{base_directory} is inside the capture, which is never written to: choose another directory with --out"
        )
    try:
        latest_directory = (
            _find_latest_run(base_directory, capture, search=resume)
            if not output_directory and (resume or overwrite)
            else None
        )
        run = Run(output_directory or latest_directory or create_numbered_directory(base_directory))
    except OSError as error:
        raise DdgsError(f"cannot write to {base_directory}: {error.strerror or error}") from error
    with lock_directory(run.directory):
        finish_commit(run)
        is_replacing = overwrite or (resume and Run.find_containing(run.replacement.directory) is not None)
        check_existing_outputs(run, resume=resume, overwrite=is_replacing)
        if capture is None and run.demo_capture_directory.exists() and not (resume or overwrite):
            raise DdgsError(f"{run.directory} already holds demo_capture: choose another directory, or add --overwrite")
    return run


def check_existing_outputs(run: Run, *, resume: bool, overwrite: bool) -> None:
    """Refuses a directory in which the run would replace files without permission."""
    existing_names = [path.name for path in (*run.list_files(), run.replacement.directory) if os.path.lexists(path)]
    if existing_names and not overwrite:
        if Run.find_containing(run.directory) is None:
            names = ", ".join(existing_names)
            raise DdgsError(f"{run.directory} already holds {names}: choose another directory, or add --overwrite")
        if not resume:
            raise DdgsError(f"{run.directory} holds an earlier run: add --resume to continue it, or --overwrite")


def _find_latest_run(base_directory: Path, capture: Path | None, search: bool) -> Path | None:
    """The last directory that holds a run of `capture`, or one that was killed before it wrote its settings."""
    for run in map(Run, reversed(list_numbered_paths(base_directory).values())):
        if Run.find_containing(run.directory) is None:
            if run.directory.is_dir() and all(
                _INTERMEDIATE_NAME.fullmatch(path.name) for path in run.directory.iterdir()
            ):
                return run.directory
        elif run.find_capture(search=search) == (capture or run.demo_capture_directory).resolve():
            return run.directory
    return None
