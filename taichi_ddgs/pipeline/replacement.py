"""Replacing a run by one that was completed in its `ddgs-replacement` subdirectory. The caller holds the run's lock."""

import re
from collections.abc import Iterable
from pathlib import Path

from taichi_ddgs.host.atomic import remove_partial_files
from taichi_ddgs.host.interrupts import defer_interrupts
from taichi_ddgs.host.locking import remove_if_empty
from taichi_ddgs.host.naming import find_unused_path
from taichi_ddgs.pipeline.run import Run

_COMMITTED_NAME = ".ddgs-committed"
_MESH_NAME = re.compile(r"(unfinished-)?mesh(-\d+)?\.(ply|obj(\.mtl|\.png|\.jpg)?|glb|stl|usdz|3mf)")
"""The default names of `ddgs-mesh`."""


def commit_replacement(run: Run) -> None:
    """The rename is the commit point: after it, `finish_commit` can complete the exchange in any later process."""
    with defer_interrupts():
        run.replacement.directory.rename(run.directory / _COMMITTED_NAME)
        finish_commit(run)


def finish_commit(run: Run) -> None:
    """Removes all the old outputs before it moves in any new one, so that the directory never holds both."""
    committed = Run(run.directory / _COMMITTED_NAME)
    if not committed.directory.is_dir():
        return
    if committed.settings_path.exists():  # otherwise the old outputs are gone, and those in `run` are new
        if Run.find_containing(run.directory):
            meshes = [path for path in run.directory.iterdir() if _MESH_NAME.fullmatch(path.name)]
            # The edits are in the old frame, which new poses need not share.
            archive_meshes(run, {*meshes} - {*run.list_files()} | {run.edits_path})
        for path in run.list_files():
            if path != run.settings_path:
                path.unlink(missing_ok=True)
        committed.settings_path.replace(run.settings_path)
    remove_partial_files(committed.directory)
    for path in list(committed.directory.iterdir()):
        destination = run.directory / path.name
        path.rename(find_unused_path(destination))
    committed.directory.rmdir()


def discard_replacement(run: Run) -> None:
    """Removes the files of a replacement that has no training state."""
    if Run.find_containing(run.replacement.directory) and not run.replacement.has_training_state():
        remove_partial_files(run.replacement.directory)
        for path in run.replacement.list_files():
            path.unlink(missing_ok=True)
        remove_if_empty(run.replacement.directory)


def archive_meshes(run: Run, paths: Iterable[Path]) -> None:
    """Moves the meshes of a superseded scene to a subdirectory. They may have been edited, so they are not deleted."""
    directory = run.directory / "previous-meshes"
    for path in paths:
        if path.exists():
            directory.mkdir(exist_ok=True)
            path.rename(find_unused_path(directory / path.name))
