"""The training losses in float64, as plain formulas. Images are (channel, row, column) in the renderer's order."""

import numpy as np
from scipy.ndimage import gaussian_filter, laplace, map_coordinates


def compute_ssim_map(rendered, target):
    def apply_window(values):
        return gaussian_filter(values, 1.5, mode="constant", radius=5, axes=(1, 2))

    rendered_mean, target_mean = apply_window(rendered), apply_window(target)
    variances = apply_window(rendered * rendered) - rendered_mean**2 + apply_window(target * target) - target_mean**2
    covariance = apply_window(rendered * target) - rendered_mean * target_mean
    return (
        (2 * rendered_mean * target_mean + 1e-4)
        * (2 * covariance + 9e-4)
        / ((rendered_mean**2 + target_mean**2 + 1e-4) * (variances + 9e-4))
    )


def compute_colour_loss(rendered, target, ssim_weight, gradient_weight, laplacian_weight):
    error = np.pad(rendered - target, ((0, 0), (2, 2), (2, 2)))
    difference_sum = np.abs(np.diff(error, axis=1)).sum() + np.abs(np.diff(error, axis=2)).sum()
    laplacian_sum = sum(np.abs(laplace(plane, mode="constant")).sum() for plane in error)
    total = (
        (1 - ssim_weight) * np.abs(error).sum() + gradient_weight * difference_sum + laplacian_weight * laplacian_sum
    )
    return total / target.size + ssim_weight * (1 - compute_ssim_map(rendered, target).mean())


def compute_vignetting(height, width, corner_change):
    y, x = np.mgrid[:height, :width] + 0.5
    return 1 + corner_change * (np.hypot(x - width / 2, y - height / 2) / np.hypot(width / 2, height / 2)) ** 2


def compute_huber(value):
    return np.where(np.abs(value) < 1, value**2 / 2, np.abs(value) - 0.5)


def compute_surface_depth(image, detached, thickness):
    """The median depth, which moves with the mean depth where `detached`, the rendered image, shows one surface."""
    allowed_variance = (thickness * detached[7]) ** 2
    shared_fraction = (allowed_variance / (allowed_variance + detached[9])) ** 2
    mean_change = image[7] / image[3] - detached[7] / detached[3]
    return detached[8] + (1 - shared_fraction) * (image[8] - detached[8]) + shared_fraction * mean_change


def compute_distortion_loss(image, detached, thickness):
    """Here and below, terms taken from `detached` have no gradient."""
    scale = ((thickness or 1) * detached[7]) ** 2
    return np.mean((detached[3] / detached[7]) ** 2 * scale * np.log1p(image[9] / scale))


def compute_depth_loss(image, detached, target, tolerance, thickness):
    """The larger of the two depth maps is sampled at the smaller one's pixel centres, along the diagonal."""

    def sample_centres(depth):
        stride = len(depth) // min(len(target), image.shape[1])
        return np.array([depth[start::stride, start::stride] for start in ((stride - 1) // 2, stride // 2)])

    is_valid = (sample_centres(detached[8]) > 0).all(axis=0) & (sample_centres(target) > 0).all(axis=0)
    surface_depth = compute_surface_depth(image, detached, thickness)
    rendered, expected = (sample_centres(depth).mean(axis=0)[is_valid] for depth in (surface_depth, target))
    return np.hypot(1, (rendered / expected - 1) / tolerance).sum() / is_valid.size


def compute_normal_loss(image, detached, target, camera, thickness, is_edge_aware, is_per_splat):
    rows, columns = np.mgrid[: camera.height, : camera.width] + 0.5
    rays = np.dstack([(columns - camera.cx) / camera.fx, (rows - camera.cy) / camera.fy, np.ones_like(rows)])
    points = rays * compute_surface_depth(image, detached, thickness)[..., None]
    normals = -np.cross(points[1:-1, 2:] - points[1:-1, :-2], points[2:, 1:-1] - points[:-2, 1:-1])
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
    inner = target[:, 1:-1, 1:-1]
    edges = np.sqrt(((target[:, 1:-1, 2:] - inner) ** 2 + (target[:, 2:, 1:-1] - inner) ** 2).sum(axis=0))
    errors = (image[3, 1:-1, 1:-1] if is_per_splat else 1) - np.einsum("cyx,yxc->yx", image[4:7, 1:-1, 1:-1], normals)
    errors *= detached[3, 1:-1, 1:-1] * np.exp(-is_edge_aware * edges)
    if thickness:
        depth = detached[8]
        depth_steps = np.abs(depth[1:-1, 2:] - depth[1:-1, :-2]) + np.abs(depth[2:, 1:-1] - depth[:-2, 1:-1])
        errors /= 1 + (depth_steps * camera.fx / (2 * depth[1:-1, 2:]) / 5) ** 4
    return errors.sum() / rows.size


def compute_weighted_ncc(grey, source_grey, camera, source_camera, x, y, plane, inverse_depth_residual=None):
    """The weighted NCC of a 7×7 patch, sampled in a checkerboard pattern and reprojected point by point.

    `inverse_depth_residual` is a map of the surface's inverse depth minus the plane's.
    """
    dy, dx = np.array([(j, i) for j in range(-3, 4) for i in range(-3, 4) if (i + j) % 2]).T
    residuals = 0 if inverse_depth_residual is None else inverse_depth_residual[y + dy, x + dx]
    points = camera.unproject(np.c_[x + dx, y + dy] + 0.5, 1 / (plane[0] + plane[1] * dx + plane[2] * dy + residuals))
    source_values = map_coordinates(source_grey, (source_camera.project(points)[0] - 0.5).T[::-1], order=1)
    reference_values = grey[y + dy, x + dx]
    weights = (
        1
        / ((1 + ((reference_values - grey[y, x]) / 40) ** 2) * (1 + (residuals * camera.fx / (3 * plane[0])) ** 2)) ** 2
    )
    covariance = np.cov(reference_values, source_values, aweights=weights, ddof=0)
    return covariance[0, 1] / np.sqrt((covariance[0, 0] + 0.3) * (covariance[1, 1] + 0.3))
