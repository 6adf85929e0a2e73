"""Trains the presets and the ablations on one capture, and scores each mesh against a known surface."""

from pathlib import Path
from typing import Any

import click
import numpy as np
import trimesh
from scipy.spatial import KDTree

from benchmarks.measure import print_table
from taichi_ddgs.cli.console import Command, device_option
from taichi_ddgs.device import runtime
from taichi_ddgs.evaluate.geometry_files import load_mesh, load_points
from taichi_ddgs.evaluate.surfaces import score_surface
from taichi_ddgs.formats import load_scene
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.pipeline.reconstruct import Job, reconstruct_capture
from taichi_ddgs.pipeline.run_choice import claim_run

VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "3dgs": ("3dgs", {}),
    "2dgs": ("2dgs", {"distortion_weight": 8.6}),  # as published for DTU
    "paper": ("paper", {}),
    "paper, no edge weight": ("paper", {"edge_aware_normals": False}),
    "paper, no gradient loss": ("paper", {"image_gradient_weight": 0}),
    "paper, no Laplacian loss": ("paper", {"laplacian_weight": 0}),
    "paper, 2DGS filter": ("paper", {"projection": "2dgs"}),
    "paper, switch ratio 5": ("paper", {"switch_ratio": 5}),
    "paper, switch ratio 30": ("paper", {"switch_ratio": 30}),
    "default": ("default", {}),
    "default, sparse start": ("default", {"init_method": "sparse"}),
    "default, no matching loss": ("default", {"match_weight": 0}),
    "default, no polish": ("default", {"refine_depth_maps": False}),
}
_EXISTING_PATH = click.Path(exists=True, path_type=Path)
_SURFACE_SAMPLE_COUNT = 200_000
_FLATNESS_RADIUS, _MAX_FLAT_ANGLE = 3, np.radians(5)
"""A surface is flat where its normals vary by less than this angle within this multiple of the F1 threshold."""


def compute_2d_fractions(scene: Scene, surface: trimesh.Trimesh, threshold: float) -> tuple[float, float]:
    """The fraction of 2D Gaussians among those within twice `threshold` of flat, and of curved, parts of `surface`."""
    samples, face_indices = trimesh.sample.sample_surface(surface, _SURFACE_SAMPLE_COUNT, seed=0)[:2]
    tree, normals = KDTree(samples), surface.face_normals[face_indices]
    distances, indices = tree.query(scene.gaussians.means + scene.offset)
    is_near = distances < 2 * threshold
    neighbourhoods = tree.query_ball_point(samples[indices[is_near]], _FLATNESS_RADIUS * threshold)
    pairs = zip(indices[is_near], neighbourhoods, strict=True)
    is_on_flat = np.array([(normals[others] @ normals[k]).min() for k, others in pairs]) > np.cos(_MAX_FLAT_ANGLE)
    is_2d = scene.gaussians.is_flat[is_near]
    return float(is_2d[is_on_flat].mean()), float(is_2d[~is_on_flat].mean())


@click.command(cls=Command)
@click.argument("capture", type=_EXISTING_PATH)
@click.argument("surface", type=_EXISTING_PATH)
@click.option("--visible", type=_EXISTING_PATH, help="Points on the part of SURFACE that the cameras see.")
@click.option("--threshold", default=0.5, show_default=True, help="For F1. Distances are capped at 40 times this.")
@click.option("--steps", type=int, help="[default: each preset's own]")
@click.option("--gaussians", type=int, help="Maximum Gaussians. [default: each preset's own]")
@click.option("--downscale", type=float)
@click.option("--only", multiple=True, type=click.Choice(list(VARIANTS)))
@click.option("--out", type=click.Path(path_type=Path), default=Path("runs/accuracy"), show_default=True)
@device_option
def main(
    capture: Path,
    surface: Path,
    visible: Path | None,
    threshold: float,
    steps: int | None,
    gaussians: int | None,
    downscale: float | None,
    only: tuple[str, ...],
    out: Path,
    device: str,
) -> None:
    """Print the accuracy table for CAPTURE, whose true surface is the mesh SURFACE. Finished runs are reused."""
    print(f"Device: {runtime.start(device)}\n")
    reference_mesh, visible_points = load_mesh(surface), visible and load_points(visible)
    limits = {name: value for name, value in (("steps", steps), ("max_gaussians", gaussians)) if value}

    def measure_variant(name: str) -> list[object]:
        preset, overrides = VARIANTS[name]
        job = Job(capture, downscale, 8, preset=preset, overrides=overrides | limits, texture=False)
        run = claim_run(capture, out / name.replace(",", "").replace(" ", "-"), resume=True)
        metrics = reconstruct_capture(job, run, resume=True)
        scores = score_surface(
            load_mesh(run.mesh_path), reference_mesh, threshold=threshold, cap=40 * threshold, visible=visible_points
        )
        gaussian_count = metrics["gaussians_2d"] + metrics["gaussians_3d"]
        errors = [f"{scores[key]:.3f}" for key in ("chamfer", "accuracy", "completeness", "f1")]
        fractions = compute_2d_fractions(load_scene(run.scene_path), reference_mesh, threshold)
        counts = f"{gaussian_count:,}", *(f"{fraction:.0%}" for fraction in fractions)
        return [name, *errors, f"{metrics['test_psnr']:.2f}", *counts, round(metrics["seconds"])]

    header = [
        "Config",
        "Chamfer",
        "Accuracy",
        "Completeness",
        "F1",
        "Test PSNR",
        "Gaussians",
        "2D on flat",
        "2D on curved",
        "Seconds",
    ]
    print_table(header, map(measure_variant, only or VARIANTS))


if __name__ == "__main__":
    main()
