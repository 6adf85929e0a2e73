"""Runs the defaults on every capture, and gives one table and one contact sheet.

A capture may have a `reference` directory: `surface.ply`; `points.ply`, the part of it that the cameras see;
`scale.json`, with F1's `threshold`, the `cap` on distances and whether to refine the alignment by `icp`; and
`cameras.json`, each photograph's true position, if the reference is in a frame of its own.
"""

import json
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import trimesh
from PIL import Image, ImageDraw
from scipy.spatial.transform import Rotation

from benchmarks.measure import print_table
from taichi_ddgs.camera import Camera
from taichi_ddgs.cli.console import Command, device_option
from taichi_ddgs.device import runtime
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.alignment import fit_similarity, refine_by_icp
from taichi_ddgs.evaluate.geometry_files import load_mesh, load_points
from taichi_ddgs.evaluate.surfaces import sample_surface, score_surface
from taichi_ddgs.formats import load_scene
from taichi_ddgs.formats.mesh_frame import read_capture_from_model
from taichi_ddgs.pipeline.reconstruct import Job, reconstruct_capture
from taichi_ddgs.pipeline.run import Run
from taichi_ddgs.pipeline.run_choice import claim_run
from taichi_ddgs.render.layout import MEDIAN_DEPTH
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.render.shading import render_image, shade_to_host
from taichi_ddgs.render.triangles import TriangleRasteriser

_TILE_SIZE = 400, 280
_COVERAGE_VIEW_COUNT = 24
_SIDE_VIEW_DEGREES = 30
"""How far the second clay picture orbits from the photograph's camera. Sheets look right from that camera."""


def load_run_mesh(run: Run) -> trimesh.Trimesh:
    """In the capture's frame."""
    mesh = load_mesh(run.mesh_path)
    mesh.vertices = read_capture_from_model(run.mesh_path).transform_points(mesh.vertices)
    return mesh


def score_against_reference(mesh: trimesh.Trimesh, run: Run, reference: Path) -> dict[str, float]:
    scale_path, cameras_path = reference / "scale.json", reference / "cameras.json"
    scale = json.loads(scale_path.read_bytes()) if scale_path.exists() else {}
    threshold, points, mesh = scale.get("threshold", 0.5), load_points(reference / "points.ply"), mesh.copy()
    if cameras_path.exists():
        positions = json.loads(cameras_path.read_bytes())
        pairs = [(view.camera.position, positions[Path(view.name).name]) for view in run.read_views()]
        mesh.apply_transform(fit_similarity(*np.array(pairs).transpose(1, 0, 2)))
    if scale.get("icp"):
        mesh.apply_transform(refine_by_icp(sample_surface(mesh, 30_000), points, 2 * threshold))
    surface = load_mesh(reference / "surface.ply")
    return score_surface(mesh, surface, threshold=threshold, cap=scale.get("cap", 20), visible=points)


def draw_depth(triangles: TriangleRasteriser, camera: Camera, near: float) -> np.ndarray:
    triangles.draw(camera, near, False)
    return triangles.image.to_numpy()[MEDIAN_DEPTH, : camera.height, : camera.width]


def inspect_run(run: Run, mesh: trimesh.Trimesh) -> tuple[float, list[np.ndarray]]:
    """The fraction of the views' pixels that show the mesh, and the pictures of the run's row of the sheet."""
    views, scene = run.load_capture().views, load_scene(run.scene_path)
    triangles = TriangleRasteriser(np.asarray(mesh.vertices), np.asarray(mesh.faces), np.zeros_like(mesh.vertices))
    view, near = (
        views[len(views) // 3],
        1e-3 * np.median(np.linalg.norm(mesh.vertices - views[0].camera.position, axis=1)),
    )
    sampled_views = views[:: len(views) // _COVERAGE_VIEW_COUNT + 1]
    coverage = np.mean([(draw_depth(triangles, other.camera, near) > 0).mean() for other in sampled_views])

    camera, renderer = view.camera, Renderer(scene)
    depth = draw_depth(triangles, camera, near)
    distance = np.median(depth[depth > 0]) if depth.any() else 1.0
    orbit = np.eye(4)
    orbit[:3, :3] = Rotation.from_euler("yx", (_SIDE_VIEW_DEGREES, _SIDE_VIEW_DEGREES / 2), degrees=True).as_matrix()
    orbit[:3, 3] = distance * (np.array([0, 0, 1.4]) - orbit[:3, 2])
    pictures = [view.load().rgb, render_image(renderer, camera)]
    for clay_camera in (camera, replace(camera, camera_from_world=orbit @ camera.camera_from_world)):
        triangles.draw(clay_camera, near, False)
        pictures.append(shade_to_host(triangles.image, clay_camera, "mesh", (40, 60, 110)))
    return float(coverage), [*pictures, render_image(renderer, camera, "dimension")]


def write_contact_sheet(rows: dict[str, list[np.ndarray]], path: Path) -> None:
    width, height = _TILE_SIZE
    sheet = Image.new("RGB", (width * max(map(len, rows.values())), height * len(rows)))
    for row, (name, pictures) in enumerate(rows.items()):
        for column, picture in enumerate(pictures):
            tile = Image.fromarray(picture)
            tile.thumbnail(_TILE_SIZE)
            sheet.paste(tile, (column * width, row * height))
        ImageDraw.Draw(sheet).text((4, row * height + 2), name, stroke_width=2, stroke_fill="black")
    sheet.save(path)


@click.command(cls=Command)
@click.argument("captures", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--quick", is_flag=True, help="Use half-size photographs and 400 steps.")
@click.option("--holdout", default=0, help="Hold out every Nth view, and report its PSNR.")
@click.option("--out", type=click.Path(path_type=Path), default=Path("runs/captures"), show_default=True)
@device_option
def main(captures: tuple[Path, ...], quick: bool, holdout: int, out: Path, device: str) -> None:
    """Print the table for CAPTURES, and write OUT/sheet.png. Finished runs are reused."""
    print(f"Device: {runtime.start(device)}\n")
    rows: dict[str, list[np.ndarray]] = {}

    def measure_capture(capture: Path) -> list[object]:
        job = Job(capture, holdout=holdout, overrides={"steps": 400, "max_image_size": 480} if quick else {})
        run = claim_run(capture, out / capture.name, resume=True)
        try:
            metrics = reconstruct_capture(job, run, resume=True)
        except DdgsError as error:
            return [capture.name, f"failed: {error}"]
        mesh, errors = load_run_mesh(run), ["", "", ""]
        if (capture / "reference" / "surface.ply").exists():
            scores = score_against_reference(mesh, run, capture / "reference")
            errors = [f"{scores[name]:.3f}" for name in ("chamfer", "precision", "f1")]
        coverage, rows[capture.name] = inspect_run(run, mesh)
        write_contact_sheet(rows, out / "sheet.png")
        flat_fraction = metrics["gaussians_2d"] / (metrics["gaussians_2d"] + metrics["gaussians_3d"])
        psnr, view_count = metrics.get("test_psnr", metrics["train_psnr"]), len(run.read_views())
        return [
            capture.name,
            view_count,
            *errors,
            f"{coverage:.2f}",
            f"{psnr:.2f}",
            f"{flat_fraction:.0%}",
            round(metrics["seconds"]),
        ]

    header = ["Capture", "Views", "Chamfer", "Precision", "F1", "Covered", "PSNR", "2D", "Seconds"]
    print_table(header, map(measure_capture, captures))


if __name__ == "__main__":
    main()
