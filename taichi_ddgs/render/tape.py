"""Rendering inside `ti.ad.Tape`, from fields to fields."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import polar

from taichi_ddgs.camera import Camera
from taichi_ddgs.device.language import Static, get_active_tape, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.render.frame_fields import FrameFields, add_field_gradients, compute_channel_scales, fill_fields
from taichi_ddgs.render.layout import LOG_SCALE, MEAN, OPACITY_LOGIT, ROTATION, SH
from taichi_ddgs.render.project import load_gradient
from taichi_ddgs.render.renderer import Renderer, replace_gradients


@ti.data_oriented  # Taichi's kernel cache then holds it weakly, so its buffers return to the pool
class TapeRenderer:
    """A scene's parameters as fields with gradients, named as in `Gaussians`. Kernels may read and write them.

    A 2D Gaussian has `layout.FLAT_LOG_SCALE`, not -inf, on its flat axis. Positions are relative to `scene.offset`.
    """

    def __init__(self, scene: Scene) -> None:
        count, coefficient_count, _ = scene.gaussians.sh.shape
        if not count:
            raise ValueError("the scene has no Gaussians")
        self._scene, self._renderer = scene, Renderer(scene, differentiable=True)
        self._last_view: object = None
        self.means, self.log_scales, self.rotations_wxyz = (
            ti.Vector.field(length, ti.f32, count, needs_grad=True) for length in (3, 3, 4)
        )
        self.opacity_logits = ti.field(ti.f32, count, needs_grad=True)
        self.sh = ti.Vector.field(3, ti.f32, (count, coefficient_count), needs_grad=True)
        ti.ad.no_grad(self._transfer_parameters)(_FROM_BUFFERS)

    @property
    def parameters(self) -> list[Any]:
        """The five fields, for an optimiser to loop over."""
        return [self.means, self.log_scales, self.rotations_wxyz, self.opacity_logits, self.sh]

    def view(self, camera: Camera, *, geometry: bool = False) -> "TapeView":
        """Fields for one frame. Taichi never frees them and compiles kernels for each, so create them once."""
        return TapeView(self, camera, geometry)

    def scene(self) -> Scene:
        """The scene with the fields' current values."""
        ti.ad.no_grad(self._transfer_parameters)(_TO_BUFFERS)
        return replace(self._scene, gaussians=self._renderer.rasteriser.buffers.download(self.means.shape[0]))

    def _transfer_parameters(self, direction: int) -> None:
        _transfer_parameters(self._renderer.rasteriser.buffers, self, direction)

    def _draw_view(self, view: "TapeView") -> None:
        self._transfer_parameters(_TO_BUFFERS)
        pose = np.vstack([view.camera_from_world.to_numpy(), (0, 0, 0, 1)])
        settings = replace(self._renderer.settings, outputs=view._outputs)
        self._renderer.rasteriser.draw(replace(view._local_camera, camera_from_world=pose), settings)
        self._last_view = view


@ti.data_oriented
class TapeView(FrameFields):
    """A camera whose pose is a field, and the fields that it draws into."""

    def __init__(self, renderer: TapeRenderer, camera: Camera, geometry: bool) -> None:
        super().__init__(camera.height, camera.width, geometry)
        self._owner, self._tape = renderer, None
        self._outputs: Any = "geometry" if geometry else "colour"
        self.camera_from_world = ti.Matrix.field(3, 4, ti.f32, (), needs_grad=True)
        """The top rows of the pose."""
        self.camera = camera

    @property
    def camera(self) -> Camera:
        """With the rigid pose nearest to `camera_from_world`. Any camera of the same size may be assigned."""
        pose = np.vstack([self.camera_from_world[None].to_numpy(), (0, 0, 0, 1)])
        pose[:3, :3] = polar(pose[:3, :3])[0]
        return replace(self._local_camera, camera_from_world=pose).recentred(-self._owner._scene.offset)

    @camera.setter
    def camera(self, camera: Camera) -> None:
        if (camera.height, camera.width) != self._shape:
            raise ValueError(
                f"camera has (height, width) {camera.height, camera.width}, expected this view's {self._shape}"
            )
        self._check_not_recorded()
        self._local_camera = camera.recentred(self._owner._scene.offset)
        ti.ad.no_grad(self.camera_from_world.from_numpy)(self._local_camera.camera_from_world[:3].astype(np.float32))

    def render(self) -> None:
        """Draws into the fields. Inside a tape, their gradients flow back to the Gaussians' fields and the pose."""
        self._check_not_recorded()
        self._tape = get_active_tape()
        _render_view(self)

    def _check_not_recorded(self) -> None:
        if self._tape is not None and self._tape is get_active_tape():
            raise ValueError("this view was already rendered in the active tape: give each render its own view")


@ti.ad.grad_replaced
def _render_view(view: TapeView) -> None:
    view._owner._draw_view(view)
    fill_fields(view, view._owner._renderer.rasteriser.image, *view._shape, compute_channel_scales(1.0))


@ti.ad.grad_for(_render_view)
def _render_view_backward(view: TapeView) -> None:
    owner, rasteriser = view._owner, view._owner._renderer.rasteriser
    if owner._last_view is not view:
        owner._draw_view(view)
    rasteriser.grad_image.fill(0)
    add_field_gradients(view, rasteriser.grad_image, *view._shape, compute_channel_scales(1.0))
    replace_gradients(rasteriser)
    owner._transfer_parameters(_ADD_GRADIENTS)
    _add_pose_gradient(view.camera_from_world, rasteriser.pop_pose_gradient().ravel().tolist())


_FROM_BUFFERS, _TO_BUFFERS, _ADD_GRADIENTS = range(3)
_FlatPose: Any = ti.types.vector(12, ti.f32)


@ti.func
def _transfer_value(
    buffers: Static, i: int, column: Static, value: Static, gradient: Static, row_gradient: Static, direction: Static
):
    if ti.static(direction == _FROM_BUFFERS):
        value = buffers.parameters[i][column]
    elif ti.static(direction == _TO_BUFFERS):
        buffers.parameters[i][column] = value
    else:
        gradient += row_gradient[column]


@kernel
def _transfer_parameters(buffers: Static, renderer: Static, direction: Static):
    for i in renderer.means:
        row_gradient = load_gradient(buffers, i) if ti.static(direction == _ADD_GRADIENTS) else 0.0
        for field, first_column in ti.static(
            [(renderer.means, MEAN), (renderer.log_scales, LOG_SCALE), (renderer.rotations_wxyz, ROTATION)]
        ):
            for k in ti.static(range(field.n)):
                _transfer_value(buffers, i, first_column + k, field[i][k], field.grad[i][k], row_gradient, direction)
        _transfer_value(
            buffers,
            i,
            OPACITY_LOGIT,
            renderer.opacity_logits[i],
            renderer.opacity_logits.grad[i],
            row_gradient,
            direction,
        )
        for k, c in ti.static(ti.ndrange(renderer.sh.shape[1], 3)):
            _transfer_value(
                buffers, i, SH + 3 * k + c, renderer.sh[i, k][c], renderer.sh.grad[i, k][c], row_gradient, direction
            )


@kernel
def _add_pose_gradient(pose: Static, gradient: _FlatPose):
    for row, column in ti.static(ti.ndrange(3, 4)):
        pose.grad[None][row, column] += gradient[4 * row + column]
