"""Launches every GPU kernel of the package: `python -m tests.device.all_kernels BACKEND`.

No result is checked, so it also runs on the mock CUDA driver. It fails if the package has a kernel that it missed.
"""

import importlib
import pkgutil
import sys
from dataclasses import replace

import numpy as np
import trimesh
from PIL import Image

import taichi_ddgs
from taichi_ddgs import Scene
from taichi_ddgs.device import buffers, hardware, runtime
from taichi_ddgs.device.language import Static, ti
from taichi_ddgs.device.launch import Kernel
from taichi_ddgs.device.speed import measure_relative_speed
from taichi_ddgs.images.highlights import compute_spot_contrast
from taichi_ddgs.mesh import DepthMap, sampling, texture
from taichi_ddgs.mesh.tsdf import TsdfVolume
from taichi_ddgs.render import blend_cpu, blend_cpu_backward, sort, splat_transfer
from taichi_ddgs.render.rasteriser import RenderSettings, pack_pose_and_uniforms
from taichi_ddgs.render.shading import render_image
from taichi_ddgs.render.triangles import TriangleRasteriser
from taichi_ddgs.stereo.consistency import GeometricConsistencyFilter
from taichi_ddgs.stereo.interpolation import interpolate_planes
from taichi_ddgs.stereo.patchmatch import estimate_planes
from taichi_ddgs.stereo.refine import match_depths
from taichi_ddgs.train.config import apply_overrides
from taichi_ddgs.train.losses.photometric_cpu import differentiate_colour_losses
from taichi_ddgs.train.presets import PRESETS
from taichi_ddgs.train.strategy.row_operations import (
    compute_typical_scale,
    densify_gaussians,
    prune_gaussians,
    reset_opacity,
)
from taichi_ddgs.train.trainer import Trainer
from taichi_ddgs.train.views import TrainingViews
from taichi_ddgs.viewer.compositor import Compositor, Rect
from taichi_ddgs.viewer.gaussian_edits import GaussianEdit, GaussianEditor
from taichi_ddgs.viewer.render_options import RenderOptions
from tests.scenes import (
    compute_wall_depth,
    make_exact_stereo,
    make_image_cache,
    make_random_gaussians,
    make_wall_capture,
)

CAPTURE = make_wall_capture(width=32, height=24, views=3)
CAMERA = CAPTURE.views[0].camera
STEREO = make_exact_stereo(CAPTURE.views)
SCENE = Scene(make_random_gaussians(0, 20))
SPHERE = trimesh.creation.icosphere(1, 0.2)


def launch_rendering():
    measure_relative_speed()
    for projection in ("exact", "affine"):
        renderer = taichi_ddgs.Renderer(replace(SCENE, projection=projection), differentiable=True)
        for outputs in ("colour", "geometry", "all"):
            renderer.backward(renderer.render(CAMERA, outputs))
        del renderer
    tape_renderer = taichi_ddgs.TapeRenderer(SCENE)
    view = tape_renderer.view(CAMERA, geometry=True)
    with ti.ad.Tape(ti.field(ti.f32, (), needs_grad=True), clear_gradients=False):
        view.render()
    tape_renderer.scene()


def launch_pytorch_kernels():
    """With every option of the blending kernels, which needs the most registers."""
    renderer = taichi_ddgs.Renderer(SCENE, differentiable=True)
    rasteriser, buffers = renderer.rasteriser, renderer.rasteriser.buffers
    settings = RenderSettings("geometry", "2dgs", centre_depths=True)
    splats, pairs, uniforms = (
        np.zeros((20, 16), "f4"),
        np.zeros((20, 2), "f4"),
        pack_pose_and_uniforms(CAMERA, settings),
    )
    rasteriser.project_gaussians(CAMERA, settings)
    splat_transfer.read_splats(buffers, 0.0, 1e10, 0.0, splats, pairs)
    splat_transfer.write_splats(buffers, 20, uniforms, splats)
    rasteriser.blend_splats(CAMERA, settings, np.zeros((20, 32), "f4"))
    splat_transfer.copy_matrix(rasteriser.blend_splats_backward(absolute_gradient=True)[1], pairs)
    splat_transfer.pop_splat_gradients(buffers, splats)
    splat_transfer.write_splat_gradients(buffers, 20, uniforms, np.zeros_like(splats))


@ti.kernel
def sum_alpha(frame: Static, height: int, width: int, loss: Static):
    for y, x in ti.ndrange(height, width):
        loss[None] += frame.alpha[y, x]


