"""Blending one splat into a pair of pixels, and its backward pass. The CPU and GPU kernels are built from these.

A per-pixel value is a `Pair`, and a pixel's state is a list of them. The two pixels share the loads of the splat and
the additions to its gradient. There are no branches, so that a CPU can vectorise.
"""

from typing import Any

from taichi_ddgs.device.language import Static, Vector, clamp_max, ti
from taichi_ddgs.render.layout import (
    ALPHA,
    ALPHA_MAX,
    ALPHA_MIN,
    CAMERA_NORMAL,
    CENTRE,
    COLOUR,
    CONIC_CHOLESKY,
    DEPTH,
    DISTORTION,
    FLAT,
    INVERSE_DEPTH_SLOPE,
    LOW_PASS_VARIANCE,
    MEDIAN_DEPTH,
    NORMAL,
    RGB,
    THICKNESS,
    TRANSMITTANCE_MIN,
    Z,
    slice_vector,
)

Pair: Any = ti.types.vector(2, ti.f32)

# During blending, a pixel's state has one component per channel, with transmittance in place of ALPHA. With geometry,
# a last component holds the first splat's depth. DEPTH and DISTORTION are moments about it, to avoid cancellation.
TRANSMITTANCE = ALPHA

# In the backward pass, `grad_pixel` has the same layout. ALPHA, DEPTH and DISTORTION are the coefficients of
# ∂loss/∂weight as a polynomial in (depth - mean depth). After them come the mean depth and, with centre depths, alpha.
_MEAN_DEPTH, _FINAL_ALPHA = DISTORTION + 1, DISTORTION + 2
_APPEARANCE_CHANNELS = (*range(RGB, RGB + 3), *range(NORMAL, NORMAL + 3))

# The backward pass runs front to back. Its `ray_state` holds the transmittance, the sum of weight × ∂loss/∂weight over
# this splat and later ones and, with centre depths, the sum of weight × (depth - mean depth) over earlier ones.
RAY_TRANSMITTANCE, SUFFIX_SUM, _OFFSET_SUM = range(3)


@ti.func
def evaluate_gaussian(rho_squared: Vector) -> Any:
    """exp(-ρ²/2) as a polynomial to the 8th power, within 2e-5 wherever alpha can reach ALPHA_MIN.

    `ti.exp` would prevent vectorisation on a CPU, and takes three special-function instructions on CUDA.
    """
    x = clamp_max(rho_squared, 12.0)
    root = 1 + x * (-0.0624921977 + x * (1.94689365e-3 + x * (-3.90403016e-5 + x * 4.53290633e-7)))
    root *= root
    root *= root
    return root * root


@ti.func
def _compute_offsets(splat: Vector, x: Vector, y: Vector) -> Any:
    dx, dy = x - splat[CENTRE], y - splat[CENTRE + 1]
    u, v = splat[CONIC_CHOLESKY] * dx + splat[CONIC_CHOLESKY + 1] * dy, splat[CONIC_CHOLESKY + 2] * dy
    return dx, dy, u, v, u * u + v * v, 1 - splat[INVERSE_DEPTH_SLOPE] * dx - splat[INVERSE_DEPTH_SLOPE + 1] * dy


@ti.func
def intersect_splat(splat: Vector, x: Vector, y: Vector, variant: Static) -> Any:
    """At the point of maximum response on the ray of pixel (x, y): ρ², depth, and 1 / the denominator of both.

    The last is 0 where 2DGS's low-pass filter gives the greater response.
    """
    dx, dy, _, _, quadratic, linear = _compute_offsets(splat, x, y)
    rho_squared, depth, inverse_denominator = quadratic, Pair(splat[Z]), Pair(1.0)
    if ti.static(variant.is_exact):
        inverse_denominator = 1 / (linear * linear + splat[THICKNESS] * quadratic + 1e-18)
        rho_squared, depth = quadratic * inverse_denominator, splat[Z] * linear * inverse_denominator
    if ti.static(variant.projection == "2dgs"):
        low_pass = (dx * dx + dy * dy) * (1 / LOW_PASS_VARIANCE)
        depth = ti.select(low_pass < rho_squared, splat[Z], depth)
        inverse_denominator = ti.select(low_pass < rho_squared, 0.0, inverse_denominator)
        rho_squared = clamp_max(low_pass, rho_squared)
    return rho_squared, depth, inverse_denominator


