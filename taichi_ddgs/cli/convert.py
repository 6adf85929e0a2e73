"""`ddgs-convert`: one splat file to another, with optional filters."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from taichi_ddgs.cli.console import Command, ProgressBars, check_output_path, device_option, preload_pycolmap
from taichi_ddgs.cli.export_options import ExportOptions, add_export_options
from taichi_ddgs.errors import DdgsError

if TYPE_CHECKING:
    from taichi_ddgs.gaussians import Scene


@click.command(cls=Command)
@click.argument("input_path", metavar="IN", type=click.Path(exists=True, path_type=Path))
@click.argument("output_path", metavar="OUT", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--crop",
    type=float,
    nargs=6,
    metavar="X0 Y0 Z0 X1 Y1 Z1",
    help="Keep the Gaussians whose centres lie in this box, given in IN's coordinates.",
)
@click.option(
    "--min-opacity", type=click.FloatRange(0, 1), default=0.0, help="Drop the Gaussians with an opacity below this."
)
@click.option("--recentre", is_flag=True, help="Move the median position to the origin.")
@click.option("--upright", is_flag=True, help="Rotate the scene so that -Y is up, as most splat viewers assume.")
@click.option(
    "--scale",
    type=click.FloatRange(min=1e-12),
    default=1.0,
    metavar="FACTOR",
    help="Multiply all lengths: 0.001 converts millimetres to metres.",
)
@add_export_options
@click.option("--overwrite", is_flag=True, help="Replace OUT if it exists.")
@device_option
def main(
    input_path: Path,
    output_path: Path,
    crop: tuple[float, ...] | None,
    min_opacity: float,
    recentre: bool,
    upright: bool,
    scale: float,
    overwrite: bool,
    device: str,
    **export_values: Any,
) -> None:
    """Convert a splat scene to the format that OUT's name ends with: .ply, .compressed.ply, .splat, .spz, .glb, .gltf.

    IN is any of those, a SOG scene (.sog, meta.json or its directory) or a run directory, whose edits apply.
    An OUT that ends with .html is a web page with the scene in it.
    Every output contains splats, .glb included. For a triangle mesh, use ddgs-mesh.
    """
    export = ExportOptions(**export_values)
    if export.needs_object:
        preload_pycolmap()

    import numpy as np

    from taichi_ddgs.formats import files, settings, transform

    if any(map(math.isnan, (*(crop or ()), min_opacity, scale))):
        raise click.UsageError("--crop, --min-opacity and --scale take numbers, not NaN")
    is_page = output_path.suffix.lower() == ".html"
    if not is_page:
        files.get_writer(output_path)
    if output_path.exists() and output_path.samefile(files.resolve_scene_path(input_path)):
        raise DdgsError(f"{output_path} is the input: choose another name")
    check_output_path(output_path, overwrite)
    input_scene = files.load_scene(input_path, report=click.echo)
    scene = _select_gaussians(input_scene, input_path, crop, min_opacity, export, device)
    if recentre:
        scene, origin = transform.recentre_scene(scene)
        click.echo(f"The new origin was at {' '.join(map(str, origin.tolist()))}.")
    rotation = transform.compute_upright_rotation(scene, settings.PLY_UP) if upright else np.eye(3)
    scene = transform.rotate_and_scale_scene(scene, rotation, scale)
    if is_page:
        from taichi_ddgs.device import runtime
        from taichi_ddgs.pages.scene_page import save_scene_page

        runtime.start(device)  # for the page's still image
        save_scene_page(scene, output_path, report=click.echo)
    else:
        files.save_scene(scene, output_path, report=click.echo)
    counts = f"{len(scene.gaussians):,} of {len(input_scene.gaussians):,}"
    click.echo(f"Wrote {counts} Gaussians to {output_path} ({output_path.stat().st_size / 1e6:,.2f} MB).")
    if output_path.suffix.lower() in (".glb", ".gltf"):
        click.echo(
            f"{output_path} contains Gaussian splats, not a triangle mesh. For a mesh, run: ddgs-mesh RUN --format glb"
        )


def _select_gaussians(
    scene: "Scene", path: Path, crop: tuple[float, ...] | None, min_opacity: float, export: ExportOptions, device: str
) -> "Scene":
    """The Gaussians of `scene`, read from `path`, that pass the filters and the edits, in the edited frame."""
    from taichi_ddgs.formats import filter_scene
    from taichi_ddgs.pipeline.run import Run

    input_count, run = len(scene.gaussians), Run.find_containing(path)
    frame = edits = export.prepare_edits(run)
    if run is not None and export.needs_object:
        from taichi_ddgs.device import runtime
        from taichi_ddgs.pipeline.meshing import MeshOptions, open_run_stages

        runtime.start(device)
        options = MeshOptions(edits=edits, object_only=export.object_only)
        with ProgressBars() as progress_bars, open_run_stages(run, options, progress_bars) as stages:
            export.apply_height(run, stages)
            scene, frame = stages.select_gaussians(), stages.get_output_frame()
    else:
        scene = edits.filter_scene(scene)
    scene = filter_scene(scene, box=(crop[:3], crop[3:]) if crop else None, min_opacity=min_opacity)
    if not len(scene.gaussians):
        raise DdgsError(f"none of the {input_count:,} Gaussians passes --crop and --min-opacity")
    return frame.transform_scene(scene)
