"""Projection and blending as two autograd functions, so that the splats between them are part of the graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from taichi_ddgs.camera import Camera
from taichi_ddgs.device import runtime
from taichi_ddgs.device.language import get_session, ti
from taichi_ddgs.render import splat_transfer
from taichi_ddgs.render.gaussian_buffers import acquire_buffers, compute_capacity, copy_rows
from taichi_ddgs.render.layout import CHANNEL_COUNTS, SPLAT_WIDTH
from taichi_ddgs.render.project import project_gaussians
from taichi_ddgs.render.rasteriser import Rasteriser, RenderSettings, pack_pose_and_uniforms
from taichi_ddgs.render.renderer import copy_corner


@dataclass(frozen=True)
class Culling:
    """The limits of a visible splat's centre depth and of its larger radius, in pixels."""

    min_depth: float
    max_depth: float
    min_radius: float


class SharedRasteriser:
    """A rasteriser that calls share. It holds one frame, so a backward pass may first have to redraw its own."""

    def __init__(self, capacity: int, sh_degree: int) -> None:
        self.rasteriser = Rasteriser(acquire_buffers(self, capacity, sh_degree, True))
        self.buffers = self.rasteriser.buffers
        self._rows_key: object = None
        self._frame_key: object = None

    def upload_rows(self, rows: torch.Tensor, key: object) -> None:
        """Prepares a pass of projection, which invalidates the frame. `key` identifies `rows`."""
        self._frame_key, self.rasteriser.count = None, len(rows)
        if self._rows_key is not key:
            self._rows_key = None
            copy_rows(self.buffers.parameters, rows.detach(), to_table=True)
            self._rows_key = key

    def draw_frame(self, splats: torch.Tensor, features: Any, view: tuple[Camera, RenderSettings]) -> None:
        """Does nothing if the last frame was drawn with this `view` object."""
        if self._frame_key is view:
            return
        self._frame_key, self.rasteriser.count = None, len(splats)
        uniforms, features = pack_pose_and_uniforms(*view), None if features is None else _ensure_row(features)
        splat_transfer.write_splats(self.buffers, len(splats), uniforms, _ensure_row(splats))
        self.rasteriser.blend_splats(*view, features)
        while self.rasteriser.grow_intersection_buffer():
            self.rasteriser.blend_splats(*view, features)
        self._frame_key = view


def get_shared_rasteriser(count: int, sh_degree: int) -> SharedRasteriser:
    runtime.start()
    return _get_shared_rasteriser(get_session(), compute_capacity(count), sh_degree)


@lru_cache(maxsize=4)
def _get_shared_rasteriser(session: object, capacity: int, sh_degree: int) -> SharedRasteriser:
    return SharedRasteriser(capacity, sh_degree)


def to_kernel_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous float32, on a device that kernels can address."""
    return tensor.to(
        "cuda:0" if runtime.start().backend == "cuda" and tensor.is_cuda else "cpu", torch.float32
    ).contiguous()


def _ensure_row(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as a kernel's argument, which cannot be empty."""
    return tensor.detach() if len(tensor) else tensor.new_zeros(1, tensor.shape[1])


