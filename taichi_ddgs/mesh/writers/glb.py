"""Binary glTF, through trimesh."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from PIL import Image

from taichi_ddgs.formats.srgb import decode_srgb
from taichi_ddgs.mesh.normal_map import compute_tangents
from taichi_ddgs.mesh.writers.model import Model

_VERTEX_BUFFER, _INDEX_BUFFER = 34962, 34963
_STANDARD_NAMES = {"_COLOR": "COLOR_0", "_TANGENT": "TANGENT"}
"""trimesh exports these only as custom attributes. Its own COLOR_0 has 8 bits, in which linear light bands."""


def write_glb(model: Model, path: Path) -> None:
    mesh, normals = trimesh.Trimesh(model.vertices, model.mesh.faces, process=False), model.normals
    if model.mesh.visual.kind == "texture":
        uv, material = model.mesh.visual.uv, model.mesh.visual.material
        if model.is_textured and model.image_format == "jpeg":
            material = material.to_pbr() if hasattr(material, "to_pbr") else material.copy()
            images = {name: _wrap_jpeg(data) for name, data in model.encode_images().items()}
            material.baseColorTexture, material.normalTexture = images["colour"], images.get("normal")
        mesh.visual = trimesh.visual.TextureVisuals(uv, material)
        if getattr(material, "normalTexture", None) is not None:
            tangents = compute_tangents(model.vertices, model.mesh.faces, normals, uv)
            mesh.vertex_attributes["_TANGENT"] = tangents.astype(np.float32)
    else:
        mesh.vertex_attributes["_COLOR"] = decode_srgb(model.colours / 255).astype(np.float32)
    mesh.vertex_normals = normals

    def postprocess_tree(tree: dict[str, Any]) -> None:
        if model.notes:
            tree["asset"]["extras"] = model.notes
        primitive = tree["meshes"][0]["primitives"][0]
        primitive["attributes"] = {
            _STANDARD_NAMES.get(name, name): accessor for name, accessor in primitive["attributes"].items()
        }
        for accessor in (*primitive["attributes"].values(), primitive["indices"]):
            view = tree["bufferViews"][tree["accessors"][accessor]["bufferView"]]
            view["target"] = _INDEX_BUFFER if accessor == primitive["indices"] else _VERTEX_BUFFER
        if "materials" not in tree:  # glTF's default material is fully metallic
            tree["materials"] = [{"pbrMetallicRoughness": {"metallicFactor": 0.0}, "doubleSided": True}]
            primitive["material"] = 0

    path.write_bytes(trimesh.exchange.gltf.export_glb(mesh, include_normals=True, tree_postprocessor=postprocess_tree))


def _wrap_jpeg(data: bytes) -> Image.Image:
    """An image that saves as exactly `data`. trimesh would encode a JPEG again, at Pillow's default quality."""
    image: Any = Image.open(io.BytesIO(data))
    image.save = lambda file, *_arguments, **_options: file.write(data)
    return image
