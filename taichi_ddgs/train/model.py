"""The Gaussians under training, with the named attributes that follow each through densification and pruning."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from taichi_ddgs.gaussians import Projection
from taichi_ddgs.render.gaussian_buffers import GaussianBuffers, acquire_buffers, free_buffers, read_rows, write_rows
from taichi_ddgs.render.layout import TRANSMITTANCE_MIN, count_parameters
from taichi_ddgs.render.rasteriser import Rasteriser
from taichi_ddgs.train.settings import Count, LargeCount, NonNegative

INITIAL_CAPACITY = 2**19
"""In Gaussians. A larger budget gets its memory, and kernels compiled for it, only when it is needed."""
_MAX_CAPACITY = 2**22
_FRAME_BYTES_PER_GAUSSIAN = 400
"""A Gaussian's projected splat, that splat's gradient, and its typical share of the tile intersections."""


@dataclass(frozen=True)
class ModelConfig:
    """Gaussians and rendering"""

    max_gaussians: LargeCount = 4_000_000
    """The maximum number of Gaussians. It is also limited to what half of the device's memory holds."""
    gaussians_per_view: Count = 0
    """Unless `max_gaussians` is given, it is raised to this many per training view."""
    pixels_per_gaussian: Annotated[int, Meta(ge=1)] = 1
    """Above 10,000 Gaussians, there is at most one per this many pixels of the training photographs."""
    sh_degree: Annotated[int, Meta(ge=0, le=3)] = 3
    """The highest degree of the spherical harmonics."""
    projection: Projection = "exact"
    """`exact` intersects each ray with each Gaussian; `affine` is the approximation of 3DGS; `2dgs` is `exact` with the
    screen filter of 2DGS."""
    scale_filter_with_level: bool = False
    """Shrink the screen filter with the pyramid level. A wide filter dilates outlines, which biases the surface
    inwards."""
    plane_normals: bool = False
    """Use the normal of a 3D Gaussian's plane of maximum response, instead of its shortest axis."""
    surface_thickness: NonNegative = 0.0
    """In pixel widths. If not 0, splats this close in depth count as one surface and share the median depth's
    gradient; beyond it, distortion grows only logarithmically, and the normal loss skips outlines."""
    min_gradient_transmittance: Annotated[float, Meta(ge=TRANSMITTANCE_MIN, lt=0.5)] = TRANSMITTANCE_MIN
    """A splat gets no gradient from a pixel whose transmittance in front of it is lower. Higher makes the backward
    pass faster, and leaves nearly hidden splats untrained. Images and nearer splats' gradients do not change."""

    def compute_budget(self, pixel_count: int, memory_bytes: int) -> int:
        """The most Gaussians that the settings and the memory allow."""
        bytes_per_gaussian = 16 * count_parameters(self.sh_degree) + _FRAME_BYTES_PER_GAUSSIAN
        capacity = min(2 ** int(np.log2(memory_bytes / 2 / bytes_per_gaussian)), _MAX_CAPACITY)
        return min(self.max_gaussians, max(pixel_count // self.pixels_per_gaussian, 10_000), capacity)


class GaussianModel:
    """`count` Gaussians in `buffers`, and the `rasteriser` that draws them. Both are replaced as the model grows."""

    def __init__(self, config: ModelConfig, budget: int, parameters: np.ndarray) -> None:
        self.config, self.budget = config, budget
        self.attributes: dict[str, Any] = {}
        """Tables on the device, with a row per Gaussian."""
        self._allocate(parameters)

    @property
    def buffers(self) -> GaussianBuffers:
        return self.rasteriser.buffers

    @property
    def count(self) -> int:
        return self.rasteriser.count

    @count.setter
    def count(self, count: int) -> None:
        self.rasteriser.count = count

    def add_attribute(self, name: str, width: int) -> None:
        """A table of zeros."""
        self._write_attribute(name, np.zeros((self.count, width), np.float32))

    def get_state(self) -> dict[str, np.ndarray]:
        tables = {"parameters": self.buffers.parameters} | self.attributes
        return {name: read_rows(table, self.count) for name, table in tables.items()}

    def reserve_growth(self) -> None:
        """Moves to larger buffers if these cannot take a quarter more Gaussians, within the budget."""
        if self.buffers.capacity < min(1.25 * self.count, self.budget):
            state = self.get_state()
            free_buffers(self.buffers)
            self._allocate(state.pop("parameters"))
            for name, rows in state.items():
                self._write_attribute(name, rows)

    def _allocate(self, parameters: np.ndarray) -> None:
        count = len(parameters)
        capacity = max(count, min(self.budget, max(2 * count, INITIAL_CAPACITY)))
        self.rasteriser = Rasteriser(acquire_buffers(self, capacity, self.config.sh_degree, True), count)
        write_rows(self.buffers.parameters, parameters)
        self.buffers.gradients.fill(0)
        self.buffers.pose_offsets.grad.fill(0)

    def _write_attribute(self, name: str, rows: np.ndarray) -> None:
        self.attributes[name] = self.buffers.get_auxiliary_buffer(name, rows.shape[1])
        write_rows(self.attributes[name], rows)
