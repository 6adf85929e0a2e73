"""The normal consistency loss: rendered normals agree with those of the rendered depth map."""

from dataclasses import dataclass
from typing import Any

from taichi_ddgs.device.language import Static, Vector, ti
from taichi_ddgs.images.cache import load_pixel, unpack_bytes
from taichi_ddgs.render.layout import ALPHA, MEDIAN_DEPTH, NORMAL, load_normal, slice_vector
from taichi_ddgs.render.pixel import evaluate_gaussian
from taichi_ddgs.train.component import Component, Step
from taichi_ddgs.train.losses.pixel_losses import (
    FOCAL_LENGTHS,
    NEIGHBOUR_DEPTHS,
    NEIGHBOUR_OFFSETS,
    PRINCIPAL_POINT,
    SURFACE_THICKNESS,
    PixelTerm,
    has_surface,
)
from taichi_ddgs.train.settings import Fraction, NonNegative

_MAX_DEPTH_STEP = 5.0
"""In pixel widths per pixel. With a surface thickness, the loss fades at steeper steps: outlines and creases, which it
would smooth over. A lower value would also leave surfaces seen at a grazing angle unregularised."""
_WEIGHT, _EDGE_AWARENESS, _ALPHA_SLOPE = range(3)
_Gradient: Any = ti.types.vector(9, ti.f32)


@ti.func
def _compute_edge_strength(colours: Static, region: Vector, x: int, y: int) -> float:
    """The norm of the photograph's forward differences."""
    centre, right, below = [
        unpack_bytes(load_pixel(colours, region, x + dx, y + dy))[:3] for dx, dy in ti.static(((0, 0), (1, 0), (0, 1)))
    ]
    return ti.sqrt(float((right - centre).norm_sqr() + (below - centre).norm_sqr())) / 255


@ti.func
def _compute_gradient(
    image: Static, colours: Static, region: Vector, view: Vector, parameters: Vector, x: int, y: int
) -> Any:
    """Of weight × (alpha - rendered normal · depth normal), with the weight held constant."""
    depths = ti.Vector([image[MEDIAN_DEPTH, y + dy, x + dx] for dx, dy in ti.static(NEIGHBOUR_OFFSETS)])
    weight = ti.select(has_surface(image, colours, region, x, y), parameters[_WEIGHT], 0.0) * image[ALPHA, y, x]
    weight *= evaluate_gaussian(2 * parameters[_EDGE_AWARENESS] * _compute_edge_strength(colours, region, x, y))
    weight = ti.select((depths > 0).all(), weight, 0.0)
    depth_step = ti.abs(depths[0] - depths[1]) + ti.abs(depths[2] - depths[3])
    depth_step *= view[FOCAL_LENGTHS] / (2 * depths[0] + 1e-9)
    weight /= 1 + (depth_step * ti.select(view[SURFACE_THICKNESS] > 0, 1 / _MAX_DEPTH_STEP, 0.0)) ** 4

    pixel_size = 1 / slice_vector(view, FOCAL_LENGTHS, 2)
    centre = (ti.Vector([x, y]) + 0.5 - slice_vector(view, PRINCIPAL_POINT, 2)) * pixel_size
    right, left, below, above = [
        ti.Vector([centre.x + dx * pixel_size.x, centre.y + dy * pixel_size.y, 1.0])
        for dx, dy in ti.static(NEIGHBOUR_OFFSETS)
    ]
    tangent_x, tangent_y = depths[0] * right - depths[1] * left, depths[2] * below - depths[3] * above
    area = tangent_y.cross(tangent_x)
    inverse_area = ti.rsqrt(area.norm_sqr() + 1e-30)
    depth_normal, rendered_normal = area * inverse_area, load_normal(image, x, y)
    grad_area = -weight * inverse_area * (rendered_normal - depth_normal * depth_normal.dot(rendered_normal))
    grad_x, grad_y = grad_area.cross(tangent_y), tangent_x.cross(grad_area)
    grad_depths = ti.Vector([grad_x.dot(right), -grad_x.dot(left), grad_y.dot(below), -grad_y.dot(above)])
    loss = weight * (1 + parameters[_ALPHA_SLOPE] * (image[ALPHA, y, x] - 1) - rendered_normal.dot(depth_normal))
    return _Gradient(weight * parameters[_ALPHA_SLOPE], -weight * depth_normal, grad_depths, loss)


NORMAL_TERM = PixelTerm(
    _compute_gradient,
    (ALPHA, *range(NORMAL, NORMAL + 3), *NEIGHBOUR_DEPTHS),
    parameter_count=3,
    reads_neighbours=True,
    name="normal",
)


class NormalLoss(Component):
    @dataclass(frozen=True)
    class Config:
        """Normal loss"""

        normal_weight: NonNegative = 0.0
        """The weight of the normal consistency loss. 0 disables it."""
        normal_start_fraction: Fraction = 7 / 30
        """When the normal loss starts."""
        edge_aware_normals: bool = True
        """Weight the normal loss by exp(−‖∇I‖), so that it is weaker at the photograph's edges."""
        normal_loss_per_splat: bool = True
        """Use Σ w·(1 − n·N), as DDGS defines it, instead of 1 − Σ w·n·N, as the code of 2DGS has it."""

        @property
        def is_enabled(self) -> bool:
            return self.normal_weight > 0

    def needs_geometry(self, step_index: int) -> bool:
        return self.context.schedule.has_reached(self.config.normal_start_fraction, step_index)

    def get_pixel_term(self, step: Step) -> tuple[PixelTerm, tuple[float, ...]] | None:
        config = self.config
        parameters = config.normal_weight, float(config.edge_aware_normals), float(config.normal_loss_per_splat)
        return (NORMAL_TERM, parameters) if self.needs_geometry(step.index) else None
