"""Rendering and its backward pass, with NumPy arrays as inputs and outputs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.device import runtime
from taichi_ddgs.device.language import Array, OutputArray, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.render import layout
from taichi_ddgs.render.gaussian_buffers import acquire_buffers
from taichi_ddgs.render.rasteriser import Outputs, Rasteriser, RenderSettings


def _make_channel_property(index: int, doc: str, count: int = 0) -> Any:
    def get_channel(frame: "Frame") -> np.ndarray:
        if index >= len(frame.channels):
            raise AttributeError(f"channel {index} was not rendered: this frame's `outputs` has {len(frame.channels)}")
        return np.moveaxis(frame.channels[index : index + count], 0, -1) if count else frame.channels[index]

    def set_channel(frame: "Frame", value: np.ndarray) -> None:
        get_channel(frame)[...] = value

    return property(get_channel, set_channel, doc=doc)


_MIN_ALPHA = 1e-6
"""The least divisor of `mean_depth`."""


@dataclass(eq=False, slots=True)  # with slots, assigning to a misspelt channel raises
class Frame:
    """A rendered frame. Its attributes are views of `channels`, except `mean_depth`."""

    channels: np.ndarray
    """(4, 10 or 11, height, width) float32"""

    colour = _make_channel_property(layout.RGB, "(height, width, 3) over black", 3)
    alpha = _make_channel_property(layout.ALPHA, "Σ w, where w is each splat's blending weight")
    normal = _make_channel_property(
        layout.NORMAL, "(height, width, 3) Σ w·n, in camera coordinates, facing the camera", 3
    )
    weighted_depth = _make_channel_property(layout.DEPTH, "Σ w·z")
    median_depth = _make_channel_property(
        layout.MEDIAN_DEPTH, "z where transmittance falls to a half, or 0 if it never does"
    )
    distortion = _make_channel_property(layout.DISTORTION, "Σ wi·wj·(zi - zj)² over pairs of splats")
    flat = _make_channel_property(layout.FLAT, "Σ w over the 2D Gaussians; it has no gradient")

    @property
    def mean_depth(self) -> np.ndarray:
        return self.weighted_depth / np.maximum(self.alpha, _MIN_ALPHA)

    def zeros_like(self) -> "FrameGradient":
        """A gradient with respect to this frame, for a loss to fill."""
        return FrameGradient(np.zeros_like(self.channels), self)

    def collect_gradient(self) -> np.ndarray:
        """This frame's values, taken as the gradient with respect to `channels`."""
        return self.channels


@dataclass(eq=False, slots=True)
class FrameGradient(Frame):
    """A loss's gradient with respect to `frame`. Here `mean_depth` is a channel too."""

    frame: Frame
    _mean_depth: np.ndarray | None = None

    @property
    def mean_depth(self) -> np.ndarray:
        if self._mean_depth is None:
            self._mean_depth = np.zeros_like(self.weighted_depth)
        return self._mean_depth

    @mean_depth.setter
    def mean_depth(self, value: np.ndarray) -> None:
        self.mean_depth[...] = value

    def collect_gradient(self) -> np.ndarray:
        """`channels`, plus the gradient of `mean_depth` by the chain rule."""
        if self._mean_depth is None:
            return self.channels
        total, alpha = Frame(self.channels.copy()), self.frame.alpha
        grad_weighted_depth = self._mean_depth / np.maximum(alpha, _MIN_ALPHA)
        total.weighted_depth += grad_weighted_depth
        total.alpha -= np.where(alpha > _MIN_ALPHA, grad_weighted_depth * self.frame.mean_depth, 0)
        return total.channels

    def zeros_like(self) -> "FrameGradient":
        return self.frame.zeros_like()


@dataclass(eq=False)
class Gradients:
    gaussians: Gaussians
    """Each array holds the gradient of the parameter of its name."""
    camera_from_world: np.ndarray
    """(3, 4), for the top rows of the pose, entry by entry"""


