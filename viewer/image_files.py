"""Writes tagged image files, and names the files that the viewer saves."""

import os
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.atomic import replace_file_atomically

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def save_image(image: np.ndarray, path: Path, description: str = "screenshot") -> None:
    """A PNG file gets `description` in a text chunk, by which `has_description` recognises it."""
    metadata = PngInfo()
    metadata.add_text("Software", f"taichi-ddgs {description}")
    with replace_file_atomically(path) as partial_path:
        try:
            Image.fromarray(image).save(partial_path, quality=95, compress_level=3, pnginfo=metadata)
        except ValueError as error:
            raise DdgsError(f"cannot write {path}: {error}") from error


def has_description(path: Path, description: str) -> bool:
    """Whether `path` is a PNG file that `save_image` wrote with this `description`."""
    try:
        with PngImageFile(path) as image:
            return image.info.get("Software") == f"taichi-ddgs {description}"
    except (OSError, SyntaxError, ValueError):
        return False


def find_unused_path(scene_name: str, purpose: str, suffix: str) -> Path:
    """The first numbered path in the working directory, such as `garden-crop-1.ply`, that does not exist."""
    stem = scene_name.lstrip(".").partition(".")[0]
    candidates = (Path(f"{stem}-{purpose}-{number}{suffix}") for number in count(1))
    return next(path for path in candidates if not os.path.lexists(path))
