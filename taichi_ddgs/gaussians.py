"""Gaussians and scenes as NumPy arrays, the types that file formats, the trainer and the renderer share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Literal, Self

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.training_record import TrainingRecord

SH_DC = 0.28209479177387814
"""The constant spherical harmonic: colour = 0.5 + SH_DC · sh[:, 0]."""

MAX_GAUSSIANS = 2**25

SortOrder = Literal["depth", "distance"]
Projection = Literal["exact", "affine", "2dgs"]
"""`2dgs` is the exact projection with 2DGS's screen filter, which ignores `filter_variance`."""


@dataclass(eq=False)
class Gaussians:
    """n Gaussians in float32. One whose log-scale is -inf on an axis has no extent along it: it is 2D."""

    means: np.ndarray
    """(n, 3)"""
    log_scales: np.ndarray
    """(n, 3)"""
    rotations_wxyz: np.ndarray
    """(n, 4), of any non-zero length"""
    opacity_logits: np.ndarray
    """(n,)"""
    sh: np.ndarray
    """(n, 1 | 4 | 9 | 16, 3) spherical-harmonic colour coefficients"""

    def __post_init__(self) -> None:
        for column in fields(self):
            setattr(self, column.name, np.asarray(getattr(self, column.name), np.float32))
        count = len(self.means)
        shapes = [getattr(self, column.name).shape for column in fields(self)]
        if shapes not in [[(count, 3), (count, 3), (count, 4), (count,), (count, k, 3)] for k in (1, 4, 9, 16)]:
            raise ValueError(f"expected shapes (n, 3), (n, 3), (n, 4), (n,) and (n, 1|4|9|16, 3), not {shapes}")

    @classmethod
    def from_values(
        cls,
        means: np.ndarray,
        scales: np.ndarray,
        rotations_wxyz: np.ndarray,
        opacities: np.ndarray,
        colours: np.ndarray,
    ) -> Self:
        """From linear scales (0 for a flat axis), and opacities and RGB colours between 0 and 1."""
        opacities = np.asarray(opacities, np.float64)
        with np.errstate(divide="ignore"):
            log_scales, logits = np.log(scales), np.log(opacities) - np.log1p(-opacities)
        return cls(means, log_scales, rotations_wxyz, logits, (np.asarray(colours)[:, None] - 0.5) / SH_DC)

    @classmethod
    def concatenate(cls, parts: Sequence["Gaussians"]) -> Self:
        """With the highest degree of harmonics among `parts`."""
        count = max(part.sh.shape[1] for part in parts)
        parts = [replace(part, sh=np.pad(part.sh, ((0, 0), (0, count - part.sh.shape[1]), (0, 0)))) for part in parts]
        return cls(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls)))

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        columns = [getattr(self, column.name) for column in fields(self)]
        if isinstance(rows, slice):
            return type(self)(*(column[rows] for column in columns))
        indices = np.arange(len(self))[rows]
        return type(self)(*(column.take(indices, axis=0) for column in columns))  # five times as fast as indexing

    @property
    def sh_degree(self) -> int:
        return round(self.sh.shape[1] ** 0.5) - 1

    @property
    def is_flat(self) -> np.ndarray:
        """Which Gaussians are 2D."""
        flat = self.log_scales == -np.inf
        return flat[:, 0] | flat[:, 1] | flat[:, 2]

    @property
    def opacities(self) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh(0.5 * self.opacity_logits)

    @property
    def colours(self) -> np.ndarray:
        """RGB without the view-dependent part."""
        return 0.5 + SH_DC * self.sh[:, 0]


@dataclass(eq=False)
class Scene:
    """Gaussians, with their world offset and the render settings that they were trained with."""

    gaussians: Gaussians
    projection: Projection = "exact"
    filter_variance: float = 0.3
    """The screen-space low-pass filter, in pixels squared."""
    offset: np.ndarray = field(default_factory=lambda: np.zeros(3))
    """World position = mean + offset, in float64. Zero unless float32 cannot hold the world positions."""
    up: np.ndarray | None = None
    """The world's upward direction, where known."""
    camera: Camera | None = None
    """The initial viewpoint, in world coordinates, where known."""
    sort_order: SortOrder = "depth"
    """Whether Gaussians blend in order of their centres' depth, or of their distance from the camera, as in glTF."""
    antialiased: bool = False
    """Whether opacity is scaled so that the screen filter preserves a splat's integral, as in Mip-Splatting."""
    training: TrainingRecord | None = None
    """Of a scene that was trained in this process. Files do not hold it."""
