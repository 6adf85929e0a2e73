"""Selecting image pairs to match, so that matching time is linear in the image count."""

from collections.abc import Callable

import numpy as np

_SEQUENTIAL_OVERLAP = 5
_RETRIEVAL_COUNT = 15
"""Partners per image, by name order and by retrieval. More closes more loops, and matching takes longer."""
_VISUAL_WORD_COUNT = 32
_VOCABULARY_SAMPLE_COUNT = 20_000
"""Size of the VLAD vocabulary, and descriptors that train it. More of either makes retrieval better and slower."""


def select_image_pairs(image_count: int, read_descriptors: Callable[[int], np.ndarray]) -> list[tuple[int, int]]:
    """Pairs each image with its successors in name order, and with its nearest neighbours by VLAD similarity."""
    if image_count <= _SEQUENTIAL_OVERLAP + _RETRIEVAL_COUNT:
        return [(first, second) for second in range(image_count) for first in range(second)]
    pairs = {
        (first, second)
        for first in range(image_count)
        for second in range(first + 1, min(image_count, first + 1 + _SEQUENTIAL_OVERLAP))
    }
    rng = np.random.default_rng(0)
    samples_per_image = _VOCABULARY_SAMPLE_COUNT // image_count
    sample = np.concatenate(
        [rng.permutation(read_descriptors(index))[:samples_per_image] for index in range(image_count)]
    )
    if len(sample) >= _VISUAL_WORD_COUNT:
        words = _train_vocabulary(sample.astype(np.float32), rng)
        vlad_vectors = np.array(
            [_compute_vlad(read_descriptors(index).astype(np.float32), words) for index in range(image_count)]
        )
        similarities = vlad_vectors @ vlad_vectors.T
        np.fill_diagonal(similarities, -np.inf)
        for first, others in enumerate(np.argsort(-similarities)[:, :_RETRIEVAL_COUNT].tolist()):
            pairs.update((min(first, other), max(first, other)) for other in others)
    return sorted(pairs)


def _sum_residuals(descriptors: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each visual word, the sum of the residuals of the descriptors assigned to it, and their count."""
    nearest = (descriptors @ words.T - (words**2).sum(axis=1) / 2).argmax(axis=1)
    assignments = np.eye(len(words), dtype=np.float32)[nearest].T
    counts = assignments.sum(axis=1, keepdims=True)
    return assignments @ descriptors - counts * words, counts


def _train_vocabulary(sample: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Clusters `sample` into visual words by k-means."""
    words = rng.choice(sample, _VISUAL_WORD_COUNT, replace=False)
    for _ in range(10):
        residuals, counts = _sum_residuals(sample, words)
        words += residuals / np.maximum(counts, 1)
    return words


def _compute_vlad(descriptors: np.ndarray, words: np.ndarray) -> np.ndarray:
    """The intra-normalised VLAD vector of one image."""
    residuals, _ = _sum_residuals(descriptors, words)
    return (residuals / (np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-6)).ravel()