@contextmanager
def _synchronise_streams(tensor: torch.Tensor) -> Iterator[None]:
    """Taichi has one CUDA stream, and PyTorch may be on any other: each waits for the other's work."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    yield
    ti.sync()


class ProjectFunction(torch.autograd.Function):
    """From rows in the layout of `GaussianBuffers.parameters`, and a pose, to splats and their radii."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Any,
        pose: Any,
        rows_key: object,
        shared: SharedRasteriser,
        camera: Camera,
        settings: RenderSettings,
        culling: Culling,
    ) -> Any:
        ctx.shared, ctx.rows_key = shared, rows_key
        ctx.view = replace(camera, camera_from_world=np.array(pose.tolist())), settings
        splats, radii = rows.new_empty(len(rows), SPLAT_WIDTH), rows.new_empty(len(rows), 2)
        with _synchronise_streams(rows):
            shared.upload_rows(rows, rows_key)
            shared.rasteriser.project_gaussians(*ctx.view)
            if len(rows):
                splat_transfer.read_splats(shared.buffers, *vars(culling).values(), splats, radii)
        radii = radii.int()
        ctx.save_for_backward(rows, radii)
        ctx.mark_non_differentiable(radii)
        return splats, radii

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_splats: Any, _grad_radii: Any) -> Any:
        (rows, radii), shared, tracks_pose = ctx.saved_tensors, ctx.shared, ctx.needs_input_grad[1]
        grad_splats = _ensure_row(grad_splats.masked_fill(radii[:, :1] == 0, 0).contiguous())
        buffers, grad_rows, grad_pose = shared.buffers, torch.empty_like(rows), None
        with _synchronise_streams(rows):
            shared.upload_rows(rows, ctx.rows_key)
            splat_transfer.write_splat_gradients(buffers, len(rows), pack_pose_and_uniforms(*ctx.view), grad_splats)
            if tracks_pose:
                buffers.pose_offsets.grad.fill(0)
            project_gaussians.grad(buffers, buffers.has_gradient, ctx.view[1].antialiased, tracks_pose)
            buffers.read_gradients(grad_rows)
        if tracks_pose:
            grad_pose = torch.from_numpy(np.vstack([shared.rasteriser.pop_pose_gradient(), np.zeros(4)]))
        return grad_rows, grad_pose, None, None, None, None, None


class BlendFunction(torch.autograd.Function):
    """From the splats and optional features of several images to (image, channel, row, column).

    `counts` is the number of splats of each image. The backward pass sets `absgrad` on each of `absgrad_owners`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        splats: Any,
        features: Any,
        counts: Sequence[int],
        shared: SharedRasteriser,
        cameras: Sequence[Camera],
        settings: RenderSettings,
        absgrad_owners: list[torch.Tensor],
    ) -> Any:
        ctx.save_for_backward(splats, features)
        ctx.shared, ctx.counts, ctx.absgrad_owners = shared, counts, absgrad_owners
        ctx.views = [(camera, settings) for camera in cameras]
        channel_count = CHANNEL_COUNTS[settings.outputs] + (0 if features is None else features.shape[1])
        frames = splats.new_empty(len(cameras), channel_count, cameras[0].height, cameras[0].width)
        for frame, view, *inputs in zip(frames, ctx.views, *_split_rows(counts, splats, features), strict=True):
            with _synchronise_streams(splats):
                shared.draw_frame(inputs[0], inputs[1], view)
                copy_corner(shared.rasteriser.image, frame, *frame.shape)
        return frames

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_frames: Any) -> Any:
        (splats, features), shared, rasteriser = ctx.saved_tensors, ctx.shared, ctx.shared.rasteriser
        grad_splats = torch.empty_like(splats)
        grad_features = None if features is None else torch.empty_like(features)
        absgrad: Any = splats.new_empty(len(splats), 2) if ctx.absgrad_owners else None
        parts = _split_rows(ctx.counts, splats, features, grad_splats, grad_features, absgrad)
        images = list(zip(grad_frames.detach().contiguous(), ctx.views, *parts, strict=True))
        for grad_frame, view, own_splats, own_features, own_gradients, *targets in reversed(images):
            if not len(own_splats):
                continue
            with _synchronise_streams(splats):
                shared.draw_frame(own_splats, own_features, view)
                copy_corner(grad_frame, rasteriser.grad_image, *grad_frame.shape)
                sources = rasteriser.blend_splats_backward(absolute_gradient=absgrad is not None)
                splat_transfer.pop_splat_gradients(shared.buffers, own_gradients)
                for source, target in zip(sources, targets, strict=True):
                    if target is not None:
                        splat_transfer.copy_matrix(source, target)
        for owner in ctx.absgrad_owners:
            owner.absgrad = absgrad.reshape(owner.shape).to(owner)
        return grad_splats, grad_features, None, None, None, None, None


def _split_rows(counts: Sequence[int], *tensors: Any) -> list[Any]:
    return [[None] * len(counts) if tensor is None else tensor.detach().split(counts) for tensor in tensors]
