"""Exclusive write access to an output directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from taichi_ddgs.errors import DdgsError

LOCK_NAME = ".ddgs.lock"


@contextmanager
def lock_directory(directory: Path, timeout_seconds: float = 0) -> Iterator[None]:
    """Creates and locks `directory`, and afterwards removes the directories that it created if they are empty.

    The lock is reentrant within a thread. The operating system releases it when its process dies.
    """
    directory_path = directory.resolve()
    created_directories = list(takewhile(lambda path: not path.exists(), [directory_path, *directory_path.parents]))
    lock = FileLock(directory_path / LOCK_NAME, is_singleton=True)
    try:
        directory_path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout_seconds)
    except Timeout:
        raise DdgsError(f"{directory} is in use by another command: wait for it, or choose another directory") from None
    except OSError as error:
        raise DdgsError(f"cannot write to {directory}: {error.strerror or error}") from error
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            # Unlinking before release is safe: filelock rejects a lock that it acquires on an unlinked file.
            # On Windows this fails, and filelock unlinks the file itself.
            with suppress(OSError):
                (directory_path / LOCK_NAME).unlink()
        lock.release()
        for path in created_directories:
            remove_if_empty(path)


def remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
