"""Times every stage but the rasteriser on a small input, a typical one and one ten times as large."""

import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import numpy as np

from benchmarks.measure import print_table
from taichi_ddgs.capture import demo, load_capture, load_photos
from taichi_ddgs.cli.console import Command, device_option
from taichi_ddgs.device import runtime
from taichi_ddgs.evaluate.images import score_views
from taichi_ddgs.evaluate.surfaces import score_surface
from taichi_ddgs.formats import load_scene, save_scene
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.mesh import fuse, save_mesh, texture
from taichi_ddgs.mesh.decimate import decimate
from taichi_ddgs.mesh.depth_maps import DepthMaps, render_depth_maps
from taichi_ddgs.mesh.limits import DEFAULT_FACES
from taichi_ddgs.pipeline.stage_store import StageStore
from taichi_ddgs.pipeline.training import create_trainer
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.train.config import apply_overrides
from taichi_ddgs.train.model import GaussianModel
from taichi_ddgs.train.presets import PRESETS
from taichi_ddgs.train.strategy.row_operations import densify_gaussians, prune_gaussians

Timings = dict[str, list[float]]

SIZES = {"small": (12, 256, 30_000), "usual": (20, 640, 400_000), "large": (200, 640, 4_000_000)}
"""The capture's view count and image width, and the splat files' Gaussian count."""


def _time_stage[Result](timings: Timings, name: str, function: Callable[[], Result]) -> Result:
    start_time = time.perf_counter()
    result = function()
    runtime.ti.sync()
    timings[name].append(time.perf_counter() - start_time)
    return result


def time_files(timings: Timings, directory: Path, gaussian_count: int) -> None:
    rng = np.random.default_rng(0)
    shapes = (3,), (3,), (4,), (), (16, 3)
    scene = Scene(Gaussians(*(0.2 * rng.standard_normal((gaussian_count, *shape), np.float32) for shape in shapes)))
    for suffix in (".ply", ".compressed.ply", ".splat", ".spz", ".glb"):
        path = directory / f"scene{suffix}"
        _time_stage(timings, f"Save `{suffix}`", lambda path=path: save_scene(scene, path))
        _time_stage(timings, f"Load `{suffix}`", lambda path=path: load_scene(path))
        if suffix == ".ply":
            _time_stage(timings, "Read the same bytes", path.read_bytes)
        path.unlink()


def _prune_and_densify(model: GaussianModel) -> None:
    prune_gaussians(model, 0.05, 1e9)
    densify_gaussians(model, min(model.budget, model.buffers.capacity), 2e-4, 0.001, 0, inherit_moments=True)


def time_reconstruction(timings: Timings, directory: Path) -> None:
    capture = _time_stage(timings, "Open the capture", lambda: load_capture(directory))
    _time_stage(timings, "Decode its photographs", lambda: sum(1 for _ in load_photos(capture.views)))
    config, store = apply_overrides(PRESETS["standard"], {"steps": 40}), StageStore(directory / "stages")
    trainer = _time_stage(timings, "Initialise from stereo", lambda: create_trainer(capture, config, store))
    _time_stage(timings, "40 steps of `standard`", lambda: trainer.run_steps(40))
    _time_stage(timings, "Prune and densify", lambda: _prune_and_densify(trainer.model))
    scene = trainer.scene()
    renderer, scored_views = Renderer(scene), capture.views[::8]
    _time_stage(
        timings,
        "Score every eighth view",
        lambda: score_views(lambda c: renderer.render(c, "colour").colour, scored_views),
    )
    _time_stage(timings, "Render and refine depth", lambda: render_depth_maps(scene, capture, directory / "depth.npz"))
    with DepthMaps(directory / "depth.npz", capture.training_views) as maps:
        mesh = _time_stage(timings, "Fuse", lambda: fuse(maps))
        _time_stage(timings, "Decimate", lambda: decimate(mesh, DEFAULT_FACES))
        _time_stage(timings, "Decimate, unwrap and texture", lambda: texture(mesh, maps))
    _time_stage(timings, "Save `mesh.ply`", lambda: save_mesh(mesh, directory / "mesh.ply"))
    _time_stage(timings, "Score the mesh", lambda: score_surface(mesh, demo.surface_points()))


def _measure_rows(sizes: list[str]) -> Iterator[list[object]]:
    timings: Timings = defaultdict(list)
    for size in sizes:
        view_count, width, gaussian_count = SIZES[size]
        with tempfile.TemporaryDirectory() as directory:
            demo.write_demo_capture(directory, views=view_count, width=width, height=width * 3 // 4)
            if size == sizes[0]:  # compiles the kernels
                time_reconstruction(defaultdict(list), Path(directory))
                shutil.rmtree(Path(directory, "stages"))
            time_reconstruction(timings, Path(directory))
            time_files(timings, Path(directory), gaussian_count)
    yield from ([name, *times] for name, times in timings.items())


@click.command(cls=Command)
@click.option("--size", "sizes", multiple=True, type=click.Choice(list(SIZES)), default=list(SIZES))
@device_option
def main(sizes: list[str], device: str) -> None:
    """Time loading, stereo, meshing, scoring and the splat formats on generated inputs."""
    print(f"Device: {runtime.start(device)}. Times are in seconds.\n")
    header = [f"{SIZES[size][0]} views {SIZES[size][1]} wide; {SIZES[size][2]:,} splats" for size in sizes]
    print_table(["Stage", *header], _measure_rows(list(sizes)))


if __name__ == "__main__":
    main()
