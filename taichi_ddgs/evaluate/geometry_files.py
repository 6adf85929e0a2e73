"""Reading meshes and point clouds for evaluation, in float64 and in the capture's frame."""

import io
from pathlib import Path

import numpy as np
import trimesh
from trimesh import Trimesh

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.mesh_frame import read_capture_from_model
from taichi_ddgs.formats.ply_container import PlyFile, stack_properties
from taichi_ddgs.host.parsing import wrap_parse_errors

SUFFIXES = (".ply", ".obj", ".stl", ".glb")


def load_geometry(path: Path) -> Trimesh | np.ndarray:
    """A mesh, or (n, 3) points if the file has no faces. Non-finite vertices and their faces are removed."""
    if path.suffix.lower() not in SUFFIXES:
        raise DdgsError(f"cannot read {path}: a mesh or point cloud's name must end in {', '.join(SUFFIXES)}")
    with wrap_parse_errors(path, DdgsError, AssertionError, AttributeError, ImportError, RuntimeError):
        vertices, faces = _read_vertices_and_faces(path)
        if len(faces) and not 0 <= faces.min() <= faces.max() < len(vertices):
            raise ValueError(f"a face has a vertex index outside 0..{len(vertices) - 1}")
        is_finite = np.isfinite(vertices).all(axis=1)
        if not is_finite.any():
            raise ValueError("the file has no finite points")
    if not len(faces):
        return vertices[is_finite]
    return Trimesh(vertices[is_finite], (is_finite.cumsum() - 1)[faces[is_finite[faces].all(axis=1)]], process=False)


def load_mesh(path: Path) -> Trimesh:
    mesh = load_geometry(path)
    if not isinstance(mesh, Trimesh):
        raise DdgsError(f"{path} has no faces: it is a point cloud or a splat scene, and a mesh is needed")
    return mesh


def load_points(path: Path) -> np.ndarray:
    """A point cloud, or a mesh's vertices."""
    geometry = load_geometry(path)
    return np.asarray(geometry.vertices if isinstance(geometry, Trimesh) else geometry)


def _read_vertices_and_faces(path: Path) -> tuple[np.ndarray, np.ndarray]:
    file_type, declared_face_count = path.suffix.lower()[1:], 0
    if file_type == "ply":
        ply = PlyFile(path)
        if not (declared_face_count := ply.row_counts.get("face", 0)):
            return stack_properties(ply.read_elements("vertex")[0], ["x", "y", "z"], np.float64), np.zeros((0, 3), int)
    data = path.read_bytes()
    file = io.StringIO(data.decode("utf-8-sig", "replace")) if file_type == "obj" else io.BytesIO(data)
    scene = trimesh.Scene(trimesh.load(file, file_type, process=False, skip_materials=True))
    vertices, faces, vertex_count = [np.zeros((0, 3))], [np.zeros((0, 3), int)], 0
    for node in scene.graph.nodes_geometry:
        matrix, name = scene.graph[node]
        geometry = scene.geometry[name]
        vertices.append(geometry.vertices @ matrix[:3, :3].T + matrix[:3, 3])
        if isinstance(geometry, Trimesh):
            faces.append(geometry.faces.reshape(-1, 3) + vertex_count)
        vertex_count += len(geometry.vertices)
    if sum(map(len, faces)) < declared_face_count:
        raise ValueError(f"the file is truncated: its header declares {declared_face_count:,} faces")
    return _restore_capture_frame(np.concatenate(vertices), path, data[:80]), np.concatenate(faces)


def _restore_capture_frame(vertices: np.ndarray, path: Path, header: bytes) -> np.ndarray:
    """Reverts the transform that `save_mesh` records in a PLY or GLB file, or the offset in an STL file."""
    if path.suffix.lower() == ".stl" and header.startswith(b"offset "):
        return vertices + np.array(header.split()[1:], np.float64)
    return read_capture_from_model(path).transform_points(vertices)
