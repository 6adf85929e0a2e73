"""The files of a capture that were not used: listing them, and rejecting poses that cover too few photographs."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from taichi_ddgs.capture.decoding import video
from taichi_ddgs.capture.discovery.files import (
    PHOTO_DIRECTORIES,
    PHOTO_SUFFIXES,
    get_stem_key,
    is_depth_map,
    is_run_directory,
    is_system_directory,
    list_subdirectories,
    list_visible_files,
    strip_mask_affix,
)
from taichi_ddgs.errors import DdgsError

MIN_POSED_FRACTION = 0.2
"""Of the photographs. A higher one detects more failed reconstructions, and rejects more deliberate subsets."""
SUFFICIENT_POSED_COUNT = 100
"""This many poses train well at any fraction, as when only a video's keyframes were posed."""

_MAX_DEPTH = 6
_MAX_NAME_COUNT = 5
_UNSUPPORTED_PHOTO_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"),
    *(".jxl", ".jp2", ".jfif", ".jpe", ".mpo", ".gif", ".tga", ".hdr", ".psd", ".insp"),
)
_POSE_FILE = re.compile(
    r"(cameras|images)\.(bin|txt)|(transforms|cameras?|poses?|reconstruction|sfm_data).*\.(json|npz|npy|xml|csv)"
    r"|.*(pose|poses|_cam|traj|trajectory)\.txt|.*\.(nvm|sfm|mvs|cam|xmp)|bundle.*\.out"
)


def list_files(root: Path, work_dir: Path | None) -> list[Path]:
    """The files under `root`, following each link once, without hidden files and the output of runs."""
    files: list[Path] = []
    visited = {work_dir.resolve()} - {root.resolve()} if work_dir else set()
    for directory, directory_names, file_names in os.walk(root, followlinks=True):
        parent = Path(directory)
        if parent.resolve() in visited or (parent != root and is_run_directory(parent)):
            directory_names.clear()
            continue
        visited.add(parent.resolve())
        # iCloud replaces a file that is not downloaded with a hidden placeholder.
        files += [parent / name for name in file_names if not name.startswith(".") or name.endswith(".icloud")]
        is_deepest = len(parent.parts) - len(root.parts) >= _MAX_DEPTH
        directory_names[:] = [] if is_deepest else sorted(n for n in directory_names if not is_system_directory(n))
    return sorted(files)


def skip_wrapper_directories(path: Path, work_dir: Path | None) -> Path:
    """The capture inside `path`, if that holds only one directory, as an extracted zip file often does."""
    for _ in range(_MAX_DEPTH):
        children = [child for child in list_subdirectories(path) if child != work_dir and not is_run_directory(child)]
        if len(children) != 1 or children[0].name.lower() in (*PHOTO_DIRECTORIES, "sparse", "colmap"):
            break
        if list_visible_files(path, video.SUFFIXES) or any(
            classify_file(Path(file.name)) for file in path.glob("[!.]*.*")
        ):
            break
        path = children[0]
    return path


def classify_file(relative_path: Path) -> str | None:
    """What the file looks like, as the summary calls it; None if it is no part of a capture."""
    name = relative_path.name.lower().removesuffix(".icloud")
    suffix = Path(name).suffix
    if _POSE_FILE.fullmatch(name) or (suffix == ".txt" and relative_path.parent.name.lower() in ("pose", "poses")):
        return "pose files"
    if is_depth_map(relative_path):
        return "depth or normal maps"
    if suffix in _UNSUPPORTED_PHOTO_SUFFIXES:
        return "photographs in an unsupported format"
    if suffix not in PHOTO_SUFFIXES:
        return None
    is_in_mask_directory = any("mask" in part.lower() for part in relative_path.parts[:-1])
    return "masks" if is_in_mask_directory or strip_mask_affix(name) is not None else "photographs"


