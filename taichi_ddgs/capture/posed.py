"""The output of the format readers: poses and lenses for image files that have not been opened."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from taichi_ddgs.capture.lenses import Lens
from taichi_ddgs.capture.limits import MAX_POINTS

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels"""


@dataclass(frozen=True, eq=False)
class PosedImage:
    path: Path
    lens: Lens
    camera_from_world: np.ndarray
    """Not finite where the capture has no pose for the photograph"""
    held_out: bool = False
    upright: bool = False
    """The pose is known to be that of the photograph after its EXIF rotation"""
    mask: Path | None = None
    mask_box: Box | None = None
    """The region of the mask that corresponds to the photograph; None for the whole mask"""
    depth: Path | None = None
    """The depth map that the pose file names"""
    depth_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class SparsePoints:
    positions: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    colours: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.uint8))
    total_count: int = 0
    """The number of points in the file, before subsampling"""


@dataclass(frozen=True, eq=False)
class PoseSet:
    format: str
    posed_images: list[PosedImage]
    missing: list[str] = field(default_factory=list)
    """Names that have a pose and no photograph"""
    points: SparsePoints = field(default_factory=SparsePoints)
    unposed: dict[str, str] = field(default_factory=dict)
    """The name of each photograph for which no pose was found, and the reason as a sentence"""
    notes: list[str] = field(default_factory=list)
    """Lines to append to the capture summary"""
    pose_files: list[Path] = field(default_factory=list)
    """The files that the poses and lenses came from"""
    has_image_size: bool = True
    """False if the pose file does not state the image size at which its intrinsics were measured"""


def sample_point_indices(count: int) -> np.ndarray:
    """The sorted indices of a seeded sample of at most `MAX_POINTS` of `count` points."""
    if count <= MAX_POINTS:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, MAX_POINTS, replace=False))


def make_pose_from_axes(axes: np.ndarray, position: np.ndarray) -> np.ndarray:
    """`camera_from_world` of a camera whose right, down and forward directions are the columns of `axes`."""
    if not (np.isfinite(axes).all() and np.isfinite(position).all() and axes.any()):
        return np.full((4, 4), np.nan)
    # Project onto the nearest rotation: exporters round values, and Blender includes the camera's scale.
    left, singular_values, right = np.linalg.svd(axes / np.linalg.norm(axes, axis=0))
    rotation = (left @ right).T
    if np.linalg.det(rotation) < 0 or np.abs(singular_values - 1).max() > 0.02:
        raise ValueError("the pose is mirrored or sheared, not a rotation")
    return np.r_[np.c_[rotation, -rotation @ position], [[0, 0, 0, 1]]]
