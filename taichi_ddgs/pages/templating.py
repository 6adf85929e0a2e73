"""Rendering of the Jinja templates in `templates/`, which escape every value, and embedding of binary data."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from taichi_ddgs.host.atomic import replace_file_atomically

_JPEG_QUALITY = 85
"""Higher shows finer differences between a render and its photograph, and makes pages larger."""

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(template_name: str, path: Path, **values: Any) -> None:
    """Writes atomically. The undecodable bytes of a file name, which Python holds as surrogates, become "?"."""
    with replace_file_atomically(path) as partial_path:
        _ENVIRONMENT.get_template(template_name).stream(values).dump(str(partial_path), "utf-8", "replace")


def encode_data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def encode_image_url(pixels: np.ndarray, max_side: int | None = None) -> str:
    """A JPEG data URL of (height, width, 3) uint8 `pixels`, reduced to at most `max_side` pixels on each side."""
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    if max_side is not None:
        image.thumbnail((max_side, max_side))
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return encode_data_url(buffer.getvalue(), "image/jpeg")
