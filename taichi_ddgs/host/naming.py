"""Numbered names for new files and directories, so that they replace nothing: name, name-2, name-3 and so on."""

import os
import re
from contextlib import suppress
from itertools import count
from pathlib import Path


def find_unused_path(path: Path) -> Path:
    """The first numbered variant of the file `path` that does not exist. The number precedes the suffix."""
    candidates = (path.with_stem(_append_number(path.stem, number)) for number in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def list_numbered_paths(directory: Path) -> dict[int, Path]:
    """The existing numbered variants of `directory`, in ascending order of their number."""
    pattern = re.compile(rf"{re.escape(directory.name)}(?:-([2-9]|[1-9]\d+))?")
    matches = {path: pattern.fullmatch(path.name) for path in directory.parent.glob("*")}
    return dict(sorted((int(match[1] or 1), path) for path, match in matches.items() if match))


def create_numbered_directory(directory: Path) -> Path:
    """Creates the variant of `directory` after the highest existing one, so that numbers follow creation order."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    number = max(list_numbered_paths(directory), default=0)
    while True:
        number += 1
        candidate = directory.with_name(_append_number(directory.name, number))
        with suppress(FileExistsError):  # another process created it since the listing
            candidate.mkdir()
            return candidate


def _append_number(name: str, number: int) -> str:
    return name if number == 1 else f"{name}-{number}"
