"""Finds floaters: small clusters of Gaussians that are detached from the rest of the scene."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from taichi_ddgs.gaussians import Gaussians

_NEIGHBOUR_COUNT = 8
"""Candidates for contact with each Gaussian. More splits fewer surfaces, and is slower."""
_CONTACT_SIGMAS = 4.5
"""A Gaussian's reach in standard deviations. Higher keeps more sparse surfaces, and more floaters near them."""
_MAX_CLUSTER_FRACTION = 0.002
"""Of the Gaussians. Higher finds larger floaters, but also small separate objects."""


def find_floaters(gaussians: Gaussians) -> np.ndarray:
    """A mask of the Gaussians in small connected components. Contact is relative to size, so it has no unit."""
    count = len(gaussians)
    if count * _MAX_CLUSTER_FRACTION < 1:
        return np.zeros(count, bool)
    tree = KDTree(gaussians.means, balanced_tree=False)
    distances, neighbours = tree.query(gaussians.means, range(2, _NEIGHBOUR_COUNT + 2), workers=-1)
    # The middle scale, because a needle's length would attach it to surfaces that it does not point at.
    radii = _CONTACT_SIGMAS * np.exp(np.median(gaussians.log_scales, axis=1).clip(max=80))
    rows, columns = np.nonzero(distances <= radii[:, None] + radii[neighbours])
    graph = coo_array((np.ones(len(rows), bool), (rows, neighbours[rows, columns])), (count, count))
    labels = connected_components(graph, directed=False)[1]
    return np.bincount(labels)[labels] <= _MAX_CLUSTER_FRACTION * count
