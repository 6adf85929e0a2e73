"""Metrics for (height, width, 3) float images in 0..1. Pixels where `valid` is False are excluded."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy.ndimage import minimum_filter
from skimage.metrics import structural_similarity

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import View, load_photos
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.perceptual import compute_vgg_distance
from taichi_ddgs.host.progress import Progress, ignore_progress

MAX_PSNR = 100.0
"""The PSNR of identical images in dB, since JSON has no infinity."""
_SSIM_WINDOW_SIZE = 11

ImagePair = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""An image, its reference, and the mask of valid pixels."""


def psnr(a: np.ndarray, b: np.ndarray, valid: np.ndarray | None = None) -> float:
    """Peak signal-to-noise ratio in dB, from the mean squared error over all channels."""
    valid = _validate_inputs(a, b, valid)
    mean_squared_error = np.square(np.subtract(a, b, dtype=np.float64)).mean(where=valid[..., None])
    return float(-10 * np.log10(max(mean_squared_error, 10 ** (-MAX_PSNR / 10))))


def ssim(a: np.ndarray, b: np.ndarray, valid: np.ndarray | None = None) -> float:
    """Structural similarity in an 11×11 Gaussian window of σ 1.5, averaged where the window holds only valid pixels.

    If there is no such window, the average is over all valid pixels, with the others set to black.
    """
    valid = _validate_inputs(a, b, valid)
    padding = [(0, max(0, _SSIM_WINDOW_SIZE - side)) for side in valid.shape]
    a, b = (np.pad(np.where(valid[..., None], image, 0), [*padding, (0, 0)]) for image in (a, b))
    valid = np.pad(valid, padding)
    _, similarity = structural_similarity(
        a, b, data_range=1, channel_axis=2, gaussian_weights=True, sigma=1.5, use_sample_covariance=False, full=True
    )
    is_window_valid = minimum_filter(valid, _SSIM_WINDOW_SIZE, mode="constant")
    return float(
        similarity.mean(where=(is_window_valid if is_window_valid.any() else valid)[..., None], dtype=np.float64)
    )


def lpips(a: np.ndarray, b: np.ndarray, valid: np.ndarray | None = None) -> float:
    """Learned perceptual distance; lower is better. It needs the `lpips` extra."""
    return compute_vgg_distance(a, b, _validate_inputs(a, b, valid))


METRICS = {"psnr": psnr, "ssim": ssim, "lpips": lpips}


def score_views(
    render: Callable[[Camera], np.ndarray],
    views: Sequence[View],
    *,
    metrics: Sequence[str] = ("psnr", "ssim"),
    progress: Progress = ignore_progress,
    white_background: bool = False,
    allow_empty: bool = False,
) -> dict[str, float]:
    """Each metric's mean over the views, between the photograph and the output of `render`, clipped to 0..1.

    `white_background` composites the photographs over white, and `render` must do the same. With `allow_empty`, views
    that are wholly masked give no scores instead of an error.
    """

    def iterate_image_pairs() -> Iterable[ImagePair]:
        for scored_count, (view, photo) in enumerate(zip(views, load_photos(views), strict=True), 1):
            reference = photo.rgb / np.float32(255)
            if white_background and photo.alpha is not None:
                reference = (reference + 1 - photo.alpha[..., None] / np.float32(255)).clip(0, 1)
            yield np.nan_to_num(render(view.camera)).clip(0, 1), reference, photo.valid
            progress("Scoring views", scored_count, len(views))

    return score_image_pairs(iterate_image_pairs(), metrics, allow_empty)


def score_image_pairs(
    pairs: Iterable[ImagePair], metrics: Sequence[str], allow_empty: bool = False
) -> dict[str, float]:
    """Each metric's mean over the pairs that have a valid pixel."""
    if unknown_names := [name for name in metrics if name not in METRICS]:
        raise DdgsError(f"unknown metric {unknown_names[0]!r}: choose from {', '.join(METRICS)}")
    scores = [[METRICS[name](a, b, valid) for name in metrics] for a, b, valid in pairs if valid is None or valid.any()]
    if not scores and allow_empty:
        return {}
    if not scores:
        raise DdgsError("there is nothing to score: no view has an unmasked pixel")
    return dict(zip(metrics, np.mean(scores, axis=0).tolist(), strict=True))


def _validate_inputs(a: np.ndarray, b: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    """Checks the shapes and types of the arguments, and returns `valid` as a boolean array."""
    if a.ndim != 3 or a.shape != b.shape:
        raise DdgsError(f"images must share one (height, width, channels) shape, not {a.shape} and {b.shape}")
    if a.dtype.kind != "f" or b.dtype.kind != "f":
        raise DdgsError(f"images must be floats from 0 to 1, not {a.dtype} and {b.dtype}")
    valid = np.ones(a.shape[:2], bool) if valid is None else np.asarray(valid, bool)
    if valid.shape != a.shape[:2] or not valid.any():
        raise DdgsError(f"the mask `valid` must have shape {a.shape[:2]} and at least one True pixel")
    return valid
