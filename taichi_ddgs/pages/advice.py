"""Sentences on what to photograph again. Each states the measurement that it follows from."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from taichi_ddgs.capture import View
from taichi_ddgs.geometry.framing import compute_level_axes
from taichi_ddgs.pages.photo_scores import Cause, PhotoScore
from taichi_ddgs.pages.weak_regions import WeakRegion

# Stricter limits give advice on more captures, including some whose results are good enough. Angles are in degrees.
_MAX_AZIMUTH_GAP = 60
_MAX_SIDE_ELEVATION = 75
"""A steeper camera sees no side of the subject, and its azimuth is arbitrary."""
_MAX_UNDERSIDE_ELEVATION, _MIN_TOP_ELEVATION = -10, 30
_MAX_NEIGHBOUR_ANGLE = 20
_MIN_AXIS_SPREAD = 20
_MAX_PARALLEL_ANGLE, _MIN_PARALLEL_FRACTION = 30, 0.7
_MIN_OBSERVER_COUNT, _MIN_PARALLAX = 4, 10
_MAX_EXPOSURE_RANGE = 0.5
"""In stops, between the 5th and the 95th percentile."""
_MAX_HELD_OUT_DEFICIT = 5
"""In dB below the training photographs."""

_ADVICE_BY_CAUSE: dict[Cause, str] = {
    "blur": "It is less sharp than the scene. Take it again with a steady camera and a shorter exposure, or remove it.",
    "exposure": "Its brightness or colour differs from the others'. Take it again with the same exposure and light.",
    "content": (
        "Neither blur nor exposure explains it: something moved, it shows what few others do, or its pose is wrong. "
        "Take more from near it while nothing moves, or remove it."
    ),
}


class Advice(NamedTuple):
    finding: str
    action: str
    anchor: str
    """The id of the report's element that shows the finding."""


def advise_on_coverage(views: Sequence[View], up: np.ndarray, target: np.ndarray | None) -> list[Advice]:
    """`target` is the point that most cameras face, if there is one."""
    axes = np.array([view.camera.rotation[2] for view in views])
    positions = np.array([view.camera.position for view in views])
    action = "Surfaces parallel to that direction are barely seen. Add photographs turned 45° to each side."
    if (spread := _compute_max_angle(axes)) < _MIN_AXIS_SPREAD:
        direction = "down" if axes.mean(axis=0) @ up < -0.7 else "in one direction"
        return [Advice(f"All photographs look {direction}, to within {spread:.0f}°.", action, "cameras")]
    baselines = positions[KDTree(positions).query(positions, k=2)[1][:, 1]] - positions
    if _is_mostly_parallel(baselines, axes):
        return [Advice("Most photographs look along the path on which the camera moved.", action, "cameras")]
    if target is None or not _is_mostly_parallel(target - positions, axes):
        return []
    return _advise_on_orbit(views, _normalise_rows(positions - target), up)


def _advise_on_orbit(views: Sequence[View], directions: np.ndarray, up: np.ndarray) -> list[Advice]:
    """`directions` are unit vectors from the subject to the cameras."""
    x, y, z = compute_level_axes(up) @ directions.T
    azimuths, elevations = np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y)))
    advice = []
    order = [index for index in np.argsort(azimuths) if abs(elevations[index]) < _MAX_SIDE_ELEVATION]
    if not order:
        return [Advice("No photograph sees the sides.", "Add a circle of photographs at about 45°.", "cameras")]
    gaps = np.diff(azimuths[order], append=azimuths[order[0]] + 360)
    if gaps.max() > _MAX_AZIMUTH_GAP:
        first, second = (views[order[index % len(order)]].name for index in (gaps.argmax(), gaps.argmax() + 1))
        advice.append(
            Advice(
                f"No photograph is taken from {gaps.max():.0f}° of the circle around the subject.",
                f"If that side matters, continue around it between {first} and {second}.",
                "cameras",
            )
        )
    if gaps.max() < 180:  # otherwise the subject is a facade or a wall, with neither top nor underside
        if elevations.max() < _MIN_TOP_ELEVATION:
            finding = f"No photograph looks down on the top: the highest is at an elevation of {elevations.max():.0f}°."
            advice.append(Advice(finding, "Add a circle of photographs from about 60° above.", "cameras"))
        if elevations.min() > _MAX_UNDERSIDE_ELEVATION:
            finding = f"No photograph sees the underside: the lowest is at an elevation of {elevations.min():.0f}°."
            action = "If it matters, raise the subject on a narrow support, and add a circle of photographs from below."
            advice.append(Advice(finding, action, "cameras"))
    chord = np.median(KDTree(directions).query(directions, k=2)[0][:, 1])
    if (angle := np.degrees(2 * np.arcsin(min(chord / 2, 1)))) > _MAX_NEIGHBOUR_ANGLE:
        finding = f"Neighbouring photographs are typically {angle:.0f}° apart."
        advice.append(Advice(finding, "Take one about every 10°, so that more of them match.", "cameras"))
    return advice


