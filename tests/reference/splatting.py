"""Splatting in float64, pixel by pixel, as the papers write it. It imports nothing from the package."""

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import expit, sph_harm_y

ALPHA_MIN, ALPHA_MAX, TRANSMITTANCE_MIN = 1 / 255, 0.99, 1e-3


def evaluate_sh_basis(direction, degree):
    """Real harmonics from SciPy's complex ones, keeping the Condon-Shortley phase as splat files do."""
    polar, azimuth = np.arccos(direction[2]), np.arctan2(direction[1], direction[0])
    basis = []
    for band in range(degree + 1):
        for order in range(-band, band + 1):
            value = sph_harm_y(band, abs(order), polar, azimuth)
            basis.append(value.real if order == 0 else np.sqrt(2) * (value.imag if order < 0 else value.real))
    return np.array(basis)


def intersect_dual_pluecker(screen_from_local, pixels):
    """ρ² and depth at the point of maximum response on each pixel's ray. `screen_from_local` is 3×4."""
    x_plane, y_plane = (
        pixels[..., :1] * screen_from_local[2] - screen_from_local[0],
        pixels[..., 1:] * screen_from_local[2] - screen_from_local[1],
    )
    direction = np.cross(x_plane[..., :3], y_plane[..., :3])
    moment = x_plane[..., 3:] * y_plane[..., :3] - y_plane[..., 3:] * x_plane[..., :3]
    closest = np.cross(direction, moment) / (direction**2).sum(-1, keepdims=True)
    return (closest**2).sum(-1), closest @ screen_from_local[2, :3] + screen_from_local[2, 3]


def intersect_filtered(screen_from_local, pixels, variance):
    """As `intersect_dual_pluecker`, with the screen-space filter of docs/method.md, by explicit matrix inverses."""
    z, centre = screen_from_local[2, 3], screen_from_local[:2, 3] / screen_from_local[2, 3]
    rows = np.r_[screen_from_local[:2, :3] - np.outer(centre, screen_from_local[2, :3]), screen_from_local[2:, :3]] / z
    covariance = rows @ rows.T
    depth_filter_variance = min(variance, 0.01 + 10 * covariance[2, 2])
    inverse_depth_slope = np.linalg.solve(covariance[:2, :2] + depth_filter_variance * np.eye(2), covariance[:2, 2])
    offset = pixels - centre
    quadratic = np.einsum("...i,ij,...j", offset, np.linalg.inv(covariance[:2, :2] + variance * np.eye(2)), offset)
    linear = 1 - offset @ inverse_depth_slope
    denominator = linear**2 + (covariance[2, 2] - inverse_depth_slope @ covariance[:2, 2]) * quadratic
    return quadratic / denominator, z * linear / denominator


def compute_ewa_covariance(axes, centre, camera):
    focal, principal = np.array([camera.fx, camera.fy]), np.array([camera.cx, camera.cy])
    size = np.array([camera.width, camera.height])
    slope = np.clip(centre[:2] / centre[2], (-0.15 * size - principal) / focal, (1.15 * size - principal) / focal)
    jacobian = focal[:, None] * np.c_[np.eye(2), -slope] / centre[2]
    return jacobian @ axes @ axes.T @ jacobian.T


def compute_filter_compensation(covariance, variance):
    return np.sqrt(np.linalg.det(covariance) / np.linalg.det(covariance + variance * np.eye(2)))