class Renderer:
    """Keeps a scene on the device and draws it from any camera."""

    def __init__(self, scene: Scene, *, differentiable: bool = False) -> None:
        runtime.start()
        gaussians = scene.gaussians
        self.offset = scene.offset
        self.settings = RenderSettings(
            "all",
            scene.projection,
            scene.filter_variance,
            estimate_near_plane(gaussians.means),
            sort_order=scene.sort_order,
            antialiased=scene.antialiased,
        )
        self.rasteriser = Rasteriser(acquire_buffers(self, len(gaussians), gaussians.sh_degree, differentiable))
        self.update(gaussians)

    def update(self, gaussians: Gaussians) -> None:
        """Replaces the Gaussians. Their count and SH degree must fit the buffers."""
        buffers = self.rasteriser.buffers
        if len(gaussians) > buffers.capacity or gaussians.sh_degree > buffers.sh_degree:
            raise ValueError(
                f"{len(gaussians):,} Gaussians of sh_degree={gaussians.sh_degree} exceed this Renderer's "
                f"capacity of {buffers.capacity:,} and sh_degree={buffers.sh_degree}"
            )
        buffers.upload(gaussians)
        self.rasteriser.count = len(gaussians)

    def draw(self, camera: Camera, outputs: Outputs = "all") -> None:
        """Draws into `rasteriser.image`, on the device."""
        self.rasteriser.draw(camera.recentred(self.offset), replace(self.settings, outputs=outputs))

    def render(self, camera: Camera, outputs: Outputs = "all") -> Frame:
        self.draw(camera, outputs)
        return read_frame(self.rasteriser)

    def backward(self, gradient: Frame) -> Gradients:
        """The gradients of a loss, given its gradient with respect to the last frame."""
        rasteriser, buffers = self.rasteriser, self.rasteriser.buffers
        if not buffers.differentiable:
            raise ValueError("backward needs a Renderer created with differentiable=True")
        if gradient.channels.shape != rasteriser.frame_shape:
            raise ValueError(f"gradient has shape {gradient.channels.shape}, expected {rasteriser.frame_shape}")
        channels = np.ascontiguousarray(gradient.collect_gradient(), np.float32)
        copy_corner(channels, rasteriser.grad_image, *rasteriser.frame_shape)
        replace_gradients(rasteriser)
        grad_pose = rasteriser.pop_pose_gradient()
        grad_pose[:, :3] += np.outer(grad_pose[:, 3], self.offset)  # the chain rule through `Camera.recentred`
        return Gradients(buffers.download_gradients(rasteriser.count), grad_pose)


def replace_gradients(rasteriser: Rasteriser) -> None:
    """Overwrites `buffers.gradients` and the pose's gradient with the last frame's gradients."""
    rasteriser.buffers.gradients.fill(0)
    rasteriser.buffers.pose_offsets.grad.fill(0)
    rasteriser.backward(pose_gradient=True)


def read_frame(rasteriser: Rasteriser) -> Frame:
    channels = np.empty(rasteriser.frame_shape, np.float32)
    copy_corner(rasteriser.image, channels, *channels.shape)
    return Frame(channels)


def estimate_near_plane(means: np.ndarray) -> float:
    """1% of the scene's median radius, so that it is independent of the scene's units."""
    samples = means[:: len(means) // 4096 + 1]
    samples = samples[np.isfinite(samples).all(axis=1)]
    return (
        float(0.01 * np.median(np.linalg.norm(samples - np.median(samples, axis=0), axis=1))) if len(samples) else 0.0
    )


@kernel
def copy_corner(source: Array, target: OutputArray, channel_count: int, height: int, width: int):
    """Copies the leading (channel_count, height, width) region, in blocks of 32 pixels to amortise index division."""
    for c, y, block in ti.ndrange(channel_count, height, (width + 31) // 32):
        for x in range(32 * block, ti.min(32 * block + 32, width)):
            target[c, y, x] = source[c, y, x]