def advise_on_region(region: WeakRegion) -> Advice:
    count = len(region.observers)
    parallax = _compute_max_angle(np.array([score.view.camera.position for score in region.observers]) - region.centre)
    if count < _MIN_OBSERVER_COUNT:
        action = (
            f"It is clearly seen in only {count} of the photographs. Take more that face it, from several directions."
        )
    elif parallax < _MIN_PARALLAX:
        action = f"Its {count} photographs are within {parallax:.0f}° of one direction. Take more from either side."
    else:
        action = (
            f"It is clearly seen in {count} photographs, but they do not match there, as on a plain, shiny or dark "
            "surface. Photograph it from closer and in diffuse light, or add texture to it."
        )
    finding = f"Region {region.label}, {region.area_fraction:.1%} of the mesh, is interpolated rather than measured."
    return Advice(finding, action, f"region-{region.label}")


def advise_on_outlier(score: PhotoScore, cause: Cause, median_psnr: float) -> Advice:
    finding = f"{score.view.name} scores {score.psnr:.1f} dB, against a median of {median_psnr:.1f} dB."
    return Advice(finding, _ADVICE_BY_CAUSE[cause], "comparisons")


def advise_on_scores(scores: Sequence[PhotoScore]) -> list[Advice]:
    advice = []
    exposure_range = np.ptp(np.percentile([score.exposure_stops for score in scores], (5, 95)))
    if exposure_range > _MAX_EXPOSURE_RANGE:
        finding = f"The photographs' brightness varies by {exposure_range:.1f} stops, which lowers their scores."
        advice.append(Advice(finding, "Lock the camera's exposure and white balance.", "photographs"))
    training, held_out = (
        [score.psnr for score in scores if score.psnr is not None and score.view.held_out == is_held_out]
        for is_held_out in (False, True)
    )
    if training and held_out and (deficit := np.mean(training) - np.mean(held_out)) > _MAX_HELD_OUT_DEFICIT:
        finding = f"Held-out photographs score {deficit:.1f} dB below the training ones."
        advice.append(
            Advice(
                finding,
                "New viewpoints look worse than the photographed ones. Take more, closer together.",
                "photographs",
            )
        )
    return advice


def advise_on_unposed(unposed: Mapping[str, str], posed_count: int) -> list[Advice]:
    if not unposed:
        return []
    finding = f"{len(unposed):,} of {len(unposed) + posed_count:,} photographs could not be posed, and were not used."
    return [Advice(finding, "Add photographs that overlap both them and the posed ones.", "unposed")]


def _is_mostly_parallel(vectors: np.ndarray, axes: np.ndarray) -> bool:
    """Whether most `vectors` lie along their unit `axes`, in either direction. A zero vector does not."""
    min_lengths = np.cos(np.radians(_MAX_PARALLEL_ANGLE)) * np.linalg.norm(vectors, axis=1)
    return bool(np.mean(np.abs(np.einsum("ni,ni->n", vectors, axes)) > min_lengths) > _MIN_PARALLEL_FRACTION)


def _compute_max_angle(vectors: np.ndarray) -> float:
    """In degrees: from the vector that is farthest from their mean direction, to the one farthest from that."""
    directions = _normalise_rows(vectors)
    extreme = directions[(directions @ directions.sum(axis=0)).argmin()]
    return float(np.degrees(np.arccos((directions @ extreme).min().clip(-1, 1))))


def _normalise_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