@ti.func
def compute_alpha(opacity: Vector, rho_squared: Vector, depth: Vector, near: float, variant: Static) -> Any:
    """For any number of pixels."""
    alpha = clamp_max(opacity * evaluate_gaussian(rho_squared), ALPHA_MAX)
    alpha = ti.select(alpha >= ALPHA_MIN, alpha, 0.0)
    return ti.select(depth > near, alpha, 0.0) if ti.static(variant.is_exact) else alpha


@ti.func
def _compute_weight(alpha: Vector, transmittance: Vector, min_transmittance: Static) -> Any:
    return ti.select(transmittance >= min_transmittance, alpha * transmittance, 0.0)


@ti.func
def blend_splat(splat: Vector, alpha: Vector, hit_depth: Vector, state: Static, variant: Static) -> Any:
    """Composites `splat` behind the previous ones in `state`, and returns its weight. It also takes scalars."""
    transmittance = state[TRANSMITTANCE]
    weight = _compute_weight(alpha, transmittance, TRANSMITTANCE_MIN)
    state[TRANSMITTANCE] = transmittance - weight
    for c in ti.static(range(3)):
        state[RGB + c] = state[RGB + c] + weight * splat[COLOUR + c]
    if ti.static(variant.has_geometry):
        for c in ti.static(range(3)):
            state[NORMAL + c] = state[NORMAL + c] + weight * splat[CAMERA_NORMAL + c]
        depth = splat[Z] if ti.static(variant.centre_depths) else hit_depth
        state[variant.channel_count] = ti.select(transmittance == 1, depth, state[variant.channel_count])
        offset = depth - state[variant.channel_count]
        weighted_offset = weight * offset
        if ti.static(variant.centre_depths):
            state[DISTORTION] = state[DISTORTION] + 2 * (weighted_offset * (1 - transmittance) - weight * state[DEPTH])
        else:
            state[DISTORTION] = state[DISTORTION] + weighted_offset * offset
        state[DEPTH] = state[DEPTH] + weighted_offset
        state[MEDIAN_DEPTH] = ti.select(transmittance > 0.5, depth, state[MEDIAN_DEPTH])
    if ti.static(variant.channel_count > FLAT):
        state[FLAT] = state[FLAT] + weight * ti.select(splat[CONIC_CHOLESKY + 2] < 0, 1.0, 0.0)
    return weight


@ti.func
def write_pixel(image: Static, x: int, y: int, state: Vector, variant: Static):
    """For one pixel, whose `state` is a vector."""
    pixel = slice_vector(state, 0, variant.channel_count)
    alpha = 1 - state[TRANSMITTANCE]
    pixel[ALPHA] = alpha
    if ti.static(variant.has_geometry):
        pixel[DEPTH] = state[DEPTH] + alpha * state[variant.channel_count]
        if ti.static(not variant.centre_depths):
            pixel[DISTORTION] = ti.max(alpha * state[DISTORTION] - state[DEPTH] ** 2, 0.0)
        pixel[MEDIAN_DEPTH] = ti.select(state[TRANSMITTANCE] <= 0.5, state[MEDIAN_DEPTH], 0.0)
    for c in ti.static(range(variant.channel_count)):
        image[c, y, x] = pixel[c]


