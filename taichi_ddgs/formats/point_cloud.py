"""A PLY point cloud, converted to small opaque Gaussians."""

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import settings
from taichi_ddgs.formats.parameters import allocate_gaussians, convert_colours_to_sh, set_scene_positions
from taichi_ddgs.formats.ply import POSITION
from taichi_ddgs.formats.ply_container import PlyFile, stack_properties
from taichi_ddgs.formats.report import Report
from taichi_ddgs.gaussians import Scene

_COLOUR_NAMES = [["red", "green", "blue"], ["r", "g", "b"], ["diffuse_red", "diffuse_green", "diffuse_blue"]]
_OPACITY_LOGIT = 4.0
_DEFAULT_GREY = 0.7
_SPACING_SAMPLE_COUNT = 50_000


def read_scene(file: PlyFile, report: Report) -> Scene:
    if face_count := file.row_counts.get("face") or file.row_counts.get("tristrips"):
        raise DdgsError(
            f"the file is a mesh ({file.row_counts['vertex']:,} vertices, {face_count:,} faces), not a splat scene"
        )
    (vertices,) = file.read_elements("vertex")
    colour_names = next((names for names in _COLOUR_NAMES if set(names) <= set(file.list_properties("vertex"))), [])
    gaussians = allocate_gaussians(len(vertices), 1)
    scene = settings.build_scene_from_comments(gaussians, file.comments)
    set_scene_positions(scene, stack_properties(vertices, POSITION, np.float64))
    gaussians.log_scales[:] = np.log(_estimate_point_spacing(gaussians.means) / 2)
    gaussians.rotations_wxyz[:] = (1, 0, 0, 0)
    gaussians.opacity_logits[:] = _OPACITY_LOGIT
    gaussians.sh[:, 0] = convert_colours_to_sh(_read_colours(vertices, colour_names))
    report(f"This is a point cloud, not a splat scene: its {len(vertices):,} points become small Gaussians.")
    file.report_unused({"vertex": POSITION + colour_names}, report)
    return scene


def _read_colours(vertices: np.ndarray, names: list[str]) -> np.ndarray:
    """RGB in 0..1. PLY declares no range, so it is inferred from the type and the maximum."""
    if not names:
        return np.full(3, _DEFAULT_GREY)
    colours = stack_properties(vertices, names)
    maximum = np.fmax.reduce(colours, axis=None)
    is_normalised = vertices.dtype[names[0]].kind == "f" and maximum < 2
    return colours / (1 if is_normalised else 255 if maximum < 256 else 65535)


def _estimate_point_spacing(points: np.ndarray) -> float:
    """The median nearest-neighbour distance, extrapolated from a sample assuming that the points lie on surfaces."""
    from scipy.spatial import KDTree

    sample_indices = np.random.default_rng(0).choice(
        len(points), min(len(points), _SPACING_SAMPLE_COUNT), replace=False
    )
    sample = np.unique(points[sample_indices], axis=0)
    sample = sample[np.isfinite(sample).all(axis=1)]
    if len(sample) < 2:
        return 1.0
    distances, _ = KDTree(sample).query(sample, k=[2])
    return float(np.median(distances) * np.sqrt(len(sample_indices) / len(points)))
