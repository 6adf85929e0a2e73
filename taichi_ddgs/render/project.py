"""Frustum culling, and projection of 2D and 3D Gaussians to splats (docs/method.md). Taichi differentiates it."""

from math import log, sqrt
from typing import Any

from taichi_ddgs.device.language import Static, Vector, is_gpu, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.render.harmonics import evaluate_sh_colour, expand_sh_gradient
from taichi_ddgs.render.layout import (
    ALPHA_MIN,
    EXACT,
    FILTER,
    FLAT_LOG_SCALE,
    FOCAL,
    GRADIENT_WIDTH,
    LOG_SCALE,
    LOW_PASS,
    MEAN,
    NEAR,
    OPACITY_LOGIT,
    PLANE_NORMALS,
    PRINCIPAL,
    ROTATION,
    SH_DEGREE,
    SIZE,
    SPLAT_WIDTH,
    UNIFORM_COUNT,
    ProjectedSplat,
    load_columns,
    slice_vector,
)

PoseAndUniforms: Any = ti.types.vector(12 + UNIFORM_COUNT, ti.f32)
POSE_BLOCK_LENGTH = 256
"""Gaussians per task of a CPU thread. Each block sums its own gradient for the pose, so timing cannot reorder a sum."""
_CUTOFF_SIGMAS = sqrt(-2 * log(ALPHA_MIN))
"""The distance, in standard deviations, at which an opaque Gaussian's alpha falls to ALPHA_MIN."""
_MIN_OPACITY_LOGIT = log(ALPHA_MIN / (1 - ALPHA_MIN))


@ti.func
def compute_rotation_matrix(wxyz: Vector) -> Any:
    w, x, y, z = wxyz
    k = 2 / (wxyz.norm_sqr() + 1e-30)
    return ti.Matrix(
        [
            [1 - k * (y * y + z * z), k * (x * y - w * z), k * (x * z + w * y)],
            [k * (x * y + w * z), 1 - k * (x * x + z * z), k * (y * z - w * x)],
            [k * (x * z - w * y), k * (y * z + w * x), 1 - k * (x * x + y * y)],
        ]
    )


@ti.func
def compute_linear_scales(log_scales: Vector) -> Any:
    return ti.select(log_scales > FLAT_LOG_SCALE, ti.exp(ti.max(log_scales, -60.0)), 0.0)


@ti.func
def _split_pose(pose: Vector) -> Any:
    rotation = ti.Matrix.rows([slice_vector(pose, 0, 3), slice_vector(pose, 4, 3), slice_vector(pose, 8, 3)])
    return rotation, ti.Vector([pose[3], pose[7], pose[11]])


@ti.func
def store_view(buffers: Static, count: int, pose_and_uniforms: Vector):
    buffers.count[None], buffers.pose[None] = count, slice_vector(pose_and_uniforms, 0, 12)
    buffers.uniforms[None] = slice_vector(pose_and_uniforms, 12, UNIFORM_COUNT)


@kernel
def cull_gaussians(buffers: Static, count: int, pose_and_uniforms: PoseAndUniforms):
    """Stores `pose_and_uniforms`, and marks as visible the Gaussians whose bounding spheres intersect the frustum."""
    for _ in range(1):
        store_view(buffers, count, pose_and_uniforms)
    for i in range(count):
        rotation, translation = _split_pose(buffers.pose[None])
        uniforms = buffers.uniforms[None]
        centre = rotation @ load_columns(buffers.parameters, i, MEAN, 3) + translation
        log_scales = load_columns(buffers.parameters, i, LOG_SCALE, 3)
        radius = _CUTOFF_SIGMAS * ti.exp(log_scales.max())
        is_visible = (
            buffers.parameters[i][OPACITY_LOGIT] > _MIN_OPACITY_LOGIT
            and log_scales.sum() < 1e3  # false for NaN, which some drivers' exp makes finite
            and centre.z + uniforms[EXACT] * radius > uniforms[NEAR]
        )
        margin = 1 + _CUTOFF_SIGMAS * ti.sqrt(uniforms[FILTER] + uniforms[LOW_PASS])
        for axis, side in ti.static(ti.ndrange(2, 2)):
            edge_slope = (
                side * uniforms[SIZE + axis] + (2 * side - 1) * margin - uniforms[PRINCIPAL + axis]
            ) / uniforms[FOCAL + axis]
            # The affine model's Jacobian has the slope clamped to 15% of the image's size beyond either edge.
            max_slope = ti.abs(edge_slope) + 0.3 * uniforms[SIZE + axis] / uniforms[FOCAL + axis]
            plane_distance = (2 * side - 1) * (centre[axis] - edge_slope * centre.z)
            is_visible = is_visible and plane_distance < radius * ti.sqrt(1 + max_slope * max_slope)
        buffers.is_visible[i] = ti.select(is_visible, 1, 0)


