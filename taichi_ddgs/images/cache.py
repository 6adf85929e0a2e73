"""Image pyramids of the photographs on the device, with the relative geometry of each view and its source views."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Photo, View
from taichi_ddgs.device import runtime
from taichi_ddgs.device.buffers import DeviceArray
from taichi_ddgs.device.language import Array, OutputArray, Static, Vector, is_gpu, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.host.threads import map_in_parallel
from taichi_ddgs.images.neighbours import choose_neighbours

LEVEL_COUNT = 5
"""Pyramid levels per image. Each has half the width and height of the previous one."""
NEIGHBOUR_COUNT = 12
"""Source views per reference view. A pixel is matched in the first few that see it, so more cover the image better."""

# A colour pixel is a 32-bit word of red, green, blue and a coverage byte. The coverage is IGNORED (excluded from losses
# and matching), UNKNOWN (no alpha channel), or a known alpha from CLEAR (transparent) to 255.
IGNORED, UNKNOWN, CLEAR = 0, 1, 2

ImageRegion: Any = ti.types.vector(3, ti.i32)
"""The location of one image in a buffer: the index of its first word, and its size in pixels."""
OFFSET, WIDTH, HEIGHT = range(3)

# Each row of `view_pairs[view, level]` starts with an image region. Row 0 is the reference view, followed by its
# INTRINSICS. The other rows are its source views, with WIDTH 0 in unused rows. Reference pixel (x, y) at inverse depth
# q maps to the homogeneous source pixel INFINITE_HOMOGRAPHY·(x, y, 1) + q·EPIPOLE.
INTRINSICS, INFINITE_HOMOGRAPHY, EPIPOLE = 3, 3, 12
_OFFSET_ALIGNMENT = 256
"""In words. `view_pairs` stores offsets divided by this, so that float32 represents them exactly."""
_BYTES_PER_PIXEL = 11
"""Two words, times 4/3 for the coarser levels."""


def scale_camera_to_level(camera: Camera, level: int) -> Camera:
    """The camera of pyramid level `level`. Each halving drops an odd last row or column."""
    intrinsics = {name: getattr(camera, name) / 2**level for name in ("fx", "fy", "cx", "cy")}
    return replace(camera, width=max(camera.width >> level, 1), height=max(camera.height >> level, 1), **intrinsics)


def partition_views(cameras: Sequence[Camera], memory: int | None = None) -> list[list[int]]:
    """Splits the view indices into the fewest random subsets whose `ImageCache` each fits in `memory` bytes."""
    memory = memory or min(runtime.start().memory // 6, 2**31)
    max_view_count = max(3, memory // (_BYTES_PER_PIXEL * max(camera.width * camera.height for camera in cameras)))
    shuffled_indices = np.random.default_rng(0).permutation(len(cameras))
    return [sorted(part.tolist()) for part in np.array_split(shuffled_indices, -(-len(cameras) // max_view_count))]


class ImageCache:
    """The pyramids of `views`, in two buffers with the same layout.

    `colours` has one RGB and coverage word per pixel. `greys` has the four grey levels of the 2×2 block that starts at
    the pixel, so that a bilinear sample costs one load.
    """

    def __init__(
        self,
        views: Sequence[View],
        cameras: Sequence[Camera],
        depths: np.ndarray,
        supervise_alpha_in_mask: bool = False,
        progress: Progress = ignore_progress,
        finest_level: int = 0,
    ) -> None:
        """`cameras` and `depths`, as `choose_neighbours` takes them, are normalised. `supervise_alpha_in_mask` sets
        alpha to 1 in subject masks. Levels below `finest_level` are not kept.
        """
        sizes = np.array([[(c.width, c.height) for c in _make_level_cameras(camera)] for camera in cameras])
        word_counts = -(-sizes.prod(axis=-1) // _OFFSET_ALIGNMENT) * _OFFSET_ALIGNMENT
        word_counts[:, :finest_level] = 0
        # The coarsest levels come first, so that a shorter array can hold data for them at the same offsets.
        ends = word_counts.T[::-1].cumsum().reshape(LEVEL_COUNT, -1)[::-1].T
        self._level_ends, offsets = ends[-1].tolist(), ends - word_counts
        # Each view's discarded levels pass through the same scratch space at the end.
        scratch_counts = sizes.prod(axis=-1).max(axis=0)[:finest_level]
        offsets[:, :finest_level] += scratch_counts.cumsum() - scratch_counts
        self._regions = np.dstack([offsets, sizes])
        word_count = self._level_ends[0] + int(scratch_counts.sum())
        self.colours, self.greys = (DeviceArray(ti.i32, word_count) for _ in range(2))
        packed_photos = map_in_parallel(lambda view: _pack_photo(view.load(), supervise_alpha_in_mask), views)
        for index, words in enumerate(packed_photos):
            _upload_image(self.colours, self.get_region(index, 0), words)
            for level in range(LEVEL_COUNT):
                finer_region = self.get_region(index, max(level - 1, 0))
                _build_level(self.colours, self.greys, finer_region, self.get_region(index, level))
            progress("Loading photographs", index + 1, len(views))
        self.view_pairs = DeviceArray(ti.f32, (len(views), LEVEL_COUNT, 1 + NEIGHBOUR_COUNT, EPIPOLE + 3))
        self.cameras = list(cameras)
        self.choose_source_views(depths)

    def choose_source_views(self, depths: np.ndarray) -> None:
        self.source_depths = depths
        """The depths that the source views were chosen for."""
        self.neighbours = choose_neighbours(self.cameras, depths, NEIGHBOUR_COUNT)
        self.set_cameras(self.cameras)

    def count_words(self, level: int) -> int:
        """The length of a buffer that holds the regions of `level` and of all coarser levels."""
        return self._level_ends[level]

    def get_region(self, view: int, level: int) -> Any:
        return self._regions[view, level].tolist()

    def set_cameras(self, cameras: Sequence[Camera]) -> None:
        """Recomputes `view_pairs` for new poses. The choice of source views is unchanged."""
        self.cameras = list(cameras)
        view_pairs = np.zeros(self.view_pairs.shape, np.float32)
        level_from_full = np.array([np.diag([0.5**level, 0.5**level, 1]) for level in range(LEVEL_COUNT)])
        for view, camera in enumerate(cameras):
            view_pairs[view, :, 0, INTRINSICS : INTRINSICS + 4] = [
                (c.fx, c.fy, c.cx, c.cy) for c in _make_level_cameras(camera)
            ]
            for row, source in enumerate([view, *self.neighbours[view]]):
                view_pairs[view, :, row, : HEIGHT + 1] = self._regions[source] // (_OFFSET_ALIGNMENT, 1, 1)
                if row:
                    source_from_reference = cameras[source].camera_from_world @ np.linalg.inv(camera.camera_from_world)
                    rotation, translation = source_from_reference[:3, :3], source_from_reference[:3, 3]
                    source_intrinsics = level_from_full @ cameras[source].intrinsics
                    homographies = source_intrinsics @ rotation @ np.linalg.inv(level_from_full @ camera.intrinsics)
                    epipoles = source_intrinsics @ translation
                    view_pairs[view, :, row, INFINITE_HOMOGRAPHY:] = np.c_[homographies.reshape(-1, 9), epipoles]
        self.view_pairs.from_numpy(view_pairs)

    def read_image(self, view: int, level: int) -> np.ndarray:
        """(height, width, 4) uint8: RGB and the coverage byte."""
        _, width, height = self._regions[view, level]
        words = np.empty((height, width), np.int32)
        _download_image(self.colours, self.get_region(view, level), words)
        return words.view(np.uint8).reshape(height, width, 4)


def _make_level_cameras(camera: Camera) -> list[Camera]:
    return [scale_camera_to_level(camera, level) for level in range(LEVEL_COUNT)]


def _pack_photo(photo: Photo, supervise_alpha_in_mask: bool) -> np.ndarray:
    packed = np.array(Image.fromarray(photo.rgb).convert("RGBA"))  # several times as fast as a strided copy
    if photo.alpha is not None:
        packed[..., 3] = np.maximum(photo.alpha, CLEAR)
    elif photo.subject is not None and supervise_alpha_in_mask:
        # A subject mask says nothing of the alpha outside it, and is eroded because its boundary is imprecise.
        packed[..., 3] = np.where(_erode_mask(photo.subject, 2), np.uint8(255), np.uint8(UNKNOWN))
    else:
        packed[..., 3] = UNKNOWN
    words = packed.view(np.int32)[..., 0]
    return words if photo.valid is None else np.where(photo.valid, words, IGNORED)


def _erode_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """By a square. Shifted views take a fraction of the time of SciPy's filters, which convert each line to float64."""
    padded, (height, width) = np.pad(mask, radius, "edge"), mask.shape
    rows = np.logical_and.reduce([padded[dy : dy + height] for dy in range(2 * radius + 1)])
    return np.asarray(np.logical_and.reduce([rows[:, dx : dx + width] for dx in range(2 * radius + 1)]))


