"""Weighted normalised cross-correlation (NCC) of a reference patch with a source view, under a plane's homography.

A plane is (q, ∂q/∂x, ∂q/∂y), where q is inverse depth and x and y are in pixels: on a plane, q is linear in them.
"""

from typing import Any

from taichi_ddgs.device.language import Static, Vector, clamp_max, clamp_min, is_gpu, ti
from taichi_ddgs.device.workgroup import WorkgroupArray
from taichi_ddgs.images.cache import (
    HEIGHT,
    NEIGHBOUR_COUNT,
    OFFSET,
    WIDTH,
    get_image_region,
    load_view_pair,
    unpack_bytes,
)
from taichi_ddgs.render.layout import MEDIAN_DEPTH, load_normal

RADIUS = 3
"""In pixels. A larger patch matches weaker texture, and blurs fine relief and depth edges."""
SAMPLE_COUNT = 24
"""Every other pixel of the 7×7 window, in a checkerboard, which halves the cost."""
_SAMPLE_OFFSETS_X = [(2 * k + 1) % 7 - RADIUS for k in range(SAMPLE_COUNT)]
_SAMPLE_OFFSETS_Y = [(2 * k + 1) // 7 - RADIUS for k in range(SAMPLE_COUNT)]

_BILATERAL_GREY_SCALE = 40.0
"""The difference from the centre, in grey levels, at which a sample's weight is 1/4. Lower keeps occlusion edges
sharper, but discards high-contrast texture."""
_BILATERAL_DEPTH_SCALE = 3.0
"""Likewise for a rendered depth's distance from the plane, in pixel footprints. Lower discards steep relief."""
_NOISE_VARIANCE = 0.3
"""In squared grey levels, added to each patch's variance. Higher suppresses matches of noise, and of faint texture."""
_MAX_REFINEMENT_VIEW_COUNT = 8
"""Source views per pixel in a Gauss-Newton step. More average out more noise; time grows in proportion."""

# A patch is a vector of five arrays of SAMPLE_COUNT values: x offsets, y offsets, weights that sum to 1,
# weight × standardised grey level, and the rendered inverse depth minus the plane's.
_X, _Y, _WEIGHT, _GREY, _INVERSE_DEPTH_RESIDUAL = (k * SAMPLE_COUNT for k in range(5))
_INITIAL_PATCH = [*map(float, _SAMPLE_OFFSETS_X + _SAMPLE_OFFSETS_Y), *[1.0] * SAMPLE_COUNT, *[0.0] * 2 * SAMPLE_COUNT]


@ti.func
def create_patch() -> Any:
    return ti.Vector(_INITIAL_PATCH)


@ti.func
def load_reference_patch(patch: Static, greys: Static, image_region: Vector, x: int, y: int) -> float:
    """Fills `patch` around (x, y). Returns its standard deviation in grey levels, or 0 if it crosses the border."""
    contrast = 0.0
    if ti.min(x, y) >= RADIUS and x < image_region[WIDTH] - RADIUS and y < image_region[HEIGHT] - RADIUS:
        centre_index = image_region[OFFSET] + y * image_region[WIDTH] + x
        centre_grey = greys[centre_index] & 255
        weight_sum, grey_sum, square_sum = 0.0, 0.0, 0.0
        for k in ti.static(range(SAMPLE_COUNT)):  # apart, so that the next loop vectorises
            index = centre_index + _SAMPLE_OFFSETS_Y[k] * image_region[WIDTH] + _SAMPLE_OFFSETS_X[k]
            patch[_GREY + k] = float((greys[index] & 255) - centre_grey)
        for k in range(SAMPLE_COUNT):
            grey = patch[_GREY + k]
            weight = patch[_WEIGHT + k] / (1 + grey * grey * (1 / _BILATERAL_GREY_SCALE**2)) ** 2
            patch[_WEIGHT + k] = weight
            weight_sum = weight_sum + weight
            grey_sum, square_sum = grey_sum + weight * grey, square_sum + weight * grey * grey
        mean = grey_sum / weight_sum
        variance = ti.max(square_sum / weight_sum - mean * mean, 0.0)
        contrast, inverse_deviation = ti.sqrt(variance), ti.rsqrt(variance + _NOISE_VARIANCE)
        for k in range(SAMPLE_COUNT):
            patch[_WEIGHT + k] /= weight_sum
            patch[_GREY + k] = (patch[_GREY + k] - mean) * inverse_deviation * patch[_WEIGHT + k]
    return contrast


@ti.func
def _get_rendered_pixel(patch: Static, k: int, level: int, region: Vector, pixel: Vector) -> Any:
    sample = (pixel + ti.cast(ti.Vector([patch[_X + k], patch[_Y + k]]), ti.i32)) >> level
    return ti.max(ti.min(sample, (region[WIDTH:] >> level) - 1), 0)


@ti.func
def fit_patch_to_depth(
    patch: Static, image: Static, level: int, depth_scale: float, region: Vector, intrinsics: Vector, pixel: Vector
) -> Any:
    """Deforms a new `patch` to follow the rendered depth around `pixel`, and returns the tangent plane there.

    `image` is rendered `level` pyramid levels coarser than `region`, with depths `depth_scale` times the cache's. A
    planar patch would match best inside a convex surface, and would extend silhouettes into the background.
    """
    u, v = pixel >> level
    centre = (ti.Vector([u, v]) + 0.5) * (1 << level)
    normal = load_normal(image, u, v)
    plane = _make_plane(intrinsics, centre.x, centre.y, image[MEDIAN_DEPTH, v, u] / depth_scale, normal)
    residual_scale = intrinsics[0] / (plane[0] * _BILATERAL_DEPTH_SCALE)
    for k in range(SAMPLE_COUNT):  # apart, so that the next loop vectorises
        column, row = _get_rendered_pixel(patch, k, level, region, pixel)
        patch[_INVERSE_DEPTH_RESIDUAL + k] = image[MEDIAN_DEPTH, row, column]
    for k in range(SAMPLE_COUNT):
        column, row = _get_rendered_pixel(patch, k, level, region, pixel)
        plane_q = plane[0] + plane[1:].dot(ti.Vector([column - u, row - v]) * (1 << level))
        residual = depth_scale / clamp_min(patch[_INVERSE_DEPTH_RESIDUAL + k], depth_scale * 1e-3) - plane_q
        scaled_square = (residual * residual_scale) ** 2
        patch[_WEIGHT + k] = 1 / (1 + scaled_square) ** 2 + 1e-6
        patch[_INVERSE_DEPTH_RESIDUAL + k] = ti.select(scaled_square < 9, residual, 0.0)
    plane[0] += plane[1:].dot(pixel + 0.5 - centre)
    return plane


@ti.func
def _locate_sample(patch: Static, region: Vector, warp: Vector, k: int, is_deformed: Static) -> Any:
    """The index of sample k's word in the source image, and its bilinear fractions."""
    position = warp[:, 0] + patch[_X + k] * warp[:, 1] + patch[_Y + k] * warp[:, 2]
    if ti.static(is_deformed):
        displaced = position + patch[_INVERSE_DEPTH_RESIDUAL + k] * warp[:, 3]
        position = clamp_max(clamp_min(displaced, 0.0), region[WIDTH:] - 1.0)
    cell = ti.cast(position, ti.i32)
    return region[OFFSET] + cell.y * region[WIDTH] + cell.x, position - cell


@ti.func
def _locate_samples(patch: Static, region: Vector, warp: Vector, is_deformed: Static) -> Any:
    """A CPU locates the samples in a loop of their own. In a loop that gathers, LLVM leaves the indices scalar."""
    if ti.static(is_gpu()):
        return 0
    else:
        indices, fractions = WorkgroupArray(SAMPLE_COUNT, ti.i32), WorkgroupArray(2 * SAMPLE_COUNT)
        for k in range(SAMPLE_COUNT):
            indices[k], fraction = _locate_sample(patch, region, warp, k, is_deformed)
            fractions[k], fractions[SAMPLE_COUNT + k] = fraction
        return [indices, fractions]


@ti.func
def _get_sample_location(
    located_samples: Static, patch: Static, region: Vector, warp: Vector, k: int, is_deformed: Static
) -> Any:
    if ti.static(is_gpu()):
        return _locate_sample(patch, region, warp, k, is_deformed)
    else:
        return located_samples[0][k], ti.Vector([located_samples[1][k], located_samples[1][SAMPLE_COUNT + k]])


@ti.func
def compute_ncc(
    patch: Static, greys: Static, view_pairs: Static, pair: Vector, x: int, y: int, plane: Vector, is_deformed: Static
) -> Any:
    """Matches `patch` in the source view of `pair` = (view, level, row of `view_pairs`).

    Returns the NCC, its derivative with respect to q, and the Gauss-Newton estimate of minus its second derivative.
    The NCC is -1 if the warped patch leaves the source image, or its area changes more than tenfold.
    """
    region = get_image_region(view_pairs, pair[0], pair[1], pair[2])
    homography, epipole = load_view_pair(view_pairs, pair[0], pair[1], pair[2])
    warped = homography @ ti.Vector([x + 0.5, y + 0.5, 1.0]) + plane[0] * epipole
    warped_dx, warped_dy = homography[:, 0] + plane[1] * epipole, homography[:, 1] + plane[2] * epipole

    # Over a 7×7 patch, the homography differs from its affine approximation by about 0.01 pixels.
    inverse_z = 1 / ti.max(warped.z, 1e-9)
    centre = warped[:2] * inverse_z
    step_x = (warped_dx[:2] - centre * warped_dx.z) * inverse_z
    step_y = (warped_dy[:2] - centre * warped_dy.z) * inverse_z
    step_q = (epipole[:2] - centre * epipole.z) * inverse_z
    centre -= 0.5
    extent, area = RADIUS * (ti.abs(step_x) + ti.abs(step_y)) + 0.01, step_x.cross(step_y)
    ncc, derivative, curvature = -1.0, 0.0, 0.0
    if area > 0.1 and area < 10 and (centre > extent).all() and (centre + extent < region[WIDTH:] - 1).all():
        centre_grey = float(greys[region[OFFSET] + int(centre.y) * region[WIDTH] + int(centre.x)] & 255)
        sums = ti.Vector.zero(ti.f32, 7)
        warp = ti.Matrix.cols([centre, step_x, step_y, step_q])
        located_samples = _locate_samples(patch, region, warp, is_deformed)
        for k in range(SAMPLE_COUNT):
            index, fraction = _get_sample_location(located_samples, patch, region, warp, k, is_deformed)
            a, b, c, d = ti.cast(unpack_bytes(greys[index]), ti.f32)
            top_grey, grey_dxdy = a + fraction.x * (b - a), d - c - (b - a)
            grey_dy = c - a + fraction.x * grey_dxdy
            grey = top_grey + fraction.y * grey_dy - centre_grey
            grey_dq = (b - a + fraction.y * grey_dxdy) * step_q.x + grey_dy * step_q.y
            weight, reference = patch[_WEIGHT + k], patch[_GREY + k]
            sums += ti.Vector(
                [
                    weight * grey,
                    weight * grey * grey,
                    reference * grey,
                    weight * grey_dq,
                    weight * grey_dq * grey_dq,
                    weight * grey_dq * grey,
                    reference * grey_dq,
                ]
            )
        mean, mean_dq = sums[0], sums[3]
        inverse_variance = 1 / (ti.max(sums[1] - mean * mean, 0.0) + _NOISE_VARIANCE)
        covariance = sums[5] - mean * mean_dq
        ncc = sums[2] * ti.sqrt(inverse_variance)
        derivative = sums[6] * ti.sqrt(inverse_variance) - ncc * covariance * inverse_variance
        curvature = ti.max(sums[4] - mean_dq**2 - covariance**2 * inverse_variance, 0.0) * inverse_variance
    return ncc, derivative, curvature


@ti.func
def solve_inverse_depth_step(
    patch: Static, greys: Static, view_pairs: Static, view: int, level: int, x: int, y: int, plane: Vector
) -> Any:
    """Returns the Gauss-Newton step in q that maximises the NCC in the source views, and its inverse variance."""
    gradient, information, view_count = 0.0, 0.0, 0
    for row in range(1, 1 + NEIGHBOUR_COUNT):
        if view_count < _MAX_REFINEMENT_VIEW_COUNT and view_pairs[view, level, row, WIDTH] > 0:
            pair = ti.Vector([view, level, row])
            ncc, derivative, curvature = compute_ncc(patch, greys, view_pairs, pair, x, y, plane, True)
            # 2·(1 - NCC) estimates the noise variance. Views with NCC below 0.3 are probably occluded: zero weight.
            weight = ti.math.smoothstep(0.3, 0.7, ncc) * SAMPLE_COUNT / (2 * (1.01 - ncc))
            gradient, information = gradient + weight * derivative, information + weight * curvature
            view_count += ti.select(ncc > -1, 1, 0)
    return gradient / (information + 1e-9), information


@ti.func
def _make_plane(intrinsics: Vector, x: float, y: float, depth: float, normal: Vector) -> Any:
    """The plane through pixel (x, y) at `depth`. `normal` may have any length; its slant is limited to about 80°."""
    fx, fy, cx, cy = intrinsics
    ray = ti.Vector([(x - cx) / fx, (y - cy) / fy, 1.0])
    normal_dot_ray = ti.min(normal.dot(ray), -0.17 * normal.norm() - 1e-12)
    return ti.Vector([1.0, normal.x / (fx * normal_dot_ray), normal.y / (fy * normal_dot_ray)]) / depth
