"""Format-specific decoders, and readers of each format's colour space and orientation metadata."""

import os
import struct
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

from taichi_ddgs.capture.decoding import colour
from taichi_ddgs.capture.decoding.colour import ColourSpace

pillow_heif.register_heif_opener()
# Pillow warns about each malformed EXIF tag that it skips, without naming the file.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")

ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""For each EXIF orientation, the transpose from the stored pixels to the displayed ones"""
AUTO_ORIENTED_FORMATS = ("TIFF", "HEIF")
"""Their decoders apply the orientation"""

_PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM", "AVIF", "HEIF")
_EXR_MAGIC = b"\x76\x2f\x31\x01"
_ADOBE_RGB_CHROMATICITIES = (0.64, 0.33, 0.21, 0.71, 0.15, 0.06, 0.3127, 0.3290)
_ADOBE_RGB_GAMMA = 563 / 256
_PNG_ORIENTATION_KEYWORDS = (b"Raw profile type exif", b"XML:com.adobe.xmp")


class _DeepImageFile(ImageFile.ImageFile):
    """A file that Pillow cannot decode at full precision, presented to it as 8-bit sRGB."""

    def decode_pixels(self) -> Image.Image:
        raise NotImplementedError

    def load(self) -> Any:
        if self._im is None:
            self.im = self.decode_pixels().im
        return Image.Image.load(self)


class _DeepTiffFile(_DeepImageFile):
    format = "TIFF"

    def _open(self) -> None:
        import tifffile

        with tifffile.TiffFile(_get_path(self)) as tiff:
            page = tiff.pages.first
            self._colour_channel_count = 3 if page.photometric == tifffile.PHOTOMETRIC.RGB else 1
            has_alpha = page.samplesperpixel > self._colour_channel_count
            self._is_premultiplied = page.extrasamples[:1] == (tifffile.EXTRASAMPLE.ASSOCALPHA,)
            self._profile = page.iccprofile
            self._tags = Image.Exif()
            self._tags.bigtiff, self._tags.endian = tiff.is_bigtiff, tiff.byteorder
            assert self.fp is not None
            self._tags.load_from_fp(self.fp, page.offset)
            self._mode, self._size = "RGBA" if has_alpha else "RGB", (page.imagewidth, page.imagelength)
        if read_orientation(self) >= 5:
            self._size = self._size[::-1]

    def getexif(self) -> Image.Exif:
        return self._tags

    def decode_pixels(self) -> Image.Image:
        import tifffile

        with tifffile.TiffFile(_get_path(self)) as tiff:
            page = tiff.pages.first
            # The axes are planar sample, depth, row, column and interleaved sample.
            samples = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1)
            samples = samples.reshape(*samples.shape[:2], -1)[..., : self._colour_channel_count + 1]
            if samples.dtype.kind == "u" and page.bitspersample < 8 * samples.itemsize:
                samples = samples / np.float32(2**page.bitspersample - 1)
        if samples.dtype.kind == "f" and not self._profile and (median := np.median(samples[::8, ::8])) > 2:
            raise ValueError(f"its float samples have a median of {median:g}, but white is 1; rescale them to 0..1")
        colour_space = colour.make_icc_colour_space(self._profile) if self._profile else None
        image = make_srgb_image(samples, colour_space, premultiplied=self._is_premultiplied)
        transpose = ORIENTATION_TRANSPOSES.get(read_orientation(self))
        return image if transpose is None else image.transpose(transpose)


class _ExrFile(_DeepImageFile):
    format = "EXR"

    def _open(self) -> None:
        header = self._read_first_part(header_only=True).header
        names = [channel.name for channel in header["channels"]]
        # Blender's multilayer files keep the render in `ViewLayer.Combined.R` and so on.
        prefixes = ["", *(name[:-1] for name in names if name.endswith(".Combined.R"))]
        layouts = [[prefix + letter for letter in letters] for prefix in prefixes for letters in ("RGBA", "RGB")]
        layout = next((layout for layout in [*layouts, ["Y", "A"], ["Y"]] if set(layout) <= set(names)), None)
        if layout is None:
            raise ValueError(f"the EXR file has no R, G and B channels, only {', '.join(names)}")
        self._channel_names = layout
        self._chromaticities = tuple(header.get("chromaticities", colour.SRGB_CHROMATICITIES))
        (left, top), (right, bottom) = (map(int, corner) for corner in header["displayWindow"])
        data_left, data_top = map(int, header["dataWindow"][0])
        self._mode, self._size = "RGB" if len(layout) % 2 else "RGBA", (right - left + 1, bottom - top + 1)
        self._data_offset = data_left - left, data_top - top

    def decode_pixels(self) -> Image.Image:
        channels = self._read_first_part(header_only=False).channels
        samples = np.stack([channels[name].pixels for name in self._channel_names], axis=-1)
        image = Image.new(self.mode, self.size)
        colour_space = colour.make_rgb_colour_space(self._chromaticities, 1.0)
        image.paste(make_srgb_image(samples, colour_space, premultiplied=True), self._data_offset)
        return image

    def _read_first_part(self, *, header_only: bool) -> Any:
        import OpenEXR

        assert self.fp is not None
        self.fp.seek(0)
        try:
            # OpenEXR leaves out a part whose pixels it cannot read.
            return OpenEXR.File(self.fp, separate_channels=True, header_only=header_only).parts[0]
        except (RuntimeError, IndexError) as error:
            raise ValueError("the EXR file is damaged; replace or remove it") from error


def open_image(path: Path) -> Image.Image:
    """Reads only the header."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == _EXR_MAGIC:
        return _ExrFile(path)
    if magic in TiffImagePlugin.PREFIXES and _is_deep_tiff(path):
        return _DeepTiffFile(path)
    return Image.open(path, formats=_PILLOW_FORMATS)


