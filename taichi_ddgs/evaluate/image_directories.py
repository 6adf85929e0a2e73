"""Scoring a directory of images against reference images of the same names."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from taichi_ddgs.capture.decoding import pixels
from taichi_ddgs.capture.discovery.files import ImagePathResolver, list_photos
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.images import ImagePair, score_image_pairs
from taichi_ddgs.host.progress import Progress, ignore_progress


def pair_image_files(image_directory: Path, reference_directory: Path) -> list[tuple[Path, Path]]:
    """Pairs each image with the reference of the same relative path, ignoring letter case and suffix."""
    resolver, pairs = ImagePathResolver(), []
    for path in list_photos(image_directory):
        reference_path = resolver.find_image(reference_directory, path.relative_to(image_directory).parts)
        if reference_path is None:
            raise DdgsError(f"{reference_directory} has no image named like {path}")
        pairs.append((path, reference_path))
    if not pairs:
        raise DdgsError(f"{image_directory} contains no images, and is neither a run nor a splat scene")
    return pairs


def score_image_files(
    path_pairs: Sequence[tuple[Path, Path]],
    *,
    metrics: Sequence[str] = ("psnr", "ssim"),
    progress: Progress = ignore_progress,
) -> dict[str, float]:
    """Each metric's mean over pairs of image files. Images with alpha are composited over black."""

    def iterate_image_pairs() -> Iterator[ImagePair]:
        for scored_count, (path, reference_path) in enumerate(path_pairs, 1):
            image, reference = _read_image(path), _read_image(reference_path)
            if image.shape != reference.shape:
                raise DdgsError(
                    f"{path} is {image.shape[1]}x{image.shape[0]} "
                    f"but {reference_path} is {reference.shape[1]}x{reference.shape[0]}"
                )
            yield image, reference, None
            progress("Scoring images", scored_count, len(path_pairs))

    return score_image_pairs(iterate_image_pairs(), metrics)


def _read_image(path: Path) -> np.ndarray:
    with pixels.decode_srgb(path) as decoded:
        return np.asarray(decoded.composite_over_black(), np.float32) / 255
