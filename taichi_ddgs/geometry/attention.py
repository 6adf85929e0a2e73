"""How the photographs frame each part of a surface, which is the evidence for what their subject is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.geometry.normalisation import project_into_image

_MAX_CAMERA_COUNT = 48
"""More cameras are subsampled evenly. Time grows in proportion."""
_DEPTH_BUFFER_SIZE = 48
"""In cells along each side of an image. More resolve thinner occluders, but need more points to cover them."""
_CENTRE_DEVIATION = 0.15
"""Of a cell's Gaussian weight, as a fraction of the image's sides. Wider also favours what is beside the subject."""


@dataclass(frozen=True, eq=False)
class Attention:
    framed_fractions: np.ndarray
    """Per point, the fraction of the images that it projects into."""
    weights: np.ndarray
    """Per point, high if it is often framed, and unoccluded near the images' centres. They sum to 1."""
    focus: np.ndarray
    """The points' weighted median."""
    camera_distance: float
    """The median, from `focus`."""
    field_radius: float
    """Half the longer side of an image at `camera_distance`."""

    @classmethod
    def from_points(cls, points: np.ndarray, cameras: Sequence[Camera]) -> Self:
        cameras = cameras[:: (len(cameras) - 1) // _MAX_CAMERA_COUNT + 1]
        framed_fractions, weights = np.zeros((2, len(points)))
        for camera in cameras:
            is_framed, pixels, depths = project_into_image(camera, points)
            framed_fractions += is_framed / len(cameras)
            indices = np.flatnonzero(is_framed)[np.argsort(depths[is_framed])]
            positions = pixels[indices] / (camera.width, camera.height)
            cells = (positions * _DEPTH_BUFFER_SIZE).astype(int) @ (1, _DEPTH_BUFFER_SIZE)
            nearest = np.unique(cells, return_index=True)[1]
            squared_radii = np.square(positions[nearest] - 0.5).sum(axis=1)
            weights[indices[nearest]] += np.exp(-0.5 * squared_radii / _CENTRE_DEVIATION**2)
        weights *= framed_fractions**3
        if not weights.any():
            raise DdgsError("cannot find an object: no camera faces the mesh")
        focus = np.quantile(points, 0.5, axis=0, weights=weights, method="inverted_cdf")
        distance = float(np.median([np.linalg.norm(camera.position - focus) for camera in cameras]))
        tangent = np.median([max(camera.width / camera.fx, camera.height / camera.fy) / 2 for camera in cameras])
        return cls(framed_fractions, weights / weights.sum(), focus, distance, float(distance * tangent))
