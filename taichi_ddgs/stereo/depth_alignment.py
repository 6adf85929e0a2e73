"""Fits a capture's own depth maps, whose unit is unknown, to reference depths from stereo or sparse points.

All of a capture's maps come from one sensor or network, so one model is selected for all. The criterion is the error
on one half of each image after a fit to the other: that is how a map is used, and neighbouring errors are too strongly
correlated for a criterion that counts samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

Model = Literal["shared scale", "scale", "affine", "affine disparity", "affine inverse"]
"""Simplest first. For a map's value v: depth = a·v with one a for all views, or one for each; depth = a·v + b;
1 / depth = a·v + b, as most monocular networks predict; and 1 / depth = a / v + b, the reciprocal of such a map."""

_MAX_PAIR_COUNT = 2000
_MIN_PAIR_COUNT = 20
"""For a fit to one view. With fewer, half of them could not outvote their outliers."""
_MAX_SELECTION_VIEW_COUNT = 32
_HYPOTHESIS_COUNT = 48
"""Random lines through two pairs. With half of the pairs wrong, all of them miss in one view of a million."""
_REFINEMENT_COUNT = 5
_MAD_TO_DEVIATION = 1.4826
_MIN_ERROR = 1e-3
"""Relative. Smaller errors are quantisation, and do not distinguish models."""
_SIMPLER_MODEL_TOLERANCE = 1.15
"""A simpler model is selected if its error is within this factor of the best. Higher keeps more per-view bias."""
_TRUSTED_ERROR = 0.05
"""Relative. A scale that fits this well is accepted even where the reference is too flat to confirm the map's shape."""
_MAX_UNEXPLAINED_FRACTION = 0.5
"""A fit's error over the reference's own spread. Higher accepts noisier maps, and also those of other views."""
_MIN_DEVIATION_RANGE, _EXTRAPOLATION_TOLERANCE = 6.0, 0.1
"""A line is trusted this many standard deviations of its fitted values from their mean, or the tolerance over its
relative error if that is more. Wider keeps more of what the reference lacks, with an error that grows in proportion."""


@dataclass(frozen=True)
class DepthAlignment:
    model: Model
    slope: float
    intercept: float = 0.0
    relative_error: float = 0.0
    """The robust standard deviation of log(aligned depth / reference depth)."""
    feature_range: tuple[float, float] = (0.0, np.inf)
    """The values of v, or of 1 / v, that the fit supports."""
    validation_error: float = 0.0
    """`relative_error` in the half of an image that a fit did not see: the median over the capture's views."""

    def apply(self, depth_map: np.ndarray) -> np.ndarray:
        """The map as float32 depths in the reference's unit, and 0 where it is unknown or outside `feature_range`."""
        with np.errstate(all="ignore"):
            features = _compute_features(self.model, depth_map.astype(np.float64))
            depth = _convert_target(self.model, self.slope * features + self.intercept).astype(np.float32)
        is_supported = (features >= self.feature_range[0]) & (features <= self.feature_range[1])
        return np.where((depth_map > 0) & is_supported & (depth > 0) & np.isfinite(depth), depth, np.float32(0))


