"""Fitting the similarity from a capture's frame to east-north-up metres, with its uncertainty.

The observations are the cameras' GPS positions, and that people and gimbals hold a camera's x axis level. The second
fixes the roll about a straight path, which the first leaves free. Each kind has its own noise, estimated from its
residuals, so whichever is more informative decides.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.geometry.similarity import Similarity

MIN_FIX_COUNT = 5
"""A similarity fits 3 positions almost exactly, so fewer leave too few residuals to estimate the noise from."""

_MIN_DRIFT = 0.2
"""In metres: the GPS error that does not average out, and that the fit absorbs unseen. More rejects smaller sites."""
_ROLL_BIAS, _MIN_ROLL_DRIFT = np.radians([1.5, 0.5])
"""A roll common to all photographs, and one that drifts along the path. Larger values favour GPS altitudes."""
_PITCH_DEVIATION = np.radians(45)
"""Cameras look between ahead and straight down. This only has to tell up from down."""
_ROUTE_SLOPE = 0.1
"""The standard deviation of the route's gradient, if there are no altitudes. Less trusts a level route more."""
_DEGREES_OF_FREEDOM = 4
"""Of the Student's t noise. Fewer discounts outliers more, and uses the other fixes less efficiently."""
_OUTLIER_DEVIATIONS = 5
_REWEIGHTING_COUNT = 10
_SAMPLE_PAIR_COUNT = 2000
_MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True, eq=False)
class GpsFit:
    """Each deviation is one standard deviation."""

    enu_from_capture: Similarity
    residual: float
    """The root mean square distance in metres between the cameras and their fixes, without the outliers"""
    outlier_count: int
    scale_deviation: float
    """As a fraction of the scale"""
    level_deviation: float
    """In radians, about the horizontal axis that is least certain"""
    north_deviation: float
    """In radians"""


