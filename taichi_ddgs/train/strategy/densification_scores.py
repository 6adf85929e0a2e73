"""Accumulates per-Gaussian densification scores, after the backward pass of blending and before that of projection."""

from taichi_ddgs.device.language import Array, Static, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.rng import sample_normal3
from taichi_ddgs.images.cache import ImageRegion
from taichi_ddgs.render.layout import (
    CAMERA_NORMAL,
    CENTRE,
    CONIC_CHOLESKY,
    FOCAL,
    INVERSE_DEPTH_SLOPE,
    MEDIAN_DEPTH,
    OPACITY,
    SIZE,
    THICKNESS,
    Z,
    load_normal,
    load_splat,
    slice_vector,
)
from taichi_ddgs.render.tiles import REQUIRED_CAPACITY
from taichi_ddgs.train.pixel_pairs import get_image_size, load_gain, load_pixel_pair

SCORES = "densification_scores"
"""The attribute with these two columns."""
SCORE_SUM, VISIBLE_COUNT, SCORE_WIDTH = range(3)

_MAX_OCCLUSION = 4.0
"""In pixel widths behind the median depth, beyond its own thickness: a splat any deeper is hidden, and is not
scored.
"""
_MAX_TILT = 0.5
"""In radians. Tilt from the surface counts as error up to this, so that plain curved parts get small splats."""
ERROR_SCORE_SCALE = 0.04
"""Puts error scores on the scale of `densify_threshold`."""


@ti.func
def _add_score(scores: Static, i: int, score: float, count: float):
    if score < 1e15:  # false for NaN too
        scores[i] = scores[i] + ti.Vector([score, count])


@kernel
def accumulate_gradient_scores(buffers: Static, scores: Static, status: Array):
    """The score of 3DGS: the norm of the gradient by a splat's screen position, in normalised device coordinates."""
    for i in range(buffers.count[None]):
        if buffers.is_visible[i] != 0 and status[REQUIRED_CAPACITY] == 0:
            gradient = ti.Vector([buffers.splats.grad[i, CENTRE], buffers.splats.grad[i, CENTRE + 1]])
            _add_score(scores, i, (gradient * slice_vector(buffers.uniforms[None], SIZE, 2) / 2).norm(), 1.0)


@kernel
def accumulate_error_scores(
    buffers: Static,
    scores: Static,
    image: Array,
    colours: Array,
    region: ImageRegion,
    gains: Array,
    view_index: int,
    seed: int,
):
    """The error, in colour and tilt, at one random point of each splat in the surface, times opacity and width^1.5.

    Unlike a gradient it does not cancel over a large splat. It is summed over the views, not averaged, so that what
    every photograph shows gets more Gaussians than what few do.
    """
    for i in range(buffers.count[None]):
        if buffers.is_visible[i]:
            splat = load_splat(buffers.splats, i)
            u, v, _ = sample_normal3(seed, i)
            dy = v / splat[CONIC_CHOLESKY + 2]
            offset = ti.Vector([(u - splat[CONIC_CHOLESKY + 1] * dy) / splat[CONIC_CHOLESKY], dy])
            pixel = slice_vector(splat, CENTRE, 2) + offset
            if (pixel >= 0).all() and (pixel < get_image_size(region)).all():
                x, y = ti.cast(pixel, ti.i32)
                depth = image[MEDIAN_DEPTH, y, x] * (1 - slice_vector(splat, INVERSE_DEPTH_SLOPE, 2).dot(offset))
                tolerance = _MAX_OCCLUSION / buffers.uniforms[None][FOCAL] + ti.sqrt(splat[THICKNESS])
                if 0 < splat[Z] < depth * (1 + tolerance):
                    normal = load_normal(image, x, y).normalized(1e-9)
                    error = ti.min((normal - slice_vector(splat, CAMERA_NORMAL, 3)).norm(), _MAX_TILT)
                    for c in ti.static(range(3)):
                        rendered, target, _slope = load_pixel_pair(
                            image, colours, region, load_gain(gains, view_index, c), c, x, y
                        )
                        error += ti.abs(rendered - target)
                    width = ti.rsqrt(ti.abs(splat[CONIC_CHOLESKY] * splat[CONIC_CHOLESKY + 2]))
                    _add_score(scores, i, ERROR_SCORE_SCALE * error * splat[OPACITY] * width * ti.sqrt(width), 0.0)
