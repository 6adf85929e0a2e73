"""Rejecting camera sets that have no baseline or no overlap."""

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError

CAPTURE_ADVICE = (
    "Walk around the subject and take 20 or more sharp photographs, each sharing about two thirds with the last"
)

_PROBE_VIEW_COUNT = 16
_MAX_NEIGHBOUR_COUNT = 200
"""Probe views, and nearest cameras tested for each. More finds rarer overlaps, and delays the error."""


def check_overlap(cameras: list[Camera]) -> None:
    """Raises DdgsError unless the cameras have a baseline and the frusta of two of them intersect."""
    positions = np.array([camera.position for camera in cameras])
    if np.ptp(positions, axis=0).max() <= 1e-12 * np.abs(positions).max():
        raise DdgsError(f"all photographs were taken from one spot, so they show no depth. {CAPTURE_ADVICE}")
    fractions = np.stack(np.meshgrid(*[np.linspace(0.05, 0.95, 7)] * 2), axis=-1).reshape(-1, 1, 2)
    for index in range(0, len(cameras), max(1, len(cameras) // _PROBE_VIEW_COUNT)):
        camera = cameras[index]
        distances = np.linalg.norm(positions - positions[index], axis=1)
        others = [other for other in np.argsort(distances) if distances[other] > 0]
        for other in others[:_MAX_NEIGHBOUR_COUNT]:
            depths = distances[other] * np.geomspace(0.1, 100, 64)
            pixels, depth = cameras[other].project(camera.unproject(fractions * (camera.width, camera.height), depths))
            is_inside = (pixels > 0) & (pixels < (cameras[other].width, cameras[other].height))
            if (is_inside.all(axis=-1) & (depth > 0)).any():
                return
    raise DdgsError(
        "no two photographs overlap: their cameras face away from each other. If they should face the subject, the "
        f"poses have the wrong axes (OpenCV's for OpenGL's, or the reverse) or are inverted. {CAPTURE_ADVICE}"
    )
