"""Draws text and rounded rectangles with Pillow. Coordinates are in points: a point is `pixel_ratio` pixels."""

from functools import lru_cache

from PIL import Image, ImageDraw, ImageFont

from taichi_ddgs.render.palette import Rgb

BACKDROP_COLOUR: Rgb = (15, 17, 21)
PANEL_COLOUR: Rgb = (25, 28, 34)
CONTROL_COLOUR: Rgb = (44, 49, 59)
SELECTED_COLOUR: Rgb = (222, 227, 236)
TEXT_COLOUR: Rgb = (232, 235, 241)
SECONDARY_COLOUR: Rgb = (148, 156, 170)


class OverlayCanvas:
    def __init__(self, image: Image.Image, pixel_ratio: int) -> None:
        self.image, self.pixel_ratio = image, pixel_ratio

    def draw_box(self, x: float, y: float, width: float, height: float, colour: Rgb, radius: int = 5) -> None:
        left, top, right, bottom = (round(self.pixel_ratio * edge) for edge in (x, y, x + width, y + height))
        if right > left and bottom > top:
            mask = _render_rounded_mask(right - left, bottom - top, self.pixel_ratio * radius) if radius else None
            self.image.paste((*colour, 255), (left, top, right, bottom), mask)

    def draw_text(
        self, x: float, y: float, text: str, colour: Rgb = TEXT_COLOUR, font_size: int = 13, align: float = 0.0
    ) -> None:
        """`y` is the line's vertical centre. `align` anchors the text at `x`: 0 left, 0.5 centre, 1 right."""
        mask = _render_text_mask(text, self.pixel_ratio * font_size)
        corner = round(self.pixel_ratio * x - align * mask.width), round(self.pixel_ratio * y - mask.height / 2)
        self.image.paste((*colour, 255), corner, mask)

    def measure_text(self, text: str, font_size: int = 13) -> float:
        return _render_text_mask(text, self.pixel_ratio * font_size).width / self.pixel_ratio

    def truncate_text(self, text: str, width: float, font_size: int = 13) -> str:
        """Replaces the middle of `text` with an ellipsis if it is wider than `width`."""
        kept_length, result = len(text) // 2, text
        while kept_length > 1 and self.measure_text(result, font_size) > width:
            kept_length = kept_length * 9 // 10
            result = f"{text[:kept_length]}...{text[-kept_length:]}"
        return result


@lru_cache
def _load_font(font_size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(font_size)


@lru_cache(512)
def _render_text_mask(text: str, font_size: int) -> Image.Image:
    """Supersampled three times, because hinting spaces small glyphs unevenly."""
    text, font = " ".join(text.splitlines()), _load_font(3 * font_size)
    mask = Image.new("L", (round(font.getlength(text)) + 3, 3 * round(1.5 * font_size)))
    ImageDraw.Draw(mask).text((0, mask.height / 2), text, 255, font, "lm")
    return mask.reduce(3)


@lru_cache(128)
def _render_rounded_mask(width: int, height: int, radius: int) -> Image.Image:
    mask = Image.new("L", (4 * width, 4 * height))
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, 4 * width - 1, 4 * height - 1), 4 * radius, 255)
    return mask.reduce(4)