def find_unused_files(root: Path, files: Sequence[Path], used: Collection[Path]) -> dict[str, list[Path]]:
    """The `files` that look like part of a capture and are not in `used`, by kind and relative to `root`."""
    used_paths = {os.path.realpath(path) for path in used}
    unused = defaultdict(list)
    for path in files:
        if (kind := classify_file(path.relative_to(root))) and os.path.realpath(path) not in used_paths:
            unused[kind].append(path.relative_to(root))
    return dict(sorted(unused.items()))


def exclude_names(paths: Sequence[Path], names: Collection[str]) -> list[Path]:
    """The `paths` that do not end in one of the relative paths in `names`."""
    excluded = {tuple(name.split("/")) for name in names}
    return [path for path in paths if excluded.isdisjoint(path.parts[start:] for start in range(len(path.parts)))]


def describe_unused_files(unused: dict[str, list[Path]]) -> list[str]:
    lines = (f"Unused {kind}: {len(paths):,} ({_join_names(paths)})" for kind, paths in unused.items() if paths)
    return [escape_undecodable(line) for line in lines]


def _join_names(paths: Sequence[Path]) -> str:
    """Names from as many directories as fit."""
    by_directory = defaultdict(list)
    for path in paths:
        by_directory[path.parent].append(path.as_posix())
    name_count = max(1, _MAX_NAME_COUNT // len(by_directory)) if len(paths) > _MAX_NAME_COUNT else _MAX_NAME_COUNT
    names = [name for group in by_directory.values() for name in group[:name_count]][:_MAX_NAME_COUNT]
    return ", ".join(names) + (f" and {len(paths) - len(names):,} more" if len(paths) > len(names) else "")


def count_unposed_photos(root: Path, posed_paths: Collection[Path], unused: dict[str, list[Path]]) -> int:
    """The unused photographs in the directories of the posed ones, without copies in another file format."""
    directories = {path.parent for path in posed_paths}
    posed_stems = {get_stem_key(path) for path in posed_paths}
    # Under images/, a subdirectory with no pose at all is still part of the capture.
    trees = {root / path.relative_to(root).parts[0] for path in directories - {root} if path.is_relative_to(root)}
    paths = [root / path for path in unused.get("photographs", [])]
    paths = [path for path in paths if path.parent in directories or not trees.isdisjoint(path.parents)]
    return len({get_stem_key(path) for path in paths} - posed_stems)


def check_posed_fraction(source: Path, posed_count: int, unposed_count: int, advice: str) -> None:
    photo_count = posed_count + unposed_count
    if posed_count < min(MIN_POSED_FRACTION * photo_count, SUFFICIENT_POSED_COUNT):
        raise DdgsError(
            f"only {posed_count} of the {photo_count:,} photographs in {source} have a pose, and "
            f"{MIN_POSED_FRACTION:.0%} or {SUFFICIENT_POSED_COUNT} are needed. {advice}"
        )


def check_name_encoding(source: Path, missing_names: Sequence[str], photo_names: Sequence[str]) -> None:
    """Rejects photographs that are missing because the pose file and the file system encode names differently."""
    posed_names = [name for name in missing_names if not name.isascii()]
    undecodable_posed = [name for name in posed_names if _is_undecodable(name)]
    undecodable_on_disk = [name for name in photo_names if _is_undecodable(name)]
    if undecodable_posed and not undecodable_on_disk:
        problem, advice = f"the pose file names {undecodable_posed[0]}", "Save the pose file as UTF-8"
    elif posed_names and undecodable_on_disk and not undecodable_posed:
        problem, advice = f"{posed_names[0]} is missing, and a file is named {undecodable_on_disk[0]}", "Rename it"
    else:
        return
    raise DdgsError(
        f"in {source}, {escape_undecodable(problem)}, which is not UTF-8 but a legacy code page, such as "
        f"Windows-1252. {advice}"
    )


def _is_undecodable(name: str) -> bool:
    return escape_undecodable(name) != name


def escape_undecodable(text: str) -> str:
    r"""`text` with each undecodable byte of a file name as `\xNN`, so that it can be printed and stored."""
    return re.sub("[\ud800-\udfff]", lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)
