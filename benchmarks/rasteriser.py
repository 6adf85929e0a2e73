"""Times the forward pass, the backward pass and a whole training step, and on CUDA compares them with gsplat."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np

from benchmarks.bandwidth import compute_min_traffic_bytes, count_allocated_bytes, measure_copy_bandwidth
from benchmarks.measure import measure_milliseconds, print_table
from benchmarks.workloads import load_workload, subdivide_gaussians
from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Capture, Photo, View
from taichi_ddgs.cli.console import Command, device_option
from taichi_ddgs.device import runtime
from taichi_ddgs.device.buffers import DeviceArray
from taichi_ddgs.device.language import Array, Static, ti
from taichi_ddgs.device.launch import Kernel, kernel
from taichi_ddgs.evaluate.images import psnr
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.render.layout import GRADIENT_WIDTH
from taichi_ddgs.render.project import load_gradient
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.train.config import apply_overrides
from taichi_ddgs.train.initialisation import normalise_gaussians
from taichi_ddgs.train.presets import PRESETS
from taichi_ddgs.train.trainer import Trainer
from taichi_ddgs.train.views import TrainingViews


def create_frozen_trainer(gaussians: Gaussians, camera: Camera) -> Trainer:
    """The `paper` losses, all enabled, with negligible learning rates, so that each step does the same work."""
    photo = Photo(np.random.default_rng(0).integers(0, 256, (camera.height, camera.width, 3), np.uint8))
    capture = Capture("timing", [View(str(k), camera, lambda: photo) for k in range(2)], gaussians.means[::100])
    lr_names = "scale_lr", "rotation_lr", "opacity_lr", "sh_dc_lr", "sh_rest_lr"
    fraction_names = "distortion_start_fraction", "normal_start_fraction", "switch_end_fraction", "densify_end_fraction"
    overrides = {"max_gaussians": len(gaussians), "position_lr_range": (1e-20, 1e-20), "sparse_updates": True}
    config = apply_overrides(
        PRESETS["paper"], overrides | dict.fromkeys((*lr_names, *fraction_names, "sh_interval"), 0)
    )
    views = TrainingViews(capture)
    return Trainer(views, config, normalise_gaussians(Scene(gaussians), views.normalisation))


def measure_kernel_times(trainer: Trainer) -> dict[str, float]:
    """Milliseconds for each kernel of a step, waiting for the device after each."""
    launch, times = Kernel.__call__, defaultdict(float)

    def launch_and_wait(kernel: Kernel, *arguments: Any) -> Any:
        start_time = time.perf_counter()
        result = launch(kernel, *arguments)
        ti.sync()
        times[kernel.name.partition("_on_")[0]] += 1e3 * (time.perf_counter() - start_time) / 5
        return result

    with patch.object(Kernel, "__call__", launch_and_wait):
        trainer.run_steps(5)
    return times


@kernel
def _store_gradients(buffers: Static, columns: Array):
    for i in range(columns.shape[1]):
        gradient = load_gradient(buffers, i)
        for k in ti.static(range(GRADIENT_WIDTH, buffers.parameter_count)):
            columns[k, i] = gradient[k]


def measure_case_rows(
    gaussians: Gaussians, camera: Camera, kernel_cells: dict[str, list[str]], bandwidth: float
) -> Iterator[list[object]]:
    renderer = Renderer(Scene(gaussians), differentiable=True)
    rasteriser, geometry_settings = renderer.rasteriser, replace(renderer.settings, outputs="geometry")
    colour = renderer.render(camera, "geometry").colour
    rasteriser.grad_image.from_numpy(np.random.default_rng(0).normal(size=rasteriser.image.shape).astype(np.float32))
    # gsplat stores every harmonic's gradient. Training does not need to, but this comparison does it too.
    gradient_columns = DeviceArray(ti.f32, (rasteriser.buffers.parameter_count, len(gaussians)))

    def run_forward_and_backward() -> None:
        rasteriser.forward(camera, geometry_settings)
        rasteriser.backward()
        _store_gradients(rasteriser.buffers, gradient_columns)

    our_ms = {
        "forward": measure_milliseconds(lambda: rasteriser.forward(camera, geometry_settings), ti.sync),
        "forward_backward": measure_milliseconds(run_forward_and_backward, ti.sync),
        "colour": measure_milliseconds(
            lambda: rasteriser.forward(camera, replace(geometry_settings, outputs="colour")), ti.sync
        ),
    }
    renderer = rasteriser = gradient_columns = None  # returns the Gaussian buffers to the pool, for the trainer
    trainer = create_frozen_trainer(gaussians, camera)
    step_count = 50 if runtime.start().backend != "cpu" and not runtime.start().emulated else 2
    trainer.run_steps(3)
    our_ms["step"] = measure_milliseconds(lambda: trainer.run_steps(step_count), ti.sync) / step_count
    times, min_traffic = measure_kernel_times(trainer), compute_min_traffic_bytes(trainer, camera.width * camera.height)
    for name, byte_count in min_traffic.items():
        kernel_cells[name].append(f"{times[name]:.3g} ({times[name] * bandwidth / byte_count:.0f}×)")

    size = f"{len(gaussians):,} at {camera.width}×{camera.height}"
    memory = f"{count_allocated_bytes(trainer) / 1e6:.0f} MB in training"
    yield [size, "Taichi DDGS", our_ms["colour"], our_ms["forward"], our_ms["forward_backward"], our_ms["step"], memory]
    if runtime.start().backend == "cuda":
        from benchmarks.gsplat_baseline import benchmark_gsplat

        baseline, baseline_colour = benchmark_gsplat(gaussians, camera)
        memory = f"{baseline['megabytes']:.0f} MB in training"
        yield [size, "gsplat 2DGS", "", "", baseline["2DGS"], baseline["2DGS step"], memory]
        agreement = f"agrees to {psnr(baseline_colour.clip(0, 1), colour.clip(0, 1)):.1f} dB"
        yield [size, "gsplat 3DGS, colour only", baseline["3DGS forward"], "", baseline["3DGS"], "", agreement]
        ratios = ", ".join(f"{baseline[name] / our_ms['forward_backward']:.1f}× {name}" for name in ("2DGS", "3DGS"))
        colour_ratio = f"{baseline['3DGS forward'] / our_ms['colour']:.1f}×"
        step_ratio = f"{baseline['2DGS step'] / our_ms['step']:.1f}×"
        yield [size, "Our speed over gsplat's", colour_ratio, "", ratios, step_ratio, ""]


def measure_viewer_row(gaussians: Gaussians, camera: Camera) -> list[object]:
    """Times about six million splats at 1920×1080, colour only."""
    subdivided = subdivide_gaussians(gaussians, -(-6_000_000 // len(gaussians)))
    camera = camera.downscaled(camera.width / 1920)
    camera = replace(camera, height=1080, cy=camera.cy + (1080 - camera.height) / 2)
    renderer = Renderer(Scene(subdivided))
    frame_ms = measure_milliseconds(lambda: renderer.draw(camera, "colour"), ti.sync)
    return [f"{len(subdivided):,} at 1920×1080", "Taichi DDGS", frame_ms, "", "", "", f"{1000 / frame_ms:.3g} FPS"]


@click.command(cls=Command)
@click.argument("scene", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--view", default=23, help="The index of the scene's camera to render from.")
@click.option(
    "--case",
    "cases",
    type=(int, int),
    multiple=True,
    default=[(800, 1), (1600, 1), (1600, 10)],
    metavar="WIDTH COPIES",
    help="An image width, and how many smaller splats replace each one. Repeatable.",
)
@click.option("--viewer/--no-viewer", default=True, help="Also draw six million splats.")
@device_option
def main(scene: Path | None, view: int, cases: list[tuple[int, int]], viewer: bool, device: str) -> None:
    """Time the rasteriser on SCENE: a run directory or an .npz of arrays. Without it, on a generated scene."""
    active_device, bandwidth = runtime.start(device), measure_copy_bandwidth()
    print(f"Device: {active_device}, which copies {bandwidth / 1e6:.0f} GB/s.", end=" ")
    print(f"Scene: {scene or 'generated'}. Times are in ms.\n")
    gaussians, camera = load_workload(scene, view)
    kernel_cells: dict[str, list[str]] = defaultdict(list)

    def measure_all_rows() -> Iterator[list[object]]:
        for width, subdivision_count in cases:
            subdivided = subdivide_gaussians(gaussians, subdivision_count)
            yield from measure_case_rows(subdivided, camera.downscaled(camera.width / width), kernel_cells, bandwidth)
        if viewer:
            yield measure_viewer_row(gaussians, camera)

    header = ["Splats and size", "", "Colour frame", "Geometry frame", "With backward", "Training step", ""]
    print_table(header, measure_all_rows())
    header = [
        "Kernel (and multiple of its bandwidth bound)",
        *(f"width {width}, {subdivision_count}× splats" for width, subdivision_count in cases),
    ]
    print_table(header, ([f"`{name}`", *times] for name, times in kernel_cells.items()))


if __name__ == "__main__":
    main()
