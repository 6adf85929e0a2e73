"""Rasterisation of an unwrapped mesh in texture space: the face and barycentric coordinates of each texel."""

import numpy as np
from PIL import Image
from scipy.ndimage import distance_transform_cdt

from taichi_ddgs.device.buffers import DeviceArray
from taichi_ddgs.device.language import Array, Static, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.mesh.sampling import Vec2, Vec3

CHART_PADDING = 1.5
"""In texels. Charts are extrapolated this far, so that bilinear filtering shows no seam. More needs wider gutters."""
FACE_BITS = 22
_MIN_KEY, _EMPTY_KEY = 1 << 23, 0x7F000000
"""Keys in this range, reinterpreted as floats, are normal numbers in the same order. `allocate_counters` explains why
atomic operations are on floats."""
_ROWS_PER_PAGE = 2048
"""Keeps each device array within the 128 MB that every Vulkan device can address."""


class CoveredTexels:
    """The texels of a square texture within `CHART_PADDING` of `triangles`, given as (face count, 3, 2) x and y."""

    def __init__(self, triangles: np.ndarray, size: int) -> None:
        self._triangles, self._size = np.ascontiguousarray(triangles, np.float32), size
        keys = np.empty((size, size), np.int32)
        for first_row in range(0, size, _ROWS_PER_PAGE):
            rows = slice(first_row, first_row + _ROWS_PER_PAGE)
            page = DeviceArray(ti.f32, keys[rows].shape)
            page.fill(np.int32(_EMPTY_KEY).view(np.float32).item())
            _rasterise_faces(self._triangles, first_row, page)
            keys[rows] = page.to_numpy().view(np.int32)
        self.indices = np.flatnonzero(keys != _EMPTY_KEY).astype(np.int32)
        """Into the flattened texture."""
        self.faces = keys.ravel()[self.indices] % (1 << FACE_BITS)

    def interpolate_attributes(self, page: slice, attributes: np.ndarray, out: Array) -> None:
        """Interpolates (face count, 3, n) float32 `attributes` at `indices[page]`, into `out[:, :n]`."""
        _interpolate_attributes(self._triangles, self.indices[page], self.faces[page], self._size, attributes, out)

    def build_image(self, colours: np.ndarray) -> Image.Image:
        """The texture with 8-bit `colours` at `indices`."""
        size = self._size
        image, is_empty = np.zeros((size * size, 3), np.uint8), np.ones(size * size, bool)
        image[self.indices], is_empty[self.indices] = colours, False
        # Coarse mipmap levels average texels far outside the charts, so each takes the nearest chart's colour.
        rows, columns = distance_transform_cdt(
            is_empty.reshape(size, size), return_distances=False, return_indices=True
        )
        return Image.fromarray(image[rows * size + columns])


@ti.func
def _load_corner(triangles: Static, face: int, corner: int) -> Vec2:
    return Vec2(triangles[face, corner % 3, 0], triangles[face, corner % 3, 1])


@ti.func
def _compute_barycentrics(triangles: Static, face: int, point: Vec2) -> Vec3:
    a, b, c = _load_corner(triangles, face, 0), _load_corner(triangles, face, 1), _load_corner(triangles, face, 2)
    area, weights = (b - a).cross(c - a), Vec3(1 / 3)
    if abs(area) > 1e-3:
        weights = Vec3((b - point).cross(c - b), (c - point).cross(a - c), (a - point).cross(b - a)) / area
    return weights


@kernel
def _rasterise_faces(triangles: Array, first_row: int, keys: Array):
    """A key has the distance in its high bits and the face in its low bits, so the minimum is the nearest face."""
    for face in range(triangles.shape[0]):
        a, b, c = _load_corner(triangles, face, 0), _load_corner(triangles, face, 1), _load_corner(triangles, face, 2)
        low, high = ti.floor(ti.min(a, b, c) - CHART_PADDING, int), ti.ceil(ti.max(a, b, c) + CHART_PADDING, int)
        for row in range(ti.max(low[1], first_row), ti.min(high[1], first_row + keys.shape[0])):
            for column in range(ti.max(low[0], 0), ti.min(high[0], keys.shape[1])):
                point, distance = Vec2(column, row) + 0.5, CHART_PADDING
                for corner in range(3):
                    start = _load_corner(triangles, face, corner)
                    edge = _load_corner(triangles, face, corner + 1) - start
                    t = ti.math.clamp((point - start).dot(edge) / ti.max(edge.norm_sqr(), 1e-12), 0, 1)
                    distance = ti.min(distance, (point - start - t * edge).norm())
                if abs((b - a).cross(c - a)) > 1e-3 and _compute_barycentrics(triangles, face, point).min() >= 0:
                    distance = 0.0
                if distance < CHART_PADDING:
                    key = _MIN_KEY + (int(ti.ceil(255 * distance)) << FACE_BITS | face)
                    ti.atomic_min(keys[row - first_row, column], ti.bit_cast(key, ti.f32))


@kernel
def _interpolate_attributes(triangles: Array, indices: Array, faces: Array, size: int, attributes: Array, out: Array):
    for texel in range(indices.shape[0]):
        face = faces[texel]
        weights = _compute_barycentrics(triangles, face, Vec2(indices[texel] % size, indices[texel] // size) + 0.5)
        if weights.min() < -2:  # extrapolation from a sliver triangle is ill-conditioned
            weights = ti.max(weights, 0) / ti.max(weights, 0).sum()
        for channel in range(attributes.shape[2]):
            values = Vec3([attributes[face, corner, channel] for corner in ti.static(range(3))])
            out[texel, channel] = values.dot(weights)
