"""Writing meshes: the frame, the units and the recorded position that each format gets."""

from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.mesh_frame import TRANSFORM_KEY
from taichi_ddgs.geometry.similarity import Similarity
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.mesh.repair import choose_float32_offset
from taichi_ddgs.mesh.writers import glb, obj, ply, printing
from taichi_ddgs.mesh.writers.model import Model

FORMATS = ("ply", "obj", "stl", "glb", "usdz", "3mf")
_UP_AXES = {"glb": (0.0, 1.0, 0.0), "usdz": (0.0, 1.0, 0.0), "3mf": (0.0, 0.0, 1.0)}
"""Of the formats that specify one."""


def save_mesh(
    mesh: trimesh.Trimesh, path: Path | str, up: ArrayLike | None = None, *, jpeg: bool = False, location: bool = False
) -> None:
    """Writes `mesh` atomically, in the format that the suffix names.

    GLB, USDZ and 3MF are rotated so that `up` is their up axis; a levelled mesh has its own, in `metadata["up"]`.
    STL and 3MF are in millimetres if `metadata["is_metric"]`. GLB, USDZ and OBJ store a texture: as PNG, or with `jpeg`
    as JPEG. `location` records where on Earth the mesh is, if that is known, in files that would otherwise omit it.
    """
    path = Path(path)
    file_type = get_file_type(path)
    if not len(mesh.faces):
        raise DdgsError(f"cannot write {path}: the mesh is empty")
    model = _build_model(mesh, file_type, mesh.metadata.get("up", up), jpeg, location)
    with replace_file_atomically(path) as partial_path:
        if file_type == "obj":
            obj.write_obj(model, partial_path, path)
        elif file_type == "usdz":
            from taichi_ddgs.mesh.writers.usdz import write_usdz  # USD's libraries are slow to load

            write_usdz(model, partial_path)
        else:
            writers = {"ply": ply.write_ply, "glb": glb.write_glb, "stl": printing.write_stl, "3mf": printing.write_3mf}
            writers[file_type](model, partial_path)


def get_file_type(path: Path) -> str:
    file_type = path.suffix.lower().removeprefix(".")
    if file_type not in FORMATS:
        raise DdgsError(f"cannot write {path}: a mesh's name must end in .{', .'.join(FORMATS)}")
    return file_type


def _build_model(mesh: trimesh.Trimesh, file_type: str, up: ArrayLike | None, jpeg: bool, location: bool) -> Model:
    vertices, metadata = np.asarray(mesh.vertices), mesh.metadata
    is_for_sharing = file_type in ("usdz", "3mf") or (file_type != "ply" and (jpeg or "up" in metadata))
    hides_position = is_for_sharing and not location
    offset = choose_float32_offset(vertices)
    use_float64 = bool(offset.any()) and file_type in ("ply", "obj") and not hides_position
    file_from_mesh = Similarity(
        _compute_upright_rotation(up, file_type),
        np.zeros(3) if use_float64 else offset,
        1000.0 if metadata.get("is_metric") and file_type in ("stl", "3mf") else 1.0,
    )
    capture_from_mesh = Similarity.from_matrix(metadata.get(TRANSFORM_KEY, np.eye(4)))
    capture_from_file = capture_from_mesh @ file_from_mesh.invert()
    # A capture far from its origin is georeferenced, so the transform back to it is a location.
    is_georeferenced = choose_float32_offset(capture_from_mesh.transform_points(vertices)).any()
    notes: dict[str, Any] = {}
    if not (hides_position and is_georeferenced):
        if file_type == "stl":
            notes["offset"] = (file_from_mesh.scale * offset).tolist()
        elif file_type == "glb" or not capture_from_file.is_identity:
            notes[TRANSFORM_KEY] = capture_from_file.matrix.tolist()
    if location and "location" in metadata:
        notes["location"] = metadata["location"]
    file_vertices = file_from_mesh.transform_points(vertices)
    return Model(mesh, file_vertices, file_from_mesh.rotation, use_float64, notes, "jpeg" if jpeg else "png")


def _compute_upright_rotation(up: ArrayLike | None, file_type: str) -> np.ndarray:
    if up is None or file_type not in _UP_AXES:
        return np.eye(3)
    up = np.asarray(up, np.float64)
    if not 0 < np.linalg.norm(up) < np.inf:
        raise DdgsError(f"up must be a direction, not {up.tolist()}")
    return Rotation.align_vectors([_UP_AXES[file_type]], [up / np.linalg.norm(up)])[0].as_matrix()
