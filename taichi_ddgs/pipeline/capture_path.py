"""Recording where a run's capture is, without revealing the names of the directories that lead to it.

Each directory name is stored as a short digest, as in `../../#3a6eb0/scan24`, and is recovered by listing its parent.
A plain name is taken literally, so a path from an earlier version, or one that the user has typed, works too.
"""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_DIGEST_LENGTH = 6
"""Hexadecimal digits. Fewer make siblings collide; more would let a brute-force search single out the name."""
_SEARCH_DEPTH = 3
"""Directory levels that `guess_paths` tries. More find captures further away, and more unrelated ones."""


def encode_relative_path(capture: Path, run_directory: Path) -> str:
    """The path from `run_directory` to `capture`, which stays valid if they move together."""
    try:
        relative_path = capture.resolve().relative_to(run_directory.resolve(), walk_up=True)
    except ValueError:  # on another Windows drive
        return encode_path_from_root(capture)
    return _encode_path(relative_path, run_directory.resolve())


def encode_path_from_root(capture: Path) -> str:
    """The path from the file system's root to `capture`, which stays valid if the run moves alone."""
    path = capture.resolve()
    return Path(path.anchor if path.drive else "", _encode_path(Path(*path.parts[1:]), Path(path.anchor))).as_posix()


def decode_path(encoded_path: str, base_directory: Path) -> list[Path]:
    """The existing paths that `encoded_path` can decode to, starting from `base_directory` if it is relative."""
    paths = [base_directory.resolve()]
    for part in Path(encoded_path).parts:
        paths = [path / name for path in paths for name in _decode_name(part, path) if os.path.exists(path / name)]  # noqa: PTH110
    return [path.resolve() for path in paths]


def guess_paths(encoded_path: str, run_directory: Path) -> Iterator[Path]:
    """Paths near `run_directory` that end like `encoded_path`, for when both were moved into another arrangement."""
    parts = [part for part in re.split(r"[/\\]", encoded_path) if part not in ("", "..")]
    for ancestor in run_directory.resolve().parents[:_SEARCH_DEPTH]:
        for part_count in range(min(len(parts), _SEARCH_DEPTH), 0, -1):
            yield from decode_path("/".join(parts[-part_count:]), ancestor)


def _encode_path(relative_path: Path, directory: Path) -> str:
    """Keeps the last name, which is the capture's, and any name that a directory listing could not recover."""
    parts = []
    for name in relative_path.parts[:-1]:
        parts.append(_hash_name(name) if name in _list_names(directory) else name)
        directory = directory.parent if name == ".." else directory / name
    return "/".join([*parts, *relative_path.parts[-1:]])


def _decode_name(part: str, directory: Path) -> list[str]:
    matches = [name for name in _list_names(directory) if _hash_name(name) == part] if part.startswith("#") else []
    return sorted(matches) or [part]


def _list_names(directory: Path) -> set[str]:
    # Shared machines often forbid listing /home, or mount its entries on demand.
    names = set(os.path.expanduser("~").split(os.sep))  # noqa: PTH111, PTH206
    with suppress(OSError):
        names.update(path.name for path in directory.iterdir())
    return names


def _hash_name(name: str) -> str:
    normalised_name = unicodedata.normalize("NFC", name)  # macOS may decompose a name that is copied to it
    return "#" + hashlib.sha256(os.fsencode(normalised_name)).hexdigest()[:_DIGEST_LENGTH]