def fit_gps_positions(cameras: Sequence[Camera], positions: np.ndarray, *, has_altitudes: bool = True) -> GpsFit | None:
    """Fits `cameras`, in the order of capture, to their east-north-up `positions`. None if either do not move."""
    cameras = [camera.to_upright() for camera in cameras]
    centres, x_axes = np.array([(camera.position, camera.rotation[0]) for camera in cameras]).swapaxes(0, 1)
    rough_up = -np.mean([camera.rotation[1] + camera.rotation[2] for camera in cameras], axis=0) / np.sqrt(2)
    count, centroid = len(cameras), centres.mean(axis=0)
    centres = centres - centroid
    initial = _estimate_scale_and_rotation(centres, positions, rough_up) if count >= MIN_FIX_COUNT else None
    if initial is None:
        return None
    scale, rotation = initial
    translation, roll_bias = np.median(positions - scale * rotation.apply(centres), axis=0), 0.0
    radius = scale * np.sqrt(np.mean(centres**2) * 3)
    min_drifts = [_MIN_DRIFT, _MIN_DRIFT, _MIN_DRIFT if has_altitudes else max(_ROUTE_SLOPE * radius, _MIN_DRIFT)]
    min_deviations = np.sqrt(count) * np.r_[min_drifts, _MIN_ROLL_DRIFT]

    def compute_errors(step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows of east, north, up and roll errors, and the priors' weighted residuals.

        `step` changes the rotation (about east, north and up), the log of the scale, the translation and the roll bias.
        """
        matrix = (Rotation.from_rotvec(step[:3]) * rotation).as_matrix()
        offsets = scale * np.exp(step[3]) * centres @ matrix.T + translation + step[4:7] - positions
        bias = roll_bias + step[7]
        priors = np.r_[bias / _ROLL_BIAS, (matrix @ rough_up - (0, 0, 1)) / _PITCH_DEVIATION]
        return np.c_[offsets, x_axes @ matrix[2] - bias], priors

    def compute_residuals(step: np.ndarray, weights: np.ndarray) -> np.ndarray:
        errors, priors = compute_errors(step)
        return np.r_[(errors * weights).ravel(), priors]

    for _ in range(_REWEIGHTING_COUNT):
        weights, _ = _compute_weights(compute_errors(np.zeros(8))[0], min_deviations)
        solution = least_squares(compute_residuals, np.zeros(8), args=(weights,), x_scale="jac", max_nfev=20)
        step = solution.x
        rotation, scale = Rotation.from_rotvec(step[:3]) * rotation, scale * np.exp(step[3])
        translation, roll_bias = translation + step[4:7], roll_bias + step[7]
    errors, _ = compute_errors(np.zeros(8))
    _, is_outlier = _compute_weights(errors, min_deviations)
    # The ridge gives a parameter that nothing constrains a huge variance, where a pseudo-inverse would give it none.
    covariance = np.linalg.inv(solution.jac.T @ solution.jac + 1e-9 * np.eye(8))
    distances = np.linalg.norm(errors[~is_outlier, : 3 if has_altitudes else 2], axis=1)
    return GpsFit(
        Similarity(rotation.as_matrix(), centroid - rotation.inv().apply(translation) / scale, float(scale)),
        residual=float(np.sqrt(np.mean(distances**2))),
        outlier_count=int(is_outlier.sum()),
        scale_deviation=float(np.sqrt(covariance[3, 3])),
        level_deviation=float(np.sqrt(np.linalg.eigvalsh(covariance[:2, :2])[-1])),
        north_deviation=float(np.sqrt(covariance[2, 2])),
    )


def _estimate_scale_and_rotation(
    centres: np.ndarray, positions: np.ndarray, rough_up: np.ndarray
) -> tuple[float, Rotation] | None:
    """From the baselines of random pairs, of which each has one vote, so that a distant outlier has little effect."""
    first, second = np.random.default_rng(0).integers(len(centres), size=(2, _SAMPLE_PAIR_COUNT))
    baselines = np.array([centres[first] - centres[second], positions[first] - positions[second]])
    baselines = baselines[:, baselines.any(axis=2).all(axis=0)]
    if not baselines.size:
        return None
    lengths = np.linalg.norm(baselines, axis=2)
    log_ratios = np.log(lengths[1] / lengths[0])
    log_scale = np.median(log_ratios)
    weights = lengths[0] * (np.abs(log_ratios - log_scale) <= np.percentile(np.abs(log_ratios - log_scale), 60))
    sources, targets = baselines / lengths[..., None]
    # `rough_up` has a small weight, so it decides only the roll about a straight path.
    correlation = (targets.T * weights / weights.sum()) @ sources + 0.01 * np.outer((0, 0, 1), rough_up)
    left, _, right = np.linalg.svd(correlation)
    return float(np.exp(log_scale)), Rotation.from_matrix(left * (1, 1, np.linalg.det(left @ right)) @ right)


def _compute_weights(errors: np.ndarray, min_deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The reciprocal of each error's effective standard deviation, and which rows are GPS outliers."""
    count = len(errors)
    deviations = _MAD_TO_DEVIATION * np.median(np.abs(errors), axis=0) * np.sqrt(count / (count - 3))
    deviations[:2] = np.sqrt(np.mean(deviations[:2] ** 2))
    scores = errors / np.maximum(deviations, np.r_[[_MIN_DRIFT] * 3, _MIN_ROLL_DRIFT])
    # Successive fixes share most of their error. An AR(1) series with correlation r is worth (1 - r) / (1 + r) of as
    # many independent samples. The sample correlation of residuals is too low by about (2 + 4 r) / count.
    clipped = scores.clip(-3, 3)
    correlations = (clipped[1:] * clipped[:-1]).sum(axis=0) / np.maximum((clipped**2).sum(axis=0), 1e-9)
    correlations = (correlations + (2 + 4 * correlations) / count).clip(0, (count - 1) / (count + 1))
    deviations = np.maximum(deviations * np.sqrt((1 + correlations) / (1 - correlations)), min_deviations)
    squared_scores = scores**2
    squared_scores[:, :3] = squared_scores[:, :3].mean(axis=1, keepdims=True)  # a bad fix is bad on every axis
    weights = np.sqrt((_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM + squared_scores)).clip(max=1) / deviations
    return weights, np.abs(scores[:, :3]).max(axis=1) > _OUTLIER_DEVIATIONS