@ti.func
def prepare_pixel_gradient(pixel: Vector, gradient: Vector, first_feature: int, variant: Static) -> Any:
    """One pixel's `grad_pixel` and first `ray_state`, as vectors, from its channels and their gradients.

    They exclude the features. Only the launch whose `first_feature` is 0 differentiates the other channels.
    """
    grad_pixel = ti.Vector.zero(ti.f32, variant.grad_pixel_length)
    ray_state = ti.Vector.unit(variant.ray_state_length, RAY_TRANSMITTANCE, ti.f32)
    for c in ti.static(range(variant.channel_count)):
        grad_pixel[c] = (
            ti.select(first_feature == 0, gradient[c], 0.0) if ti.static(variant.feature_count) else gradient[c]
        )
        if ti.static(c != MEDIAN_DEPTH):
            ray_state[SUFFIX_SUM] += ti.static(2 if c == DISTORTION else 1) * grad_pixel[c] * pixel[c]
    if ti.static(variant.has_geometry):
        alpha = ti.max(pixel[ALPHA], 1e-6)
        grad_pixel[_MEAN_DEPTH] = pixel[DEPTH] / alpha
        grad_pixel[ALPHA] += grad_pixel[DEPTH] * grad_pixel[_MEAN_DEPTH]
        if ti.static(variant.centre_depths):
            grad_pixel[_FINAL_ALPHA] = alpha
        else:
            grad_pixel[ALPHA] += grad_pixel[DISTORTION] * pixel[DISTORTION] / alpha
            grad_pixel[DISTORTION] *= alpha
    return grad_pixel, ray_state


@ti.func
def _dot_channels(grad_pixel: Static, channel: Static, splat: Vector, component: Static) -> Any:
    return (
        grad_pixel[channel] * splat[component]
        + grad_pixel[channel + 1] * splat[component + 1]
        + grad_pixel[channel + 2] * splat[component + 2]
    )


@ti.func
def blend_splat_backward(
    splat: Vector,
    alpha: Vector,
    hit_depth: Vector,
    feature_grad_weight: Vector,
    grad_pixel: Static,
    ray_state: Static,
    variant: Static,
) -> Any:
    """Advances `ray_state`, and returns the splat's weight and the gradients of log(alpha) and of its depth.

    `feature_grad_weight` is the dot product of the splat's features and the pixel's gradients for them.
    """
    transmittance, min_transmittance = ray_state[RAY_TRANSMITTANCE], ti.static(variant.min_gradient_transmittance)
    odds, weight = alpha / (1 - alpha), _compute_weight(alpha, transmittance, min_transmittance)
    grad_weight, grad_depth = grad_pixel[ALPHA] + _dot_channels(grad_pixel, RGB, splat, COLOUR), Pair(0.0)
    if ti.static(variant.feature_count > 0):
        grad_weight += feature_grad_weight
    ray_state[RAY_TRANSMITTANCE] = transmittance - weight
    if ti.static(variant.has_geometry):
        grad_weight += _dot_channels(grad_pixel, NORMAL, splat, CAMERA_NORMAL)
        if ti.static(variant.centre_depths):
            offset, grad_distortion = splat[Z] - grad_pixel[_MEAN_DEPTH], 2 * grad_pixel[DISTORTION]
            slope = grad_pixel[DEPTH] + grad_distortion * (2 - 2 * transmittance - grad_pixel[_FINAL_ALPHA])
            grad_weight += offset * slope - 2 * grad_distortion * ray_state[_OFFSET_SUM]
            grad_depth = weight * (slope + grad_distortion * weight)
            ray_state[_OFFSET_SUM] = ray_state[_OFFSET_SUM] + weight * offset
        else:
            offset = ti.select(alpha > 0, hit_depth - grad_pixel[_MEAN_DEPTH], 0.0)
            distortion_slope = offset * grad_pixel[DISTORTION]
            slope = grad_pixel[DEPTH] + distortion_slope
            grad_weight += offset * slope
            grad_depth = weight * (slope + distortion_slope)
        grad_median = ti.select(transmittance > 0.5, grad_pixel[MEDIAN_DEPTH], 0.0)
        grad_depth += ti.select(ray_state[RAY_TRANSMITTANCE] <= 0.5, grad_median, 0.0)
    own_term = weight * grad_weight
    ray_state[SUFFIX_SUM] = ray_state[SUFFIX_SUM] - own_term
    grad_log_alpha = ti.select(transmittance >= min_transmittance, own_term - ray_state[SUFFIX_SUM] * odds, 0.0)
    return weight, ti.select(alpha < ALPHA_MAX, grad_log_alpha, 0.0), grad_depth


