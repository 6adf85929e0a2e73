"""Reading depth maps, and aligning them with their undistorted photographs."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from taichi_ddgs.capture.arrays import read_array, read_array_header
from taichi_ddgs.capture.decoding import pixels
from taichi_ddgs.capture.decoding.loader import PhotoLoader
from taichi_ddgs.capture.decoding.masks import list_fitting_transposes
from taichi_ddgs.capture.lenses import Lens, compute_pinhole_camera
from taichi_ddgs.capture.limits import MAX_PIXELS
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.parsing import wrap_parse_errors


@dataclass(frozen=True, eq=False)
class DepthLoader:
    """A depth file whose header has been validated. Calling it gives `View.load_depth`'s result."""

    path: Path
    scale: float
    size_on_disk: pixels.Size
    transpose: pixels.Transpose
    lens: Lens
    output_size: pixels.Size

    @classmethod
    def from_photo_loader(cls, photo: PhotoLoader, path: Path) -> Self:
        size, lens = _read_size(path), photo.posed_image.lens
        if not (transposes := list_fitting_transposes(size, photo.header, photo.transpose)):
            raise DdgsError(
                f"{path} is {size[0]}x{size[1]}, a different aspect ratio from {photo.posed_image.path.name}"
            )
        width, height = pixels.transpose_size(size, transposes[0])
        factor = 1 if lens.is_pinhole else 2  # it halves the displacement by nearest-neighbour sampling
        output_size = min(factor * width, photo.camera.width), min(factor * height, photo.camera.height)
        return cls(path, photo.posed_image.depth_scale, size, transposes[0], lens, output_size)

    def __call__(self) -> np.ndarray:
        """Samples are never interpolated, which would put surface between an outline and its background."""
        with pixels.reserve_pixels(math.prod(self.size_on_disk)):
            image = Image.fromarray(self._read_values())
            values = np.asarray(image if self.transpose is None else image.transpose(self.transpose))
            pinhole = compute_pinhole_camera(self.lens).resized(*self.output_size)
            columns, rows = (np.arange(length) + 0.5 for length in self.output_size)
            positions = self.lens.compute_source_positions(pinhole, columns, rows) * values.shape[::-1]
            indices = np.nan_to_num(positions).astype(int).clip(0, np.subtract(values.shape[::-1], 1))
            return values[indices[..., 1], indices[..., 0]]

    def _read_values(self) -> np.ndarray:
        if self.path.suffix.lower() == ".npy":
            with wrap_parse_errors(self.path), self.path.open("rb") as file:
                stored = read_array(file, self.path.stat().st_size, dtype=None).reshape(self.size_on_disk[::-1])
        else:
            with pixels.open_checked_image(self.path) as image:
                stored = np.asarray(image)
        with np.errstate(all="ignore"):
            values = stored.astype(np.float32) * np.float32(self.scale)
        is_known = np.isfinite(values) & (values > 0)
        if stored.dtype.kind == "u" and stored.dtype.itemsize == 2:
            is_known &= stored != 0xFFFF  # out of the sensor's range
        return np.where(is_known, values, np.float32(0))


def _read_size(path: Path) -> pixels.Size:
    if path.suffix.lower() != ".npy":
        with pixels.open_checked_image(path) as image:
            if not image.mode.startswith(("I", "F")):
                raise ValueError(f"its pixel format is {image.mode}; expected one channel of 16 or 32 bits")
            return image.size
    with wrap_parse_errors(path), path.open("rb") as file:
        shape = read_array_header(file)[0]
        sides = [side for side in shape if side != 1]
        if len(sides) != 2 or min(sides) < 1 or math.prod(sides) > MAX_PIXELS:
            raise ValueError(f"its shape is {shape}; expected (height, width), of at most {MAX_PIXELS:,} pixels")
    return sides[1], sides[0]
