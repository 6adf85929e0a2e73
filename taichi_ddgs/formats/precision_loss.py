"""Information lost in compact formats: small losses are reported, and large ones raise `DdgsError`."""

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.parameters import compute_max_scales
from taichi_ddgs.formats.report import Report
from taichi_ddgs.formats.settings import PLY_UP
from taichi_ddgs.gaussians import Gaussians, Scene

MAX_DISPLACED_FRACTION = 0.01
"""Tolerates a few tiny Gaussians that no fixed-point format can position, but not a visibly altered scene."""


def check_displacement(
    gaussians: Gaussians, position_errors: np.ndarray, report: Report, tolerance: float = 0.0
) -> None:
    """Checks how many Gaussians have a position error above both their maximum scale and `tolerance`."""
    distances = np.sqrt(np.einsum("ij,ij->i", position_errors, position_errors))
    displaced_count = np.count_nonzero(~(distances <= np.maximum(compute_max_scales(gaussians), tolerance)))
    if displaced_count > MAX_DISPLACED_FRACTION * len(gaussians):
        raise DdgsError(
            f"this format would displace {displaced_count:,} of {len(gaussians):,} Gaussians, "
            "because the scene extends too far from its origin: "
            "use .ply or .glb, or ddgs-convert's --recentre or --crop"
        )
    if displaced_count:
        report(f"Rounding moved {displaced_count:,} Gaussians by more than their size.")


def report_flat_axes(gaussians: Gaussians, report: Report) -> None:
    if flat_count := np.count_nonzero(gaussians.is_flat):
        report(f"Stored {flat_count:,} 2D Gaussians as thin 3D ones: this format has no flat axis.")


def find_clipped_rows(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """A mask of the rows of `values` with an entry outside `low`..`high`."""
    is_clipped = np.zeros(len(values), bool)
    # Few entries are out of range, so this is faster than a reduction along each short row.
    is_clipped[np.flatnonzero((values < low) | (values > high)) // max(1, values[0].size)] = True
    return is_clipped


def report_clipped_colours(is_clipped: np.ndarray, report: Report) -> None:
    if clipped_count := np.count_nonzero(is_clipped):
        report(f"Clipped the colours of {clipped_count:,} Gaussians to this format's range.")


def report_lost_settings(scene: Scene, report: Report) -> None:
    if scene.projection != "affine":
        report("This format records no projection: the scene will be rendered as affine 3DGS.")
    if scene.antialiased:
        report("This format has no antialiased flag: Gaussians smaller than a pixel will be rendered more opaque.")
    if scene.up is not None and np.dot(scene.up, PLY_UP) < 0.99 * np.linalg.norm(scene.up):
        report("This format records no up direction and viewers assume -Y: use ddgs-convert --upright.")


def compute_linear_scales(gaussians: Gaussians) -> np.ndarray:
    """Scales in float32. Only flat axes are 0: others that would underflow are clamped."""
    scales = np.exp(gaussians.log_scales)
    if scales.max() == np.inf:
        raise DdgsError(
            f"a log-scale of {gaussians.log_scales.max():g} overflows this format's float32 scales: use .ply"
        )
    return np.where(gaussians.log_scales == -np.inf, 0, np.maximum(scales, np.finfo(np.float32).tiny))
