"""Atomic file writes: a concurrent reader, or one after a crash, sees either the old file or the complete new one."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import psutil

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.naming import find_unused_path

_protected_paths: ContextVar[frozenset[Path]] = ContextVar("protected_paths", default=frozenset())


@contextmanager
def replace_file_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, which becomes `path` if the block succeeds."""
    partial_path = get_partial_path(path)
    try:
        try:
            yield partial_path
            with partial_path.open("rb+") as file:
                os.fsync(file.fileno())
            destination = find_unused_path(path) if path in _protected_paths.get() else path
            partial_path.replace(destination)
        finally:
            partial_path.unlink(missing_ok=True)
    except OSError as error:
        raise DdgsError(f"cannot write {path}: {error.strerror or error}") from error
    if destination != path:
        raise DdgsError(f"another program created {path} in the meantime, so the output is saved as {destination}")


@contextmanager
def forbid_replacement(path: Path) -> Iterator[None]:
    """Within the block, `replace_file_atomically(path)` keeps an existing file: it uses a numbered name and raises."""
    token = _protected_paths.set(_protected_paths.get() | {path})
    try:
        yield
    finally:
        _protected_paths.reset(token)


def get_partial_path(path: Path) -> Path:
    """The name under which this process builds the file or directory `path`."""
    return path.with_name(f".partial-{os.getpid()}-{path.name}")


def remove_partial_files(directory: Path) -> None:
    """Removes the incomplete writes in `directory`, except those of other processes that are still running."""
    for partial_path in directory.glob(".partial-*"):
        match = re.match(r"\.partial-(\d{1,9})-", partial_path.name)
        if match is None or (int(match[1]) != os.getpid() and psutil.pid_exists(int(match[1]))):
            continue
        if partial_path.is_dir() and not partial_path.is_symlink():
            shutil.rmtree(partial_path)
        else:
            partial_path.unlink(missing_ok=True)
