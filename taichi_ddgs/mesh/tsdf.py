"""A truncated signed distance field (TSDF) over a fixed set of voxel blocks, on the device."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from taichi_ddgs.device.buffers import allocate_zeros, upload_array
from taichi_ddgs.device.language import Array, OutputArray, Static, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.mesh import sampling
from taichi_ddgs.mesh.block_layout import BLOCK_SIZE, unpack_keys
from taichi_ddgs.mesh.sampling import MIN_INCIDENCE_COSINE, Intrinsics, Pose, Vec2, Vec3

TRUNCATION = 2.5
"""In voxels, or in pixel footprints where those are larger. Wider averages more noise, and thickens thin parts."""
MIN_TRUNCATION_TO_NOISE_RATIO = 1.25
"""A narrower band clips the depth noise asymmetrically, which biases the surface. A wider one thickens thin parts."""
BLOCKS_PER_PAGE = 1 << 15
"""Keeps each device array within the 128 MB that every Vulkan device can address."""
_VOXELS_PER_BLOCK = BLOCK_SIZE**3

WEIGHT, DISTANCE, VIEW_COUNT, FREE_SPACE_SCORE, SUBJECT, SUPPORT, COLOUR = range(7)
"""The channels of a voxel. DISTANCE, and those from SUBJECT on, are weighted sums. VIEW_COUNT counts the views
that have the voxel in their truncation band. FREE_SPACE_SCORE is the total confidence of the views that have it in
free space, minus that of the views in VIEW_COUNT."""
CHANNEL_COUNT = COLOUR + 3

UNKNOWN, FREE_SPACE, UNCONFIRMED, CONFIRMED = range(4)
"""The states of a voxel: unobserved or masked out; empty, with no distance; measured by too few views; or by enough."""
MAX_SUPPORT = 31
"""A voxel's support is stored in the five bits above its state."""


@dataclass(frozen=True)
class VoxelBlocks:
    """An integrated TSDF on the host. Each array except `keys` starts with the axes (block, x, y, z)."""

    keys: np.ndarray
    distances: np.ndarray
    """In voxels, positive outside, NaN where unknown."""
    colours: np.ndarray
    states: np.ndarray
    support: np.ndarray
    """From 0 to `MAX_SUPPORT`."""
    truncation: float
    """Approximate, in voxels."""


class TsdfVolume:
    """The blocks named by `keys`, with the first voxel of block (0, 0, 0) at the origin of the uploaded maps' frame."""

    def __init__(self, keys: np.ndarray, voxel_size: float, depth_noise: float = 0.0) -> None:
        """`depth_noise` is in pixel footprints."""
        self._keys, self.voxel_size = keys, voxel_size
        self._band_width = max(TRUNCATION, MIN_TRUNCATION_TO_NOISE_RATIO * depth_noise)
        self._pages = []
        for start in range(0, len(keys), BLOCKS_PER_PAGE):
            origins = unpack_keys(keys[start : start + BLOCKS_PER_PAGE]).astype(np.float32) * BLOCK_SIZE
            voxels = allocate_zeros(ti.f32, (len(origins), _VOXELS_PER_BLOCK, CHANNEL_COUNT))
            self._pages.append((upload_array(origins), voxels))

    def integrate(self, pixels: Any, intrinsics: Any, pose: Any) -> None:
        """Adds one depth map, as `upload_depth_map` returns it."""
        for origins, voxels in self._pages:
            _integrate_blocks(origins, voxels, float(self.voxel_size), self._band_width, pixels, intrinsics, pose)

    def move_to_host(self, min_view_count: int) -> VoxelBlocks:
        """Frees the device memory, so the volume cannot be used afterwards."""
        distances = np.empty((len(self._keys), BLOCK_SIZE, BLOCK_SIZE, BLOCK_SIZE), np.float32)
        words = np.empty(distances.shape, np.int32)
        for start in range(0, len(self._keys), BLOCKS_PER_PAGE):
            page = slice(start, start + BLOCKS_PER_PAGE)
            _resolve_voxels(self._pages.pop(0)[1], min_view_count, distances[page].reshape(-1), words[page].reshape(-1))
        word_bytes = words.view(np.uint8).reshape(*distances.shape, 4)
        colours, states = word_bytes[..., :3], word_bytes[..., 3] & 3
        distances[states == UNKNOWN] = np.nan
        return VoxelBlocks(self._keys, distances, colours, states, word_bytes[..., 3] >> 2, self._band_width)