@ti.func
def compute_appearance_gradient(weight: Vector, grad_pixel: Static, variant: Static) -> Any:
    """The pair's gradient for the splat's components from COLOUR on. Without geometry it omits the normal."""
    return ti.Vector([weight.dot(grad_pixel[c]) for c in ti.static(_APPEARANCE_CHANNELS) if c < variant.channel_count])


@ti.func
def intersect_splat_backward(
    splat: Vector, x: Vector, y: Vector, ray_hit: Static, grad_log_alpha: Vector, grad_depth: Vector, variant: Static
) -> Any:
    """The pair's gradient for the splat's components before COLOUR, and its absolute gradient for CENTRE.

    `ray_hit` is `intersect_splat`'s result. The OPACITY component is the gradient of log(opacity).
    """
    dx, dy, u, v, quadratic, linear = _compute_offsets(splat, x, y)
    _, depth, inverse_denominator = ray_hit
    # `slope` is -2 × the gradient of Q, and `grad_denominator` is twice that of L² + THICKNESS·Q.
    slope, grad_linear, grad_denominator, grad_z = grad_log_alpha, Pair(0.0), Pair(0.0), grad_depth
    if ti.static(variant.is_exact):
        slope = grad_log_alpha * inverse_denominator
        grad_numerator = Pair(0.0) if ti.static(variant.centre_depths) else grad_depth * inverse_denominator
        grad_denominator = slope * (quadratic * inverse_denominator) - grad_numerator * (depth + depth)
        slope -= grad_denominator * splat[THICKNESS]
        grad_linear = grad_denominator * linear + grad_numerator * splat[Z]
        if ti.static(not variant.centre_depths):
            grad_z = grad_numerator * linear
    low_pass_slope = Pair(0.0)
    if ti.static(variant.projection == "2dgs"):
        low_pass_slope = ti.select(inverse_denominator == 0, grad_log_alpha * (1 / LOW_PASS_VARIANCE), 0.0)
        grad_z = ti.select(inverse_denominator == 0, grad_depth, grad_z)
    pull_u, pull_v = slope * u, slope * v  # the negated gradients of u and v
    grad_centre = _compute_centre_gradient(splat, pull_u.sum(), pull_v.sum(), grad_linear.sum(), variant)
    grad_x, grad_y = _compute_centre_gradient(splat, pull_u, pull_v, grad_linear, variant)
    if ti.static(variant.projection == "2dgs"):
        grad_x, grad_y = grad_x + low_pass_slope * dx, grad_y + low_pass_slope * dy
    gradient = ti.Vector(
        [
            grad_x.sum() if ti.static(variant.projection == "2dgs") else grad_centre[0],
            grad_y.sum() if ti.static(variant.projection == "2dgs") else grad_centre[1],
            -(pull_u * dx).sum(),
            -pull_u.dot(dy),
            -pull_v.dot(dy),
            -(grad_linear * dx).sum() if ti.static(variant.is_exact) else 0.0,
            -grad_linear.dot(dy) if ti.static(variant.is_exact) else 0.0,
            0.5 * grad_denominator.dot(quadratic) if ti.static(variant.is_exact) else 0.0,
            grad_z.sum(),
            grad_log_alpha.sum(),
        ]
    )
    return gradient, ti.Vector([ti.abs(grad_x).sum(), ti.abs(grad_y).sum()])


@ti.func
def _compute_centre_gradient(
    splat: Vector, pull_u: Vector, pull_v: Vector, grad_linear: Vector, variant: Static
) -> Any:
    grad_x = pull_u * splat[CONIC_CHOLESKY]
    grad_y = pull_u * splat[CONIC_CHOLESKY + 1] + pull_v * splat[CONIC_CHOLESKY + 2]
    if ti.static(variant.is_exact):
        grad_x += grad_linear * splat[INVERSE_DEPTH_SLOPE]
        grad_y += grad_linear * splat[INVERSE_DEPTH_SLOPE + 1]
    return grad_x, grad_y
