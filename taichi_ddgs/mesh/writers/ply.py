"""Binary PLY. trimesh writes no doubles, and plyfile writes faces one at a time."""

import json
from pathlib import Path

import numpy as np

from taichi_ddgs.mesh.writers.model import Model

_RESERVED_NAMES = {"x", "y", "z", "red", "green", "blue", "alpha"}


def write_ply(model: Model, path: Path) -> None:
    """Each scalar of `vertex_attributes` becomes a float property."""
    attributes = {
        name: values
        for name, values in model.mesh.vertex_attributes.items()
        if np.shape(values) == (len(model.vertices),)
        and name.isascii()
        and name.isidentifier()
        and name not in _RESERVED_NAMES
    }
    layout = [("position", "<f8" if model.use_float64 else "<f4", 3), ("colour", "u1", 3)]
    vertices = np.empty(len(model.vertices), [*layout, ("attributes", "<f4", (len(attributes),))])
    vertices["position"], vertices["colour"] = model.vertices, model.colours
    for column, values in enumerate(attributes.values()):
        vertices["attributes"][:, column] = values
    faces = np.empty(len(model.mesh.faces), [("count", "u1"), ("corners", "<i4", 3)])
    faces["count"], faces["corners"] = 3, model.mesh.faces
    header = [
        "ply",
        "format binary_little_endian 1.0",
        *(f"comment ddgs {name} {json.dumps(value)}" for name, value in model.notes.items()),
        f"element vertex {len(vertices)}",
        *(f"property {'double' if model.use_float64 else 'float'} {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        *(f"property float {name}" for name in attributes),
        f"element face {len(faces)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    with path.open("wb") as file:
        file.writelines(["\n".join(header).encode(), vertices.view(np.uint8).data, faces.data])