def render(
    gaussians,
    camera,
    *,
    projection="exact",
    variance=0.0,
    near=0.0,
    plane_normals=False,
    antialiased=False,
    centre_depths=False,
    decisions=None,
):
    """Returns the 11 channels and the discrete decisions. With `decisions` fixed, the channels are differentiable.

    `gaussians` has the five parameter arrays as attributes. If it has `features`, they are blended into further
    channels, and if it has `shifts`, each splat is translated by that many pixels.
    """
    features = getattr(gaussians, "features", np.zeros((len(gaussians.means), 0)))
    shifts = getattr(gaussians, "shifts", np.zeros((len(gaussians.means), 2)))
    pose = camera.camera_from_world[:3]
    intrinsics = np.array([[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]])
    pixel_centres = np.stack(np.meshgrid(np.arange(camera.width), np.arange(camera.height)), -1) + 0.5
    centres = gaussians.means.astype(float) @ pose[:, :3].T + pose[:, 3]
    order = np.argsort(centres[:, 2], kind="stable") if decisions is None else decisions["order"]
    new_decisions = {"order": order}
    channels = np.zeros((11 + features.shape[1], camera.height, camera.width))
    transmittance, weights, depths = np.ones(channels.shape[1:]), [], []
    for i in order:
        scales = np.exp(gaussians.log_scales[i].astype(float))
        axes = (
            pose[:, :3] @ Rotation.from_quat(gaussians.rotations_wxyz[i].astype(float), scalar_first=True).as_matrix()
        )
        screen_from_local = intrinsics @ np.c_[axes * scales, centres[i]]
        pixels, opacity = pixel_centres - shifts[i], expit(float(gaussians.opacity_logits[i]))
        if projection != "exact" or antialiased:  # these divide by the centre's depth
            offset = pixels - screen_from_local[:2, 3] / screen_from_local[2, 3]
            covariance = compute_ewa_covariance(axes * scales, centres[i], camera)
        if projection == "affine":
            conic = np.linalg.inv(covariance + variance * np.eye(2))
            rho_squared, depth = np.einsum("...i,ij,...j", offset, conic, offset), centres[i, 2]
        elif projection == "exact" and variance:
            rho_squared, depth = intersect_filtered(screen_from_local, pixels, variance)
        else:
            rho_squared, depth = intersect_dual_pluecker(screen_from_local, pixels)
        if projection == "2dgs":
            low_pass = 2 * (offset**2).sum(-1)
            new_decisions["low pass", i] = low_pass < rho_squared
            is_low_pass = (decisions or new_decisions)["low pass", i]
            rho_squared, depth = (
                np.where(is_low_pass, low_pass, rho_squared),
                np.where(is_low_pass, centres[i, 2], depth),
            )
        if antialiased:
            opacity *= compute_filter_compensation(covariance, variance)
        alpha = opacity * np.exp(-rho_squared / 2)
        contributes = (alpha >= ALPHA_MIN) & (depth > near) & (transmittance >= TRANSMITTANCE_MIN)
        new_decisions[i] = (
            contributes,
            alpha > ALPHA_MAX,
            (transmittance > 0.5) & (transmittance * (1 - alpha * contributes) <= 0.5),
        )
        contributes, is_clamped, is_median = (decisions or new_decisions)[i]
        weight = transmittance * np.where(is_clamped, ALPHA_MAX, alpha) * contributes

        ray = centres[i] / np.linalg.norm(centres[i])
        colour = 0.5 + evaluate_sh_basis(pose[:, :3].T @ ray, round(gaussians.sh.shape[1] ** 0.5) - 1) @ gaussians.sh[i]
        normal = axes[:, scales.argmin()]
        if plane_normals and scales.min() > 0:
            normal = np.linalg.solve((axes * scales) @ (axes * scales).T, ray)
        normal = -np.sign(normal @ ray) * normal / np.linalg.norm(normal)
        channels[:7] += np.r_[colour.clip(0), 1, normal][:, None, None] * weight
        depth = np.where(contributes, centres[i, 2] if centre_depths else depth, 0)
        channels[7] += weight * depth
        channels[8] += is_median * depth
        if contributes.any():
            if weights:
                distances = np.abs(depth - np.array(depths))
                channels[9] += weight * (np.array(weights) * (2 * distances if centre_depths else distances**2)).sum(0)
            weights.append(weight)
            depths.append(depth)
        channels[10] += weight * (scales.min() == 0)
        channels[11:] += features[i][:, None, None] * weight
        transmittance = transmittance - weight
    return channels, new_decisions
