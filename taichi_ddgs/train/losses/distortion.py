"""The depth distortion loss of 2DGS, relative to each pixel's mean depth, so that it is free of units."""

from dataclasses import dataclass
from typing import Any

from taichi_ddgs.device.language import Static, Vector, ti
from taichi_ddgs.render.confidence import compute_depth_confidence
from taichi_ddgs.render.layout import ALPHA, DEPTH, DISTORTION
from taichi_ddgs.train.component import Component, Step
from taichi_ddgs.train.losses.pixel_losses import SURFACE_THICKNESS, PixelTerm, has_surface
from taichi_ddgs.train.settings import Count, Fraction, NonNegative

_MIN_FOCAL_FACTOR = 1 / 30
"""The least factor on the weight. Very small photographs would otherwise have almost no distortion loss."""


@ti.func
def _compute_gradient(
    image: Static, colours: Static, region: Vector, view: Vector, parameters: Vector, x: int, y: int
) -> Any:
    """The mean depth is held constant."""
    thickness = ti.select(view[SURFACE_THICKNESS] > 0, view[SURFACE_THICKNESS], 1.0)
    confidence = compute_depth_confidence(image[DEPTH, y, x], image[DISTORTION, y, x], thickness)
    slope = (image[ALPHA, y, x] / image[DEPTH, y, x]) ** 2 * confidence
    loss = -((image[ALPHA, y, x] * thickness) ** 2) * ti.log(confidence)
    return ti.select(has_surface(image, colours, region, x, y), parameters[0] * ti.Vector([slope, loss]), 0.0)


DISTORTION_TERM = PixelTerm(_compute_gradient, (DISTORTION,), parameter_count=1, name="distortion")


class DistortionLoss(Component):
    @dataclass(frozen=True)
    class Config:
        """Distortion loss"""

        distortion_weight: NonNegative = 0.0
        """The weight of the depth distortion loss. 0 disables it."""
        distortion_start_fraction: Fraction = 0.1
        """When the distortion loss starts."""
        distortion_min_start_step: Count = 0
        """It starts no earlier than this step, or than half of a shorter run. Any earlier, it would fix in place the
        large initial Gaussians that enclose the cameras in a room."""
        distortion_reference_focal: NonNegative = 0.0
        """In pixels. If not 0, `distortion_weight` applies at this focal length and scales with its square, so that
        depth spread is measured in pixel widths."""

        @property
        def is_enabled(self) -> bool:
            return self.distortion_weight > 0

        def compute_weight(self, focal_length: float) -> float:
            if not self.distortion_reference_focal:
                return self.distortion_weight
            return self.distortion_weight * max(
                (focal_length / self.distortion_reference_focal) ** 2, _MIN_FOCAL_FACTOR
            )

    def needs_geometry(self, step_index: int) -> bool:
        config, schedule = self.config, self.context.schedule
        min_step = min(config.distortion_min_start_step, schedule.steps // 2)
        return step_index >= min_step and schedule.has_reached(config.distortion_start_fraction, step_index)

    def get_pixel_term(self, step: Step) -> tuple[PixelTerm, tuple[float, ...]] | None:
        if not self.needs_geometry(step.index):
            return None
        return DISTORTION_TERM, (self.config.compute_weight(self.context.views.cameras[step.view_index].fx),)
