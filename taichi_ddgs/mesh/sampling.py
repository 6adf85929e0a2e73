"""The `DepthMap` type, its upload, and bilinear sampling that does not interpolate across depth discontinuities."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.model import Photo
from taichi_ddgs.device.buffers import DeviceArray
from taichi_ddgs.device.language import Array, Static, ti
from taichi_ddgs.device.launch import kernel

MIN_INCIDENCE_COSINE = 0.15
"""Between the ray and the normal. Lower keeps surface seen at grazing angles, and bridges more occlusion edges."""
MAX_DEPTH_STEP = 1 / MIN_INCIDENCE_COSINE
"""In pixel footprints. A larger difference between adjacent pixels is a depth discontinuity."""
EMPTY_DEPTH = 1e18
"""The depth of a pixel whose whole ray is empty according to a mask. Device arithmetic does not support infinity."""

UNSUPPORTED, INTERPOLATED, MEASURED = -1, 0, 1
"""The values of `DepthMap.support`."""
_UNSUPPORTED_VOTE = -0.4
"""Against 1 for a supported pixel. Stereo misses much of any one view, so a minority of the views keeps a surface."""

DEPTH, CONFIDENCE, SLANT, SUBJECT, SUPPORT, COLOUR = range(6)
"""The channels of an uploaded map. SLANT converts a difference in z into a distance from the tangent plane, and is 0 if
there is none. SUBJECT is positive where the surface belongs in the mesh, and negative where not. SUPPORT is 1 where it
is measured, and otherwise 0. COLOUR has three channels."""

Vec2: Any = ti.math.vec2
Vec3: Any = ti.math.vec3
Vec4: Any = ti.math.vec4
Intrinsics: Any = Vec4
"""(fx, fy, cx, cy)"""
Pose: Any = ti.types.matrix(3, 4, ti.f32)
"""Camera from world."""


@dataclass(frozen=True, eq=False)
class DepthMap:
    """One view's depth, confidence and photograph, in the capture's own frame and units."""

    camera: Camera
    depth: np.ndarray
    """(height, width) float32 along z; 0 where there is none"""
    confidence: np.ndarray
    """(height, width) float32 from 0 to 1"""
    photo: Photo
    """At the camera's size."""
    support: np.ndarray | None = None
    """(height, width) of `MEASURED`, `INTERPOLATED` or `UNSUPPORTED`. By default, every depth counts as measured."""

    def __post_init__(self) -> None:
        shape = (self.camera.height, self.camera.width)
        masks = [
            mask for mask in (self.photo.alpha, self.photo.valid, self.photo.subject, self.support) if mask is not None
        ]
        if any(image.shape[:2] != shape for image in (self.depth, self.confidence, self.photo.rgb, *masks)):
            raise ValueError(f"depth, confidence, photo and masks must have the camera's size, {shape[1]}×{shape[0]}")

    def compute_valid_mask(self) -> np.ndarray:
        """The pixels with a finite positive depth and a positive confidence that no mask excludes."""
        is_valid = (self.depth > 0) & np.isfinite(self.depth) & (self.confidence > 0)
        if self.photo.valid is not None:
            is_valid &= self.photo.valid
        if self.photo.alpha is not None:
            is_valid &= self.photo.alpha > 0
        return is_valid

    def compute_subject_votes(self) -> np.ndarray:
        """Positive where the surface belongs in the mesh. A mask decides that if there is one, and else the support."""
        if self.photo.subject is not None:
            return np.where(self.photo.subject, np.float32(1), np.float32(-1))
        if self.photo.alpha is not None or self.support is None:
            return np.ones(self.depth.shape, np.float32)
        return np.where(self.support == UNSUPPORTED, np.float32(_UNSUPPORTED_VOTE), np.float32(1))

    def compute_empty_mask(self) -> np.ndarray:
        """The pixels whose whole ray is free space according to the masks."""
        is_empty = np.zeros(self.depth.shape, bool)
        if self.photo.alpha is not None:
            is_empty |= self.photo.alpha == 0
        if self.photo.subject is not None:
            is_empty |= ~self.photo.subject & (self.depth == 0)
        return is_empty if self.photo.valid is None else is_empty & self.photo.valid


def upload_depth_map(depth_map: DepthMap, origin: np.ndarray, scale: float) -> tuple[Any, Any, Any]:
    """The map's pixels, `Intrinsics` and `Pose` as kernel arguments, in the frame `(world - origin) / scale`."""
    camera, photo = depth_map.camera.recentred(origin, scale), depth_map.photo
    is_empty = depth_map.compute_empty_mask()
    depth = np.where(depth_map.compute_valid_mask(), depth_map.depth / scale, 0)
    depth = np.where(is_empty, EMPTY_DEPTH, depth).astype(np.float32, order="C")
    confidence = np.where(is_empty | (depth == 0), 1, depth_map.confidence).astype(np.float32, order="C")
    packed = np.empty((*depth.shape, 4), np.uint8)  # uploaded as 32-bit words: not every device has 8-bit storage
    packed[..., :3] = photo.rgb
    packed[..., 3] = 1 if depth_map.support is None else depth_map.support == MEASURED
    votes = np.ascontiguousarray(depth_map.compute_subject_votes())
    pixels = DeviceArray(ti.f32, (*depth.shape, COLOUR + 3))
    intrinsics = Intrinsics(camera.fx, camera.fy, camera.cx, camera.cy)
    _write_channels(depth, confidence, votes, packed.view(np.int32)[..., 0], intrinsics, pixels)
    return pixels, intrinsics, Pose(camera.camera_from_world[:3].tolist())