def _is_deep_tiff(path: Path) -> bool:
    """Pillow reads more than 8 bits only from single-channel files, as integers or float32, ignoring their profile."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        if page.photometric not in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.MINISBLACK):
            return False
        is_plain_grey = page.samplesperpixel == 1 and not page.iccprofile and page.dtype not in (np.float16, np.float64)
        return bool(np.max(page.bitspersample) > 8) and not is_plain_grey


def make_srgb_image(samples: np.ndarray, colour_space: ColourSpace, *, premultiplied: bool = False) -> Image.Image:
    """An RGB or RGBA image from `samples` whose channels are grey or RGB, optionally followed by alpha."""
    samples = np.atleast_3d(samples)
    colours, alpha = (samples, None) if samples.shape[2] % 2 else (samples[..., :-1], samples[..., -1])
    if alpha is not None and premultiplied:
        coverage = colour.normalise_samples(alpha)[..., None]
        colours = colour.normalise_samples(colours) / np.where(coverage > 0, coverage, 1)
    image = Image.fromarray(colour.convert_to_srgb(np.broadcast_to(colours, (*samples.shape[:2], 3)), colour_space))
    if alpha is not None:
        image.putalpha(Image.fromarray(colour.quantise_samples(alpha, np.uint8)))
    return image


def read_16_bit_samples(image: Image.Image) -> np.ndarray | None:
    """The samples of a PNG or HEIF file that has more than the 8 bits that Pillow keeps; else None."""
    if image.format == "HEIF" and image.info["bit_depth"] > 8:
        return np.asarray(pillow_heif.open_heif(_get_path(image), convert_hdr_to_8bit=False))
    if image.format == "PNG" and _read_png_metadata(image)[b"IHDR"][8] == 16:
        import imagecodecs

        return imagecodecs.png_decode(_get_path(image).read_bytes())
    return None


def read_exif(image: Image.Image) -> Image.Exif:
    """Includes an XMP orientation. Call it before the pixels are loaded, which deletes a TIFF's orientation."""
    try:
        if image.format == "PNG" and b"eXIf" not in _read_png_metadata(image):
            return Image.Image.getexif(image)  # the PNG override decodes the pixels to reach trailing chunks
        return image.getexif()
    except (SyntaxError, struct.error):  # viewers show a photograph whose EXIF block is malformed
        return Image.Exif()


def read_orientation(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8."""
    if image.format == "HEIF":
        orientation = image.info["original_orientation"]
    else:
        orientation = read_exif(image).get(ExifTags.Base.Orientation)
    return orientation if orientation in ORIENTATION_TRANSPOSES else 1


def read_colour_space(image: Image.Image) -> ColourSpace:
    """The colour space of the decoded pixels, from the declaration that the format's specification ranks highest."""
    if image.format == "PNG" and len(cicp := _read_png_metadata(image).get(b"cICP", b"")) == 4:
        return colour.make_cicp_colour_space(cicp[0], cicp[1])
    if isinstance(profile := image.info.get("icc_profile"), bytes) and profile:
        return colour.make_icc_colour_space(profile, cmyk=image.mode == "CMYK")
    if nclx := image.info.get("nclx_profile"):
        return colour.make_cicp_colour_space(nclx["color_primaries"], nclx["transfer_characteristics"])
    if image.format == "AVIF":
        import imagecodecs

        info = imagecodecs.avif_info(_get_path(image).read_bytes())
        return colour.make_cicp_colour_space(info["primaries"], info["transfer"])
    if image.format == "PNG" and "srgb" not in image.info and image.info.get("gamma"):
        white_and_primaries = image.info.get("chromaticity", ())
        chromaticities = white_and_primaries[2:] + white_and_primaries[:2]
        gamma = 1 / image.info["gamma"]
        # Encoders write a gamma of 2.2 to mean sRGB.
        return colour.make_rgb_colour_space(
            chromaticities if any(chromaticities) else colour.SRGB_CHROMATICITIES,
            None if abs(gamma - 2.2) < 0.05 else gamma,
        )
    if image.format in ("JPEG", "MPO") and image.mode == "RGB" and _is_dcf_adobe_rgb(read_exif(image)):
        return colour.make_rgb_colour_space(_ADOBE_RGB_CHROMATICITIES, _ADOBE_RGB_GAMMA)
    return None


def _is_dcf_adobe_rgb(exif: Image.Exif) -> bool:
    """Cameras set to Adobe RGB embed no profile: they write an uncalibrated ColorSpace and the DCF index R03."""
    tags = exif.get_ifd(ExifTags.IFD.Exif)
    if tags.get(ExifTags.Base.ColorSpace) != 0xFFFF or ExifTags.IFD.Interop not in tags:
        return False
    return exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"


def _get_path(image: Image.Image) -> Path:
    assert isinstance(image, ImageFile.ImageFile)
    return Path(os.fsdecode(image.filename))


def _read_png_metadata(image: Image.Image) -> dict[bytes, bytes]:
    """The first bytes of each type of chunk. Text chunks that hold EXIF or XMP are listed as eXIf."""
    chunks: dict[bytes, bytes] = {}
    with _get_path(image).open("rb") as file:
        position = file.seek(8)
        while b"IEND" not in chunks and len(header := file.read(8)) == 8:
            length, chunk_type = struct.unpack(">I4s", header)
            if not chunk_type.isalpha():
                break
            prefix = file.read(min(length, 32))
            chunks.setdefault(b"eXIf" if prefix.startswith(_PNG_ORIENTATION_KEYWORDS) else chunk_type, prefix)
            position = file.seek(position + length + 12)
    return chunks
