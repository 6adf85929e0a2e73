"""Rejecting subject masks that contradict the capture."""

import os
from collections.abc import Sequence

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.decoding.loader import PhotoLoader
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.threads import map_in_parallel

_MASK_SAMPLE_COUNT = 8
"""Views that are decoded. More makes the test more reliable, and loading slower."""
_MASK_LONG_SIDE = 128
"""In pixels. Only the coarse layout of a mask is tested."""

_MIN_MASK_COUNT = 3
_MIN_BORDER_FRACTION = 1 / 3
"""Of the image border that a background covers, even around a subject that fills most of the frame."""
_MIN_CENTRE_ODDS_RATIO = 2.0
"""Of a silhouette covering a pixel near the image centre, to any pixel. Windows and sky stay near or under 1."""
_MIN_AGREEING_FRACTION = 0.85
"""Of the sampled views. Less would mistake masked passers-by for one static object."""


def check_subject_masks(loaders: Sequence[PhotoLoader]) -> None:
    """Raises DdgsError if mask files that mark the subject are empty, or mark the background."""
    masked = [loader for loader in loaders if loader.posed_image.mask and loader.mask_meaning in ("subject", "empty")]
    if len(masked) < _MIN_MASK_COUNT:
        return
    indices = np.linspace(0, len(masked), min(len(masked), _MASK_SAMPLE_COUNT), endpoint=False).astype(int)
    sample = [masked[index].limit_image_size(_MASK_LONG_SIDE) for index in indices]
    cameras, masks = [loader.camera for loader in sample], list(map_in_parallel(_load_mask, sample))
    source = os.path.commonpath([loader.posed_image.mask for loader in sample if loader.posed_image.mask])
    if not any(mask.any() for mask in masks):
        raise DdgsError(f"the masks in {source} are black, so they select no subject; fix them, or pass --masks none")
    border_fraction = np.mean([np.r_[mask[0], mask[-1], mask[:, 0], mask[:, -1]].mean() for mask in masks])
    area_fraction = np.mean([mask.mean() for mask in masks])
    # A subject is denser inside the image than on its border. A background is the reverse, around a static object.
    if border_fraction > max(_MIN_BORDER_FRACTION, area_fraction) and _is_one_object(
        cameras, [~mask for mask in masks]
    ):
        raise DdgsError(
            f"the masks in {source} appear inverted: they are white on {border_fraction:.0%} of the image border, "
            "and black on the object that the cameras face. Invert them so that the subject is white, or pass "
            "--masks ignore to leave the black pixels out, or --masks none"
        )


def _load_mask(loader: PhotoLoader) -> np.ndarray:
    photo = loader()
    return np.asarray(photo.subject) if loader.mask_meaning == "subject" else np.asarray(photo.alpha) >= 128


def _is_one_object(cameras: Sequence[Camera], silhouettes: Sequence[np.ndarray]) -> bool:
    """Whether `silhouettes` are denser at the image centre than overall, and their visual hull has a point."""
    centre_fraction = np.mean([_crop_centre(silhouette).mean() for silhouette in silhouettes])
    area_fraction = np.mean([silhouette.mean() for silhouette in silhouettes])
    if centre_fraction * (1 - area_fraction) <= _MIN_CENTRE_ODDS_RATIO * area_fraction * (1 - centre_fraction):
        return False
    reference = int(np.argmax([silhouette.mean() for silhouette in silhouettes]))
    pixels = cameras[reference].pixel_centres()[silhouettes[reference]]
    pixels = np.random.default_rng(0).permutation(pixels)[:200, None]
    spread = np.linalg.norm(np.std([camera.position for camera in cameras], axis=0))
    points = cameras[reference].unproject(pixels, spread * np.geomspace(0.1, 30, 400)).reshape(-1, 3)
    hit_counts = np.zeros(len(points))
    for camera, silhouette in zip(cameras, silhouettes, strict=True):
        projected, depths = camera.project(points)
        is_visible = (depths > 0) & ((projected >= 0) & (projected < (camera.width, camera.height))).all(axis=1)
        columns, rows = projected[is_visible].astype(int).T
        hit_counts[is_visible] += silhouette[rows, columns]
    return bool(hit_counts.max() >= _MIN_AGREEING_FRACTION * len(cameras))


def _crop_centre(image: np.ndarray) -> np.ndarray:
    height, width = image.shape
    return image[height // 4 : height - height // 4, width // 4 : width - width // 4]
