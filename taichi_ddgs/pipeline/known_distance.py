"""A run's true scale, from the real distance between two points that the user names."""

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import load_scene
from taichi_ddgs.pipeline.edits import Edits, Scale
from taichi_ddgs.pipeline.run import Run

_MAX_GAP = 0.1
"""From a point to the nearest Gaussian, as a fraction of the known distance. Higher accepts points on sparser
surfaces, and more that were read in the wrong frame."""


def compute_scale(run: Run, edits: Edits, endpoints: tuple[str, str], metres: float) -> Scale:
    """An endpoint is a photograph's name, which stands for its camera's centre, or `X,Y,Z` on the scene's surface.

    Coordinates may come from a file in the capture's frame or in that of `edits`. The frame in which they lie on the
    scene is used, so repeating a command does not scale twice.
    """
    positions = {view.name: view.camera.position for view in run.read_views()}
    is_on_surface = np.array([text not in positions for text in endpoints])
    points = np.array([positions[text] if text in positions else _parse_point(text) for text in endpoints])
    scale = Scale.from_distance(points[0], points[1], metres)
    if not is_on_surface.any():
        return scale
    scene = load_scene(run.scene_path)
    means = scene.gaussians.means + scene.offset

    def compute_relative_gap(candidate: np.ndarray) -> float:
        gap = max(np.linalg.norm(means - point, axis=1).min() for point in candidate[is_on_surface])
        return float(gap / np.linalg.norm(candidate[0] - candidate[1]))

    from_edited_frame = np.where(is_on_surface[:, None], edits.transform.invert().transform_points(points), points)
    points = min(points, from_edited_frame, key=compute_relative_gap)
    if not compute_relative_gap(points) <= _MAX_GAP:
        raise DdgsError(
            f"{' and '.join(endpoints)} do not both lie on the scene: read them from a mesh that was written "
            "with the run's current edits or with --no-edits, and without --object"
        )
    return Scale.from_distance(points[0], points[1], metres)


def _parse_point(text: str) -> np.ndarray:
    try:
        return np.array(text.split(","), np.float64).reshape(3)
    except ValueError:
        raise DdgsError(f"{text!r} is neither a point X,Y,Z nor the name of a photograph in cameras.json") from None
