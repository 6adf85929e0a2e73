"""A new run's scale, level and north, from the GPS tags of its photographs."""

import math
from collections.abc import Iterator
from dataclasses import astuple

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Capture
from taichi_ddgs.capture.decoding.loader import PhotoLoader
from taichi_ddgs.capture.gps import GpsFix, TangentFrame, read_gps_fix
from taichi_ddgs.geometry.gps_fit import MIN_FIX_COUNT, GpsFit, fit_gps_positions
from taichi_ddgs.pipeline.edits import Edits, Level, Location, Scale, save_edits
from taichi_ddgs.pipeline.run import Run

_MAX_SCALE_DEVIATION = 0.05
_MAX_LEVEL_DEVIATION = math.radians(3)
"""Standard deviations. Higher limits georeference smaller sites, with results that mislead more."""


def store_gps_edits(run: Run, capture: Capture) -> str | None:
    """Stores what GPS determines as the initial edits of `run`. Returns the line to log, or None if there is no GPS.

    Given poses keep their frame, which may be surveyed or shared with other data, and existing edits are kept.
    """
    if not capture.has_estimated_poses or run.edits_path.exists():
        return None
    edits, line = compute_gps_edits(capture)
    if edits != Edits():
        save_edits(run, edits)
    return line


def compute_gps_edits(capture: Capture) -> tuple[Edits, str | None]:
    """The edits that the photographs' GPS tags support, and a line that describes them."""
    fixes = [
        (view.camera, fix)
        for view in capture.views
        if isinstance(view.load, PhotoLoader) and (fix := read_gps_fix(view.load.posed_image.path))
    ]
    if not fixes:
        return Edits(), None
    prefix = f"GPS: {len(fixes)} of {len(capture.views)} views"
    if len(fixes) < MIN_FIX_COUNT:
        return Edits(), f"{prefix}; not used, because {MIN_FIX_COUNT} are needed"
    candidates = list(_fit_each_altitude_source(fixes))
    if not candidates:
        return Edits(), f"{prefix}; not used, because they all have the same position"
    fit, frame = min(candidates, key=lambda candidate: candidate[0].level_deviation)
    prefix += f", residual {fit.residual:.2f} m" + (
        f" without {fit.outlier_count} outliers" if fit.outlier_count else ""
    )
    if not fit.scale_deviation <= _MAX_SCALE_DEVIATION:
        return Edits(), f"{prefix}; not used, because the positions are too close together for their error"
    transform = fit.enu_from_capture
    scale = Scale(transform.scale, "gps", fit.residual)
    prefix += f"; scale ±{fit.scale_deviation:.1%}"
    if not fit.level_deviation <= _MAX_LEVEL_DEVIATION:
        return Edits(scale=scale), f"{prefix}. Meshes and exports are in metres; level and north are undetermined"
    origin = np.median(capture.points if len(capture.points) else [camera.position for camera, _ in fixes], axis=0)
    location = Location(*frame.convert_to_coordinates(transform.transform_points([origin]))[0].tolist())
    return Edits(Level.from_arrays(transform.rotation, origin), scale, location), (
        f"{prefix}, level ±{math.degrees(fit.level_deviation):.1f}°, north ±{math.degrees(fit.north_deviation):.1f}°. "
        "Meshes and exports are in metres, level and facing north"
    )


def _fit_each_altitude_source(fixes: list[tuple[Camera, GpsFix]]) -> Iterator[tuple[GpsFit, TangentFrame]]:
    """A barometer is steadier than GPS within one flight, but its zero changes with each take-off."""
    cameras = [camera for camera, _ in fixes]
    latitudes, longitudes, altitudes, heights = np.array([astuple(fix) for _, fix in fixes]).T
    offsets = (altitudes - heights)[np.isfinite(altitudes - heights)]
    sources = [
        source
        for source in (altitudes, heights + (np.median(offsets) if len(offsets) else 0))
        # Some programs write an altitude of 0 when they have none.
        if np.isfinite(source).sum() >= max(MIN_FIX_COUNT, len(fixes) / 2) and np.nan_to_num(source).any()
    ]
    for source in sources or [np.zeros(len(fixes))]:
        indices = np.flatnonzero(np.isfinite(source))
        coordinates = np.c_[latitudes, longitudes, source][indices]
        frame = TangentFrame(coordinates)
        positions = frame.convert_to_metres(coordinates)
        if fit := fit_gps_positions([cameras[index] for index in indices], positions, has_altitudes=bool(sources)):
            yield fit, frame
