"""Finding from feature matches whether orientation tags were applied before posing, where image sizes cannot tell."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from taichi_ddgs.capture.checks.matches import MATCHING_LONG_SIDE, compute_pose_distances, match_sample, measure_error
from taichi_ddgs.capture.decoding.loader import PhotoLoader

_ANCHOR_COUNT = 3
_NEIGHBOUR_COUNT = 3
"""Per anchor. The anchors and their neighbours must not exceed the 12 views that `match_sample` matches in full."""
_MIN_ERROR_RATIO = 2.0
"""Between the two hypotheses. Below it the matches are no evidence, as when rough poses fit both badly."""
_MIN_ERROR_DEGREES = 0.05
"""Errors below this are feature noise, and their ratio means nothing."""


def resolve_orientations(loaders: Sequence[PhotoLoader]) -> list[PhotoLoader]:
    """`loaders`, with one convention for all 180° rotations, mirrors and tagged square images.

    One program posed the whole set, so it applied every tag or none.
    """
    tagged = [index for index, loader in enumerate(loaders) if loader.header.orientation != 1]
    fits = {
        i: [loaders[i].header.fits_lens(loaders[i].posed_image, upright) for upright in (False, True)] for i in tagged
    }
    ambiguous = [index for index in tagged if all(fits[index]) and not loaders[index].posed_image.upright]
    resolved = list(loaders)
    if not ambiguous:
        return resolved
    upright = _compare_hypotheses(loaders, ambiguous)
    size_evidence = {fits_upright for fits_stored, fits_upright in fits.values() if fits_stored != fits_upright}
    if upright is None and len(size_evidence) == 1:
        upright = size_evidence.pop()
    if upright is not None:
        for index in ambiguous:
            resolved[index] = loaders[index].with_orientation(upright)
    return resolved


def _compare_hypotheses(loaders: Sequence[PhotoLoader], ambiguous: list[int]) -> bool | None:
    """Whether the poses fit the displayed pixels of the `ambiguous` views or the stored ones; None if undecided."""
    indices = _sample_views(loaders, ambiguous)
    sample = [loaders[index].limit_image_size(MATCHING_LONG_SIDE) for index in indices]
    orientations = [loaders[index].header.orientation if index in ambiguous else 1 for index in indices]
    # SIFT is not invariant to mirroring, so features come from the displayed pixels under both hypotheses.
    sample = [
        loader.with_orientation(True) if tag != 1 else loader for loader, tag in zip(sample, orientations, strict=True)
    ]
    cameras = [loader.camera for loader in sample]
    error_ratios = []
    for pair in match_sample(cameras, lambda index: sample[index]()):
        if any(orientations[index] != 1 for index in pair.indices):
            stored_pixels = [
                _map_to_stored(pixels, (cameras[index].width, cameras[index].height), orientations[index])
                for index, pixels in zip(pair.indices, pair.pixels, strict=True)
            ]
            stored_error, upright_error = (
                max(measure_error(candidate, cameras.__getitem__), _MIN_ERROR_DEGREES)
                for candidate in (replace(pair, pixels=np.array(stored_pixels)), pair)
            )
            error_ratios.append(stored_error / upright_error)
    ratio = float(np.median(error_ratios)) if error_ratios else 1.0
    return ratio > 1 if max(ratio, 1 / ratio) > _MIN_ERROR_RATIO else None


def _sample_views(loaders: Sequence[PhotoLoader], ambiguous: list[int]) -> list[int]:
    """Evenly spaced ambiguous views, each with views nearby that face the same way."""
    cameras = [loader.camera for loader in loaders]
    # Adjacent views of a dense capture differ too little to separate the hypotheses.
    stride = 1 + len(loaders) // 100
    indices = set()
    for anchor in ambiguous[:: -(-len(ambiguous) // _ANCHOR_COUNT)]:
        distances = compute_pose_distances(cameras, anchor)
        distances[anchor] = -1
        indices.update(np.argsort(distances)[::stride][: 1 + _NEIGHBOUR_COUNT].tolist())
    return sorted(indices)


def _map_to_stored(pixels: np.ndarray, size: tuple[int, int], orientation: int) -> np.ndarray:
    """Positions in the stored image of displayed `pixels`. Both images have the same `size`."""
    fractions = pixels / size
    fractions = np.where([orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)], 1 - fractions, fractions)
    return np.asarray((fractions[:, ::-1] if orientation >= 5 else fractions) * size)
