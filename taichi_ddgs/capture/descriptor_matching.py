"""Exact nearest-neighbour matching of feature descriptors."""

import numpy as np

_MAX_DISTANCE_RATIO = 0.8
"""Lowe's ratio test"""
_BLOCK_ROW_COUNT = 256
"""Descriptors compared at a time. More makes fewer calls, until their similarities outgrow the CPU's cache."""


def match_descriptors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(match_count, 2) row indices of the mutual nearest neighbours that pass the ratio test in both directions."""
    if min(len(first), len(second)) < 2:
        return np.zeros((0, 2), np.uint32)
    first, second = (
        vectors / np.sqrt(np.vecdot(vectors, vectors)).clip(1e-9)[:, None]
        for vectors in (first.astype(np.float32), second.astype(np.float32))
    )
    forward = _find_distinct_neighbours(first, second)
    rows = np.flatnonzero(forward >= 0)
    rows = rows[_find_distinct_neighbours(second[forward[rows]], first) == rows]
    return np.c_[rows, forward[rows]].astype(np.uint32)


def _find_distinct_neighbours(queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """For each unit vector in `queries`, the index of the nearest in `candidates`, or -1 if it fails the ratio test."""
    neighbours = np.empty(len(queries), int)
    for start in range(0, len(queries), _BLOCK_ROW_COUNT):
        similarities = queries[start : start + _BLOCK_ROW_COUNT] @ candidates.T
        rows, nearest = np.arange(len(similarities)), similarities.argmax(axis=1)
        best = similarities[rows, nearest]
        similarities[rows, nearest] = -1
        # The margin rejects exact duplicates, whose distances differ only by rounding.
        is_distinct = 1 - best < _MAX_DISTANCE_RATIO**2 * (1 - similarities.max(axis=1)) - 1e-4
        neighbours[start : start + _BLOCK_ROW_COUNT] = np.where(is_distinct, nearest, -1)
    return neighbours
