"""Selecting the photographs or the video of a capture that has no poses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from taichi_ddgs.capture.decoding import video
from taichi_ddgs.capture.discovery.files import (
    PHOTO_SUFFIXES,
    SECONDARY_SUFFIXES,
    ImagePathResolver,
    get_stem_key,
    is_run_directory,
    list_photos,
    list_subdirectories,
    list_visible_files,
)
from taichi_ddgs.capture.discovery.inventory import classify_file
from taichi_ddgs.capture.limits import MIN_VIEWS
from taichi_ddgs.errors import DdgsError

_DERIVED_DIRECTORY = re.compile("frames-[0-9a-f]{12}|thumb(nail)?s?|thmbnl")
_POSE_PATTERNS = ("sparse/*/cameras.*", "sparse/cameras.*", "transforms*.json", "cameras*.npz", "poses_bounds.npy")
_MAX_DEPTH = 4
_MAX_LIVE_PHOTO_SECONDS = 5
"""Live Photo clips last about 3 s. A longer video with a photograph's stem is a recording beside its thumbnail."""


@dataclass(frozen=True)
class Selection:
    directory: Path
    """Photographs are named relative to it"""
    photos: list[Path]
    video: Path | None
    """If set, `photos` is empty"""
    unused_videos: dict[str, list[Path]]
    """By kind, and relative to the capture"""


def select_files(path: Path) -> Selection | None:
    """None if `path` has neither photographs nor a video."""
    if path.is_file():
        suffix = path.suffix.lower()
        is_video = suffix in video.SUFFIXES or (suffix not in PHOTO_SUFFIXES and video.read_duration(path) is not None)
        return Selection(path.parent, [], path, {}) if is_video else None
    videos = [file for directory in _walk_directories(path) for file in list_visible_files(directory, video.SUFFIXES)]
    directory, photos = _find_photo_directory(path) or (path, list_photos(path, 0))
    photos, selected_video = _drop_duplicates(photos), None
    if len(photos) < MIN_VIEWS:
        selected_video = _select_video(path, [file for file in videos if file.parent == path], photos)
    if selected_video is None and directory == path:
        nested = [photo for child in _list_source_directories(path) for photo in _collect_photos(child)]
        nested = _drop_duplicates([file for file in nested if classify_file(file.relative_to(path)) == "photographs"])
        stems = {photo.stem for photo in photos}
        # Beside a full set, a smaller one in a subdirectory is more likely rejected photographs or edited copies.
        if len(photos) < MIN_VIEWS or sum(photo.stem not in stems for photo in nested) >= len(photos):
            photos += nested
    if selected_video is None and len(photos) < MIN_VIEWS:
        selected_video = _select_video(path, videos, photos)
    if selected_video is None and not photos:
        return None
    photo_stems = set(map(get_stem_key, photos))
    unused_videos: dict[str, list[Path]] = {}
    for file in videos:
        if file != selected_video:
            kind = "Live Photo clips" if get_stem_key(file) in photo_stems else "videos"
            unused_videos.setdefault(kind, []).append(file.relative_to(path))
    return Selection(directory, [] if selected_video else photos, selected_video, unused_videos)


def _list_source_directories(directory: Path) -> list[Path]:
    """Without runs, extracted frames and thumbnails."""
    children = list_subdirectories(directory)
    return [c for c in children if not _DERIVED_DIRECTORY.fullmatch(c.name.lower()) and not is_run_directory(c)]


def _walk_directories(directory: Path, depth: int = _MAX_DEPTH) -> Iterator[Path]:
    yield directory
    for child in _list_source_directories(directory) if depth else []:
        yield from _walk_directories(child, depth - 1)


def _find_photo_directory(root: Path) -> tuple[Path, list[Path]] | None:
    """`images/` or its equivalent, with all photographs under it."""
    listings = ((directory, list_photos(directory)) for directory in ImagePathResolver().list_photo_directories(root))
    return next((listing for listing in listings if listing[1]), None)


def _collect_photos(directory: Path, depth: int = _MAX_DEPTH - 1) -> list[Path]:
    """The photographs under `directory`, unless it is a posed capture of its own."""
    if any(any(directory.glob(pattern, case_sensitive=False)) for pattern in _POSE_PATTERNS):
        return []
    if listing := _find_photo_directory(directory):
        return listing[1]
    children = _list_source_directories(directory) if depth else []
    return list_photos(directory, 0) + [photo for child in children for photo in _collect_photos(child, depth - 1)]


def _drop_duplicates(photos: list[Path]) -> list[Path]:
    primary_stems = {get_stem_key(photo) for photo in photos if photo.suffix.lower() not in SECONDARY_SUFFIXES}
    return [
        photo
        for photo in photos
        if photo.suffix.lower() not in SECONDARY_SUFFIXES or get_stem_key(photo) not in primary_stems
    ]


def _select_video(root: Path, videos: list[Path], photos: list[Path]) -> Path | None:
    photo_stems = set(map(get_stem_key, photos))
    recordings = [
        file
        for file in videos
        if get_stem_key(file) not in photo_stems or (video.read_duration(file) or 0) > _MAX_LIVE_PHOTO_SECONDS
    ]
    if len(recordings) > 1:
        raise DdgsError(f"{root} holds {len(recordings)} videos; name one of them, such as {recordings[0]}")
    return next(iter(recordings), None)
