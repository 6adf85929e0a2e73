"""Results of stages, kept in files that are named by a hash of their inputs."""

import hashlib
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from taichi_ddgs.capture import Capture
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.version import VERSION

_READ_ERRORS = (DdgsError, OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


class StageStore:
    """A directory with the latest result of each stage. Any of its files may be deleted at any time."""

    def __init__(self, directory: Path, mask_option: str = "") -> None:
        """`mask_option` is an input of every stage, since a capture's fingerprint does not cover it."""
        self.directory, self._mask_option = directory, mask_option

    def get_result[Result](
        self, stage: str, inputs: Sequence[object], write: Callable[[Path], object], read: Callable[[Path], Result]
    ) -> Result:
        """Reads the result for `inputs`, after calling `write` if it is missing or damaged."""
        path = self.directory / f"{stage}-{_hash_inputs(self._mask_option, *inputs)}.npz"
        # The checksums are verified first, because `read` may defer reading until it is too late to recompute.
        with suppress(*_READ_ERRORS), zipfile.ZipFile(path) as archive:
            if archive.testzip() is None:
                return read(path)
        self.directory.mkdir(exist_ok=True)
        for superseded in self.directory.iterdir():
            if re.fullmatch(rf"{stage}-[0-9a-f]{{16}}\.npz", superseded.name):
                with suppress(OSError):  # on Windows, another command may have it open
                    superseded.unlink()
        with replace_file_atomically(path) as partial_path:
            write(partial_path)
        return read(path)


@contextmanager
def open_stage_store(directory: Path, mask_option: str) -> Iterator[StageStore]:
    """The store in `directory`, or a temporary one if that cannot be written."""
    existing_path = directory if os.path.lexists(directory) else directory.parent
    if existing_path.is_dir() and os.access(existing_path, os.W_OK):
        yield StageStore(directory, mask_option)
    else:
        with open_temporary_store() as store:
            yield store


@contextmanager
def open_temporary_store() -> Iterator[StageStore]:
    with tempfile.TemporaryDirectory(prefix="ddgs-") as directory:
        yield StageStore(Path(directory))


def _hash_inputs(*inputs: object) -> str:
    """Hashes the bytes of arrays, and the `repr` of other inputs."""
    digest = hashlib.sha256(VERSION.encode())
    for value in inputs:
        digest.update(np.ascontiguousarray(value).tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.hexdigest()[:16]


def describe_training_views(capture: Capture) -> Sequence[object]:
    """The properties of `capture` that stage results depend on, for `StageStore.get_result`."""
    cameras = [(view.name, view.camera.to_json()) for view in capture.training_views]
    return capture.fingerprint, capture.points, cameras, *filter(None, [capture.depth_fingerprint])