def sample_depth_pairs(depth_map: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Rows of (map's value, reference depth) where both are known, from left to right.

    The two cover the same image at any resolutions, and are 0 where unknown.
    """
    columns, rows = np.nonzero(reference.T > 0)
    map_rows = ((rows + 0.5) * depth_map.shape[0] / reference.shape[0]).astype(int)
    map_columns = ((columns + 0.5) * depth_map.shape[1] / reference.shape[1]).astype(int)
    pairs = np.c_[depth_map[map_rows, map_columns], reference[rows, columns]].astype(np.float64)
    pairs = pairs[(pairs[:, 0] > 0) & np.isfinite(pairs).all(axis=1)]
    return pairs[np.sort(np.random.default_rng(0).permutation(len(pairs))[:_MAX_PAIR_COUNT])]


def fit_depth_alignments(samples: Sequence[np.ndarray]) -> list[DepthAlignment | None]:
    """The alignment of each view's map, from its `sample_depth_pairs`, or None if the map should not be used.

    Up to half of a view's pairs may be outliers. Maps that share one scale need no pairs of their own.
    """
    fitted_samples = [pairs for pairs in samples if len(pairs) >= _MIN_PAIR_COUNT]
    if not fitted_samples:
        return [None] * len(samples)
    shared = DepthAlignment("shared scale", float(np.median([_fit_scale(pairs) for pairs in fitted_samples])))
    selection_samples = fitted_samples[:: -(-len(fitted_samples) // _MAX_SELECTION_VIEW_COUNT)]
    model, validation_error = _select_model(selection_samples, shared)
    alignments = [
        _validate_fit(_fit_view(model, pairs, shared), pairs) if len(pairs) >= _MIN_PAIR_COUNT else None
        for pairs in samples
    ]
    errors = [alignment.relative_error for alignment in alignments if alignment]
    if 2 * len(errors) < len(fitted_samples):  # the maps are unrelated to these views, and the rest fit by chance
        return [None] * len(samples)
    if model == "shared scale":
        unconfirmed = replace(shared, relative_error=float(np.median(errors)))
        alignments = [
            alignment if len(pairs) >= _MIN_PAIR_COUNT else unconfirmed
            for alignment, pairs in zip(alignments, samples, strict=True)
        ]
    return [alignment and replace(alignment, validation_error=validation_error) for alignment in alignments]


def _select_model(samples: Sequence[np.ndarray], shared: DepthAlignment) -> tuple[Model, float]:
    def cross_validate(model: Model, pairs: np.ndarray) -> float:
        left, right = np.array_split(pairs, 2)
        left_fit, right_fit = (_fit_view(model, half, shared) for half in (left, right))
        return estimate_deviation(np.r_[_compute_residuals(left_fit, right), _compute_residuals(right_fit, left)])

    errors = {model: np.median([cross_validate(model, pairs) for pairs in samples]) for model in get_args(Model)}
    max_error = _SIMPLER_MODEL_TOLERANCE * min(errors.values())
    return next((model, float(error)) for model, error in errors.items() if error <= max_error)


def _fit_view(model: Model, pairs: np.ndarray, shared: DepthAlignment) -> DepthAlignment:
    if model == "shared scale":
        return shared
    if model == "scale":
        return DepthAlignment(model, _fit_scale(pairs))
    slope, intercept = _fit_line(_compute_features(model, pairs[:, 0]), _convert_target(model, pairs[:, 1]))
    return DepthAlignment(model, slope, intercept)


def _validate_fit(alignment: DepthAlignment, pairs: np.ndarray) -> DepthAlignment | None:
    """`alignment` with its error and range, or None if the pairs do not confirm it."""
    residuals, log_depths = _compute_residuals(alignment, pairs), np.log(pairs[:, 1])
    error = estimate_deviation(residuals)
    is_inlier = np.abs(residuals) < 3 * error
    is_explained = alignment.slope > 0 and error < _MAX_UNEXPLAINED_FRACTION * log_depths[is_inlier].std()
    if alignment.model in ("shared scale", "scale"):
        return replace(alignment, relative_error=error) if is_explained or error < _TRUSTED_ERROR else None
    if not is_explained:
        return None
    features = _compute_features(alignment.model, pairs[is_inlier, 0])
    radius = features.std() * max(_MIN_DEVIATION_RANGE, _EXTRAPOLATION_TOLERANCE / error)
    return replace(alignment, relative_error=error, feature_range=(features.mean() - radius, features.mean() + radius))


def _compute_features(model: Model, values: np.ndarray) -> np.ndarray:
    return 1 / values if model == "affine inverse" else values


def _convert_target(model: Model, values: np.ndarray) -> np.ndarray:
    """From depths to the quantity that is linear in the features, or back."""
    return 1 / values if model in ("affine disparity", "affine inverse") else values


def _compute_residuals(alignment: DepthAlignment, pairs: np.ndarray) -> np.ndarray:
    """log(aligned / reference). A depth that is not positive counts as 1e-9 of the reference."""
    return np.log(np.maximum(alignment.apply(pairs[:, 0]) / pairs[:, 1], 1e-9))


def estimate_deviation(residuals: np.ndarray) -> float:
    return max(_MAD_TO_DEVIATION * float(np.median(np.abs(residuals))), _MIN_ERROR)


def _fit_scale(pairs: np.ndarray) -> float:
    """The centre of the densest half of the ratios. One-sided outliers would shift their median."""
    log_ratios, count = np.sort(np.log(pairs[:, 1] / pairs[:, 0])), len(pairs) // 2
    start = int(np.argmin(log_ratios[count:] - log_ratios[: len(pairs) - count]))
    centre = np.median(log_ratios[start : start + count + 1])
    is_inlier = np.abs(log_ratios - centre) <= 3 * estimate_deviation(log_ratios - centre)
    return float(np.exp(np.median(log_ratios[is_inlier])))


def _fit_line(features: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """The slope and intercept of least median relative error, refined by least squares with Tukey's weights."""
    feature_unit, target_unit = np.median(features), np.median(targets)
    design = np.c_[features / feature_unit, np.ones_like(features)] * (target_unit / targets)[:, None]
    pair_indices = np.random.default_rng(0).integers(len(design), size=(_HYPOTHESIS_COUNT, 2))
    hypotheses = np.linalg.pinv(design[pair_indices]).sum(axis=2)  # each solves design · line = 1 for two rows
    line = hypotheses[np.argmin(np.median(np.abs(hypotheses @ design.T - 1), axis=1))]
    for _ in range(_REFINEMENT_COUNT):
        residuals = design @ line - 1
        root_weights = np.maximum(1 - (residuals / (4.685 * estimate_deviation(residuals))) ** 2, 0)
        line = np.linalg.lstsq(design * root_weights[:, None], root_weights)[0]
    return float(line[0] * target_unit / feature_unit), float(line[1] * target_unit)
