"""Decoding, reducing and undistorting image files."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.decoding import image_formats
from taichi_ddgs.capture.decoding.colour import convert_to_srgb
from taichi_ddgs.capture.decoding.image_formats import ORIENTATION_TRANSPOSES
from taichi_ddgs.capture.lenses import Lens
from taichi_ddgs.capture.limits import MAX_PIXELS
from taichi_ddgs.capture.posed import Box
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.parsing import wrap_parse_errors

Size = tuple[int, int]
Transpose = Image.Transpose | None

# Pillow warns above 89 megapixels and raises above twice its limit; `open_checked_image` enforces MAX_PIXELS instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

_AXIS_SWAPS = [ORIENTATION_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)]
_MAX_CONCURRENT_PIXELS = 200_000_000
"""Decoded pixels held by all threads together, at about 10 bytes each. Lower values serialise large photographs."""
_reserved_pixel_counts: list[int] = []
_reservation_changed = threading.Condition()


@dataclass(frozen=True)
class DecodedImage:
    colour: Image.Image
    """8-bit sRGB, not premultiplied"""
    alpha: Image.Image | None
    """None if the image is opaque"""
    box: Box | None
    """The region that the photograph covers, if decoding at a reduced size rounded the size up"""

    def composite_over_black(self) -> Image.Image:
        return self.colour if self.alpha is None else composite_over_black(self.colour, self.alpha)


@contextmanager
def open_checked_image(path: Path) -> Iterator[Image.Image]:
    """Reads only the header. Parse errors in the block become a DdgsError that names `path`."""
    size_message = f"{path} is larger than the limit of {MAX_PIXELS // 10**6} megapixels; reduce it first"
    with wrap_parse_errors(path, SyntaxError, RuntimeError):
        try:
            with image_formats.open_image(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise DdgsError(size_message)
                yield image
        except Image.DecompressionBombError as error:
            raise DdgsError(size_message) from error
        except UnidentifiedImageError as error:
            raise ValueError("it is damaged or not an image; replace or remove it") from error


@contextmanager
def reserve_pixels(pixel_count: int) -> Iterator[None]:
    """Blocks until `pixel_count` fits in `_MAX_CONCURRENT_PIXELS`, or no other thread holds a reservation."""
    with _reservation_changed:
        _reservation_changed.wait_for(
            lambda: not _reserved_pixel_counts or sum(_reserved_pixel_counts) + pixel_count <= _MAX_CONCURRENT_PIXELS
        )
        _reserved_pixel_counts.append(pixel_count)
    try:
        yield
    finally:
        with _reservation_changed:
            _reserved_pixel_counts.remove(pixel_count)
            _reservation_changed.notify_all()


@contextmanager
def decode_srgb(path: Path, output_size: Size | None = None) -> Iterator[DecodedImage]:
    """Decodes `path` to sRGB, at full size or at no less than twice `output_size`. The result is valid in the block."""
    with open_checked_image(path) as image:
        colour_space = image_formats.read_colour_space(image)
        box = request_reduced_decoding(image, output_size) if output_size else None
        with reserve_pixels(image.width * image.height):
            if colour_space and (samples := image_formats.read_16_bit_samples(image)) is not None:
                colour, alpha = _split_alpha(image_formats.make_srgb_image(samples, colour_space))
            elif colour_space is None:
                colour, alpha = _split_alpha(convert_to_8_bit(image))
            else:
                colour, alpha = (image, None) if image.mode == "CMYK" else _split_alpha(convert_to_8_bit(image))
                # Colour conversion copies the image twice, so discard the resolution that is not needed first.
                factor = colour.width // (2 * output_size[0]) if output_size and alpha is None else 1
                if factor > 1:
                    right, bottom = box[2:] if box else colour.size
                    colour, box = colour.reduce(factor), (0, 0, right / factor, bottom / factor)
                colour = Image.fromarray(convert_to_srgb(np.asarray(colour), colour_space))
            yield DecodedImage(colour, alpha, box)


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    if image.mode != "RGBA":
        return image, None
    alpha = image.getchannel("A")
    return image.convert("RGB"), None if alpha.getextrema() == (255, 255) else alpha


def read_image_size(path: Path) -> Size:
    with open_checked_image(path) as image:
        return image.size


def infer_calibration_size(path: Path, cx: float, cy: float) -> Size:
    """The photograph's size, for formats whose intrinsics do not state the size that they were measured at."""
    with open_checked_image(path) as image:
        # A photograph may have been posed before or after its orientation tag was applied.
        sizes = [image.size, image.size[::-1]] if image_formats.read_orientation(image) >= 5 else [image.size]
    width, height = min(sizes, key=lambda size: abs(size[0] * cy - size[1] * cx))
    if cx > 0.85 * width and cy > 0.85 * height:
        raise DdgsError(
            f"{path} is {width}x{height} but its principal point is ({cx:.0f}, {cy:.0f}): the photographs were "
            "reduced and the cameras were not. Use the original photographs, with --downscale"
        )
    return width, height


