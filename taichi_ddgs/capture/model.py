"""The data model that every capture format is read into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from taichi_ddgs.camera import Camera


@dataclass(frozen=True, eq=False)
class Photo:
    """An undistorted photograph at its view's size. Each mask is (height, width), or None if there is none."""

    rgb: np.ndarray
    """(height, width, 3) uint8, over black"""
    alpha: np.ndarray | None = None
    """uint8 coverage: 0 is empty space, and supervised as such"""
    valid: np.ndarray | None = None
    """bool: False pixels are excluded from losses, fusion and metrics"""
    subject: np.ndarray | None = None
    """bool: training sees the whole image, and the mesh is trimmed to True"""


@dataclass(frozen=True, eq=False)
class View:
    name: str
    camera: Camera
    """A pinhole at the working resolution, in the capture's own frame and units."""
    load: Callable[[], Photo]
    """Decodes the photograph on each call, without caching. Thread-safe."""
    held_out: bool = False
    load_depth: Callable[[], np.ndarray] | None = None
    """Decodes the capture's own depth map, if it has one: float32, at any resolution that covers `camera`'s image, and
    0 where unknown. Its values are the file's times any declared scale, so they may be relative, or disparities."""


@dataclass(frozen=True, eq=False)
class Capture:
    name: str
    views: list[View]
    """In name order."""
    points: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    """(n, 3) float64 sparse points; there may be none"""
    point_colours: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.uint8))
    summary: list[str] = field(default_factory=list)
    """Lines for the user that describe the format, views, lenses and masks."""
    fingerprint: str = ""
    """Changes when the photographs, masks or cameras do, and not when the directory moves."""
    has_explicit_size: bool = False
    """Whether `load_capture` was given `downscale` or `long_side`, which override a preset's size limit."""
    unposed: dict[str, str] = field(default_factory=dict)
    """The name of each photograph that has no pose, and the reason as one sentence."""
    has_estimated_poses: bool = False
    """Whether the poses were estimated on loading, in which case their frame and scale are arbitrary."""
    depth_fingerprint: str = ""
    """Changes when the depth maps do, and is empty without any. `fingerprint` omits them, as stored runs expect."""

    @property
    def training_views(self) -> list[View]:
        return [view for view in self.views if not view.held_out]

    @property
    def test_views(self) -> list[View]:
        return [view for view in self.views if view.held_out]

    def with_training_cameras(self, cameras: Sequence[Camera]) -> "Capture":
        """Replaces the training views' cameras with `cameras`, which may have any resolution.

        The image size and `display_rotation` describe the photograph, so each view keeps its own.
        """
        updated_views = {}
        for view, camera in zip(self.training_views, cameras, strict=True):
            resized = camera.resized(view.camera.width, view.camera.height)
            updated_views[view] = replace(view, camera=replace(resized, display_rotation=view.camera.display_rotation))
        return replace(self, views=[updated_views.get(view, view) for view in self.views])

    def without_depth(self) -> "Capture":
        """The capture as if it had no depth maps."""
        if not any(view.load_depth for view in self.views):
            return self
        views = [replace(view, load_depth=None) for view in self.views]
        return replace(self, views=views, summary=[*self.summary, "Depth maps are disabled"], depth_fingerprint="")

    def limit_image_size(self, max_side: int) -> "Capture":
        """Reduces each view that is longer than `max_side` pixels, as `load_capture(long_side=max_side)` does."""
        from taichi_ddgs.capture.resize import limit_capture_size  # it imports this module

        return limit_capture_size(self, max_side)
