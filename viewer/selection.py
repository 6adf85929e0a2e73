"""The regions that a drag selects: a box or a lasso on the screen, or a sphere in the scene."""

from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import numpy as np
from PIL import Image, ImageDraw

from taichi_ddgs.camera import Camera
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.normalisation import project_into_image

Shape = Literal["box", "lasso", "sphere"]
SHAPES: tuple[Shape, ...] = get_args(Shape)
_SURFACE_THICKNESS = 0.01
"""As a fraction of depth. Higher selects more of a thick surface, and more of what is close behind it."""


@dataclass(frozen=True, eq=False)
class SelectionRegion:
    shape: Shape
    camera: Camera
    cursor_path: np.ndarray
    """(n, 2) pixels of `camera`, from the press to the latest position."""
    centre: np.ndarray | None = None
    """A sphere's, in world coordinates: the surface under the press."""

    def extend_path(self, pixel: np.ndarray) -> Self:
        """Returns this instance if the cursor has not moved, so that callers can compare by identity."""
        if np.array_equal(pixel, self.cursor_path[-1]):
            return self
        return replace(self, cursor_path=np.vstack([self.cursor_path, pixel]))

    def compute_outline(self) -> np.ndarray:
        """The vertices of a polygon, in pixels."""
        start, end = self.cursor_path[[0, -1]]
        if self.shape == "box":
            return np.array([start, (end[0], start[1]), end, (start[0], end[1])])
        if self.shape == "lasso":
            return self.cursor_path
        angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        return start + np.linalg.norm(end - start) * np.c_[np.cos(angles), np.sin(angles)]

    def find_gaussians(self, scene: Scene, surface_depths: np.ndarray | None = None) -> np.ndarray:
        """A mask of the Gaussians whose centres are in the region.

        With `surface_depths`, a depth map of `camera`, a box or a lasso excludes those behind the surface.
        """
        means, camera = scene.gaussians.means, self.camera
        is_inside = np.zeros(len(means), bool)
        if len(self.cursor_path) < 2:
            return is_inside
        if self.centre is not None:
            start, end = camera.unproject(self.cursor_path[[0, -1]], camera.project(self.centre)[1])
            return np.linalg.norm(means - (self.centre - scene.offset), axis=1) <= np.linalg.norm(end - start)
        image = Image.new("1", (camera.width, camera.height))
        ImageDraw.Draw(image).polygon(self.compute_outline().ravel().tolist(), 1)
        is_in_image, pixels, depths = project_into_image(camera.recentred(scene.offset), means)
        columns, rows = pixels[is_in_image].astype(int).T
        is_inside[is_in_image] = np.asarray(image)[rows, columns]
        if surface_depths is not None:
            max_depths = np.where(surface_depths > 0, (1 + _SURFACE_THICKNESS) * surface_depths, np.inf)
            is_inside[is_in_image] &= depths[is_in_image] <= max_depths[rows, columns]
        return is_inside
