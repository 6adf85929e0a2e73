"""Finding what stays at the same pixels while the poses change: a turntable's backdrop, or an overlay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import scipy

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.backdrop import Backdrop, compute_subject_mask, fit_backdrop
from taichi_ddgs.capture.decoding.loader import FittedMask, PhotoLoader
from taichi_ddgs.host.progress import Progress
from taichi_ddgs.host.threads import map_in_parallel

_THUMBNAIL_SIDE, _MATTE_SIDE = 192, 800
"""Long sides in pixels. Larger ones resolve finer texture and silhouettes, and take longer."""
_WINDOW_SIDE = 7
"""In thumbnail pixels. A larger window correlates by chance less often, and blurs an overlay's outline."""
_PROBE_PAIR_COUNT = 4
"""Each costs every capture two decoded photographs. More finds a backdrop that only some of the laps have."""
_MIN_ROTATION = np.radians(15)
"""Between two views that are compared. With less, distant scenery is stationary too."""
_MIN_CORRELATION = 0.9
_MIN_GRADIENT = 1.5
"""In grey levels per thumbnail pixel, along the weakest direction. Lower counts noise as texture."""
_MIN_BACKDROP_FRACTION, _MIN_OVERLAY_FRACTION = 0.02, 0.003
"""Of the image, that is textured and stationary. Lower values find plainer ones, and chance agreement."""
_MIN_LAP_VIEW_COUNT, _MAX_FIT_VIEW_COUNT = 6, 18
"""More views uncover more of the backdrop, and the fit takes time quadratic in their number."""
_MAX_SUBJECT_SHIFT = 0.15
"""Relative to its distance. Higher accepts a subject that is turned by hand, and a walk with a large overlay."""


def mask_stationary_pixels(loaders: Sequence[PhotoLoader], progress: Progress) -> tuple[list[PhotoLoader], list[str]]:
    """`loaders` with masks for a backdrop or an overlay, and lines for the summary. Given masks take precedence."""
    loaders = list(loaders)
    has_masks = any(loader.posed_image.mask or loader.alpha_meaning for loader in loaders)
    if has_masks or len(loaders) < _MIN_LAP_VIEW_COUNT or min(max(x.size_on_disk) for x in loaders) < _THUMBNAIL_SIDE:
        return loaders, []
    pairs = list(_select_probe_pairs(loaders))
    greys = list(map_in_parallel(_load_grey, [loaders[index] for pair in pairs for index in pair]))
    probes = list(map(_find_stationary, greys[::2], greys[1::2]))
    if any(probe.mean() > _MIN_BACKDROP_FRACTION for probe in probes) and (laps := list(_find_laps(loaders))):
        view_count = _mask_backdrops(loaders, laps, progress)
        counts = f"{view_count} of {len(loaders)} views, from {len(laps)} camera position{'s' * (len(laps) > 1)}"
        return loaders, [f"Turntable: the backdrop is empty space in {counts}; --masks none keeps it"]
    if len(probes) < _PROBE_PAIR_COUNT or len({probe.shape for probe in probes}) > 1:
        return loaders, []
    overlay = np.all([*probes, *(_find_stationary(greys[0], grey) for grey in greys[2::2])], axis=0)
    if overlay.mean() < _MIN_OVERLAY_FRACTION:
        return loaders, []
    overlay = scipy.ndimage.binary_fill_holes(scipy.ndimage.maximum_filter(overlay, _WINDOW_SIDE + 2))
    mask, size = FittedMask.from_array(~overlay, "ignore"), loaders[pairs[0][0]].size_on_disk
    loaders = [replace(loader, fitted_mask=mask) if loader.size_on_disk == size else loader for loader in loaders]
    return loaders, [f"Overlay: {overlay.mean():.1%} of the image never moves, and is ignored; --masks none keeps it"]


def _load_grey(loader: PhotoLoader) -> np.ndarray:
    return np.asarray(loader.limit_image_size(_THUMBNAIL_SIDE)().rgb.mean(axis=2), np.uint8)


def _is_rotated(first: Camera, second: Camera) -> bool:
    return bool(np.vdot(first.rotation, second.rotation) < 1 + 2 * np.cos(_MIN_ROTATION))


