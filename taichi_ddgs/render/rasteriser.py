"""The kernel sequence of the forward and backward passes over `GaussianBuffers`. It reads nothing back to the host."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.device import runtime
from taichi_ddgs.device.buffers import DeviceArray, allocate_counters, allocate_zeros
from taichi_ddgs.device.language import Static, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import Projection, SortOrder
from taichi_ddgs.render import blend_cpu, blend_cpu_backward, blend_gpu, layout, tiles
from taichi_ddgs.render.gaussian_buffers import GaussianBuffers
from taichi_ddgs.render.project import cull_gaussians, project_gaussians
from taichi_ddgs.render.sort import sort_tiles
from taichi_ddgs.render.variant import FEATURE_GROUP, BlendVariant

Outputs = Literal["colour", "geometry", "all"]
MAX_PIXELS = 2**26
_MAX_ARRAY_LENGTH = 2**30 - 1
"""Vulkan and Metal compute the byte offset of an array's element in 32 bits."""


@dataclass(frozen=True)
class RenderSettings:
    outputs: Outputs = "all"
    projection: Projection = "exact"
    filter_variance: float = 0.3
    """In pixels². The `2dgs` projection ignores it."""
    near: float = 0.0
    sh_degree: int = 3
    plane_normals: bool = False
    """Use the normal of a 3D Gaussian's plane of maximum response, instead of its shortest axis."""
    sort_order: SortOrder = "depth"
    antialiased: bool = False
    """Scale opacity so that the screen filter preserves a splat's integral, as in Mip-Splatting."""
    centre_depths: bool = False
    """See `BlendVariant`."""
    min_gradient_transmittance: float = layout.TRANSMITTANCE_MIN
    """See `BlendVariant`."""


