"""Finding each photograph's depth map by its name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from taichi_ddgs.capture.discovery.files import fold_name, parse_file_number, strip_image_suffixes

DEPTH_DIRECTORIES = ("depth", "depths", "depth_maps", "depths_2", "depths_4", "depths_8")
"""In order of preference"""
_SUFFIXES = (".tif", ".tiff", ".png", ".npy")
"""In ascending order of preference: beside an array, an image is usually its visualisation."""
_DEPTH_AFFIX = re.compile("[-_. ](depth|disp|disparity)$|^depth[-_. ]")


def pair_depth_files(root: Path, files: Sequence[Path], photos: dict[str, Path]) -> dict[str, Path]:
    """The depth file of each view name that has one. `files` lists the capture, and `photos` the views' files."""
    by_directory = defaultdict(list)
    for path in sorted((path for path in files if path.suffix.lower() in _SUFFIXES), key=_get_preference):
        directory_name, *parts = path.relative_to(root).parts
        by_directory[fold_name(directory_name)].append((Path(*parts), path))
    for entries in (by_directory[name] for name in DEPTH_DIRECTORIES):
        by_key = {_get_key(relative_path.with_suffix("")): path for relative_path, path in entries}
        names_by_key = defaultdict(list)
        for name in photos:
            names_by_key[_get_key(Path(name))].append(name)
        pairs = {names[0]: by_key[key] for key, names in names_by_key.items() if key in by_key and len(names) == 1}
        if pairs := pairs or _pair_by_number(list(by_key.values()), photos):
            return pairs
    return {}


def _get_preference(path: Path) -> int:
    return _SUFFIXES.index(path.suffix.lower())


def _get_key(relative_path: Path) -> tuple[str, str]:
    """Equal for `A.jpg`, `a`, `a.jpg_depth` and `depth_a`."""
    stem = strip_image_suffixes(_DEPTH_AFFIX.sub("", strip_image_suffixes(relative_path.name)))
    return fold_name(relative_path.parent.as_posix()), stem


def _pair_by_number(depth_paths: Sequence[Path], photos: dict[str, Path]) -> dict[str, Path]:
    """Pairs `frame0012.jpg` with `depth12.png`, if one set of numbers contains the other.

    Otherwise one may count from 0 and the other from 1, and each view would get its neighbour's depth.
    """
    paths = {parse_file_number(path): path for path in depth_paths}
    names = {parse_file_number(path): name for name, path in photos.items()}
    shared_numbers = (paths.keys() & names.keys()) - {None}
    are_distinct = len(paths) == len(depth_paths) and len(names) == len(photos)
    if not are_distinct or len(shared_numbers) < min(len(paths), len(names)):
        return {}
    return {names[number]: paths[number] for number in shared_numbers}
