"""Whether a photograph was posed before or after its orientation tag was applied."""

from dataclasses import dataclass
from typing import Self

from PIL import Image

from taichi_ddgs.capture.decoding import pixels
from taichi_ddgs.capture.decoding.image_formats import AUTO_ORIENTED_FORMATS, ORIENTATION_TRANSPOSES, read_orientation
from taichi_ddgs.capture.posed import PosedImage
from taichi_ddgs.errors import DdgsError

_DISPLAY_ROTATIONS = {1: 0, 2: 0, 3: 180, 4: 180, 5: 90, 6: 90, 7: 270, 8: 270}


@dataclass(frozen=True)
class OrientationHeader:
    decoded_size: pixels.Size
    orientation: int
    """EXIF's numbering, 1 to 8"""
    is_decoded_upright: bool

    @classmethod
    def from_image(cls, image: Image.Image) -> Self:
        return cls(image.size, read_orientation(image), image.format in AUTO_ORIENTED_FORMATS)

    @property
    def display_rotation(self) -> int:
        """The clockwise rotation in degrees that brings the scene's top to the top of the stored pixels."""
        return _DISPLAY_ROTATIONS[self.orientation]

    def get_transpose(self, upright: bool) -> pixels.Transpose:
        """The transpose from the decoded pixels to the displayed ones if `upright`, else to the stored ones."""
        if upright == self.is_decoded_upright:
            return None
        transpose = ORIENTATION_TRANSPOSES.get(self.orientation)
        return transpose if upright else pixels.invert_transpose(transpose)

    def fits_lens(self, posed_image: PosedImage, upright: bool) -> bool:
        size = pixels.transpose_size(self.decoded_size, self.get_transpose(upright))
        return pixels.has_same_aspect_ratio(size, (posed_image.lens.width, posed_image.lens.height))

    def is_posed_upright(self, posed_image: PosedImage) -> bool:
        """Decided by the aspect ratio, else by `posed_image.upright`, else by the decoder's pixel order."""
        preferred = posed_image.upright or self.is_decoded_upright
        for upright in (preferred, not preferred):
            if self.fits_lens(posed_image, upright):
                return upright
        (width, height), lens = self.decoded_size, posed_image.lens
        raise DdgsError(
            f"{posed_image.path} is {width}x{height} but its camera is {lens.width}x{lens.height}: "
            "it was cropped or rotated after it was posed"
        )
