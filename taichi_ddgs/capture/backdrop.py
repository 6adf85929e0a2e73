"""A fixed camera's backdrop as the most frequent colour of each pixel, and the subject as what differs from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import scipy
from PIL import Image

_NOISE_MULTIPLE, _MIN_TOLERANCE = 3, 7
"""Of the backdrop's median difference, and in grey levels. Higher absorbs shadows, and similar parts of the subject."""
_PATCH_SIDE = 5
"""In pixels. A larger patch agrees by chance less often, and misses narrower gaps."""
_MIN_AGREEING_COUNT = 3
"""Views that must show the same patch. Fewer finds backdrop that is rarely seen, and plain parts of the subject."""
_MAX_PLAIN_GRADIENT = 2.0
"""In grey levels per pixel. Higher joins plain regions across fainter edges."""
_MIN_REGION_FRACTION = 0.005
"""Of the image. A smaller plain region is part of the backdrop's texture; lower protects smaller subjects."""
_MIN_SPECK_AREA = 25
"""In pixels. Higher removes more noise, and small gaps and tips of the subject."""


@dataclass(frozen=True, eq=False)
class Backdrop:
    colours: np.ndarray
    """(3, height, width) int16"""
    is_known: np.ndarray
    is_plain: np.ndarray
    reference_indices: np.ndarray
    """Of flattened pixels that the subject rarely covers, at which exposures are compared"""
    tolerance: float
    """In grey levels"""


def fit_backdrop(photos: Sequence[np.ndarray], texture_mask: np.ndarray, *, is_upright: bool = True) -> Backdrop:
    """`photos` are uint8 RGB. `texture_mask`, of any resolution, marks backdrop that most of them show.

    `is_upright` is False if the photographs are stored on their side, so that the turntable's axis is along a row.
    """
    resized_mask = Image.fromarray(texture_mask).resize(photos[0].shape[1::-1], Image.Resampling.NEAREST)
    indices = np.flatnonzero(np.asarray(resized_mask))
    indices = indices[:: 1 + len(indices) // 5000]
    reference = np.median([photo.reshape(-1, 3)[indices].T for photo in photos], axis=0)
    images = [_match_exposure(photo, indices, reference) for photo in photos]
    noise = np.median([_compute_difference(image.reshape(3, -1)[:, indices], reference) for image in images])
    tolerance = max(_NOISE_MULTIPLE * np.sqrt(2) * float(noise), _MIN_TOLERANCE)

    counts = np.ones((len(images), *photos[0].shape[:2]), np.uint8)
    for first, second in combinations(range(len(images)), 2):
        agrees = _erode(_compute_difference(images[first], images[second]) < tolerance, _PATCH_SIDE)
        counts[first] += agrees
        counts[second] += agrees
    mode = np.take_along_axis(np.array(images), counts.argmax(axis=0)[None, None], axis=0)[0]
    total, total_count = np.zeros(mode.shape, np.int16), np.zeros(mode.shape[1:], np.int16)
    for image in images:
        is_close = _compute_difference(image, mode) < tolerance
        total += image * is_close
        total_count += is_close
    colours = (total / total_count).round().astype(np.int16)

    is_known = ~_remove_specks(counts.max(axis=0) < _MIN_AGREEING_COUNT)
    smooth = scipy.ndimage.gaussian_filter(colours.astype(np.float32), 1, axes=(1, 2))
    is_plain = np.hypot(*np.gradient(smooth, axis=(1, 2))).max(axis=0) < _MAX_PLAIN_GRADIENT
    is_known &= ~_find_axial_regions(is_plain & is_known, counts.min(axis=0) < _MIN_AGREEING_COUNT, int(is_upright))
    labels, _ = scipy.ndimage.label(is_known)
    is_known &= np.isin(labels, _get_border(labels))
    return Backdrop(colours, is_known, is_plain, indices, tolerance)


def compute_subject_mask(backdrop: Backdrop, photo: np.ndarray) -> np.ndarray:
    """False where `photo` shows the backdrop."""
    indices = backdrop.reference_indices
    image = _match_exposure(photo, indices, backdrop.colours.reshape(3, -1)[:, indices])
    matches = backdrop.is_known & (_compute_difference(image, backdrop.colours) < backdrop.tolerance)
    matches = ~_remove_specks(~matches)
    labels, label_count = scipy.ndimage.label(~_erode(~_erode(matches, 3), 3))
    # A plain match that the subject encloses may be the subject's own colour.
    is_textured = _erode(matches, _PATCH_SIDE + 4) & ~backdrop.is_plain
    is_backdrop = np.bincount(labels[is_textured], minlength=label_count + 1) >= _MIN_SPECK_AREA
    is_backdrop[_get_border(labels)] = True
    is_backdrop[0] = False
    return _remove_specks(~is_backdrop[labels])


def _find_axial_regions(is_plain: np.ndarray, is_moving: np.ndarray, across_axis: int) -> np.ndarray:
    """Large plain regions that span the turntable's axis, do not reach the border, and are crossed by moving pixels.

    A mug or a vase on the axis looks the same in every view, except for its handle and decoration.
    """
    labels, _ = scipy.ndimage.label(is_plain)
    areas = np.bincount(labels.ravel())
    moving_areas = np.bincount(labels[is_moving], minlength=len(areas))
    axis_index = int(np.median(np.nonzero(is_moving)[across_axis])) if is_moving.any() else 0
    is_axial = np.isin(np.arange(len(areas)), labels.take(axis_index, across_axis))
    is_axial &= (areas > _MIN_REGION_FRACTION * labels.size) & (moving_areas > 0.02 * areas)
    is_axial[0] = is_axial[_get_border(labels)] = False
    return ~_erode(~is_axial[labels], _PATCH_SIDE)


def _match_exposure(photo: np.ndarray, indices: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """`photo` as (3, height, width) int16, with the gains that make it equal `reference` at `indices`."""
    channels = np.ascontiguousarray(np.moveaxis(photo, 2, 0), np.float32)
    gains = np.median((reference + 1) / (channels.reshape(3, -1)[:, indices] + 1), axis=1).clip(0.5, 2)
    return np.asarray((channels * gains.astype(np.float32)[:, None, None]).round(), np.int16)


def _compute_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(first - second).max(axis=0))


def _get_border(labels: np.ndarray) -> np.ndarray:
    return np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])


def _erode(mask: np.ndarray, side: int) -> np.ndarray:
    """By a square. It runs for every pair of views, for which SciPy's general filters are too slow."""
    mask = np.pad(mask, side // 2, "edge")
    for _ in range(side - 1):
        mask = mask[1:] & mask[:-1]
        mask = mask[:, 1:] & mask[:, :-1]
    return mask


def _remove_specks(mask: np.ndarray) -> np.ndarray:
    labels, _ = scipy.ndimage.label(mask)
    return np.asarray(mask & (np.bincount(labels.ravel()) >= _MIN_SPECK_AREA)[labels])
