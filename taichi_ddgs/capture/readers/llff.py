"""LLFF's `poses_bounds.npy`."""

from pathlib import Path

from taichi_ddgs.capture.arrays import read_array
from taichi_ddgs.capture.discovery.files import find_file, pair_photos_by_index
from taichi_ddgs.capture.lenses import Lens
from taichi_ddgs.capture.limits import MAX_VIEWS, check_view_count
from taichi_ddgs.capture.posed import PosedImage, PoseSet, make_pose_from_axes
from taichi_ddgs.host.parsing import wrap_parse_errors

_COLUMN_COUNT = 17


def read_poses(root: Path) -> PoseSet | None:
    if (source := find_file(root, "poses_bounds.npy")) is None:
        return None
    with wrap_parse_errors(source), source.open("rb") as file:
        rows = read_array(file, 2 * MAX_VIEWS * _COLUMN_COUNT * 8)
        if rows.shape[1:] != (_COLUMN_COUNT,):
            raise ValueError(f"expected {_COLUMN_COUNT} numbers for each photograph, not the shape {rows.shape}")
    check_view_count(len(rows), source)
    posed_images, missing = [], []
    for index, path in enumerate(pair_photos_by_index(root, len(rows), source, is_zero_based=False)):
        if path is None:
            missing.append(f"row {index}")
            continue
        with wrap_parse_errors(f"{source}, row {index}"):
            matrix = rows[index, :15].reshape(3, 5)
            height, width, focal = matrix[:, 4].tolist()
            lens = Lens(round(width), round(height), focal, focal, width / 2, height / 2)
            right_down_forward = matrix[:, [1, 0, 2]] * (1, 1, -1)  # the file's columns are down, right and back
            posed_images.append(PosedImage(path, lens, make_pose_from_axes(right_down_forward, matrix[:, 3])))
    return PoseSet("LLFF", posed_images, missing, pose_files=[source])
