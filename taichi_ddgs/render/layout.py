"""The indices of a Gaussian's parameters, a projected splat's components, the rendered channels and the uniforms."""

from typing import Any

from taichi_ddgs.device.language import Static, Vector, ti

# A Gaussian's parameters. Coefficient k of colour channel c is at SH + 3k + c.
MEAN, LOG_SCALE, ROTATION, OPACITY_LOGIT, SH = 0, 3, 6, 10, 11
GRADIENT_WIDTH = SH + 3
"""The number of leading parameters whose gradients are stored."""
FLAT_LOG_SCALE = -1000.0
"""Represents -inf on the device, where fast-math compilation does not preserve infinities."""

# A projected splat (docs/method.md). For a pixel at (dx, dy) from CENTRE, with w = CONIC_CHOLESKY:
#   Q = (w0·dx + w1·dy)² + (w2·dy)²      L = 1 - INVERSE_DEPTH_SLOPE·(dx, dy)
#   ρ² = Q / (L² + THICKNESS·Q)          depth = Z·L / (L² + THICKNESS·Q)
# w2 is only used squared, so its sign encodes whether the Gaussian is 2D (negative) or 3D.
CENTRE, CONIC_CHOLESKY, INVERSE_DEPTH_SLOPE, THICKNESS, Z, OPACITY, COLOUR, CAMERA_NORMAL = 0, 2, 5, 7, 8, 9, 10, 13
SPLAT_WIDTH = 16
ProjectedSplat: Any = ti.types.vector(SPLAT_WIDTH, ti.f32)

# The rendered channels. All but MEDIAN_DEPTH and DISTORTION are sums weighted by blending, not divided by ALPHA.
RGB, ALPHA, NORMAL, DEPTH, MEDIAN_DEPTH, DISTORTION, FLAT = 0, 3, 4, 7, 8, 9, 10
CHANNEL_COUNTS = {"colour": 4, "geometry": 10, "all": 11}
"""The number of leading channels that each value of `outputs` renders."""

ALPHA_MIN, ALPHA_MAX = 1 / 255, 0.99
"""As in 3DGS: a lower alpha is skipped, and a higher one is clamped so that 1 / (1 - alpha) stays bounded."""
TRANSMITTANCE_MIN = 1e-3
"""A pixel is saturated below this transmittance. Stopping there saves blending, and errs by under 1/4 of 1/255."""
LOW_PASS_VARIANCE = 0.5
"""In pixels². Under the `2dgs` projection, a splat's response is at least a screen Gaussian's of this variance."""

# The uniforms: intrinsics and render settings.
FOCAL, PRINCIPAL, SIZE = 0, 2, 4
FILTER, LOW_PASS, NEAR, EXACT, SH_DEGREE, PLANE_NORMALS, SORT_BY_DISTANCE, UNIFORM_COUNT = range(6, 14)


def count_parameters(sh_degree: int) -> int:
    return SH + 3 * (sh_degree + 1) ** 2


@ti.func
def slice_vector(vector: Vector, first: Static, length: Static) -> Any:
    return ti.Vector([vector[first + k] for k in ti.static(range(length))])


@ti.func
def load_columns(field: Static, row: int, first: Static, length: Static) -> Any:
    """Some components of one element of a vector field, without loading the others."""
    return ti.Vector([field[row][first + k] for k in ti.static(range(length))])


@ti.func
def load_splat(splats: Static, i: int) -> Any:
    return ti.Vector([splats[i, k] for k in ti.static(range(SPLAT_WIDTH))])


@ti.func
def compute_median3(values: Vector) -> float:
    a, b, c = values
    return ti.max(ti.min(a, b), ti.min(ti.max(a, b), c))


@ti.func
def load_normal(image: Static, x: int, y: int) -> Any:
    return ti.Vector([image[NORMAL + k, y, x] for k in ti.static(range(3))])
