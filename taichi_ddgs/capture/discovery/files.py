"""Listing image files, and resolving the image names of a pose file to paths."""

import atexit
import glob
import hashlib
import json
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.parsing import wrap_file_errors, wrap_parse_errors

PHOTO_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp", ".ppm", ".pgm"),
    *(".avif", ".heic", ".heif", ".hif", ".exr"),
)
PHOTO_DIRECTORIES = ("images", "image", "images_2", "images_4", "images_8", "rgb", "input")
RUN_SETTINGS_NAME = "settings.json"
RUN_VERSION_KEY = "taichi_ddgs_run"
SECONDARY_SUFFIXES = (".heic", ".heif", ".hif", ".exr")
"""Beside a file of the same stem in another format, these are the original of an export, or its depth map."""
_CACHE_KEY_LENGTH = 12
_IMAGE_SUFFIXES = re.compile("(" + "|".join(map(re.escape, PHOTO_SUFFIXES)) + ")+$")
_MASK_WORD = "(?:masks?|matte|alpha|silhouette|seg|segmentation)"
_MASK_NAME = re.compile(f"(.+?)[-_. ]?{_MASK_WORD}|{_MASK_WORD}[-_. ]?(.+)")
_DEPTH_STEM = re.compile(r".*[-_. ](depth|normal|disp|disparity)(_\d+)?|depth[-_. ]?\d+|.*\.(geometric|photometric)")
_DEPTH_DIRECTORY = re.compile(r"(.*[-_])?(depths?|normals|normal_maps|confidence)([-_].*)?")
_DEPTH_SUFFIXES = (*PHOTO_SUFFIXES, ".npy", ".npz", ".bin", ".pfm", ".dmap")


def list_visible_files(directory: Path, suffixes: Sequence[str] = PHOTO_SUFFIXES) -> list[Path]:
    """The files directly in `directory` that have one of the suffixes and are neither hidden nor empty, by name."""
    candidates = (path for path in directory.glob("[!.]*") if path.suffix.lower() in suffixes)
    return sorted((path for path in candidates if path.is_file() and path.stat().st_size), key=lambda path: path.name)


def is_system_directory(name: str) -> bool:
    """Whether the directory is hidden, or one in which macOS or Synology keeps metadata."""
    return name.startswith((".", "@")) or name == "__MACOSX"


def is_run_directory(directory: Path) -> bool:
    """Whether ddgs-train wrote `directory`. Its renders and frames must not be taken for photographs."""
    try:
        return RUN_VERSION_KEY in json.loads((directory / RUN_SETTINGS_NAME).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*/") if not is_system_directory(path.name))


def find_file(directory: Path, name: str) -> Path | None:
    """The file called `name` in any letter case, and preferably in that one."""
    paths = [directory / name, *sorted(directory.glob(glob.escape(name), case_sensitive=False))]
    return next((path for path in paths if path.is_file()), None)


def list_images(directory: Path, depth: int = 4) -> list[Path]:
    """Every image file in `directory` and `depth` levels below it."""
    nested_listings = [list_images(child, depth - 1) for child in list_subdirectories(directory)] if depth else []
    return list_visible_files(directory) + [path for paths in nested_listings for path in paths]


def list_photos(directory: Path, depth: int = 4) -> list[Path]:
    """`list_images` without masks and depth maps."""
    children = [
        child
        for child in (list_subdirectories(directory) if depth else [])
        if child.name.lower() not in ("mask", "masks") and not _DEPTH_DIRECTORY.fullmatch(child.name.lower())
    ]
    return select_photos(list_visible_files(directory)) + [path for c in children for path in list_photos(c, depth - 1)]


def select_photos(paths: Sequence[Path]) -> list[Path]:
    """The image files of one directory, without the masks and depth maps that accompany the others."""
    stems = {strip_image_suffixes(path.name) for path in paths}
    photos = [path for path in paths if strip_mask_affix(path.name) not in stems and not is_depth_map(Path(path.name))]
    return photos or list(paths)


def is_depth_map(relative_path: Path) -> bool:
    """Whether the path, relative to the capture, looks like that of a depth, normal or confidence map."""
    return relative_path.suffix.lower() in _DEPTH_SUFFIXES and bool(
        _DEPTH_STEM.fullmatch(relative_path.stem.lower())
        or any(_DEPTH_DIRECTORY.fullmatch(part.lower()) for part in relative_path.parts[:-1])
    )


def strip_image_suffixes(name: str) -> str:
    """`A.jpg.png` gives `a`."""
    return _IMAGE_SUFFIXES.sub("", fold_name(name))


def strip_mask_affix(name: str) -> str | None:
    """`a_mask.png`, `a.jpg.mask.png` and `mask_a.png` give `a`; a name with no such affix gives None."""
    match = _MASK_NAME.fullmatch(strip_image_suffixes(name))
    return strip_image_suffixes(match[1] or match[2]) if match else None


def _sort_by_priority(paths: Sequence[Path]) -> list[Path]:
    """Ascending, so that the preferred file of each stem is the last."""
    return sorted(paths, key=lambda path: path.suffix.lower() not in SECONDARY_SUFFIXES)


def make_absolute(path: Path) -> Path:
    """Resolves `..` as the file system does, which is after any link before it. Later links keep their names."""
    parts = path.absolute().parts
    count = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=0)
    return Path(Path(*parts[:count]).resolve(), *parts[count:]) if count else Path(*parts)


