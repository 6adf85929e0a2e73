"""Users' own losses, which see a step in the capture's own frame and units."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import View
from taichi_ddgs.device.language import Array, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.render.frame_fields import FrameFields, add_field_gradients, compute_channel_scales, fill_fields
from taichi_ddgs.render.renderer import Frame, read_frame
from taichi_ddgs.render.tiles import REQUIRED_CAPACITY
from taichi_ddgs.train.component import Component, Step, TrainingContext

LossFunction = Callable[["LossStep"], object]


class CustomLosses(Component):
    def __init__(self, functions: Sequence[LossFunction], context: TrainingContext) -> None:
        super().__init__(None, context)
        self._functions = functions

    @cached_property
    def fields(self) -> tuple[FrameFields, Any]:
        """A frame and a scalar loss for users' kernels. Taichi never frees fields, so they are made on demand."""
        cameras = self.context.views.cameras
        frame = FrameFields(max(c.height for c in cameras), max(c.width for c in cameras), geometry=True)
        loss = ti.field(ti.f32, (), needs_grad=True)
        loss.grad[None] = 1
        return frame, loss

    def needs_geometry(self, step_index: int) -> bool:
        return True

    def weight_gradient(self, step: Step) -> None:
        """The last of the hooks that write the gradient, so that no built-in weight applies to a user's loss."""
        for function in self._functions:
            function(LossStep(step, self))


class LossStep:
    """A step whose frame is drawn. Gradients added to it join those of the built-in losses, which are pixel means."""

    def __init__(self, step: Step, owner: CustomLosses) -> None:
        views = owner.context.views
        self.number: int = step.index
        self.view: View = views.views[step.view_index]
        self.camera: Camera = views.normalisation.denormalise_camera(step.camera)
        """As drawn: early in training it is smaller than the view's."""
        self._rasteriser, self._owner = step.rasteriser, owner
        self._scales = compute_channel_scales(views.normalisation.scene_scale)

    def frame(self) -> Frame:
        """A copy of the frame, in NumPy."""
        return Frame(self._scale_channels(read_frame(self._rasteriser).channels))

    def add_gradient(self, gradient: Frame) -> None:
        """Adds a loss by its gradient with respect to `frame()`."""
        rasteriser = self._rasteriser
        if gradient.channels.shape != rasteriser.frame_shape:
            raise ValueError(f"this step's frame is shaped {rasteriser.frame_shape}, not {gradient.channels.shape}")
        channels = gradient.collect_gradient()
        if not (np.isfinite(channels).all() or rasteriser.binning_status[REQUIRED_CAPACITY]):  # that step is repeated
            raise ValueError(f"the gradient at step {self.number} is not finite")
        _add_array(self._scale_channels(channels), rasteriser.grad_image)

    def add_kernel(self, kernel: Any, *arguments: Any) -> None:
        """Adds a loss by Taichi's autodiff of `kernel(frame, height, width, loss, *arguments)`, all on the device.

        `frame` has `Frame`'s channels as fields, whose corner of `height` by `width` is drawn. The kernel adds to
        `loss[None]`.
        """
        frame, loss = self._owner.fields
        size = self.camera.height, self.camera.width
        fill_fields(frame, self._rasteriser.image, *size, self._scales)
        kernel(frame, *size, loss, *arguments)
        kernel.grad(frame, *size, loss, *arguments)
        add_field_gradients(frame, self._rasteriser.grad_image, *size, self._scales)

    def _scale_channels(self, channels: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(channels * self._scales.to_numpy()[:, None, None], np.float32)


@kernel
def _add_array(source: Array, target: Array):
    for index in ti.grouped(source):
        target[index] += source[index]