@ti.func
def _estimate_slope(depth: Static, row: int, column: int, dy: int, dx: int, max_step: float) -> Vec2:
    """The mean depth step along (dx, dy), over up to two pixels each way before a discontinuity, and the step count."""
    step_sum, step_count = 0.0, 0.0
    for side in range(2):
        sign = 2 * side - 1
        previous_depth = depth[row, column]
        for distance in range(1, 3):
            y, x = row + sign * distance * dy, column + sign * distance * dx
            if y < 0 or x < 0 or y >= depth.shape[0] or x >= depth.shape[1]:
                break
            if abs(depth[y, x] - previous_depth) > max_step:
                break
            step_sum += sign * (depth[y, x] - previous_depth)
            step_count += 1
            previous_depth = depth[y, x]
    return Vec2(step_sum / ti.max(step_count, 1), step_count)


@kernel
def _write_channels(
    depth: Array, confidence: Array, votes: Array, packed: Array, intrinsics: Intrinsics, pixels: Array
):
    for row in range(depth.shape[0]):
        for column in range(depth.shape[1]):
            z, slant = depth[row, column], 0.0
            if 0 < z < EMPTY_DEPTH / 2:
                slope_x, step_count_x = _estimate_slope(depth, row, column, 0, 1, MAX_DEPTH_STEP * z / intrinsics[0])
                slope_y, step_count_y = _estimate_slope(depth, row, column, 1, 0, MAX_DEPTH_STEP * z / intrinsics[1])
                if step_count_x > 0 and step_count_y > 0:
                    gradient = ti.Vector([slope_x, slope_y]) * intrinsics[:2] / z
                    ray = (ti.Vector([column, row]) + 0.5 - intrinsics[2:]) / intrinsics[:2]
                    slant = ti.rsqrt(gradient.norm_sqr() + (1 + gradient.dot(ray)) ** 2)
            pixels[row, column, DEPTH] = z
            pixels[row, column, CONFIDENCE] = confidence[row, column]
            pixels[row, column, SLANT] = slant
            pixels[row, column, SUBJECT] = votes[row, column]
            pixels[row, column, SUPPORT] = packed[row, column] >> 24
            for channel in ti.static(range(3)):
                pixels[row, column, COLOUR + channel] = (packed[row, column] >> 8 * channel) & 255


@ti.func
def project_point(pixels: Static, intrinsics: Intrinsics, point: Vec3) -> Vec2:
    """The image position of a camera-space point, from the first pixel's centre; -1 unless four pixels surround it."""
    xy = point[:2] / ti.max(point[2], 1e-20) * intrinsics[:2] + intrinsics[2:] - 0.5
    is_inside = point[2] > 0 and xy.min() >= 0 and xy[0] < pixels.shape[1] - 1 and xy[1] < pixels.shape[0] - 1
    return ti.select(is_inside, xy, -1.0)


@ti.func
def gather_channel(pixels: Static, xy: Vec2, c: int) -> Vec4:
    """Channel `c` of the four pixels around `xy`."""
    x, y = int(xy[0]), int(xy[1])
    return ti.Vector([pixels[y, x, c], pixels[y, x + 1, c], pixels[y + 1, x, c], pixels[y + 1, x + 1, c]])


@ti.func
def compute_bilinear_weights(xy: Vec2) -> Vec4:
    """In the order of `gather_channel`."""
    x, y = xy - ti.floor(xy)
    return ti.Vector([(1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y])


@ti.func
def sample_colour(pixels: Static, xy: Vec2) -> Vec3:
    weights = compute_bilinear_weights(xy)
    return ti.Vector([gather_channel(pixels, xy, COLOUR + c).dot(weights) for c in ti.static(range(3))])


@ti.func
def sample_depth_and_slant(pixels: Static, intrinsics: Intrinsics, xy: Vec2) -> Vec2:
    """Across a depth discontinuity, returns the minimum of the four depths and a slant of 0."""
    depths = gather_channel(pixels, xy, DEPTH)
    depth, slant = depths.min(), 0.0
    if 0 < depth < EMPTY_DEPTH / 2 and (depths.max() - depth) * intrinsics[:2].min() <= MAX_DEPTH_STEP * depth:
        weights = compute_bilinear_weights(xy)
        depth = 1 / (1 / depths).dot(weights)  # interpolating inverse depth is exact on a plane
        slant = gather_channel(pixels, xy, SLANT).dot(weights)
    return Vec2(depth, slant)
