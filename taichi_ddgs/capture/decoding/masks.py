"""Reading mask files."""

from pathlib import Path

import numpy as np
from PIL import Image

from taichi_ddgs.capture.decoding.orientation import OrientationHeader
from taichi_ddgs.capture.decoding.pixels import (
    Size,
    Transpose,
    convert_to_8_bit,
    invert_transpose,
    open_checked_image,
    read_image_size,
    transpose_size,
)
from taichi_ddgs.capture.posed import PosedImage
from taichi_ddgs.errors import DdgsError

MASK_MEANINGS = {
    "subject": "the subject, to which the mesh is trimmed",
    "ignore": "zero pixels are ignored",
    "empty": "empty space",
}

_MAX_ASPECT_ERROR = 0.05
"""Relative. A larger one accepts masks with more coarsely rounded sizes, and also cropped ones."""


def list_fitting_transposes(size: Size, header: OrientationHeader, photo_transpose: Transpose) -> list[Transpose]:
    """The transposes that give a mask or depth map of `size` its photograph's aspect ratio, most likely first."""
    photo_width, photo_height = transpose_size(header.decoded_size, photo_transpose)

    def fits_photo(transpose: Transpose) -> bool:
        width, height = transpose_size(size, transpose)
        return abs(width * photo_height / (height * photo_width) - 1) < _MAX_ASPECT_ERROR

    # The file has the orientation of the view, of the stored photograph, or of the displayed one.
    return list(filter(fits_photo, (None, photo_transpose, invert_transpose(header.get_transpose(upright=True)))))


def select_mask_transpose(posed_image: PosedImage, header: OrientationHeader, photo_transpose: Transpose) -> Transpose:
    """The transpose that aligns the mask with its photograph. `photo_transpose` is applied to the latter."""
    if posed_image.mask is None or posed_image.mask_box:
        return None
    size, photo_size = read_image_size(posed_image.mask), transpose_size(header.decoded_size, photo_transpose)
    if transposes := list_fitting_transposes(size, header, photo_transpose):
        return transposes[0]
    raise DdgsError(
        f"the mask {posed_image.mask} is {size[0]}x{size[1]}, a different aspect ratio from {posed_image.path.name}, "
        f"which is {photo_size[0]}x{photo_size[1]}"
    )


def read_mask(path: Path, meaning: str) -> Image.Image:
    """A grey image that is 255 inside the mask, whether the file marks that with white, 1, a colour or alpha."""
    with open_checked_image(path) as image:
        is_lossy = image.format == "JPEG"
        if image.mode == "1":
            return image.convert("L")
        if image.mode.startswith(("I", "F")) or (image.mode == "L" and not image.has_transparency_data):
            levels = np.asarray(image)
        else:
            *colours, last_channel = map(np.asarray, convert_to_8_bit(image).split())
            if len(colours) == 3:
                levels = last_channel if last_channel.min() < last_channel.max() else np.maximum.reduce(colours)
            else:
                levels = np.maximum.reduce([*colours, last_channel])
    peak = float(levels.max())
    if meaning == "ignore" or not peak > 0:
        return Image.fromarray(levels > (peak / 2 if is_lossy else 0)).convert("L")
    return Image.fromarray((levels * np.float32(255 / peak)).round().astype(np.uint8))
