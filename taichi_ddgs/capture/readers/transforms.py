"""The `transforms*.json` of nerfstudio, instant-ngp and Blender."""

import json
import math
import os
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from taichi_ddgs.capture.decoding.pixels import infer_calibration_size
from taichi_ddgs.capture.discovery.files import ImagePathResolver, find_file, resolve_image_names, split_name
from taichi_ddgs.capture.lenses import Lens, make_unsupported_model_error
from taichi_ddgs.capture.limits import check_view_count
from taichi_ddgs.capture.posed import PosedImage, PoseSet, SparsePoints, make_pose_from_axes
from taichi_ddgs.capture.readers.ply_points import read_ply_points
from taichi_ddgs.host.parsing import wrap_parse_errors

Frame = ChainMap[str, Any]
"""A frame's keys, with the file's top-level keys as defaults"""

_MAX_BYTES = 2**28
_PERSPECTIVE_MODELS = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "PERSPECTIVE")
_FISHEYE_MODELS = ("OPENCV_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "FISHEYE")
_UNSUPPORTED_LENS_KEYS = ("latlong", "equirectangular", "orthographic", "ftheta_p0")
_DISTORTION_PARAMS_ORDER = ("k1", "k2", "k3", "k4", "p1", "p2")
_OPENCV_FROM_OPENGL_SIGNS = (1, -1, -1)


def read_poses(path: Path) -> PoseSet | None:
    """`path` is a directory, or one JSON file."""
    sources = _find_json_files(path)
    if not sources:
        return None
    root = sources[0].parent
    posed_images, missing, points, has_image_size = [], [], SparsePoints(), True
    notes = []
    for source in sources:
        document, frames = _read_frames(source)
        with wrap_parse_errors(source, AttributeError):
            names = [frame["file_path"] for frame in frames]
            listed = {
                key: {split_name(name) for name in document.get(f"{key}_filenames", [])} for key in ("test", "val")
            }
            test_names = listed["test"] or listed["val"]
        paths = resolve_image_names(names, [root, *ImagePathResolver().list_photo_directories(root)])
        masks = _resolve_mask_paths(source, frames, paths)
        has_image_size &= all("w" in frame and "h" in frame for frame in frames)
        missing_masks = [
            frame["mask_path"]
            for frame, photo, mask in zip(frames, paths, masks, strict=True)
            if photo and frame.get("mask_path") and not mask
        ]
        if missing_masks:
            notes.append(f"Missing masks: {len(missing_masks):,} that {source.name} names, such as {missing_masks[0]}")
        depth_paths, missing_depths = _resolve_depth_paths(source, frames, paths)
        if missing_depths:
            notes.append(
                f"Missing depth maps: {len(missing_depths):,} that {source.name} names, such as {missing_depths[0]}"
            )
        for name, frame, photo, mask, depth in zip(names, frames, paths, masks, depth_paths, strict=True):
            if photo is None:
                missing.append(name)
                continue
            with wrap_parse_errors(f"{source}, frame {name}"):
                held_out = source != sources[0] or split_name(name) in test_names
                image = PosedImage(photo, _parse_lens(frame, photo), _parse_pose(frame), held_out, mask=mask)
                posed_images.append(
                    replace(image, depth=depth, depth_scale=_parse_depth_scale(frame)) if depth else image
                )
        if source == sources[0]:
            points = _read_points(root, document)
    description = " and ".join(source.name for source in sources)
    return PoseSet(
        description, posed_images, missing, points, notes=notes, pose_files=sources, has_image_size=has_image_size
    )


def _find_json_files(path: Path) -> list[Path]:
    """The file of training views, and then that of held-out views if there is one."""
    if path.is_file():
        return [path] if path.suffix.lower() == ".json" else []
    train, unsplit, test, val = (
        find_file(path, f"transforms{split}.json") for split in ("_train", "", "_test", "_val")
    )
    if train:
        return [train, *[file for file in (test, val) if file][:1]]
    return [unsplit] if unsplit else []


def _read_frames(source: Path) -> tuple[dict[str, Any], list[Frame]]:
    with wrap_parse_errors(f"{source} as JSON", RecursionError):
        if source.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {_MAX_BYTES // 2**20} MiB")
        document = json.loads(
            source.read_bytes(), object_hook=lambda keys: {k: v for k, v in keys.items() if v is not None}
        )
        if not isinstance(document, dict) or not isinstance(frames := document.pop("frames"), list):
            raise ValueError("expected an object with a list of frames")
        check_view_count(len(frames), source)
        for number, frame in enumerate(frames, 1):
            if not isinstance(frame, dict) or not isinstance(frame.get("file_path"), str):
                raise ValueError(f"frame {number} has no file_path")
        return document, [ChainMap(frame, document) for frame in frames]


def _resolve_mask_paths(source: Path, frames: list[Frame], photos: list[Path | None]) -> list[Path | None]:
    names = {i: str(frame["mask_path"]) for i, frame in enumerate(frames) if photos[i] and frame.get("mask_path")}
    directories = [source.parent, *sorted(source.parent.glob("masks*/", case_sensitive=False))]
    mask_paths = dict(zip(names, resolve_image_names(list(names.values()), directories), strict=True))
    if not any(mask_paths.values()):  # reported when they are opened, which `masks="none"` never does
        mask_paths = {index: source.parent.joinpath(*split_name(name)) for index, name in names.items()}
    return [mask_paths.get(index) for index in range(len(frames))]


def _resolve_depth_paths(
    source: Path, frames: list[Frame], photos: list[Path | None]
) -> tuple[list[Path | None], list[str]]:
    """The file of nerfstudio's `depth_file_path` or instant-ngp's `depth_path` for each frame; the missing names."""
    paths, missing_names = [], []
    for frame, photo in zip(frames, photos, strict=True):
        name = photo and (frame.get("depth_file_path") or frame.get("depth_path"))
        path = source.parent.joinpath(*split_name(str(name)))
        paths.append(path if name and os.path.isfile(path) else None)  # noqa: PTH113
        missing_names += [str(name)] if name and not paths[-1] else []
    return paths, missing_names


def _parse_depth_scale(frame: Frame) -> float:
    """instant-ngp's factor from stored values to the poses' unit. It uses -1 for none."""
    scale = _to_float(frame.get("integer_depth_scale", 1))
    return scale if 0 < scale < math.inf else 1.0


def _parse_pose(frame: Frame) -> np.ndarray:
    matrix = np.array(frame["transform_matrix"], np.float64)
    if matrix.shape not in ((3, 4), (4, 4)) or (np.abs(matrix[3:, :3]) > 1e-4).any():
        raise ValueError("transform_matrix is not a camera-to-world matrix of 3 or 4 rows, with the position last")
    return make_pose_from_axes(matrix[:3, :3] * _OPENCV_FROM_OPENGL_SIGNS, matrix[:3, 3])


def _parse_lens(frame: Frame, photo: Path) -> Lens:
    if "w" in frame and "h" in frame:
        width, height = round(_to_float(frame["w"])), round(_to_float(frame["h"]))
    else:
        width, height = infer_calibration_size(photo, _to_float(frame.get("cx", 0)), _to_float(frame.get("cy", 0)))
    # A frame that has a focal length in any form overrides the file's in every form.
    for keys in frame.maps:
        fx, fy = _parse_focal_length(keys, "x", width), _parse_focal_length(keys, "y", height)
        if fx or fy:
            cx, cy = _to_float(frame.get("cx", width / 2)), _to_float(frame.get("cy", height / 2))
            return Lens(width, height, fx or fy, fy or fx, cx, cy, *_parse_distortion(frame))
    raise ValueError("it has no focal length: expected fl_x, camera_angle_x or x_fov")


def _to_float(value: Any) -> float:
    if isinstance(value, bool):
        raise TypeError(f"expected a number, not {json.dumps(value)}")
    return float(value)


def _parse_focal_length(keys: Mapping[str, Any], axis: str, length: int) -> float:
    """In pixels; 0 if there is none."""
    if f"fl_{axis}" in keys:
        return _to_float(keys[f"fl_{axis}"])
    for key, straight_angle in ((f"{axis}_fov", 180), (f"camera_angle_{axis}", math.pi)):
        if key in keys:
            if not 0 < _to_float(keys[key]) < straight_angle:
                raise ValueError(f"{key} is {keys[key]}, but must lie between 0 and {straight_angle:.4g}")
            return length / 2 / math.tan(_to_float(keys[key]) / straight_angle * math.pi / 2)
    return 0


def _parse_distortion(frame: Frame) -> tuple[str, tuple[float, ...]]:
    """The matching COLMAP model and its coefficients."""
    listed = dict(zip(_DISTORTION_PARAMS_ORDER, frame.get("distortion_params", ()), strict=False))

    def get_coefficients(names: str) -> tuple[float, ...]:
        return tuple(_to_float(frame.get(name, listed.get(name, 0))) for name in names.split())

    declared_model = str(frame.get("camera_model", "")).strip().upper() or "OPENCV"
    model = next((key for key in _UNSUPPORTED_LENS_KEYS if frame.get(key)), declared_model)
    if model in _FISHEYE_MODELS or frame.get("is_fisheye") in (True, "true", "True"):
        return "OPENCV_FISHEYE", get_coefficients("k1 k2 k3 k4")
    if model not in _PERSPECTIVE_MODELS:
        raise make_unsupported_model_error(model)
    if model != "FULL_OPENCV" and any(get_coefficients("k4")):
        raise ValueError("k4 is set, which needs camera_model to say OPENCV_FISHEYE or FULL_OPENCV")
    if any(get_coefficients("k3 k4 k5 k6")):
        return "FULL_OPENCV", get_coefficients("k1 k2 p1 p2 k3 k4 k5 k6")
    return ("OPENCV", get_coefficients("k1 k2 p1 p2")) if any(get_coefficients("k1 k2 p1 p2")) else ("PINHOLE", ())


def _read_points(root: Path, document: dict[str, Any]) -> SparsePoints:
    """nerfstudio has already applied `applied_transform` to these, as to the poses."""
    path = root.joinpath(*split_name(str(document.get("ply_file_path", ""))))
    if path == root:
        return SparsePoints()
    with wrap_parse_errors(path):
        file = find_file(path.parent, path.name) or find_file(root, path.name)
    return read_ply_points(file) if file else SparsePoints()
