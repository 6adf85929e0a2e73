"""The IDR and NeuS layout: projection matrices in an `.npz`, beside `image/` and `mask/`."""

import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from taichi_ddgs.capture.arrays import read_array
from taichi_ddgs.capture.decoding.pixels import has_same_aspect_ratio, infer_calibration_size, read_image_size
from taichi_ddgs.capture.discovery.files import find_file, pair_photos_by_index, parse_file_number
from taichi_ddgs.capture.lenses import Lens
from taichi_ddgs.capture.limits import check_view_count
from taichi_ddgs.capture.posed import PosedImage, PoseSet, make_pose_from_axes
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.parsing import wrap_parse_errors

CAMERA_FILES = ("cameras_sphere.npz", "cameras.npz")


def _find_camera_file(root: Path) -> Path | None:
    return next(filter(None, (find_file(root, name) for name in CAMERA_FILES)), None)


def read_poses(root: Path) -> PoseSet | None:
    if (source := _find_camera_file(root)) is None:
        return None
    cameras = _read_cameras(source)
    posed_images, missing = [], []
    for index, path in enumerate(pair_photos_by_index(root, len(cameras), source, is_zero_based=True)):
        if path is None:
            missing.append(f"number {index}")
            continue
        intrinsics, pose = cameras[index]
        (fx, skew, cx), (_, fy, cy) = intrinsics[:2].tolist()
        with wrap_parse_errors(f"{source}, world_mat_{index}"):
            posed_images.append(
                PosedImage(path, Lens(*infer_calibration_size(path, cx, cy), fx, fy, cx, cy, skew=skew), pose)
            )
    return PoseSet(f"IDR/NeuS ({source.name})", posed_images, missing, pose_files=[source], has_image_size=False)


def attach_mask_crops(root: Path, posed_images: dict[str, PosedImage]) -> dict[str, PosedImage]:
    """Aligns the masks of 2DGS's preprocessed DTU data set with its photographs.

    Its photographs are cropped and have COLMAP cameras. Its masks are not, and `cameras.npz` describes them.
    """
    if (source := _find_camera_file(root)) is None:
        return posed_images
    sizes = {name: read_image_size(posed_image.mask) for name, posed_image in posed_images.items() if posed_image.mask}
    uncropped = [
        name
        for name, size in sizes.items()
        if not has_same_aspect_ratio(size, read_image_size(posed_images[name].path))
    ]
    cameras = _read_cameras(source) if uncropped else []
    posed_images = dict(posed_images)
    for name in uncropped:
        lens, index = posed_images[name].lens, parse_file_number(posed_images[name].path) or 0
        intrinsics, _ = cameras[min(index, len(cameras) - 1)]
        scale = intrinsics.diagonal()[:2] / (lens.fx, lens.fy)
        start = intrinsics[:2, 2] - scale * (lens.cx, lens.cy)
        end = start + scale * (lens.width, lens.height)
        if (start < -2).any() or (end > np.add(sizes[name], 2)).any():
            raise DdgsError(f"{posed_images[name].mask} fits neither its photograph nor {source}; pass --masks none")
        posed_images[name] = replace(
            posed_images[name], mask_box=(*start.clip(0).tolist(), *end.clip(0, sizes[name]).tolist())
        )
    return posed_images


def _read_cameras(source: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each camera's intrinsic matrix and pose."""
    cameras = []
    with wrap_parse_errors(source, zipfile.BadZipFile, zlib.error, RuntimeError), zipfile.ZipFile(source) as archive:
        members = {member.filename: member for member in archive.infolist()}
        count = sum(bool(re.fullmatch(r"world_mat_\d+\.npy", name)) for name in members)
        check_view_count(count, source)
        for index in range(max(count, 1)):
            member = members[f"world_mat_{index}.npy"]
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is compressed in a way that NumPy does not write")
            with archive.open(member) as file:
                projection = read_array(file, 4096)
            if projection.shape not in ((3, 4), (4, 4)) or not np.isfinite(projection).all():
                raise ValueError(f"world_mat_{index} is not a finite 3x4 or 4x4 matrix")
            cameras.append(_decompose_projection(projection[:3]))
    return cameras


def _decompose_projection(projection: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy.linalg import rq

    position = -np.linalg.solve(projection[:, :3], projection[:, 3])
    intrinsics, rotation = rq(projection[:, :3] * np.sign(np.linalg.det(projection[:, :3])))
    signs = np.sign(intrinsics.diagonal())
    intrinsics = intrinsics * signs / abs(intrinsics[2, 2])
    intrinsics[:2, 2] += 0.5  # this format's pixel centres are integers
    return intrinsics, make_pose_from_axes(rotation.T * signs, position)
