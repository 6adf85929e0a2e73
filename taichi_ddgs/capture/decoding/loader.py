"""Decoding a posed image on demand, at its view's resolution."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.decoding import pixels
from taichi_ddgs.capture.decoding.masks import read_mask, select_mask_transpose
from taichi_ddgs.capture.decoding.orientation import OrientationHeader
from taichi_ddgs.capture.lenses import compute_pinhole_camera
from taichi_ddgs.capture.model import Photo, View
from taichi_ddgs.capture.posed import Box, PosedImage
from taichi_ddgs.host.threads import map_in_parallel


def load_photos(views: Iterable[View]) -> Iterator[Photo]:
    """The views' photographs in order, decoded in parallel with a bounded prefetch."""
    return map_in_parallel(lambda view: view.load(), views)


def _make_camera(posed_image: PosedImage, size_on_disk: pixels.Size, downscale: float) -> Camera:
    camera = compute_pinhole_camera(posed_image.lens).resized(*size_on_disk).downscaled(downscale)
    return replace(camera, camera_from_world=posed_image.camera_from_world)


def assemble_photo(colour: Image.Image, layers: dict[str, Image.Image]) -> Photo:
    """`layers` holds resampled 8-bit masks by meaning."""
    levels = {meaning: np.array(layer) for meaning, layer in layers.items()}
    return Photo(
        rgb=np.array(colour),
        alpha=levels.get("empty"),
        valid=levels["ignore"] >= 240 if "ignore" in levels else None,  # excludes partly ignored pixels too
        subject=levels["subject"] >= 128 if "subject" in levels else None,
    )


@dataclass(frozen=True)
class FittedMask:
    """A mask that was computed from the undistorted views, at any resolution. It is kept compressed."""

    png: bytes
    meaning: str

    @classmethod
    def from_array(cls, mask: np.ndarray, meaning: str) -> Self:
        file = io.BytesIO()
        Image.fromarray(mask).save(file, "PNG")
        return cls(file.getvalue(), meaning)

    def decode_image(self, size: pixels.Size) -> Image.Image:
        with Image.open(io.BytesIO(self.png)) as image:
            return image.convert("L").resize(size, Image.Resampling.BILINEAR)


@dataclass(frozen=True, eq=False)
class PhotoLoader:
    """A posed image whose file headers have been validated. Calling it decodes the photograph."""

    posed_image: PosedImage
    camera: Camera
    size_on_disk: pixels.Size
    transpose: pixels.Transpose
    mask_transpose: pixels.Transpose
    mask_meaning: str | None
    alpha_meaning: str | None
    """None if the file has no alpha, or it is not to be used"""
    header: OrientationHeader
    fitted_mask: FittedMask | None = None

    @classmethod
    def from_posed_image(
        cls,
        posed_image: PosedImage,
        downscale: float | None,
        long_side: int,
        mask_meaning: str | None,
        alpha_meaning: str | None,
    ) -> Self:
        with pixels.open_checked_image(posed_image.path) as image:
            header = OrientationHeader.from_image(image)
            if not image.has_transparency_data or (posed_image.mask and alpha_meaning == mask_meaning):
                alpha_meaning = None
        upright = header.is_posed_upright(posed_image)
        size = pixels.transpose_size(header.decoded_size, header.get_transpose(upright))
        factor = downscale or max(1, max(size) / long_side)
        camera = _make_camera(posed_image, size, factor)
        return cls(posed_image, camera, size, None, None, mask_meaning, alpha_meaning, header).with_orientation(upright)

    def limit_image_size(self, max_side: int) -> Self:
        """The loader at the photograph's size on disk, reduced to at most `max_side` pixels."""
        camera = _make_camera(self.posed_image, self.size_on_disk, max(1, max(self.size_on_disk) / max_side))
        return replace(self, camera=replace(camera, display_rotation=self.camera.display_rotation))

    def with_orientation(self, upright: bool) -> Self:
        """The loader for a pose of the displayed pixels if `upright`, else of the stored ones."""
        transpose = self.header.get_transpose(upright)
        camera = replace(self.camera, display_rotation=0 if upright else self.header.display_rotation)
        return replace(
            self,
            camera=camera,
            transpose=transpose,
            mask_transpose=select_mask_transpose(self.posed_image, self.header, transpose),
        )

    def __call__(self) -> Photo:
        layers: dict[str, Image.Image] = {}
        output_size = pixels.transpose_size((self.camera.width, self.camera.height), self.transpose)
        with pixels.decode_srgb(self.posed_image.path, output_size) as decoded:
            if self.alpha_meaning and decoded.alpha is not None:
                layers[self.alpha_meaning] = self._resample_to_view(decoded.alpha, self.transpose, decoded.box)
            colour = decoded.composite_over_black() if self.alpha_meaning == "empty" else decoded.colour
            colour = self._resample_to_view(colour, self.transpose, decoded.box)
        del decoded  # its reservation has ended
        if self.fitted_mask:
            layers[self.fitted_mask.meaning] = self.fitted_mask.decode_image(colour.size)
            if self.fitted_mask.meaning == "empty":
                colour = pixels.composite_over_black(colour, layers["empty"])
        if self.posed_image.mask and self.mask_meaning:
            with pixels.reserve_pixels(math.prod(pixels.read_image_size(self.posed_image.mask))):
                mask = self._resample_to_view(
                    read_mask(self.posed_image.mask, self.mask_meaning), self.mask_transpose, self.posed_image.mask_box
                )
            layers[self.mask_meaning] = mask
            if self.mask_meaning == "empty":
                colour = pixels.composite_over_black(colour, mask)
        return assemble_photo(colour, layers)

    def _resample_to_view(self, image: Image.Image, transpose: pixels.Transpose, box: Box | None) -> Image.Image:
        image = pixels.resize_image(image, (self.camera.width, self.camera.height), transpose, box)
        return pixels.undistort_image(image, self.posed_image.lens, self.camera)