def _select_probe_pairs(loaders: Sequence[PhotoLoader]) -> Iterator[tuple[int, int]]:
    """Evenly spaced views, each with the next by name that faces another way, which is likely to be of the same lap."""
    count = len(loaders)
    for first in (np.arange(_PROBE_PAIR_COUNT) * count // _PROBE_PAIR_COUNT).tolist():
        for second in (index % count for index in range(first + 1, first + count)):
            is_comparable = loaders[first].size_on_disk == loaders[second].size_on_disk
            if is_comparable and _is_rotated(loaders[first].camera, loaders[second].camera):
                yield first, second
                break


def _find_stationary(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Where two grey images have the same texture. Lines do not count: a horizon or a ring moves along itself."""
    if min(first.shape) < _WINDOW_SIDE:
        return np.zeros(first.shape, bool)

    def average(values: np.ndarray) -> np.ndarray:
        return np.asarray(scipy.ndimage.uniform_filter(values, _WINDOW_SIDE))

    greys = np.array([first, second], np.float32)
    (first_y, second_y), (first_x, second_x) = np.asarray(np.gradient(greys, axis=(1, 2)))
    # The structure tensor of the gradients that the two have in common
    xx, yy = average(first_x * second_x), average(first_y * second_y)
    xy = average(first_x * second_y + first_y * second_x) / 2
    energy = average(first_x**2 + first_y**2 + second_x**2 + second_y**2) / 2
    weakest = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)
    return np.asarray((xx + yy > _MIN_CORRELATION * energy) & (weakest > np.maximum(_MIN_GRADIENT**2, 0.1 * energy)))


def _find_laps(loaders: Sequence[PhotoLoader]) -> Iterator[tuple[list[int], np.ndarray]]:
    """The views of each fixed camera before a turntable, and a thumbnail mask of its backdrop's visible texture."""
    remaining = dict(enumerate(map_in_parallel(_load_grey, loaders)))
    failure_count = 0
    while remaining and failure_count < _PROBE_PAIR_COUNT:  # the limit keeps the time linear in the number of views
        leader = next(iter(remaining))
        masks = {
            index: _find_stationary(remaining[leader], grey)
            for index, grey in remaining.items()
            if loaders[index].size_on_disk == loaders[leader].size_on_disk
        }
        lap = [index for index, mask in masks.items() if index == leader or mask.mean() > _MIN_BACKDROP_FRACTION / 2]
        rotated = [index for index in lap if _is_rotated(loaders[leader].camera, loaders[index].camera)]
        remaining = {index: remaining[index] for index in sorted(remaining.keys() - lap)}
        if len(rotated) >= _MIN_LAP_VIEW_COUNT - 1 and _keeps_subject_in_place(
            [loaders[index].camera for index in lap]
        ):
            counts = np.sum([masks[index] for index in rotated], axis=0)
            yield lap, counts >= 0.8 * counts.max()
        else:
            failure_count += 1


def _keeps_subject_in_place(cameras: Sequence[Camera]) -> bool:
    """Whether some point has about the same coordinates in every camera's frame, as one on a turntable's axis has."""
    rotations = np.array([camera.rotation for camera in cameras])
    positions = np.array([camera.position for camera in cameras])
    translations = -np.einsum("nij,nj->ni", rotations, positions - positions.mean(axis=0))
    matrix = (rotations - rotations.mean(axis=0)).reshape(-1, 3)
    point = np.linalg.lstsq(matrix, (translations.mean(axis=0) - translations).ravel(), rcond=0.01)[0]
    seen = rotations @ point + translations
    centre = np.median(seen, axis=0)
    return bool(np.median(np.linalg.norm(seen - centre, axis=1)) < _MAX_SUBJECT_SHIFT * np.linalg.norm(centre))


def _mask_backdrops(
    loaders: list[PhotoLoader], laps: Sequence[tuple[list[int], np.ndarray]], progress: Progress
) -> int:
    """Replaces the loaders of `laps` in place, and returns their number."""
    done_count, total_count = 0, sum(len(lap) for lap, _ in laps)

    def load_rgb(index: int) -> np.ndarray:
        return loaders[index].limit_image_size(_MATTE_SIDE)().rgb

    def compute_mask(backdrop: Backdrop, photos: dict[int, np.ndarray], index: int) -> np.ndarray:
        return compute_subject_mask(backdrop, photos[index] if index in photos else load_rgb(index))

    for lap, texture_mask in laps:
        sample_count = min(len(lap), _MAX_FIT_VIEW_COUNT)
        sample = [lap[index * len(lap) // sample_count] for index in range(sample_count)]
        photos = dict(zip(sample, map_in_parallel(load_rgb, sample), strict=True))
        is_upright = loaders[lap[0]].camera.display_rotation % 180 == 0
        backdrop = fit_backdrop(list(photos.values()), texture_mask, is_upright=is_upright)
        masks = map_in_parallel(partial(compute_mask, backdrop, photos), lap)
        for index, mask in zip(lap, masks, strict=True):
            loaders[index] = replace(loaders[index], fitted_mask=FittedMask.from_array(mask, "empty"))
            done_count += 1
            progress("Removing the backdrop", done_count, total_count)
    return total_count