def invert_transpose(transpose: Transpose) -> Transpose:
    """Every transpose but the two quarter rotations is its own inverse."""
    if transpose == Image.Transpose.ROTATE_90:
        return Image.Transpose.ROTATE_270
    return Image.Transpose.ROTATE_90 if transpose == Image.Transpose.ROTATE_270 else transpose


def transpose_size(size: Size, transpose: Transpose) -> Size:
    return size[::-1] if transpose in _AXIS_SWAPS else size


def has_same_aspect_ratio(size: Size, other: Size) -> bool:
    """Whether one size is the other scaled, within one pixel of the smaller on each axis."""
    (width, height), (large_width, large_height) = sorted([size, other])
    return abs(width * large_height - height * large_width) <= large_width + large_height


def convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Converts any mode to RGB, or to RGBA if `image` has transparency."""
    if image.mode.startswith(("I", "F")):
        levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        return image.convert("RGBA")
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def composite_over_black(colour: Image.Image, coverage: Image.Image) -> Image.Image:
    return Image.composite(colour, Image.new("RGB", colour.size), coverage)


def request_reduced_decoding(image: Image.Image, size: Size) -> Box | None:
    """Lets a JPEG decode at no less than twice `size`, and returns the region that the image covers."""
    # pillow-heif's `draft` would substitute an embedded thumbnail, which is compressed more heavily.
    draft = None if image.format == "HEIF" else image.draft(None, (2 * size[0], 2 * size[1]))
    return draft[1] if draft else None


def resize_image(image: Image.Image, size: Size, transpose: Transpose, box: Box | None) -> Image.Image:
    """Resamples `box` of `image` with anti-aliasing, so that it has `size` after `transpose`."""
    image = image.resize(transpose_size(size, transpose), Image.Resampling.BICUBIC, box)
    return image if transpose is None else image.transpose(transpose)


def undistort_image(image: Image.Image, lens: Lens, pinhole: Camera) -> Image.Image:
    """Resamples `image`, which was taken through `lens` and has `pinhole`'s size, to `pinhole`'s projection."""
    if lens.is_pinhole:
        return image
    # Bilinear interpolation blurs less in a copy that is upsampled by 2.
    source = image.resize((2 * image.width, 2 * image.height), Image.Resampling.BICUBIC)
    step = max(2, max(image.size) // 80)
    columns, rows = ([*range(0, length, step), length] for length in image.size)
    grid = (lens.compute_source_positions(pinhole, np.array(columns), np.array(rows)) * source.size).clip(
        0, source.size
    )
    quads = np.concatenate([grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]], axis=-1).tolist()
    mesh = [
        ((columns[x], rows[y], columns[x + 1], rows[y + 1]), quad)
        for y, row in enumerate(quads)
        for x, quad in enumerate(row)
    ]
    return source.transform(image.size, Image.Transform.MESH, mesh, Image.Resampling.BILINEAR)
