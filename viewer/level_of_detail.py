"""Holds the frame rate during camera motion by reducing the resolution and the number of splats."""

from dataclasses import dataclass

import numpy as np

from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.framing import Subject

TARGET_FRAME_SECONDS = 1 / 20
"""The frame time to aim for during motion. Lower is smoother and coarser."""
_MIN_SPLAT_COUNT = 40_000
"""Lower is faster on a slow device, but opens holes in surfaces."""
_MIN_WORK_FRACTION = 1 / 64
"""Of a full frame. Lower is faster on a slow device, but makes the scene unrecognisable."""
_TIER_END_FRACTIONS = 2 ** (-np.arange(1, 33) / 4)
"""Of the Gaussian count. Smaller tiers make a prefix closer to optimal, but each costs a pass over the scores."""


def order_by_importance(scene: Scene, subject: Subject) -> np.ndarray:
    """A permutation of the Gaussians by decreasing opacity times approximate screen area, so any prefix is a preview.

    The sort is stable within a tier, because files tend to be spatially coherent, which improves cache locality.
    """
    gaussians = scene.gaussians
    if len(gaussians) <= _MIN_SPLAT_COUNT:
        return np.arange(len(gaussians))
    log_scale_x, log_scale_y, log_scale_z = gaussians.log_scales.T
    log_area = np.maximum(log_scale_x + log_scale_y, np.maximum(log_scale_x, log_scale_y) + log_scale_z)
    relative_positions = (gaussians.means - (subject.centre - scene.offset).astype(np.float32)) / np.float32(
        subject.radius
    )
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        score = log_area + np.log(
            gaussians.opacities / (4 + np.einsum("ij,ij->i", relative_positions, relative_positions))
        )
    sample = np.sort(score[:: len(score) // 16384 + 1])
    tiers = np.zeros(len(score), np.uint8)
    for threshold in sample[((1 - _TIER_END_FRACTIONS) * len(sample)).astype(int)]:
        tiers += score < threshold
    return np.argsort(tiers, kind="stable")


@dataclass
class LevelOfDetail:
    """The fraction of the pixels and splats to render, adapted to the measured frame time."""

    work_fraction: float = 1.0

    def get_splat_count(self, total_count: int) -> int:
        return max(round(self.work_fraction * total_count), min(total_count, _MIN_SPLAT_COUNT))

    @property
    def downscale(self) -> float:
        return min(self.work_fraction**-0.5, 4.0)

    def record_frame_time(self, frame_seconds: float) -> None:
        """A dead band prevents flicker. The step is clamped, because a slow frame may include kernel compilation."""
        speed_ratio = TARGET_FRAME_SECONDS / max(frame_seconds, 1e-6)
        if not 0.9 < speed_ratio < 1.2:
            self.work_fraction = float(
                np.clip(self.work_fraction * np.clip(speed_ratio, 0.6, 1.2), _MIN_WORK_FRACTION, 1)
            )
