"""COLMAP workspaces."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from taichi_ddgs.capture.discovery.files import ImagePathResolver, find_file, list_photos, resolve_image_names
from taichi_ddgs.capture.posed import PosedImage, PoseSet, SparsePoints
from taichi_ddgs.capture.readers import colmap_files
from taichi_ddgs.capture.readers.colmap_files import ImageRecord
from taichi_ddgs.capture.readers.ply_points import read_ply_points
from taichi_ddgs.errors import DdgsError

TOP_LEVEL_PATTERNS = ("sparse/*/", "sparse/", "", "images/")
NESTED_PATTERNS = ("colmap/sparse/*/", "colmap/sparse/", "colmap/")
"""Where nerfstudio and others keep the COLMAP model from which their own pose file was converted"""

_DISTORTED_PATTERNS = ("distorted/sparse/*/",)
"""3DGS's convert.py keeps every model of `input/` here, and undistorts model 0 whether or not it is the largest."""


def read_poses(root: Path, patterns: Sequence[str]) -> PoseSet | None:
    """The model with the most images among the directories that match `patterns`."""
    image_counts = _count_images(root, patterns)
    if not image_counts:
        return None
    resolver = ImagePathResolver()
    directories = [*resolver.list_photo_directories(root), root]
    if input_directory := resolver.find_directory(root, "input"):
        distorted_counts = _count_images(root, _DISTORTED_PATTERNS)
        if max(distorted_counts.values(), default=0) > 2 * max(image_counts.values()):
            image_counts, directories = distorted_counts, [input_directory]
    model = max(image_counts, key=image_counts.__getitem__)
    pose_set = read_model(model, directories)
    if not pose_set.posed_images:
        return pose_set
    directory = next((path for path in directories if pose_set.posed_images[0].path.is_relative_to(path)), root)
    photo_count = len(list_photos(root, 0) if directory == root else list_photos(directory)) + len(pose_set.missing)
    selection = f", the largest of {len(image_counts)} models" if len(image_counts) > 1 else ""
    location = "beside the images" if model == root else f"in {model.relative_to(root).as_posix()}"
    registered = f"{image_counts[model]} / {max(photo_count, image_counts[model])} images registered"
    return replace(pose_set, format=f"COLMAP {location}{selection}; {registered}")


def _count_images(root: Path, patterns: Sequence[str]) -> dict[Path, int]:
    """The number of registered images in each model directory that matches one of `patterns`."""
    models = dict.fromkeys(
        path.parent
        for pattern in patterns
        for name in ("images.bin", "images.txt", "cameras.bin", "cameras.txt")
        for path in sorted(root.glob(pattern + name, case_sensitive=False))
        # Beside the photographs, a lone `images.txt` is more likely someone's notes.
        if pattern not in ("", "images/") or (_find_part(path.parent, "images") and _find_part(path.parent, "cameras"))
    )
    return {
        model: len(colmap_files.read_images(path)) if (path := _find_part(model, "images")) else 0 for model in models
    }


def read_model(model: Path, photo_directories: Sequence[Path]) -> PoseSet:
    cameras_file, images_file, points_file = (_find_part(model, name) for name in ("cameras", "images", "points3D"))
    if not (cameras_file and images_file):
        missing_name = "images" if cameras_file else "cameras"
        raise DdgsError(f"the COLMAP model in {model} has no {missing_name}.bin or {missing_name}.txt, or it is empty")
    lenses, images = colmap_files.read_cameras(cameras_file), colmap_files.read_images(images_file)
    posed_images, missing = [], []
    for image, path in zip(
        images, resolve_image_names([image.name for image in images], photo_directories), strict=True
    ):
        if image.camera_id not in lenses:
            raise DdgsError(f"{images_file} gives {image.name} camera {image.camera_id}, which {cameras_file} lacks")
        if path:
            posed_images.append(PosedImage(path, lenses[image.camera_id], _convert_pose(image)))
        else:
            missing.append(image.name)
    points = SparsePoints()
    if points_file:
        points = colmap_files.read_points(points_file)
    elif ply_file := find_file(model, "points3D.ply"):
        points = read_ply_points(ply_file)
    return PoseSet("COLMAP", posed_images, missing, points, pose_files=[cameras_file, images_file])


def _find_part(model: Path, name: str) -> Path | None:
    paths = (find_file(model, name + suffix) for suffix in (".bin", ".txt"))
    return next((path for path in paths if path and path.stat().st_size), None)


def _convert_pose(image: ImageRecord) -> np.ndarray:
    with np.errstate(all="ignore"):
        w, *xyz = np.array(image.wxyz) / np.linalg.norm(image.wxyz)
        cross = np.cross(np.eye(3), xyz)
        pose = np.eye(4)
        pose[:3] = np.c_[np.eye(3) + 2 * w * cross + 2 * cross @ cross, image.translation]
    return pose