@ti.func
def unpack_bytes(word: int) -> Any:
    return ti.Vector([word & 255, (word >> 8) & 255, (word >> 16) & 255, (word >> 24) & 255])


@ti.func
def _pack_bytes(values: Vector) -> int:
    return values[0] | (values[1] << 8) | (values[2] << 16) | (values[3] << 24)


@ti.func
def load_pixel(words: Static, image_region: Vector, x: int, y: int) -> Any:
    return words[image_region[OFFSET] + y * image_region[WIDTH] + x]


@ti.func
def load_pixel_clamped(words: Static, image_region: Vector, x: int, y: int) -> int:
    """Clamps `x` and `y` to the right and bottom edges. They must not be negative."""
    return load_pixel(words, image_region, ti.min(x, image_region[WIDTH] - 1), ti.min(y, image_region[HEIGHT] - 1))


@ti.func
def get_image_region(view_pairs: Static, view: int, level: int, row: int) -> Any:
    image_region = ti.cast(ti.Vector([view_pairs[view, level, row, k] for k in ti.static(range(3))]), ti.i32)
    return image_region * ti.Vector([_OFFSET_ALIGNMENT, 1, 1])


@ti.func
def load_view_pair(view_pairs: Static, view: int, level: int, row: int) -> Any:
    """The infinite homography and the epipole."""
    values = ti.Vector([view_pairs[view, level, row, INFINITE_HOMOGRAPHY + k] for k in ti.static(range(12))])
    return ti.Matrix.rows([values[0:3], values[3:6], values[6:9]]), values[9:12]


