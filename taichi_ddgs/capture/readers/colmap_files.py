"""COLMAP's binary and text files.

pycolmap's readers allocate from unvalidated counts, truncate names at a space and hold every keypoint in memory. These
skip the keypoints and tracks. `rigs` and `frames` are not needed, because `images` holds each image's full pose.
"""

import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from taichi_ddgs.capture.lenses import COLMAP_MODELS, Lens, get_parameter_count
from taichi_ddgs.capture.limits import check_view_count
from taichi_ddgs.capture.posed import SparsePoints, sample_point_indices
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.parsing import wrap_parse_errors

_COUNT = struct.Struct("<Q")
_CAMERA = struct.Struct("<IiQQ")
_IMAGE = struct.Struct("<I7dI")
_POINT = np.dtype([("id", "<u8"), ("position", "<f8", 3), ("colour", "u1", 3), ("error", "<f8")])
_MAX_NAME_BYTES = 4096
_KEYPOINT_BYTES = 24
_TRACK_ENTRY_BYTES = 8
_MODEL_NAMES = dict(enumerate([*COLMAP_MODELS, "EQUIRECTANGULAR"]))


class ImageRecord(NamedTuple):
    name: str
    camera_id: int
    wxyz: Sequence[float]
    translation: Sequence[float]


def read_cameras(path: Path) -> dict[int, Lens]:
    return _read_binary_cameras(path) if path.suffix.lower() == ".bin" else _read_text_cameras(path)


def read_images(path: Path) -> list[ImageRecord]:
    return _read_binary_images(path) if path.suffix.lower() == ".bin" else _read_text_images(path)


def read_points(path: Path) -> SparsePoints:
    return _read_binary_points(path) if path.suffix.lower() == ".bin" else _read_text_points(path)


@contextmanager
def _open_records(path: Path, min_record_bytes: int) -> Iterator[tuple[mmap.mmap, int]]:
    """A memory-mapped binary file and its count of records, each of which takes `min_record_bytes` or more."""
    with wrap_parse_errors(path), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            (count,) = _COUNT.unpack(data.read(_COUNT.size))
            if count * min_record_bytes > len(data):
                raise ValueError(f"it declares {count:,} records in {len(data):,} bytes")
            yield data, count
        except (struct.error, OverflowError) as error:
            raise ValueError("it is truncated or damaged") from error


def _read_binary_cameras(path: Path) -> dict[int, Lens]:
    lenses = {}
    with _open_records(path, _CAMERA.size) as (data, count):
        check_view_count(count, path)
        for _ in range(count):
            camera_id, model_id, width, height = _CAMERA.unpack(data.read(_CAMERA.size))
            model = _MODEL_NAMES.get(model_id, f"number {model_id}")
            parameters = struct.Struct(f"<{get_parameter_count(model)}d")
            lenses[camera_id] = Lens.from_colmap(model, width, height, parameters.unpack(data.read(parameters.size)))
    return lenses


def _read_binary_images(path: Path) -> list[ImageRecord]:
    images = []
    with _open_records(path, _IMAGE.size + _COUNT.size) as (data, count):
        check_view_count(count, path)
        for _ in range(count):
            _, *pose, camera_id = _IMAGE.unpack(data.read(_IMAGE.size))
            name_end = data.find(b"\0", data.tell(), data.tell() + _MAX_NAME_BYTES)
            name = data.read(max(0, name_end + 1 - data.tell()))
            (keypoint_count,) = _COUNT.unpack(data.read(_COUNT.size))
            if not name or keypoint_count * _KEYPOINT_BYTES > len(data) - data.tell():
                raise struct.error
            data.seek(keypoint_count * _KEYPOINT_BYTES, os.SEEK_CUR)
            images.append(ImageRecord(name[:-1].decode(errors="surrogateescape"), camera_id, pose[:4], pose[4:]))
    return images


def _read_binary_points(path: Path) -> SparsePoints:
    size, unpack_track_length = _POINT.itemsize, _COUNT.unpack_from
    with _open_records(path, size + _COUNT.size) as (data, count):
        sampled_bytes, start, current_row = bytearray(), _COUNT.size, 0
        for output_index, row in enumerate(sample_point_indices(count).tolist(), 1):
            for _ in range(row - current_row):
                start += size + _COUNT.size + _TRACK_ENTRY_BYTES * unpack_track_length(data, start + size)[0]
            sampled_bytes += data[start : start + size]
            current_row = row
            if output_index % 16384 == 0 and hasattr(mmap, "MADV_DONTNEED"):
                data.madvise(mmap.MADV_DONTNEED)  # otherwise every page that was read stays resident
        if count and start + size + _COUNT.size > len(data):
            raise struct.error
        records = np.frombuffer(sampled_bytes, _POINT)
    return SparsePoints(records["position"].copy(), records["colour"].copy(), count)


def _iterate_lines(path: Path) -> Iterator[tuple[str, str]]:
    """The location and text of each line that is neither blank nor a comment."""
    with wrap_parse_errors(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for line_number, line in enumerate(file, 1):
            if "\0" in line:
                raise ValueError(f"line {line_number} has a zero byte: the file is damaged or UTF-16; save it as UTF-8")
            if (text := line.strip()) and not text.startswith("#"):
                yield f"line {line_number}", text


def _read_text_cameras(path: Path) -> dict[int, Lens]:
    lenses = {}
    for source_location, line in _iterate_lines(path):
        with wrap_parse_errors(f"{path}, {source_location}"):
            if len(fields := line.split()) < 5:
                raise ValueError("expected CAMERA_ID MODEL WIDTH HEIGHT PARAMS")
            width, height, *parameters = map(float, fields[2:])
            lenses[int(fields[0])] = Lens.from_colmap(fields[1].upper(), round(width), round(height), parameters)
        check_view_count(len(lenses), path)
    return lenses


def _read_text_images(path: Path) -> list[ImageRecord]:
    images = []
    is_after_pose = False
    for source_location, line in _iterate_lines(path):
        fields = line.split(maxsplit=9)
        # Keypoints follow a pose, in triples that end in a POINT3D_ID. Their line may be empty or left out.
        if is_after_pose and line.rsplit(maxsplit=1)[-1].lstrip("-").isdigit() and len(line.split()) % 3 == 0:
            is_after_pose = False
            continue
        with wrap_parse_errors(f"{path}, {source_location}"):
            if len(fields) < 10:
                raise ValueError("expected IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME, or keypoints after that")
            pose = [float(field) for field in fields[1:8]]
            images.append(ImageRecord(fields[9], int(fields[8]), pose[:4], pose[4:]))
        check_view_count(len(images), path)
        is_after_pose = True
    return images


def _read_text_points(path: Path) -> SparsePoints:
    count = sum(1 for _ in _iterate_lines(path))
    output_indices = {row: output_index for output_index, row in enumerate(sample_point_indices(count).tolist())}
    table = np.zeros((len(output_indices), 6))
    for row, (source_location, line) in enumerate(_iterate_lines(path)):
        if row in output_indices:
            try:
                _, x, y, z, red, green, blue = map(float, line.split(maxsplit=7)[:7])
            except ValueError as error:
                raise DdgsError(f"cannot read {path}, {source_location}: expected POINT3D_ID X Y Z R G B") from error
            table[output_indices[row]] = x, y, z, red, green, blue
    return SparsePoints(table[:, :3], np.nan_to_num(table[:, 3:]).clip(0, 255).astype(np.uint8), count)
