"""The scenes that the rasteriser is timed on."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import demo
from taichi_ddgs.formats import load_scene
from taichi_ddgs.gaussians import Gaussians
from taichi_ddgs.pipeline.run import Run


def load_workload(path: Path | None, view_index: int) -> tuple[Gaussians, Camera]:
    """Gaussians padded to SH degree 3, and a camera: from a run directory, an `.npz` file, or else generated."""
    if path is None:
        gaussians, cameras = _generate_gaussians(), demo.demo_cameras(24, 800, 600)
    elif path.suffix == ".npz":
        gaussians, cameras = _load_from_arrays(np.load(path))
    else:
        scene = load_scene(path)
        gaussians = scene.gaussians
        cameras = [view.camera.recentred(scene.offset) for view in Run.open(path).read_views()]
    sh = np.random.default_rng(0).normal(0, 0.02, (len(gaussians), 16, 3))
    sh[:, : gaussians.sh.shape[1]] = gaussians.sh
    return replace(gaussians, sh=sh), cameras[view_index % len(cameras)]


def subdivide_gaussians(gaussians: Gaussians, subdivision_count: int) -> Gaussians:
    """Replaces each Gaussian by `subdivision_count` smaller, scattered ones of the same total area."""
    if subdivision_count == 1:
        return gaussians
    children = gaussians[np.arange(len(gaussians)).repeat(subdivision_count)]
    sizes = np.sort(np.exp(children.log_scales), axis=1)[:, 1:].mean(axis=1, keepdims=True)
    means = children.means + np.random.default_rng(0).normal(0, 0.5, children.means.shape) * sizes
    return replace(children, means=means, log_scales=children.log_scales - np.log(subdivision_count) / 2)


def _generate_gaussians() -> Gaussians:
    rng, points = np.random.default_rng(0), demo.surface_points(300_000, min_views=0)
    scales = np.exp(rng.normal(-1.2, 0.6, points.shape)) * (1, 1, 0)
    opacities, colours = rng.uniform(0.1, 0.99, len(points)), rng.uniform(size=points.shape)
    return Gaussians.from_values(points, scales, rng.normal(size=(len(points), 4)), opacities, colours)


def _load_from_arrays(arrays: dict[str, np.ndarray]) -> tuple[Gaussians, list[Camera]]:
    columns = (arrays[name] for name in ("means", "scales", "quats_wxyz", "opacities"))
    gaussians = Gaussians.from_values(*columns, np.zeros_like(arrays["means"]))
    cameras = [
        Camera(800, 600, *arrays["fx_fy_cx_cy"].tolist(), pose) for pose in arrays["camera_from_world"].astype(float)
    ]
    return replace(gaussians, sh=arrays["sh_dc"][:, None]), cameras