def launch_training():
    def add_losses(step):
        step.add_gradient(step.frame().zeros_like())
        step.add_kernel(sum_alpha)

    for preset, losses in (("best", [add_losses]), ("paper", []), ("3dgs", [])):
        overrides = {"max_gaussians": 100, "exposure": True, "refine_poses": preset == "best"}
        config = apply_overrides(PRESETS[preset], overrides)
        views = TrainingViews(CAPTURE)
        views.stereo = STEREO
        trainer = Trainer(views, config, SCENE.gaussians, losses)
        trainer.run_steps(1, measure_losses=True)
        trainer.status()
        compute_typical_scale(trainer.model)
        prune_gaussians(trainer.model, 0.1, 1.0)
        densify_gaussians(trainer.model, 30, 1.0, 0.1, 0, inherit_moments=True)
        reset_opacity(trainer.model, 0.5)
        del trainer


def launch_stereo_and_meshing():
    images, depth = make_image_cache(CAPTURE.views), compute_wall_depth(CAMERA).astype(np.float32)
    next(estimate_planes(images, 0, np.tile((0.5, 1.0), (3, 1))))
    compute_spot_contrast(images, 0, 0, 4)
    images.read_image(0, 0)
    renderer = taichi_ddgs.Renderer(SCENE)
    renderer.draw(CAMERA)
    match_depths(images, 0, renderer.rasteriser.image, 1.0)
    consistency, view_indices = GeometricConsistencyFilter(STEREO.maps, STEREO.tolerance), np.arange(3, dtype=np.int32)
    consistency.count_observations(STEREO.maps[0].sample_points(depth > 0, 8), view_indices)
    interpolate_planes(STEREO.maps[0], 0, consistency, view_indices)
    depth_map = DepthMap(CAMERA, depth, np.ones_like(depth), CAPTURE.views[0].load())
    volume = TsdfVolume(np.zeros(1, np.int64), 1)
    volume.integrate(*sampling.upload_depth_map(depth_map, np.zeros(3), 0.01))
    volume.move_to_host(1)
    texture(SPHERE, [depth_map], size=64)


def launch_viewer():
    renderer = taichi_ddgs.Renderer(SCENE)
    render_image(renderer, CAMERA, "depth")
    GaussianEditor(renderer.rasteriser.buffers, SCENE.gaussians, np.zeros(3)).apply(GaussianEdit(splat_scale=0.5))
    TriangleRasteriser(SPHERE.vertices, SPHERE.faces, np.zeros_like(SPHERE.vertices)).draw(CAMERA, 0.01, True)
    TriangleRasteriser(SPHERE.vertices, SPHERE.faces, SPHERE.vertices[:, :2], np.zeros((2, 2, 4), np.uint8)).draw(
        CAMERA, 0.01, True
    )
    compositor = Compositor()
    compositor.set_scene(renderer.rasteriser.image, CAMERA, RenderOptions())
    compositor.set_overlay(Image.new("RGBA", (8, 8)))
    compositor.composite(np.zeros((8, 8), np.uint32), Rect(0, 0, 8, 8))


def find_gpu_kernels():
    sys.modules["taichi_ddgs.pytorch"] = None  # it has no kernels, and walking it would load PyTorch
    names = [module.name for module in pkgutil.walk_packages(taichi_ddgs.__path__, "taichi_ddgs.")]
    names += [module.name for module in pkgutil.iter_modules(taichi_ddgs.viewer.__path__, "taichi_ddgs.viewer.")]
    modules = [importlib.import_module(name) for name in names if not name.startswith("taichi_ddgs.pytorch")]
    kernels = {value for module in modules for value in vars(module).values() if isinstance(value, Kernel)}
    cpu_blending = {blend_cpu.blend_splats, blend_cpu_backward.blend_splats_backward}
    return kernels - cpu_blending - {sort._sort_on_cpu, differentiate_colour_losses}


def launch_all_kernels(backend):
    runtime.start_unverified(hardware.find_device(backend))
    launched, launch = set(), Kernel.__call__
    Kernel.__call__ = lambda kernel, *arguments: launched.add(kernel) or launch(kernel, *arguments)
    for launch_some in (
        launch_rendering,
        launch_pytorch_kernels,
        launch_training,
        launch_stereo_and_meshing,
        launch_viewer,
    ):
        launch_some()
    missed = find_gpu_kernels() - launched
    assert not missed, f"never launched: {sorted(kernel.name for kernel in missed)}"


if __name__ == "__main__":
    buffers.uses_metal = buffers.uses_spirv  # Metal's shaders are the more restricted
    launch_all_kernels(sys.argv[1])
