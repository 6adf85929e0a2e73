"""A trainer's state on disk: a zip of plain arrays, so loading one runs no code."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from taichi_ddgs.capture.arrays import read_array
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.train.migration import migrate_checkpoint

VERSION = 2


def save_checkpoint(path: Path, state: dict[str, np.ndarray]) -> None:
    arrays: dict[str, Any] = {"version": np.array(VERSION)} | state
    with replace_file_atomically(path) as partial_path:
        np.savez(partial_path, **arrays)


def load_checkpoint(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            remaining_bytes, state = path.stat().st_size, {}
            for member in archive.infolist():
                with archive.open(member) as file:
                    state[Path(member.filename).stem] = array = read_array(file, remaining_bytes, dtype=None)
                remaining_bytes -= array.nbytes
        if not all(np.isfinite(array).all() for array in state.values()):
            raise ValueError("it contains NaN or infinite values")
        version = state.pop("version").item()
        if version == 1:
            return migrate_checkpoint(state)
    except KeyError as error:
        raise DdgsError(f"{path} has no array {error}; delete it to train from the start") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, OSError, RuntimeError, ValueError) as error:
        raise DdgsError(f"{path} is damaged ({error}); delete it to train from the start") from error
    if version != VERSION:
        raise DdgsError(f"{path} has version {version}, from a newer taichi-ddgs; upgrade to resume it")
    return state


def get_checked_array(state: dict[str, np.ndarray], name: str, expected_shape: tuple[int, ...]) -> np.ndarray:
    if name not in state:
        raise DdgsError(f"the checkpoint has no array {name!r}; delete it to train from the start")
    if state[name].shape != expected_shape:
        raise DdgsError(
            f"checkpoint array {name!r} has shape {state[name].shape}, expected {expected_shape}: "
            "it belongs to another capture or other settings"
        )
    return state[name]
