"""A penalty on the opacity of every drawn Gaussian, which fades out those that the image does not need."""

from dataclasses import dataclass

from taichi_ddgs.train.component import Component, Step
from taichi_ddgs.train.settings import NonNegative


class OpacityPenalty(Component):
    @dataclass(frozen=True)
    class Config:
        """Opacity penalty"""

        opacity_penalty: NonNegative = 0.0
        """The loss of one opaque Gaussian, in units of one pixel's colour error. 0 disables it."""

        @property
        def is_enabled(self) -> bool:
            return self.opacity_penalty > 0

    def add_gradient(self, step: Step) -> None:
        step.opacity_penalty += self.config.opacity_penalty / (step.camera.width * step.camera.height)