class Rasteriser:
    """Draws into `image`, shaped (channel, row, column), whose top left corner holds the frame.

    When a frame overflows the buffer of tile-splat intersections, it and all later frames are empty, with zero
    gradients, until `grow_intersection_buffer` is called. So a caller may draw many frames between checks, and replay
    the dropped ones.
    """

    def __init__(self, buffers: GaussianBuffers, count: int = 0) -> None:
        device = runtime.start()
        self.buffers, self.count = buffers, count
        self.max_intersection_count = min(2**27, device.memory // 128)
        """A frame with more intersections is drawn in several passes, which is slower but bounds the memory."""
        self.image: Any = DeviceArray(ti.f32, (1, 1, 1))
        self.frame_shape = 0, 0, 0
        self.binning_status = allocate_counters(tiles.STATUS_LENGTH)
        self._gradient: Any = None
        self._tiles, self._bin_offsets = tiles.allocate_tile_arrays(1)
        self._intersections = tiles.allocate_intersections(2**16)
        self._pass_count = 1
        self._blend_kernels = blend_gpu if device.is_gpu else blend_cpu
        self._tile_ranges: list[Any] = []
        self._settings = RenderSettings()
        self._variant = BlendVariant(0, "exact")
        self._placeholder = DeviceArray(ti.f32, (1, 1))
        """The argument for an array that the kernel's variant does not use."""
        self._features: Any = self._placeholder
        self._first_features = range(1)
        self._partial_gradients: Any = None

    @property
    def grad_image(self) -> Any:
        """The loss's gradient with respect to `image`, which the caller fills before `backward`."""
        if self._gradient is None or self._gradient.shape != self.image.shape:
            self._gradient = DeviceArray(ti.f32, self.image.shape)
        return self._gradient

    def forward(self, camera: Camera, settings: RenderSettings) -> None:
        self.project_gaussians(camera, settings)
        self.blend_splats(camera, settings)

    def project_gaussians(self, camera: Camera, settings: RenderSettings) -> None:
        """The first half of `forward`: from `buffers.parameters` to `buffers.splats` and `buffers.is_visible`."""
        check_image_size(camera.width, camera.height)
        self._settings = settings
        cull_gaussians(self.buffers, self.count, pack_pose_and_uniforms(camera, settings))
        project_gaussians(self.buffers, self.buffers.is_visible, settings.antialiased, False)

    def blend_splats(self, camera: Camera, settings: RenderSettings, features: Any = None) -> None:
        """The second half of `forward`.

        `features` is an array with a row per splat, and a number of columns from `pad_feature_count`. They are
        blended like colours, into the channels after those of `settings.outputs`.
        """
        channel_count = layout.CHANNEL_COUNTS[settings.outputs]
        feature_count = 0 if features is None else features.shape[1]
        launch_count = -(-feature_count // self._blend_kernels.MAX_FEATURE_COUNT) or 1
        self._variant = BlendVariant(
            channel_count,
            settings.projection,
            settings.centre_depths,
            feature_count // launch_count,
            min_gradient_transmittance=settings.min_gradient_transmittance,
        )
        self._features = self._placeholder if features is None else features
        self._first_features = range(0, feature_count or 1, self._variant.feature_count or 1)
        self.frame_shape = channel_count + feature_count, camera.height, camera.width
        if prod(self.frame_shape) > _MAX_ARRAY_LENGTH:
            raise DdgsError(f"a frame of shape {self.frame_shape} exceeds the limit of {_MAX_ARRAY_LENGTH:,} values")
        shape = tuple(map(max, self.image.shape, self.frame_shape))
        if shape != self.image.shape:
            self.image = DeviceArray(ti.f32, shape if prod(shape) <= _MAX_ARRAY_LENGTH else self.frame_shape)
        if self._intersections.shape[0] >= self._get_intersection_limit() + tiles.BLOCK_LENGTH and feature_count:
            self._intersections = tiles.allocate_intersections(self._get_intersection_limit())
        tile_count = tiles.count_tiles(camera.width, camera.height)
        if tile_count > self._tiles.shape[0]:
            self._tiles, self._bin_offsets = tiles.allocate_tile_arrays(tile_count)
        self._tile_ranges = tiles.split_tiles(camera.width, camera.height, self._pass_count)
        for tile_range in self._tile_ranges:
            self._draw_tile_range(tile_range)

    def pad_feature_count(self, feature_count: int) -> int:
        """The least number of features, not below `feature_count`, that divides evenly among the blending launches."""
        multiple = -(-feature_count // self._blend_kernels.MAX_FEATURE_COUNT) * FEATURE_GROUP
        return -(-feature_count // multiple) * multiple

    def backward(self, pose_gradient: bool = False) -> None:
        """Adds the last frame's gradients to `buffers.gradients` and optionally to the pose's gradient."""
        self.blend_splats_backward()
        self.project_gaussians_backward(pose_gradient)

    def blend_splats_backward(self, absolute_gradient: bool = False) -> tuple[Any, Any]:
        """The first half of `backward`: from `grad_image` to `buffers.splats.grad`.

        Returns two device arrays with a row per splat: the gradient of the features, if there are any, and with
        `absolute_gradient` the sum over pixels of the absolute gradient of CENTRE.
        """
        variant = replace(self._variant, absolute_gradient=absolute_gradient)
        if not variant.feature_count:  # FLAT has no gradient
            variant = replace(variant, channel_count=min(variant.channel_count, layout.FLAT))
        grad_features = allocate_zeros(ti.f32, self._features.shape) if variant.feature_count else self._placeholder
        absolute = allocate_zeros(ti.f32, (max(self.count, 1), 2)) if absolute_gradient else self._placeholder
        for tile_range in self._tile_ranges:
            if len(self._tile_ranges) > 1:
                self._draw_tile_range(tile_range)
            lists = self.buffers, tile_range, self._tiles, self._intersections
            for first_feature in self._first_features:
                arguments = *lists, self.image, self.grad_image, self._features, first_feature, grad_features, absolute
                if self._blend_kernels is blend_gpu:
                    blend_gpu.blend_splats_backward(*arguments, variant)
                else:
                    partial_gradients = self._reserve_partial_gradients(variant)
                    blend_cpu_backward.blend_splats_backward(*arguments, partial_gradients, variant)
        return grad_features, absolute

    def project_gaussians_backward(self, pose_gradient: bool = False) -> None:
        """The second half of `backward`. It also zeroes `buffers.splats.grad` for the next frame."""
        buffers = self.buffers
        _finalise_splat_gradients(buffers)
        project_gaussians.grad(buffers, buffers.has_gradient, self._settings.antialiased, pose_gradient)

    def pop_pose_gradient(self) -> np.ndarray:
        """The (3, 4) gradient summed since the last call. Waits for the device."""
        gradient = self.buffers.pose_offsets.grad.to_numpy().reshape(-1, 3, 4).sum(axis=0, dtype=np.float64)
        self.buffers.pose_offsets.grad.fill(0)
        return gradient

    def count_intersections(self) -> int:
        """The number of tile-splat intersections in the last frame. Waits for the device."""
        rows = self._tiles.to_numpy()[: self._tile_ranges[-1][tiles.END_TILE]]
        return int((rows[:, tiles.END] - rows[:, tiles.START]).sum())

    def grow_intersection_buffer(self) -> bool:
        """Grows the buffer and returns True if it overflowed since the last call. Waits for the device."""
        required_length = int(self.binning_status[tiles.REQUIRED_CAPACITY]) * tiles.BLOCK_LENGTH
        if required_length:
            limit = self._get_intersection_limit()
            if self._intersections.shape[0] < limit:
                self._intersections = tiles.allocate_intersections(min(2 * required_length, limit))
            self._pass_count *= -(-required_length // limit)
            self.binning_status.fill(0)
        return required_length > 0

    def draw(self, camera: Camera, settings: RenderSettings) -> None:
        """`forward`, repeated until the intersection buffer does not overflow."""
        self.forward(camera, settings)
        while self.grow_intersection_buffer():
            self.forward(camera, settings)

    def _get_intersection_limit(self) -> int:
        limit = self.max_intersection_count
        if self._blend_kernels is blend_cpu and self.buffers.differentiable:
            # A row of partial gradients is several times as long as one of `intersections`.
            limit = limit * 8 // replace(self._variant, absolute_gradient=True).gradient_width
        return max(limit, self.count + tiles.BLOCK_LENGTH)  # one tile's list must fit

    def _reserve_partial_gradients(self, variant: BlendVariant) -> Any:
        length = self._intersections.shape[0] * variant.gradient_width
        if self._partial_gradients is None or self._partial_gradients.shape[0] < length:
            self._partial_gradients = DeviceArray(ti.f32, length)
        return self._partial_gradients

    def _draw_tile_range(self, tile_range: Any) -> None:
        tiles.bin_splats(
            self.buffers, tile_range, self._tiles, self._bin_offsets, self._intersections, self.binning_status
        )
        sort_tiles(tile_range, self._tiles, self._intersections)
        lists = self.buffers, tile_range, self._tiles, self._intersections
        for first_feature in self._first_features:
            self._blend_kernels.blend_splats(*lists, self.image, self._features, first_feature, self._variant)


def check_image_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS or width < 0:
        raise DdgsError(f"cannot draw {width}×{height} pixels: the limit is {MAX_PIXELS:,}")


def pack_pose_and_uniforms(camera: Camera, settings: RenderSettings) -> Any:
    uniforms = np.empty(layout.UNIFORM_COUNT)
    uniforms[layout.FOCAL : layout.FILTER] = camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height
    variances = (0, layout.LOW_PASS_VARIANCE) if settings.projection == "2dgs" else (settings.filter_variance, 0)
    uniforms[[layout.FILTER, layout.LOW_PASS]], uniforms[layout.NEAR] = variances, settings.near
    uniforms[layout.EXACT], uniforms[layout.SH_DEGREE] = settings.projection != "affine", settings.sh_degree
    uniforms[layout.PLANE_NORMALS] = settings.plane_normals
    uniforms[layout.SORT_BY_DISTANCE] = settings.sort_order == "distance"
    return camera.camera_from_world[:3].ravel().tolist() + uniforms.tolist()


@kernel
def _finalise_splat_gradients(buffers: Static):
    """Marks the Gaussians that have a gradient, so that later stages skip the others.

    It also converts the gradient of log(opacity), which blending accumulates, to that of opacity.
    """
    for i in range(buffers.count[None]):
        touched = False
        if buffers.is_visible[i]:
            gradient = layout.load_splat(buffers.splats.grad, i)
            touched = (gradient != 0).any()
            if touched:
                buffers.splats.grad[i, layout.OPACITY] = gradient[layout.OPACITY] / buffers.splats[i, layout.OPACITY]
        buffers.has_gradient[i] = ti.select(touched, 1, 0)