@ti.func
def get_intrinsics(view_pairs: Static, view: int, level: int) -> Any:
    """(fx, fy, cx, cy)"""
    return ti.Vector([view_pairs[view, level, 0, INTRINSICS + k] for k in ti.static(range(4))])


@ti.func
def _compute_grey(word: int) -> int:
    channels = unpack_bytes(word)
    return (85 * channels[0] + 107 * channels[1] + 64 * channels[2] + 128) >> 8


@ti.func
def _load_grey_column(colours: Static, region: Vector, x: int, y: int) -> int:
    """The grey levels of pixel (x, y) and of the one below it, in bytes 0 and 2."""
    upper, lower = load_pixel_clamped(colours, region, x, y), load_pixel_clamped(colours, region, x, y + 1)
    return _compute_grey(upper) | (_compute_grey(lower) << 16)


@ti.func
def _count_row_threads(width: int) -> int:
    """A GPU has a thread for each pixel. A CPU has one for each row, which avoids a call and a division per pixel."""
    return width if ti.static(is_gpu()) else 1


@ti.func
def _get_end_column(first_column: int, width: int) -> int:
    return first_column + 1 if ti.static(is_gpu()) else width


@kernel
def _upload_image(words: Array, image_region: ImageRegion, image: Array):
    for y, first_column in ti.ndrange(image.shape[0], _count_row_threads(image.shape[1])):
        for x in range(first_column, _get_end_column(first_column, image.shape[1])):
            words[image_region[OFFSET] + y * image_region[WIDTH] + x] = image[y, x]


@kernel
def _download_image(words: Array, image_region: ImageRegion, image: OutputArray):
    for y, x in image:
        image[y, x] = words[image_region[OFFSET] + y * image_region[WIDTH] + x]


@kernel
def _build_level(colours: Array, greys: Array, finer_region: ImageRegion, region: ImageRegion):
    """Box-filters `finer_region` into `region`, unless they are the same, and then computes the greys of `region`."""
    filtered_height = ti.select(finer_region[OFFSET] == region[OFFSET], 0, region[HEIGHT])
    for y, first_column in ti.ndrange(filtered_height, _count_row_threads(region[WIDTH])):
        for x in range(first_column, _get_end_column(first_column, region[WIDTH])):
            total, min_coverage = ti.Vector([2, 2, 2, 2]), 255  # 2 makes the shift round to nearest
            for dy, dx in ti.static(ti.ndrange(2, 2)):
                channels = unpack_bytes(load_pixel_clamped(colours, finer_region, 2 * x + dx, 2 * y + dy))
                total, min_coverage = total + channels, ti.min(min_coverage, channels[3])
            total >>= 2
            total[3] = ti.select(min_coverage < CLEAR, min_coverage, total[3])  # IGNORED and UNKNOWN are not averaged
            colours[region[OFFSET] + y * region[WIDTH] + x] = _pack_bytes(total)
    for y, first_column in ti.ndrange(region[HEIGHT], _count_row_threads(region[WIDTH])):
        left = _load_grey_column(colours, region, first_column, y)
        for x in range(first_column, _get_end_column(first_column, region[WIDTH])):
            right = _load_grey_column(colours, region, x + 1, y)
            greys[region[OFFSET] + y * region[WIDTH] + x], left = left | (right << 8), right
