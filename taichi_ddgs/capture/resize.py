"""Reducing the resolution of a capture that is already loaded."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from taichi_ddgs.capture import summary
from taichi_ddgs.capture.decoding.loader import PhotoLoader, assemble_photo
from taichi_ddgs.capture.decoding.pixels import Size
from taichi_ddgs.capture.limits import MIN_IMAGE_SIDE
from taichi_ddgs.capture.model import Capture, Photo, View
from taichi_ddgs.errors import DdgsError


@dataclass(frozen=True)
class _ResizingLoader:
    """Resamples the output of a loader that has no file to decode again. A class, so that it can be pickled."""

    load: Callable[[], Photo]
    size: Size

    def __call__(self) -> Photo:
        photo = self.load()
        masks = {"empty": photo.alpha, "ignore": photo.valid, "subject": photo.subject}
        layers = {meaning: self._resize_array(mask) for meaning, mask in masks.items() if mask is not None}
        return assemble_photo(self._resize_array(photo.rgb), layers)

    def _resize_array(self, array: np.ndarray) -> Image.Image:
        image = Image.fromarray(array * np.uint8(255) if array.dtype == bool else array)
        return image.resize(self.size, Image.Resampling.BICUBIC)


def limit_capture_size(capture: Capture, max_side: int) -> Capture:
    """Implements `Capture.limit_image_size`."""
    if max_side < MIN_IMAGE_SIDE:
        raise DdgsError(f"max_side must be {MIN_IMAGE_SIDE} pixels or more, not {max_side}")
    views = [_limit_view_size(view, max_side) for view in capture.views]
    if views == capture.views:
        return capture
    resolution_line = summary.describe_resolution(views)
    lines = [resolution_line if line.startswith(summary.RESOLUTION_PREFIX) else line for line in capture.summary]
    return replace(capture, views=views, summary=lines)


def _limit_view_size(view: View, max_side: int) -> View:
    factor = max(view.camera.width, view.camera.height) / max_side
    if factor <= 1:
        return view
    if not isinstance(view.load, PhotoLoader):
        camera = view.camera.downscaled(factor)
        return replace(view, camera=camera, load=_ResizingLoader(view.load, (camera.width, camera.height)))
    loader = view.load.limit_image_size(max_side)
    # A refined camera differs from the loader's, which only drives undistortion.
    is_original = view.camera is view.load.camera
    camera = loader.camera if is_original else view.camera.resized(loader.camera.width, loader.camera.height)
    return replace(view, camera=camera, load=loader)
