"""Robust plane fitting with RANSAC."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from skimage.measure import ransac


@dataclass(frozen=True, eq=False)
class Plane:
    """The least-squares plane of some points."""

    centre: np.ndarray
    normal: np.ndarray
    """Of unit length, and of either sign."""
    deviations: np.ndarray
    """The points' standard deviations along their principal axes, largest first. The last axis is the normal."""

    @classmethod
    def from_points(cls, points: np.ndarray) -> Self:
        centre = points.mean(axis=0)
        _, singular_values, axes = np.linalg.svd(points - centre, full_matrices=False)
        return cls(centre, axes[2], singular_values / np.sqrt(len(points)))

    def compute_signed_distances(self, points: np.ndarray) -> np.ndarray:
        return points @ self.normal - self.centre @ self.normal


def fit_plane_ransac(
    points: np.ndarray,
    tolerances: np.ndarray | float,
    min_inlier_count: int,
    trial_count: int,
    is_eligible: Callable[[Plane, int], np.ndarray | bool],
) -> tuple[Plane, np.ndarray] | None:
    """The plane with the most inliers, refitted to them, and the inlier mask. None below `min_inlier_count`.

    An inlier is within its entry of `tolerances` of a hypothesis, and passes `is_eligible(hypothesis, sample_index)`.
    That returns a mask over `points`, or one bool for all; `sample_index` is a point that defined the hypothesis.
    """

    @dataclass
    class Model:
        """Its data are indices into `points`, and its residuals are in units of `tolerances`."""

        plane: Plane
        sample_index: int

        @classmethod
        def from_estimate(cls, indices: np.ndarray) -> Any:
            return cls(Plane.from_points(points[indices]), indices[0]) if len(indices) >= 3 else None

        def residuals(self, _all_indices: np.ndarray) -> np.ndarray:
            distances = abs(self.plane.compute_signed_distances(points)) / tolerances
            return np.where(is_eligible(self.plane, self.sample_index), np.minimum(distances, 1), 1)

    if len(points) < max(min_inlier_count, 3):
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No inliers found")
        model, is_inlier = ransac(np.arange(len(points)), Model, 3, 1, max_trials=trial_count, rng=0)
    return None if model is None or is_inlier.sum() < min_inlier_count else (model.plane, is_inlier)
