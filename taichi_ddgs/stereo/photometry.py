"""How the photographs differ in exposure, white balance and sharpness, from the pixels that stereo matched.

Each pair of overlapping views gives the median log ratio of a quantity over their matches. The median ignores
highlights and passers-by. Least squares over all pairs then gives each view's own value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.ndimage import laplace, uniform_filter
from scipy.sparse.linalg import spsolve

from taichi_ddgs.geometry.normalisation import project_into_image
from taichi_ddgs.host.threads import map_in_parallel
from taichi_ddgs.images.neighbours import choose_neighbours, compute_depth_grid
from taichi_ddgs.stereo.data_types import StereoMap, StereoResult

_SOURCE_VIEW_COUNT = 6
"""Pairs per view. More average out view-dependent reflection better; time grows in proportion."""
_CELL_SIZE = 5
"""In pixels. Colours are averaged over a cell this wide, so that a match that is a pixel off changes little."""
_SAMPLES_PER_VIEW, _MIN_MATCH_COUNT = 2000, 30
_USABLE_LEVELS = 20, 240
"""In 8-bit levels. Darker cells are noisy, and brighter ones may be clipped."""
_PAIR_PRIOR = 1e-3
"""The weight of a log value of 0, against a pair's 1. It fixes the mean, and views without a match."""
# The columns of a view's features.
_SHARPNESS, _SQUARED_RADIUS = 3, 4


@dataclass(frozen=True, eq=False)
class Photometry:
    """A view's colours are the scene's × exp(`log_gains`) × (1 + `vignetting` × r²), where r is 1 in its corners.

    Both are 0 if the exposure is constant, so that the scene then reproduces the photographs as they are.
    """

    log_gains: np.ndarray
    """(view, channel), with a mean of 0."""
    vignetting: float
    blur: np.ndarray
    """Per view: by how much the log of its finest contrast is below that of its sharper neighbours."""


class _Pair(NamedTuple):
    reference: int
    source: int
    differences: np.ndarray
    """(match, feature): the reference's minus the source's."""


def estimate_photometry(stereo: StereoResult) -> Photometry:
    maps = stereo.maps
    depths = np.array([compute_depth_grid(view.depth[::4, ::4], 1.0) for view in maps])
    neighbours = choose_neighbours([view.camera for view in maps], depths, _SOURCE_VIEW_COUNT)
    pairs = list(_match_views(stereo, neighbours))
    if not pairs:
        return Photometry(np.zeros((len(maps), 3)), 0.0, np.zeros(len(maps)))
    vignetting = _fit_vignetting(pairs)
    medians = [
        np.median(pair.differences[:, :_SQUARED_RADIUS] - vignetting * pair.differences[:, _SQUARED_RADIUS:], axis=0)
        for pair in pairs
    ]
    values = _solve_view_values(pairs, np.array(medians), len(maps))
    sharpness = values[:, _SHARPNESS] - values[:, :3].mean(axis=1)
    blur = [np.percentile(sharpness[[view, *sources]], 75) - sharpness[view] for view, sources in enumerate(neighbours)]
    if not _has_varying_exposure(pairs):
        return Photometry(np.zeros((len(maps), 3)), 0.0, np.array(blur))
    return Photometry(values[:, :3], vignetting, np.array(blur))


def _has_varying_exposure(pairs: Sequence[_Pair]) -> bool:
    """A change of exposure scales all matches alike. Gloss and moving shadows scatter them as much as they shift
    them.
    """
    brightness = [pair.differences[:, :3].mean(axis=1) for pair in pairs]
    shifts = np.array([np.median(values) for values in brightness])
    deviations = np.array(
        [1.4826 * np.median(abs(values - shift)) for values, shift in zip(brightness, shifts, strict=True)]
    )
    return bool(np.square(shifts).sum() > np.square(deviations).sum())


def _compute_features(view: StereoMap) -> np.ndarray:
    """(height, width, 5) float16: the logs of RGB and of the contrast, or NaN where unusable, and the squared
    radius.
    """
    rgb = view.colours[..., :3].astype(np.float32)
    means = uniform_filter(rgb, (_CELL_SIZE, _CELL_SIZE, 1))
    means[(means < _USABLE_LEVELS[0]) | (means > _USABLE_LEVELS[1])] = np.nan
    contrast = uniform_filter(np.abs(laplace(rgb[..., 1])), _CELL_SIZE) + 1
    half_size = np.array([view.camera.width, view.camera.height]) / 2
    squared_radii = np.square(view.camera.pixel_centres() - half_size).sum(axis=-1) / np.square(half_size).sum()
    return np.dstack([np.log(means / 128), np.log(contrast), squared_radii]).astype(np.float16)


def _match_views(stereo: StereoResult, neighbours: Sequence[Sequence[int]]) -> Iterator[_Pair]:
    features = list(map_in_parallel(_compute_features, stereo.maps))
    for reference, view in enumerate(stereo.maps):
        y, x = (indices[:: view.is_measured.sum() // _SAMPLES_PER_VIEW + 1] for indices in np.nonzero(view.is_measured))
        points = view.unproject_pixels(y, x).points
        for source in neighbours[reference]:
            other = stereo.maps[source]
            is_in_image, pixels, depths = project_into_image(other.camera, points)
            u, v = pixels[is_in_image].astype(int).T
            is_match = np.abs(other.depth[v, u] / depths[is_in_image] - 1) < stereo.tolerance / other.camera.fx
            differences = features[reference][y, x][is_in_image].astype(np.float32) - features[source][v, u]
            differences = differences[is_match & np.isfinite(differences).all(axis=1)]
            if len(differences) >= _MIN_MATCH_COUNT:
                yield _Pair(reference, source, differences)


def _fit_vignetting(pairs: Sequence[_Pair]) -> float:
    """The slope of log brightness against squared radius within the pairs, by iteratively reweighted least squares."""
    centred = np.concatenate([pair.differences - np.median(pair.differences, axis=0) for pair in pairs])
    brightness, radii, slope = centred[:, :3].mean(axis=1), centred[:, _SQUARED_RADIUS], 0.0
    for _ in range(10):
        weights = 1 / (np.abs(brightness - slope * radii) + 0.005)
        slope = float((weights * radii) @ brightness / ((weights * radii) @ radii + 1))
    return float(np.clip(slope, -0.5, 0.0))  # a lens only darkens its corners


def _solve_view_values(pairs: Sequence[_Pair], differences: np.ndarray, view_count: int) -> np.ndarray:
    """(view, feature) values whose differences are nearest the (pair, feature) `differences`."""
    identity = sparse.eye_array(view_count, format="csr")
    incidence = identity[[pair.reference for pair in pairs]] - identity[[pair.source for pair in pairs]]
    return spsolve((incidence.T @ incidence + _PAIR_PRIOR * identity).tocsc(), incidence.T @ differences)