@ti.func
def _orthogonalise_rows(x_row: Vector, y_row: Vector, filter_variance: float) -> Any:
    """Gram-Schmidt on the rows of a square root of the 2D covariance, with `filter_variance` added to its diagonal.

    It has less cancellation than a determinant. Returns the residual of `x_row`, the shear and the two variances.
    """
    y_variance = y_row.norm_sqr() + filter_variance
    shear = x_row.dot(y_row) / y_variance
    x_residual = x_row - shear * y_row
    return x_residual, shear, x_residual.norm_sqr() + filter_variance * (1 + shear * shear), y_variance


@ti.func
def _compute_normal(axes: Vector, log_scales: Vector, ray: Vector, use_plane_normal: float) -> Any:
    """The camera-facing unit normal: the shortest axis, or Σ⁻¹·ray if `use_plane_normal` is 1. They agree in 2D."""
    a, b, c = log_scales
    shortest_axis = ti.select(ti.Vector([a < b and a < c, b <= a and b < c, c <= a and c <= b]), 1.0, 0.0)
    variance_ratios = ti.exp(ti.max(2 * (shortest_axis.dot(log_scales) - log_scales), -40.0))
    normal = axes @ (
        (shortest_axis + use_plane_normal * (1 - shortest_axis) * variance_ratios) * (axes.transpose() @ ray)
    )
    return -normal * ti.rsqrt(normal.norm_sqr() + 1e-20)


