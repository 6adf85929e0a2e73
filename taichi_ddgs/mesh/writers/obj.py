"""Wavefront OBJ. trimesh writes a fixed number of decimals, which suits only some units."""

import hashlib
import json
import os
import re
from pathlib import Path

import numpy as np

from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.mesh.writers.model import Model


def get_material_paths(path: Path, image_format: str) -> tuple[Path, Path]:
    """The material file and the texture of the OBJ at `path`.

    `mtllib` separates names by spaces and declares no encoding, so other characters than ASCII letters, digits and
    `._-` are replaced, and a hash keeps such names distinct.
    """
    name = re.sub(r"[^A-Za-z0-9._-]|^-", "_", path.name)
    if name != path.name:
        name += "." + hashlib.sha256(os.fsencode(path.name)).hexdigest()[:6]
    return path.with_name(f"{name}.mtl"), path.with_name(f"{name}.{'jpg' if image_format == 'jpeg' else 'png'}")


def write_obj(model: Model, path: Path, final_path: Path) -> None:
    """A textured mesh also gets the files of `get_material_paths(final_path)`."""
    position_format = "v" + f" %.{17 if model.use_float64 else 9}g" * 3
    with path.open("w", encoding="ascii") as file:
        file.writelines(f"# ddgs {name} {json.dumps(value)}\n" for name, value in model.notes.items())
        if not model.is_textured:
            np.savetxt(file, np.c_[model.vertices, model.colours / 255], position_format + " %.4f" * 3)
            np.savetxt(file, model.mesh.faces + 1, "f %d %d %d")
            return
        material_path, texture_path = get_material_paths(final_path, model.image_format)
        file.write(f"mtllib {material_path.name}\n")
        # Positions are indexed apart from texture coordinates, so the surface stays connected across chart seams.
        positions, position_indices = np.unique(model.vertices, axis=0, return_inverse=True)
        np.savetxt(file, positions, position_format)
        np.savetxt(file, model.mesh.visual.uv, "vt %.6f %.6f")
        np.savetxt(file, model.normals, "vn %.4f %.4f %.4f")
        file.write("usemtl surface\n")
        faces = model.mesh.faces
        corners = np.stack([position_indices.ravel()[faces], faces, faces], axis=2)
        np.savetxt(file, corners.reshape(-1, 9) + 1, "f" + " %d/%d/%d" * 3)
    material = f"newmtl surface\nKd 1 1 1\nKs 0 0 0\nillum 1\nmap_Kd {texture_path.name}\n"
    for output_path, data in ((texture_path, model.encode_images()["colour"]), (material_path, material.encode())):
        with replace_file_atomically(output_path) as partial_path:
            partial_path.write_bytes(data)