@kernel
def _integrate_blocks(
    origins: Array,
    voxels: Array,
    voxel_size: float,
    band_width: float,
    pixels: Array,
    intrinsics: Intrinsics,
    pose: Pose,
):
    for block in range(origins.shape[0]):
        axes = pose[:, :3] * voxel_size
        origin = axes @ ti.Vector([origins[block, axis] for axis in ti.static(range(3))]) + pose[:, 3]
        if _may_intersect_frustum(pixels, intrinsics, origin, 2 * BLOCK_SIZE * voxel_size):
            for voxel in range(_VOXELS_PER_BLOCK):
                offset = ti.Vector([voxel // BLOCK_SIZE**2, voxel // BLOCK_SIZE % BLOCK_SIZE, voxel % BLOCK_SIZE])
                point = origin + axes @ offset
                xy = sampling.project_point(pixels, intrinsics, point)
                if xy[0] >= 0:
                    _integrate_voxel(voxels, block, voxel, voxel_size, band_width, pixels, intrinsics, point, xy)


@ti.func
def _may_intersect_frustum(pixels: Static, intrinsics: Intrinsics, centre: Vec3, radius: float) -> int:
    """Conservative: false only if the camera-space sphere is entirely outside the view frustum."""
    slopes = ti.max(intrinsics[2:], ti.Vector([pixels.shape[1], pixels.shape[0]]) - intrinsics[2:]) / intrinsics[:2]
    return centre[2] > -radius and (abs(centre[:2]) - radius - slopes * (centre[2] + radius)).max() < 0


@ti.func
def _integrate_voxel(
    voxels: Static,
    block: int,
    voxel: int,
    voxel_size: float,
    band_width: float,
    pixels: Static,
    intrinsics: Intrinsics,
    point: Vec3,
    xy: Vec2,
):
    footprint = point[2] / intrinsics[0]
    truncation = ti.max(TRUNCATION * voxel_size, band_width * footprint)
    if sampling.gather_channel(pixels, xy, sampling.DEPTH).max() > point[2] - 3 * truncation:  # most are occluded
        depth, slant = sampling.sample_depth_and_slant(pixels, intrinsics, xy)
        bilinear_weights = sampling.compute_bilinear_weights(xy)
        confidence = sampling.gather_channel(pixels, xy, sampling.CONFIDENCE).dot(bilinear_weights)
        z_distance, cosine = depth - point[2], slant * point[2] / point.norm()
        distance = z_distance * slant
        if z_distance * ti.select(cosine < MIN_INCIDENCE_COSINE, 0.5, slant) > truncation:
            voxels[block, voxel, FREE_SPACE_SCORE] = voxels[block, voxel, FREE_SPACE_SCORE] + confidence
        elif cosine >= MIN_INCIDENCE_COSINE and distance > -truncation:
            # The falloff is symmetric in the distance, so that noise does not bias the surface. It also decreases far
            # behind the surface along the ray, where the voxel may belong to the other side of a thin part.
            falloff = ti.math.clamp(1.5 + 1.5 * ti.min(-abs(distance), 0.5 * z_distance) / truncation, 0.01, 1)
            weight = confidence * falloff * (cosine * ti.min(voxel_size / footprint, 2)) ** 2
            subject = sampling.gather_channel(pixels, xy, sampling.SUBJECT).dot(bilinear_weights)
            support = weight * sampling.gather_channel(pixels, xy, sampling.SUPPORT).dot(bilinear_weights)
            r, g, b = weight * sampling.sample_colour(pixels, xy)
            free_space_score = -confidence * falloff
            terms = [weight, weight * distance / voxel_size, 1, free_space_score, weight * subject, support, r, g, b]
            for channel in ti.static(range(CHANNEL_COUNT)):
                voxels[block, voxel, channel] = voxels[block, voxel, channel] + terms[channel]  # += would be atomic


@kernel
def _resolve_voxels(voxels: Array, min_view_count: int, distances: OutputArray, words: OutputArray):
    """Writes each voxel's mean distance, and its RGB colour, state and support as the four bytes of a word."""
    for block, voxel in ti.ndrange(voxels.shape[0], _VOXELS_PER_BLOCK):
        weight, view_count = ti.max(voxels[block, voxel, WEIGHT], 1e-30), voxels[block, voxel, VIEW_COUNT]
        distance = voxels[block, voxel, DISTANCE] / weight
        state = ti.select(view_count >= min_view_count, CONFIRMED, ti.select(view_count > 0, UNCONFIRMED, UNKNOWN))
        # Free-space observations decide only the sign. Averaged in, they would erode the surface at every silhouette.
        if voxels[block, voxel, FREE_SPACE_SCORE] > 0 and distance <= 0:
            distance, state = 1.0, FREE_SPACE
        if voxels[block, voxel, SUBJECT] < 0:
            state = UNKNOWN
        word = state << 24 | int(MAX_SUPPORT * voxels[block, voxel, SUPPORT] / weight + 0.5) << 26
        for channel in ti.static(range(3)):
            word |= int(voxels[block, voxel, COLOUR + channel] / weight + 0.5) << 8 * channel
        distances[block * _VOXELS_PER_BLOCK + voxel] = distance
        words[block * _VOXELS_PER_BLOCK + voxel] = word