@ti.func
def _load_pose(buffers: Static, i: int, tracks_pose: Static) -> Any:
    if ti.static(not tracks_pose):
        return buffers.pose[None]
    elif ti.static(is_gpu()):
        return buffers.pose[None] + buffers.pose_offsets[None]
    else:
        return buffers.pose[None] + buffers.pose_offsets[i // POSE_BLOCK_LENGTH]


@kernel
def project_gaussians(buffers: Static, is_selected: Static, is_antialiased: Static, tracks_pose: Static):
    """With `tracks_pose`, the adjoint adds the pose's gradient to `buffers.pose_offsets.grad`."""
    if ti.static(not is_gpu()):
        ti.loop_config(block_dim=POSE_BLOCK_LENGTH)
    for i in range(buffers.count[None]):
        if is_selected[i]:
            uniforms = buffers.uniforms[None]
            focal, principal = slice_vector(uniforms, FOCAL, 2), slice_vector(uniforms, PRINCIPAL, 2)
            is_exact = uniforms[EXACT]
            rotation, translation = _split_pose(_load_pose(buffers, i, tracks_pose))
            centre = rotation @ load_columns(buffers.parameters, i, MEAN, 3) + translation
            axes = rotation @ compute_rotation_matrix(load_columns(buffers.parameters, i, ROTATION, 4))
            log_scales = load_columns(buffers.parameters, i, LOG_SCALE, 3)
            distance = ti.sqrt(centre.norm_sqr() + 1e-30)

            # The splat divides by z, so a centre within 0.06° of the camera's plane is moved to that angle.
            z = ti.select(ti.abs(centre.z) > 1e-3 * distance, centre.z, 1e-3 * distance)
            slope = slice_vector(centre, 0, 2) / z
            size = slice_vector(uniforms, SIZE, 2)
            clamped_slope = ti.min(ti.max(slope, (-0.15 * size - principal) / focal), (1.15 * size - principal) / focal)
            jacobian_slope = is_exact * slope + (1 - is_exact) * clamped_slope
            scales_over_z = compute_linear_scales(log_scales) / z
            z_row = axes[2, :] * scales_over_z
            x_row = focal.x * (axes[0, :] * scales_over_z - jacobian_slope.x * z_row)
            y_row = focal.y * (axes[1, :] * scales_over_z - jacobian_slope.y * z_row)

            filter_variance = ti.max(uniforms[FILTER], 1e-6)
            _, shear, x_variance, y_variance = _orthogonalise_rows(x_row, y_row, filter_variance)
            inverse_sigma_x = ti.rsqrt(x_variance)
            sign = ti.select(log_scales.min() > FLAT_LOG_SCALE, 1.0, -1.0)

            # Inverse depth has a smaller filter, because the full one would bias a small disc's slope. A large disc
            # needs the full one: edge-on, a filtered outline with an unfiltered slope would cover half the screen.
            depth_filter_variance = ti.min(filter_variance, 0.01 + 10 * z_row.norm_sqr())
            x_residual, depth_shear, depth_x_variance, depth_y_variance = _orthogonalise_rows(
                x_row, y_row, depth_filter_variance
            )
            z_along_y = z_row.dot(y_row) / depth_y_variance
            z_residual = z_row - z_along_y * y_row
            depth_slope_x = (
                z_residual.dot(x_residual) + depth_filter_variance * z_along_y * depth_shear
            ) / depth_x_variance
            depth_slope = ti.Vector([depth_slope_x, z_along_y - depth_shear * depth_slope_x])
            thickness = (
                z_residual - depth_slope_x * x_residual
            ).norm_sqr() + depth_filter_variance * depth_slope.norm_sqr()

            opacity = 1 / (1 + ti.exp(-ti.max(buffers.parameters[i][OPACITY_LOGIT], -20.0)))
            compensation = 1.0
            if ti.static(is_antialiased):  # √(det Σ / det(Σ + filter))
                compensation = ti.sqrt(x_row.cross(y_row).norm_sqr() + 1e-24) * inverse_sigma_x * ti.rsqrt(y_variance)

            ray = centre / distance
            splat = ProjectedSplat(
                slope * focal + principal,
                inverse_sigma_x,
                -shear * inverse_sigma_x,
                sign * ti.rsqrt(y_variance),
                is_exact * depth_slope,
                is_exact * thickness,
                z,
                opacity * compensation,
                evaluate_sh_colour(buffers, i, rotation.transpose() @ ray, uniforms[SH_DEGREE]),
                _compute_normal(axes, log_scales, ray, uniforms[PLANE_NORMALS]),
            )
            for k in ti.static(range(SPLAT_WIDTH)):
                buffers.splats[i, k] = splat[k]


@ti.func
def load_gradient(buffers: Static, i: int) -> Any:
    """The last frame's gradient of every parameter of Gaussian i, whose mean must not have changed since.

    Computing the SH gradients here saves 45 of 59 columns in memory, and most of the traffic of
    `project_gaussians.grad`.
    """
    gradient = ti.Vector.zero(ti.f32, buffers.parameter_count)
    if buffers.has_gradient[i]:
        for k in ti.static(range(GRADIENT_WIDTH)):
            gradient[k] = buffers.gradients[i][k]
        rotation, translation = _split_pose(buffers.pose[None])
        ray = (rotation @ load_columns(buffers.parameters, i, MEAN, 3) + translation).normalized(1e-30)
        expand_sh_gradient(gradient, rotation.transpose() @ ray, buffers.uniforms[None][SH_DEGREE], buffers.sh_degree)
    return gradient
