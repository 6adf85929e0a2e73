"""The compile-time options of the blending kernels."""

from dataclasses import dataclass

from taichi_ddgs.gaussians import Projection
from taichi_ddgs.render.layout import NORMAL, SPLAT_WIDTH, TRANSMITTANCE_MIN

FEATURE_GROUP = 16
"""The kernels blend features in multiples of this."""


@dataclass(frozen=True)
class BlendVariant:
    """Each distinct value compiles its own kernels."""

    channel_count: int
    """The number of leading channels of `layout`. Features follow them in the image."""
    projection: Projection
    centre_depths: bool = False
    """Blend each splat's centre depth, and make DISTORTION Σ wi·wj·|zi - zj| over ordered pairs."""
    feature_count: int = 0
    """Per launch."""
    absolute_gradient: bool = False
    """Also sum the absolute value of each pixel's gradient for CENTRE."""
    min_gradient_transmittance: float = TRANSMITTANCE_MIN
    """A splat gets no gradient from a pixel whose transmittance in front of it is lower. Nearer splats' are exact."""

    @property
    def is_exact(self) -> bool:
        return self.projection != "affine"

    @property
    def has_geometry(self) -> bool:
        return self.channel_count > NORMAL

    @property
    def state_length(self) -> int:
        """Of a pixel's state in the forward pass."""
        return self.channel_count + self.has_geometry

    @property
    def grad_pixel_length(self) -> int:
        return self.state_length + (self.has_geometry and self.centre_depths)

    @property
    def ray_state_length(self) -> int:
        return 2 + (self.has_geometry and self.centre_depths)

    @property
    def absolute_column(self) -> int:
        """A row of gradients holds the splat's, then the features', and from this column on the absolute ones."""
        return SPLAT_WIDTH + self.feature_count

    @property
    def gradient_width(self) -> int:
        return self.absolute_column + 2 * self.absolute_gradient
