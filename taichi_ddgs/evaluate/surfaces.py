"""Scores for a mesh against a reference in the same frame and units. Nothing is aligned or cropped."""

import numpy as np
import trimesh
from trimesh import Trimesh

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.distances import compute_nearest_distances, distances_to_mesh

__all__ = ["compute_chamfer_scores", "compute_f1_scores", "distances_to_mesh", "score_surface"]

DEFAULT_SAMPLE_COUNT = 150_000
"""Per surface. Time grows linearly with it; the standard error of precision and recall is at most 0.0013."""
DEFAULT_THRESHOLD_FRACTION = 0.002
"""F1's default threshold, as a fraction of the diagonal of the reference's 1st-to-99th-percentile box."""


def score_surface(
    mesh: Trimesh,
    reference: Trimesh | np.ndarray,
    *,
    threshold: float | None = None,
    cap: float = np.inf,
    visible: np.ndarray | None = None,
    samples: int = DEFAULT_SAMPLE_COUNT,
) -> dict[str, float]:
    """Chamfer and F1 scores of a mesh against another, or against (n, 3) points. Distances are clamped to `cap`.

    `visible`, if given, replaces the points of `reference` in completeness and recall.
    """
    if any(isinstance(points, np.ndarray) and not len(points) for points in (reference, visible)):
        raise DdgsError("the reference has no points")
    predicted_points = sample_surface(mesh, samples)
    if isinstance(reference, Trimesh):
        reference_points = sample_surface(reference, samples) if visible is None else visible
        accuracy_distances = distances_to_mesh(predicted_points, reference, cap)
    else:
        reference_points = reference if visible is None else visible
        accuracy_distances = compute_nearest_distances(predicted_points, reference, cap)
    if threshold is None:
        diagonal = np.linalg.norm(np.ptp(np.percentile(reference_points, [1, 99], axis=0), axis=0))
        threshold = float(f"{DEFAULT_THRESHOLD_FRACTION * diagonal:.1g}")
    if not 0 < threshold < np.inf or not threshold <= cap:
        raise DdgsError(f"the threshold must be above 0 and no more than the cap of {cap}, not {threshold}")
    completeness_distances = distances_to_mesh(reference_points, mesh, cap)
    return compute_chamfer_scores(accuracy_distances, completeness_distances) | compute_f1_scores(
        accuracy_distances, completeness_distances, threshold
    )


def compute_chamfer_scores(accuracy_distances: np.ndarray, completeness_distances: np.ndarray) -> dict[str, float]:
    """The mean distances to the reference (accuracy) and from it (completeness), and the mean of the two."""
    accuracy, completeness = float(accuracy_distances.mean()), float(completeness_distances.mean())
    return {"accuracy": accuracy, "completeness": completeness, "chamfer": (accuracy + completeness) / 2}


def compute_f1_scores(
    accuracy_distances: np.ndarray, completeness_distances: np.ndarray, threshold: float
) -> dict[str, float]:
    """The fractions of the two sets of distances that are below `threshold`, and their harmonic mean."""
    precision, recall = (
        float((accuracy_distances < threshold).mean()),
        float((completeness_distances < threshold).mean()),
    )
    f1 = 2 * precision * recall / (precision + recall or 1)
    return {"precision": precision, "recall": recall, "f1": f1, "threshold": threshold}


def sample_surface(mesh: Trimesh, count: int) -> np.ndarray:
    """`count` points, uniformly distributed by area, from a fixed seed."""
    if not len(mesh.faces) or not 0 < mesh.area < np.inf:
        raise DdgsError("a mesh needs triangles with a finite area to be scored")
    return np.asarray(trimesh.sample.sample_surface(mesh, count, seed=0)[0])
