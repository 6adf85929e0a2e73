"""The input of every mesh writer."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import trimesh
from PIL import Image

from taichi_ddgs.mesh.extract import Surface

JPEG_QUALITY = 90
"""Lower makes smaller files, with visible blocks in the normal map first."""


@dataclass(frozen=True)
class Model:
    mesh: trimesh.Trimesh
    """Supplies everything but the positions and normals."""
    vertices: np.ndarray
    """In the file's frame and units."""
    rotation: np.ndarray
    """From the frame of `mesh` to the file's."""
    use_float64: bool
    notes: dict[str, Any]
    """JSON values to record in the file."""
    image_format: str
    """`jpeg` or `png`."""

    @property
    def is_textured(self) -> bool:
        return has_texture(self.mesh)

    @property
    def colours(self) -> np.ndarray:
        return Surface.from_trimesh(self.mesh).colours

    @property
    def normals(self) -> np.ndarray:
        """Of unit length even where face normals cancel, as glTF requires."""
        normals = self.mesh.vertex_normals @ self.rotation.T
        normals[np.linalg.norm(normals, axis=1) < 0.5] = (0, 1, 0)
        return normals

    def encode_images(self) -> dict[str, bytes]:
        """The `colour` texture, and the `normal` map if there is one."""
        material = self.mesh.visual.material
        images = {"colour": _get_colour_texture(self.mesh), "normal": getattr(material, "normalTexture", None)}
        return {name: self._encode_image(image) for name, image in images.items() if image is not None}

    def _encode_image(self, image: Image.Image) -> bytes:
        file = io.BytesIO()
        if self.image_format == "jpeg":
            # Chroma subsampling would halve a normal map's resolution, and mix the colours of adjacent charts.
            image.convert("RGB").save(file, "jpeg", quality=JPEG_QUALITY, subsampling=0, optimize=True)
        else:
            image.save(file, "png")
        return file.getvalue()


def has_texture(mesh: trimesh.Trimesh) -> bool:
    return mesh.visual.kind == "texture" and mesh.visual.uv is not None and _get_colour_texture(mesh) is not None


def _get_colour_texture(mesh: trimesh.Trimesh) -> Image.Image | None:
    material = mesh.visual.material
    return getattr(material, "baseColorTexture", None) or getattr(material, "image", None)
