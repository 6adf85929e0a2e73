"""A box with arbitrary axes."""

from dataclasses import dataclass, field
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from taichi_ddgs.geometry.similarity import Similarity

_UNBOUNDED = 1e37
"""Stands for no limit, and is still finite in float32."""


@dataclass(frozen=True, eq=False)
class OrientedBox:
    """The points for which `axes @ point` is from `bounds[0]` to `bounds[1]`. The default contains every point."""

    axes: np.ndarray = field(default_factory=lambda: np.eye(3))
    bounds: np.ndarray = field(default_factory=lambda: np.outer((-1, 1), [_UNBOUNDED] * 3))

    @classmethod
    def from_aligned_box(cls, corners: ArrayLike, frame: Similarity) -> Self:
        """The box whose lowest and highest corner are `corners` after the transform `frame`."""
        bounds = np.asarray(corners) / frame.scale + frame.rotation @ frame.origin
        return cls(frame.rotation, bounds.clip(-_UNBOUNDED, _UNBOUNDED))

    def to_frame(self, rotation: np.ndarray, origin: np.ndarray) -> Self:
        """The same box in the frame whose points are `rotation @ (point - origin)`."""
        return type(self)(self.axes @ rotation.T, self.bounds - self.axes @ origin)

    def compute_edges(self) -> np.ndarray:
        """The (12, 2, 3) end points."""
        corners = np.array(list(product(*self.bounds.T))) @ self.axes
        return corners[[(index, index | bit) for index in range(8) for bit in (1, 2, 4) if not index & bit]]