def make_temporary_directory() -> Path:
    """It lasts until exit, because views read their files lazily."""
    with wrap_file_errors("cannot create a temporary directory (set TMPDIR to use another location)"):
        directory = tempfile.mkdtemp(prefix="ddgs-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def hash_file(path: Path) -> bytes:
    with wrap_parse_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def get_cache_name(prefix: str, content_hash: bytes) -> str:
    """The name of the directory that caches what is derived from content with this hash."""
    return f"{prefix}-{content_hash.hex()[:_CACHE_KEY_LENGTH]}"


def get_stem_key(path: Path) -> tuple[Path, str]:
    """Equal for copies of one photograph in different file formats."""
    return path.parent, fold_name(path.stem)


def fold_name(name: str) -> str:
    """Equal for names that differ only in letter case or Unicode normal form."""
    return unicodedata.normalize("NFC", name).casefold()


def split_name(name: str) -> tuple[str, ...]:
    """The parts of a path written on any system."""
    return PurePosixPath(name.strip().replace("\\", "/")).parts


class ImagePathResolver:
    """Resolves names, ignoring letter case, Unicode normal form and image suffix. Directory listings are cached."""

    def __init__(self) -> None:
        self._images: dict[Path, dict[str, Path]] = {}
        self._subdirectories: dict[Path, dict[str, Path]] = {}

    def find_directory(self, parent: Path, name: str) -> Path | None:
        if name in ("..", "/") or re.fullmatch("[A-Za-z]:", name):
            return parent / (name + "/")
        if parent not in self._subdirectories:
            children = sorted(parent.glob("*/"))
            self._subdirectories[parent] = {fold_name(c.name): c for c in children} | {c.name: c for c in children}
        return self._subdirectories[parent].get(name) or self._subdirectories[parent].get(fold_name(name))

    def find_image(self, directory: Path, parts: Sequence[str]) -> Path | None:
        """`a.jpg` finds `a.jpg`, else `A.JPG`, else `a.jpg.png`, else `a.png`; `a` finds `a.png`."""
        for part in parts[:-1]:
            if (child := self.find_directory(directory, part)) is None:
                return None
            directory = child
        if directory not in self._images:
            files = _sort_by_priority(list_visible_files(directory))
            self._images[directory] = {
                key(path): path
                for key in (lambda p: fold_name(p.stem), lambda p: fold_name(p.name), lambda p: p.name)
                for path in files
            }
        name = parts[-1] if parts else ""
        stem, _, suffix = fold_name(name).rpartition(".")
        keys = [name, fold_name(name), stem] if f".{suffix}" in PHOTO_SUFFIXES else [name, fold_name(name)]
        return next((self._images[directory][key] for key in keys if key in self._images[directory]), None)

    def list_photo_directories(self, root: Path) -> list[Path]:
        return [directory for name in PHOTO_DIRECTORIES if (directory := self.find_directory(root, name))]


def resolve_image_names(names: Sequence[str], directories: Sequence[Path]) -> list[Path | None]:
    """The file of each name, all from the first directory that has any.

    Names may be paths on another machine, so leading components are dropped while the names stay distinct.
    """
    resolver = ImagePathResolver()
    paths = [split_name(name) for name in names]
    for dropped_count in range(min(max(map(len, paths), default=0), 32)):
        tails = [parts[dropped_count:] for parts in paths]
        if len(set(tails)) < len(set(paths)):
            break
        for directory in directories:
            resolved_paths = [resolver.find_image(directory, tail) for tail in tails]
            if any(resolved_paths):
                # A file that matches one name exactly must not also replace a missing file with the same stem.
                exact = {
                    path for path, tail in zip(resolved_paths, tails, strict=True) if path and path.name == tail[-1]
                }
                return [
                    None if path and path in exact and path.name != tail[-1] else path
                    for path, tail in zip(resolved_paths, tails, strict=True)
                ]
    return [None] * len(names)


def parse_file_number(path: Path) -> int | None:
    """The number in a name such as `0012.png` or `mask_12.jpg.png`, if it has exactly one."""
    numbers = re.findall("[0-9]+", path.name)
    return int(numbers[0]) if len(numbers) == 1 else None


def pair_photos_by_index(root: Path, count: int, source: Path, *, is_zero_based: bool) -> list[Path | None]:
    """The photograph of each of `count` cameras that have no image names.

    Numbers in the names pair them, even if files are missing or extra; failing that, sorted order pairs a full set.
    `is_zero_based` says that the format numbers its files from 0, rather than relying on sorted order alone.
    """
    listings = (
        select_photos(list_visible_files(directory)) for directory in ImagePathResolver().list_photo_directories(root)
    )
    listing = next(filter(None, listings), [])
    by_stem = {path.stem: path for path in _sort_by_priority(listing)}
    files = [by_stem[stem] for stem in dict.fromkeys(path.stem for path in listing)]
    if not files:
        raise DdgsError(f"{source} has no photographs beside it, in image/ or images/")
    by_number = {number: path for path in files if (number := parse_file_number(path)) is not None}
    numbers = list(by_number)
    are_numbers_distinct = len(numbers) == sum(parse_file_number(path) is not None for path in files)
    if are_numbers_distinct and 2 * len(numbers) > len(files) and (is_zero_based or numbers == sorted(numbers)):
        first_numbers = [first for first in (0, 1) if first <= min(numbers) and max(numbers) < first + count]
        if len(first_numbers) == 1 or (first_numbers and is_zero_based):
            return [by_number.get(first_numbers[0] + index) for index in range(count)]
    if len(files) == count:
        return list(files)
    raise DdgsError(
        f"{source} has {count} cameras but {files[0].parent} has {len(files)} photographs, and their names do not "
        "say which belongs to which; restore the missing files or remove the extra ones"
    )
