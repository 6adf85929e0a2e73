"""Lens models, and the pinhole camera that each is undistorted to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.pycolmap_import import import_pycolmap
from taichi_ddgs.errors import DdgsError

COLMAP_MODELS = {
    "SIMPLE_PINHOLE": (1, 0),
    "PINHOLE": (2, 0),
    "SIMPLE_RADIAL": (1, 1),
    "RADIAL": (1, 2),
    "OPENCV": (2, 4),
    "OPENCV_FISHEYE": (2, 4),
    "FULL_OPENCV": (2, 8),
    "FOV": (2, 1),
    "SIMPLE_RADIAL_FISHEYE": (1, 1),
    "RADIAL_FISHEYE": (1, 2),
    "THIN_PRISM_FISHEYE": (2, 8),
    "RAD_TAN_THIN_PRISM_FISHEYE": (2, 12),
    "SIMPLE_DIVISION": (1, 1),
    "DIVISION": (2, 1),
    "SIMPLE_FISHEYE": (1, 0),
    "FISHEYE": (2, 0),
    "EUCM": (2, 2),
}
"""The counts of focal lengths and of distortion coefficients, in the order of COLMAP's model numbers"""

_MAX_ZOOM = 2.0
"""Focal length factor of undistortion. A larger one accepts stronger distortion and discards more of the image."""


def make_unsupported_model_error(model: str) -> ValueError:
    return ValueError(f"the lens model {model} cannot become a pinhole view; export perspective views instead")


def get_parameter_count(model: str) -> int:
    if model not in COLMAP_MODELS:
        raise make_unsupported_model_error(model)
    return sum(COLMAP_MODELS[model]) + 2


@dataclass(frozen=True)
class Lens:
    """One of COLMAP's camera models, in pixels of an image of the given size."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    model: str = "PINHOLE"
    distortion: tuple[float, ...] = ()
    skew: float = 0.0

    def __post_init__(self) -> None:
        if not (0 < self.width < 1e6 and 0 < self.height < 1e6):
            raise ValueError(f"a camera's size is {self.width}x{self.height}")
        if not (1e-3 < self.fx < 1e9 and 1e-3 < self.fy < 1e9):
            raise ValueError(f"a camera's focal lengths are {self.fx:g} and {self.fy:g}")
        if not all(abs(number) < 1e9 for number in (self.cx, self.cy, self.skew, *self.distortion)):
            raise ValueError("a camera's principal point or distortion is out of range")

    @classmethod
    def from_colmap(cls, model: str, width: int, height: int, parameters: Sequence[float]) -> Self:
        if len(parameters) != get_parameter_count(model):
            raise ValueError(f"{model} takes {get_parameter_count(model)} parameters, not {len(parameters)}")
        focal_count = COLMAP_MODELS[model][0]
        cx, cy, *distortion = parameters[focal_count:]
        return cls(width, height, parameters[0], parameters[focal_count - 1], cx, cy, model, tuple(distortion))

    @property
    def has_distortion(self) -> bool:
        return any(self.distortion) or "FISHEYE" in self.model

    @property
    def is_pinhole(self) -> bool:
        """Skew is ignored if it displaces no pixel by 0.05 pixels or more."""
        return not self.has_distortion and abs(self.skew) * self.height / 2 < 0.05 * self.fy

    def project(self, slopes: np.ndarray) -> np.ndarray:
        """Pixel positions (..., 2) of the rays with the given x/z and y/z; NaN where the lens has none."""
        if self.has_distortion:
            pycolmap = import_pycolmap()
            parameters = [1.0] * COLMAP_MODELS[self.model][0] + [0.0, 0.0, *self.distortion]
            unit_camera = pycolmap.Camera(model=self.model, width=self.width, height=self.height, params=parameters)
            flat_slopes = slopes.reshape(-1, 2)
            slopes = unit_camera.img_from_cam(np.c_[flat_slopes, np.ones(len(flat_slopes))]).reshape(slopes.shape)
        x, y = slopes[..., 0], slopes[..., 1]
        return np.stack([self.fx * x + self.skew * y + self.cx, self.fy * y + self.cy], axis=-1)

    def compute_source_positions(self, pinhole: Camera, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Maps a grid of `pinhole`'s pixel positions into the distorted image, as fractions of its width and height."""
        slopes = np.stack(np.meshgrid((columns - pinhole.cx) / pinhole.fx, (rows - pinhole.cy) / pinhole.fy), axis=-1)
        return self.project(slopes) / (self.width, self.height)


@lru_cache(maxsize=64)
def compute_pinhole_camera(lens: Lens) -> Camera:
    """The undistorted camera, with the smallest zoom at which every pixel maps into the distorted image."""

    def make_zoomed_camera(zoom: float) -> Camera:
        return Camera(lens.width, lens.height, lens.fx * zoom, lens.fy * zoom, lens.cx, lens.cy)

    def is_filled(zoom: float) -> bool:
        columns, rows = np.linspace(0.25, lens.width - 0.25, 33), np.linspace(0.25, lens.height - 0.25, 33)
        grid = lens.compute_source_positions(make_zoomed_camera(zoom), columns, rows)
        if not ((grid >= 0) & (grid <= 1)).all():
            return False
        # A distortion polynomial folds over outside its calibrated field of view: the Jacobian changes sign.
        column_steps, row_steps = np.diff(grid, axis=1)[:-1], np.diff(grid, axis=0)[:, :-1]
        areas = column_steps[..., 0] * row_steps[..., 1] - column_steps[..., 1] * row_steps[..., 0]
        return bool((areas > 0).all())

    if lens.is_pinhole or is_filled(1):
        return make_zoomed_camera(1)
    low, high = 1.0, _MAX_ZOOM
    if not is_filled(high):
        raise DdgsError(
            f"the {lens.model} lens with distortion {lens.distortion} cannot become a pinhole view; "
            "calibrate the camera again"
        )
    for _ in range(10):
        middle = (low + high) / 2
        low, high = (low, middle) if is_filled(middle) else (middle, high)
    return make_zoomed_camera(high)
