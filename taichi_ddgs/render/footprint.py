"""The screen region where a splat's alpha reaches ALPHA_MIN: an ellipse, unless the splat nears the camera's plane."""

from typing import Any

from taichi_ddgs.device.language import Vector, clamp_max, clamp_min, ti
from taichi_ddgs.render.layout import (
    ALPHA_MIN,
    CENTRE,
    CONIC_CHOLESKY,
    INVERSE_DEPTH_SLOPE,
    OPACITY,
    THICKNESS,
    Z,
    slice_vector,
)

# The components of a footprint. At dx pixels right of X, the ellipse spans
#   Y + SLOPE·dx ± HALF_HEIGHT·√(1 - dx²/HALF_WIDTH²)
# and its y is greatest at dx = BOTTOM_OFFSET. CUTOFF is the ρ² at which alpha equals ALPHA_MIN.
X, Y, HALF_WIDTH, HALF_HEIGHT, SLOPE, BOTTOM_OFFSET, SHAPE, CUTOFF, FOOTPRINT_WIDTH = range(9)
EMPTY, ELLIPSE, UNBOUNDED = 0.0, 1.0, 2.0
_MIN_DETERMINANT = 0.1
"""The outline is a parabola at 0. Above this it is bounded as an ellipse, which is faster but less stable near 0."""


@ti.func
def compute_footprint(splat: Vector, low_pass_variance: float) -> Any:
    """It also contains the footprint of a screen Gaussian of `low_pass_variance` at the splat's centre."""
    cutoff = 2 * ti.log(splat[OPACITY] / ALPHA_MIN)
    # In whitened coordinates u, the outline is k·|u|² = cutoff·(1 - whitened_slope·u)².
    w0, w1, w2 = slice_vector(splat, CONIC_CHOLESKY, 3)
    x_from_whitened, y_from_whitened = ti.Vector([1 / w0, -w1 / (w0 * w2)]), ti.Vector([0.0, 1 / w2])
    whitened_slope = splat[INVERSE_DEPTH_SLOPE] * x_from_whitened + splat[INVERSE_DEPTH_SLOPE + 1] * y_from_whitened
    k = 1 - cutoff * splat[THICKNESS]
    determinant = k - cutoff * whitened_slope.norm_sqr()
    shape = ti.select(determinant > _MIN_DETERMINANT, ti.select(splat[Z] > 0, ELLIPSE, EMPTY), UNBOUNDED)
    if not (cutoff > 0 and ti.abs(splat.sum()) < 1e30):  # below ALPHA_MIN, or not finite
        shape = EMPTY

    determinant = ti.max(determinant, _MIN_DETERMINANT)
    scale = cutoff / determinant
    skew_x, skew_y = x_from_whitened.dot(whitened_slope), y_from_whitened.dot(whitened_slope)
    xx = scale * (x_from_whitened.norm_sqr() + scale * skew_x * skew_x)
    xy = scale * (x_from_whitened.dot(y_from_whitened) + scale * skew_x * skew_y)
    yy = scale * (y_from_whitened.norm_sqr() + scale * skew_y * skew_y)
    # Adding r² / determinant to the diagonal covers a disc of radius r about the splat's centre, which is off-centre.
    dilation = scale * low_pass_variance
    area_squared = k / determinant * (scale * x_from_whitened.x * y_from_whitened.y) ** 2 + dilation * (
        xx + yy + dilation
    )
    xx, yy = xx + dilation, yy + dilation
    half_height = ti.sqrt(area_squared / xx)
    x, y = splat[CENTRE] - scale * skew_x, splat[CENTRE + 1] - scale * skew_y
    return ti.Vector([x, y, ti.sqrt(xx), half_height, xy / xx, xy * ti.rsqrt(yy), shape, cutoff])


@ti.func
def _compute_pixel_range(low: float, high: float, limit: int) -> Any:
    """The half-open range of pixels, within [0, limit), whose centres lie between `low` and `high`."""
    bounds = ti.Vector([ti.ceil(low - 0.5), ti.floor(high + 0.5)])
    return ti.cast(clamp_max(clamp_min(bounds, 0.0), float(limit)), ti.i32)


@ti.func
def compute_column_range(footprint: Vector, width: int) -> Any:
    extent = footprint[HALF_WIDTH] + 0.01
    return _compute_pixel_range(footprint[X] - extent, footprint[X] + extent, width)


@ti.func
def compute_row_range(footprint: Vector, left: int, column_count: int, height: int, margin: float) -> Any:
    """The half-open range of rows within `margin` pixels of an ellipse, in `column_count` columns from `left`."""
    first_dx = left + 0.5 - footprint[X]
    dx = clamp_max(
        clamp_min(ti.Vector([-footprint[BOTTOM_OFFSET], footprint[BOTTOM_OFFSET]]), first_dx),
        first_dx + column_count - 1,
    )
    extent = footprint[HALF_HEIGHT] * ti.sqrt(clamp_min(1 - (dx * (1 / footprint[HALF_WIDTH])) ** 2, 0.0)) + margin
    centre = footprint[Y] + footprint[SLOPE] * dx
    return _compute_pixel_range(centre[0] - extent[0], centre[1] + extent[1], height)


@ti.func
def may_overlap_rectangle(splat: Vector, cutoff: float, centre: Vector, half_size: Vector) -> bool:
    """A conservative test against the convex region √k·|u| ≤ ±√cutoff·L, linearised at the rectangle's `centre`."""
    w0, w1, w2 = slice_vector(splat, CONIC_CHOLESKY, 3)
    offset = centre - slice_vector(splat, CENTRE, 2)
    u = ti.Vector([w0 * offset.x + w1 * offset.y, w2 * offset.y])
    k = 1 - cutoff * splat[THICKNESS]
    sqrt_k, length = ti.sqrt(ti.max(k, 0.0)), ti.sqrt(u.norm_sqr() + 1e-30)
    signed_radius = ti.select(splat[Z] > 0, 1.0, -1.0) * ti.sqrt(cutoff)
    constraint = sqrt_k * length - signed_radius * (1 - slice_vector(splat, INVERSE_DEPTH_SLOPE, 2).dot(offset))
    grad_constraint = sqrt_k / length * ti.Vector([w0 * u.x, w1 * u.x + w2 * u.y]) + signed_radius * slice_vector(
        splat, INVERSE_DEPTH_SLOPE, 2
    )
    return constraint <= ti.abs(grad_constraint).dot(half_size)
