"""Copies projected splats and their gradients to and from arrays, for a caller that runs projection and blending apart.

An array of splats has SPLAT_WIDTH columns, and a splat that is not visible is a row of zeros.
"""

from typing import Any

from taichi_ddgs.device.language import Array, OutputArray, Static, Vector, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.render.footprint import (
    ELLIPSE,
    EMPTY,
    HALF_HEIGHT,
    HALF_WIDTH,
    SHAPE,
    SLOPE,
    X,
    compute_footprint,
)
from taichi_ddgs.render.layout import CENTRE, LOW_PASS, OPACITY, SIZE, SPLAT_WIDTH, Z, load_splat, slice_vector
from taichi_ddgs.render.project import PoseAndUniforms, store_view


@ti.func
def _compute_radii(splat: Vector, uniforms: Vector) -> Any:
    """In whole pixels, the half extents of a box about CENTRE that contains the footprint, or 0 if it is off screen."""
    footprint, size = compute_footprint(splat, uniforms[LOW_PASS]), slice_vector(uniforms, SIZE, 2)
    half_height = ti.sqrt(footprint[HALF_HEIGHT] ** 2 + (footprint[SLOPE] * footprint[HALF_WIDTH]) ** 2)
    centre = slice_vector(splat, CENTRE, 2)
    radii = ti.abs(slice_vector(footprint, X, 2) - centre) + ti.Vector([footprint[HALF_WIDTH], half_height])
    if footprint[SHAPE] != ELLIPSE:  # an unbounded footprint may cover the whole image
        radii = ti.abs(centre - size / 2) + size / 2
    radii = ti.ceil(radii)
    is_visible = footprint[SHAPE] != EMPTY and (centre + radii > 0).all() and (centre - radii < size).all()
    return ti.select(is_visible, ti.min(radii, 2.0**30), 0.0)


@kernel
def read_splats(
    buffers: Static, min_depth: float, max_depth: float, min_radius: float, splats: OutputArray, radii: OutputArray
):
    """Omits splats whose centre depth is outside the range, and those with neither radius above `min_radius`."""
    for i in range(splats.shape[0]):
        splat, splat_radii = ti.Vector.zero(ti.f32, SPLAT_WIDTH), ti.Vector([0.0, 0.0])
        if i < buffers.count[None] and buffers.is_visible[i] != 0:
            projected = load_splat(buffers.splats, i)
            projected_radii = _compute_radii(projected, buffers.uniforms[None])
            if min_depth <= projected[Z] <= max_depth and projected_radii.max() > ti.max(min_radius, 0.0):
                splat, splat_radii = projected, projected_radii
        for k in ti.static(range(SPLAT_WIDTH)):
            splats[i, k] = splat[k]
        radii[i, 0], radii[i, 1] = splat_radii


@kernel
def write_splats(buffers: Static, count: int, pose_and_uniforms: PoseAndUniforms, splats: Array):
    """Takes the place of `Rasteriser.project_gaussians`."""
    for _ in range(1):
        store_view(buffers, count, pose_and_uniforms)
    for i in range(count):
        for k in ti.static(range(SPLAT_WIDTH)):
            buffers.splats[i, k] = splats[i, k]
        buffers.is_visible[i] = ti.select(splats[i, OPACITY] > 0, 1, 0)


@kernel
def pop_splat_gradients(buffers: Static, gradients: OutputArray):
    """Moves blending's gradients to `gradients`, with that of log(opacity) converted to that of opacity."""
    for i in range(gradients.shape[0]):
        gradient = ti.Vector.zero(ti.f32, SPLAT_WIDTH)
        if i < buffers.count[None] and buffers.is_visible[i] != 0:
            gradient = load_splat(buffers.splats.grad, i)
            gradient[OPACITY] /= buffers.splats[i, OPACITY]
            for k in ti.static(range(SPLAT_WIDTH)):
                buffers.splats.grad[i, k] = 0.0
        for k in ti.static(range(SPLAT_WIDTH)):
            gradients[i, k] = gradient[k]


@kernel
def write_splat_gradients(buffers: Static, count: int, pose_and_uniforms: PoseAndUniforms, gradients: Array):
    """Prepares `project_gaussians.grad`, and zeroes the gradients that it adds to."""
    for _ in range(1):
        store_view(buffers, count, pose_and_uniforms)
    for i in range(count):
        gradient = load_splat(gradients, i)
        for k in ti.static(range(SPLAT_WIDTH)):
            buffers.splats.grad[i, k] = gradient[k]
        buffers.has_gradient[i] = ti.select((gradient != 0).any(), 1, 0)
        buffers.gradients[i] = ti.Vector.zero(ti.f32, buffers.gradients.n)


@kernel
def copy_matrix(source: Array, target: OutputArray):
    for row in range(target.shape[0]):
        for column in range(target.shape[1]):
            target[row, column] = source[row, column]
