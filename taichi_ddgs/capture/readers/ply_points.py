"""Sparse points from a PLY file."""

from pathlib import Path

import numpy as np

from taichi_ddgs.capture.posed import SparsePoints, sample_point_indices
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.parsing import wrap_parse_errors

_COLOUR_PROPERTIES = ["red", "green", "blue"]


def read_ply_points(path: Path) -> SparsePoints:
    from taichi_ddgs.formats.ply_container import PlyFile, require_properties, stack_properties

    with wrap_parse_errors(path, DdgsError):
        file = PlyFile(path)
        require_properties(file.list_properties("vertex"), ["x", "y", "z"])
        (vertices,) = file.read_elements("vertex")
        rows = vertices[sample_point_indices(len(vertices))]
        colours = np.full((len(rows), 3), 128.0)
        if set(_COLOUR_PROPERTIES) <= set(file.list_properties("vertex")):
            colours = np.nan_to_num(stack_properties(rows, _COLOUR_PROPERTIES))
            peak = colours.max(initial=0)
            colours *= 255 if rows.dtype["red"].kind == "f" and peak <= 1 else 1 if peak < 256 else 1 / 257
        positions = stack_properties(rows, ["x", "y", "z"], np.float64)
        return SparsePoints(positions, colours.round().clip(0, 255).astype(np.uint8), len(vertices))
