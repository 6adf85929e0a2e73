"""A Huber loss between the rendered alpha and the capture's, where that is known."""

from dataclasses import dataclass
from typing import Any

from taichi_ddgs.device.language import Static, Vector, ti
from taichi_ddgs.images.cache import CLEAR, load_pixel, unpack_bytes
from taichi_ddgs.render.layout import ALPHA
from taichi_ddgs.train.component import Component, Step
from taichi_ddgs.train.losses.pixel_losses import PixelTerm
from taichi_ddgs.train.settings import NonNegative

_HUBER_DELTA = 0.1
"""In alpha. Smaller errors count quadratically, so that a converged pixel does not oscillate."""


@ti.func
def _compute_gradient(
    image: Static, colours: Static, region: Vector, view: Vector, parameters: Vector, x: int, y: int
) -> Any:
    code = unpack_bytes(load_pixel(colours, region, x, y))[3]
    error = image[ALPHA, y, x] - (code - CLEAR) / (255 - CLEAR)
    slope = ti.math.clamp(error / _HUBER_DELTA, -1, 1)
    gradient = ti.select(code >= CLEAR, parameters[0] * slope, 0.0)
    return ti.Vector([gradient, gradient * (error - slope * _HUBER_DELTA / 2)])


ALPHA_TERM = PixelTerm(_compute_gradient, (ALPHA,), parameter_count=1, name="alpha")


class AlphaLoss(Component):
    @dataclass(frozen=True)
    class Config:
        """Alpha loss"""

        alpha_weight: NonNegative = 0.0
        """The weight of the Huber loss on rendered alpha, at pixels whose alpha is known. 0 disables it."""
        supervise_alpha_in_mask: bool = False
        """Use a target alpha of 1 well inside a subject mask."""

        @property
        def is_enabled(self) -> bool:
            return self.alpha_weight > 0

    def get_pixel_term(self, step: Step) -> tuple[PixelTerm, tuple[float, ...]]:
        return ALPHA_TERM, (self.config.alpha_weight,)
