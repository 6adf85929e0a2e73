"""The transform back to the capture's frame that a mesh file records."""

import json
from pathlib import Path

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.gltf_container import GltfFile
from taichi_ddgs.formats.ply_container import PlyFile
from taichi_ddgs.geometry.similarity import Similarity
from taichi_ddgs.host.parsing import wrap_parse_errors

TRANSFORM_KEY = "capture_from_model"
"""Names a 3×4 matrix in a mesh's metadata, in a PLY comment `ddgs KEY JSON`, and in a GLB's `asset.extras`."""


def read_capture_from_model(path: Path) -> Similarity:
    """The identity for a file that records no transform, which includes all formats but PLY and GLB."""
    matrix = None
    with wrap_parse_errors(path, DdgsError):
        if path.suffix.lower() == ".ply":
            prefix = f"ddgs {TRANSFORM_KEY} "
            texts = [comment.removeprefix(prefix) for comment in PlyFile(path).comments if comment.startswith(prefix)]
            matrix = json.loads(texts[0]) if texts else None
        elif path.suffix.lower() == ".glb":
            extras = GltfFile(path).json["asset"].get("extras")
            matrix = extras.get(TRANSFORM_KEY) if isinstance(extras, dict) else None
        return Similarity() if matrix is None else Similarity.from_matrix(matrix)
