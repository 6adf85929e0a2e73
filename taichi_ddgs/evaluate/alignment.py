"""Registration of point sets by similarity transforms, as 4×4 `target_from_source` matrices."""

import warnings

import numpy as np
from skimage.measure import ransac
from skimage.transform import SimilarityTransform
from trimesh import transform_points

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.distances import build_kd_tree

_MIN_CORRESPONDENCE_COUNT = 6
"""The RANSAC sample size of the Tanks and Temples toolbox."""
_RANSAC_TRIAL_COUNT = 500
"""With half of the correspondences wrong, one sample is outlier-free with probability above 99.9%."""
_MAX_ICP_ITERATIONS = 30
_MAX_ICP_POINTS = 200_000
"""Source points per iteration. More cost time in proportion, for a fit with only seven parameters."""
_ICP_TOLERANCE = 1e-6
"""ICP stops when neither the matched fraction nor the RMS distance changes by this much."""


def fit_similarity(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The least-squares rotation, scale and translation between corresponding points."""
    transform = SimilarityTransform.from_estimate(source, target)
    if not transform:
        raise DdgsError(f"cannot fit a similarity transform to {len(source):,} coincident points")
    return transform.params


def find_similarity_inliers(source: np.ndarray, target: np.ndarray, max_distance: float) -> np.ndarray:
    """A mask of the largest set of correspondences that one similarity brings within `max_distance`, by RANSAC."""
    sample_size = min(_MIN_CORRESPONDENCE_COUNT, len(source))
    with warnings.catch_warnings(action="ignore"):  # degenerate samples warn; the caller checks the inlier count
        _, inlier_mask = ransac(
            (source, target), SimilarityTransform, sample_size, max_distance, max_trials=_RANSAC_TRIAL_COUNT, rng=0
        )
    return np.zeros(len(source), bool) if inlier_mask is None else inlier_mask


def refine_by_icp(source: np.ndarray, target: np.ndarray, max_distance: float) -> np.ndarray:
    """Point-to-point ICP with scale, starting from the identity and matching points within `max_distance`."""
    source = source[:: len(source) // _MAX_ICP_POINTS + 1]
    tree, target_from_source, previous_statistics = build_kd_tree(target), np.eye(4), None
    for _ in range(_MAX_ICP_ITERATIONS):
        transformed = transform_points(source, target_from_source)
        distances, nearest_indices = tree.query(transformed, distance_upper_bound=max_distance, workers=-1)
        is_matched = np.isfinite(distances)
        if is_matched.sum() < _MIN_CORRESPONDENCE_COUNT:
            break
        statistics = np.array([is_matched.mean(), np.sqrt(np.square(distances[is_matched]).mean())])
        if previous_statistics is not None and np.abs(statistics - previous_statistics).max() < _ICP_TOLERANCE:
            break
        target_from_source = fit_similarity(source[is_matched], target[nearest_indices[is_matched]])
        previous_statistics = statistics
    return target_from_source
