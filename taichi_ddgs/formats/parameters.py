"""Conversions of Gaussian parameters that several formats share."""

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.report import Report
from taichi_ddgs.gaussians import SH_DC, Gaussians, Scene

FLAT_AXIS_RATIO = 1000.0
"""In formats that need a finite flat axis, the ratio of the shortest other scale to it."""

POINT_LOG_SCALE = -20.0
"""The finite log-scale stored for a Gaussian that is flat on every axis."""


def allocate_gaussians(count: int, sh_coefficient_count: int) -> Gaussians:
    shapes = [(count, 3), (count, 3), (count, 4), (count,), (count, sh_coefficient_count, 3)]
    return Gaussians(*(np.empty(shape, np.float32) for shape in shapes))


def limit_sh_coefficient_count(stored_count: int, report: Report) -> int:
    """How many of a file's SH coefficients per channel, the constant one included, are read."""
    if stored_count not in (1, 4, 9, 16, 25):
        raise DdgsError(
            f"{stored_count} colour coefficients per channel match no spherical-harmonic degree from 0 to 4"
        )
    if stored_count > 16:
        report("Ignored the spherical harmonics of degree 4.")
    return min(stored_count, 16)


def make_log_scales_finite(log_scales: np.ndarray) -> np.ndarray:
    """Log-scales with each flat axis made tiny relative to the others."""
    if log_scales.min(initial=0) > -np.inf:
        return log_scales
    columns = np.ascontiguousarray(log_scales.T)
    # x - x is NaN on a flat axis and 0 elsewhere, and fmin skips NaNs: several times faster than np.where.
    with np.errstate(invalid="ignore"):
        columns = columns - (columns - columns)
    shortest = np.fmin.reduce(columns)
    flat_log_scales = shortest - np.float32(np.log(FLAT_AXIS_RATIO))
    flat_log_scales[np.isnan(shortest)] = POINT_LOG_SCALE
    return np.fmax(columns, flat_log_scales).T


def compute_logits(opacities: np.ndarray) -> np.ndarray:
    """The inverse sigmoid of `opacities` clipped to 0..1; the two ends give infinities."""
    opacities = np.clip(opacities, 0, 1)
    return np.log(opacities) - np.log1p(-opacities)


def convert_colours_to_sh(colours: np.ndarray) -> np.ndarray:
    return (colours - 0.5) / SH_DC


def normalise_quaternions(quaternions: np.ndarray) -> np.ndarray:
    """Unit quaternions (wxyz) in float64. A zero quaternion becomes the identity."""
    components = quaternions.T.astype(np.float64, order="C")  # NumPy is slow along an axis of length 4
    lengths = np.sqrt(np.einsum("ij,ij->j", components, components))
    if not lengths.all():
        components[0, lengths == 0] = lengths[lengths == 0] = 1
    components /= lengths
    return components.T


def set_scene_positions(scene: Scene, positions: np.ndarray) -> None:
    """Sets the means from float64 `positions`. If float32 would lose precision, their centre goes to the offset."""
    centre, radius = estimate_centre_and_radius(positions)
    translation = centre if np.abs(centre).max() > 1000 * radius > 0 else np.zeros(3)
    scene.gaussians.means = (positions - translation).astype(np.float32)
    scene.offset = scene.offset + translation


def estimate_centre_and_radius(positions: np.ndarray) -> tuple[np.ndarray, float]:
    """The median position and the median distance from it, which are robust to outliers and NaNs."""
    sample = positions[:: max(1, len(positions) // 65536)]
    sample = sample[np.isfinite(sample).all(axis=1)]
    if not len(sample):
        return np.zeros(3), 0.0
    centre = np.median(sample, axis=0)
    return centre, float(np.median(np.linalg.norm(sample - centre, axis=1)))


def compute_max_scales(gaussians: Gaussians) -> np.ndarray:
    x, y, z = gaussians.log_scales.T
    return np.exp(np.maximum(np.maximum(x, y), z))
