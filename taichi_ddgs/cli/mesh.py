"""`ddgs-mesh`: extracts a run's mesh again, with other options."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from taichi_ddgs.cli.console import Command, ProgressBars, check_output_path, device_option, preload_pycolmap
from taichi_ddgs.cli.export_options import ExportOptions, add_export_options
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.naming import find_unused_path

if TYPE_CHECKING:
    from taichi_ddgs.pipeline.run import Run

_FORMATS = ("ply", "obj", "glb", "stl", "usdz", "3mf")
_MESH_METRIC_SUFFIXES = ("chamfer", "accuracy", "completeness", "mesh_faces", "voxel")


@click.command(cls=Command)
@click.argument("run_path", metavar="RUN", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--out",
    "output_paths",
    multiple=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write this file, in the format that its name ends with. May be repeated.",
)
@click.option(
    "--format",
    "formats",
    multiple=True,
    type=click.Choice(_FORMATS, case_sensitive=False),
    help="Write RUN/mesh.FORMAT, numbered if that exists. May be repeated. [default: ply]",
)
@click.option("--voxel", type=float, metavar="LENGTH", help="In the capture's units. [default: about a pixel]")
@click.option("--faces", type=int, metavar="N", help="Reduce to about N faces. [default: all, or 100000 if textured]")
@click.option("--texture-size", type=int, metavar="PIXELS", help="The side of the texture. [default: 2048]")
@click.option("--crop", type=float, nargs=6, metavar="X0 Y0 Z0 X1 Y1 Z1", help="Keep this box, in the capture's frame.")
@click.option(
    "--texture", "textured_obj", is_flag=True, help="Give an OBJ a material and a texture, as GLB and USDZ have."
)
@click.option("--web", is_flag=True, help="A few megabytes: 30000 faces, a JPEG texture and a baked normal map.")
@click.option("--watertight", is_flag=True, help="Close the object into one solid with a flat base. Implies --object.")
@click.option("--location", is_flag=True, help="Record where on Earth the mesh is, if that is known.")
@add_export_options
@click.option("--overwrite", is_flag=True, help="Replace existing files.")
@device_option
def main(
    run_path: Path,
    output_paths: tuple[Path, ...],
    formats: tuple[str, ...],
    voxel: float | None,
    faces: int | None,
    texture_size: int | None,
    crop: tuple[float, ...] | None,
    textured_obj: bool,
    web: bool,
    watertight: bool,
    location: bool,
    overwrite: bool,
    device: str,
    **export_values: Any,
) -> None:
    """Mesh RUN, a directory that ddgs-train wrote, again. GLB and USDZ are textured from the photographs."""
    preload_pycolmap()

    import numpy as np

    from taichi_ddgs.device import runtime
    from taichi_ddgs.host.locking import lock_directory
    from taichi_ddgs.mesh import save_mesh
    from taichi_ddgs.mesh.limits import DEFAULT_TEXTURE_SIZE, WEB_FACES, check_options
    from taichi_ddgs.mesh.writers.obj import get_material_paths
    from taichi_ddgs.pipeline import meshing
    from taichi_ddgs.pipeline.replacement import finish_commit
    from taichi_ddgs.pipeline.run import Run

    run, export = Run.open(run_path), ExportOptions(**export_values)
    # With every output elsewhere, no lock is needed: the run may be read-only, or meshed by several commands at once.
    if formats or not output_paths or any(path.parent.resolve() == run.directory.resolve() for path in output_paths):
        click.get_current_context().with_resource(lock_directory(run.final_directory))
        finish_commit(run)
    stem = "mesh" if run.metrics_path.exists() else "unfinished-mesh"  # a resumed run would keep a mesh.ply as its own
    default_formats = ["glb"] if web else ["obj"] if textured_obj else ["stl"] if watertight else ["ply"]
    default_paths = [
        run.directory / f"{stem}.{suffix}" for suffix in formats or ([] if output_paths else default_formats)
    ]
    paths = list(
        dict.fromkeys([*output_paths, *(default_paths if overwrite else map(find_unused_path, default_paths))])
    )
    textured_paths = [path for path in paths if meshing.is_textured(path, textured_obj or web)]
    for path in paths:
        _check_destination(path, run, overwrite)
        if path in textured_paths and path.suffix.lower() == ".obj":
            for material_path in get_material_paths(path, "jpeg" if web else "png"):
                check_output_path(material_path, overwrite)
    if (texture_size is not None or web or textured_obj) and not textured_paths:
        raise click.UsageError("only GLB, USDZ and, with --texture, OBJ hold a texture: add one of them as an output")
    crop_box = np.reshape(crop, (2, 3)) if crop else None
    options = meshing.MeshOptions(
        voxel=voxel,
        crop=crop_box,
        faces=WEB_FACES if web and faces is None else faces,
        texture_size=DEFAULT_TEXTURE_SIZE if texture_size is None else texture_size,
        normal_map=web,
        object_only=export.object_only,
        watertight=watertight,
    )
    check_options(voxel, crop_box, faces, options.texture_size if textured_paths else None)
    options = replace(options, edits=export.prepare_edits(run))

    click.echo(f"Device: {runtime.start(device)}")
    paths.sort(key=lambda path: path.resolve() != run.mesh_path.resolve())
    replaces_run_mesh = paths[0].resolve() == run.mesh_path.resolve()
    previous_mesh_time, mesh_metrics = _get_modification_time(run.mesh_path), {}
    try:
        with ProgressBars() as progress_bars, meshing.open_run_stages(run, options, progress_bars) as stages:
            export.apply_height(run, stages)
            build_mesh = cache(stages.build_mesh)
            for path in paths:
                mesh = build_mesh(textured=path in textured_paths)
                save_mesh(mesh, path, up=stages.scene.up, jpeg=web, location=location)
            mesh = build_mesh(textured=paths[0] in textured_paths)
        mesh_metrics = {"mesh_faces": len(mesh.faces)} | {key: mesh.metadata[key] for key in ("voxel", "omissions")}
    finally:
        # If a later output failed, mesh.ply may still have been replaced, and the old metrics must not describe it.
        if replaces_run_mesh and (mesh_metrics or _get_modification_time(run.mesh_path) != previous_mesh_time):
            _replace_mesh_metrics(run, mesh_metrics)
    if replaces_run_mesh and run.report_path.exists():
        from taichi_ddgs.pipeline.report import write_run_report

        write_run_report(run, stages.capture, click.echo)
    other_paths = "".join(f", {path}" for path in paths[1:])
    click.echo(
        f"Wrote {paths[0]} ({len(mesh.faces):,} faces){other_paths}, fused at voxel {mesh.metadata['voxel']:.3g}."
    )
    size = " x ".join(f"{extent:.4g}" for extent in mesh.extents)
    if mesh.metadata.get("is_metric"):
        click.echo(f"It measures {size} m.")
    elif export.object_only or watertight or web or any(path.suffix.lower() in (".usdz", ".3mf") for path in paths):
        click.echo(
            f"It measures {size} in the capture's units. For its true size, give --height, --distance or --unit."
        )


def _check_destination(path: Path, run: "Run", overwrite: bool) -> None:
    from taichi_ddgs.pipeline.run_choice import get_capture_root

    capture = run.find_capture(search=True)
    if path.suffix.lower()[1:] not in _FORMATS:
        raise DdgsError(f"cannot write {path}: a mesh's name must end in .{', .'.join(_FORMATS)}")
    if capture is not None and path.resolve().is_relative_to(get_capture_root(capture)):
        raise DdgsError(f"{path} is inside the capture, which is never written to")
    if path.resolve() == run.scene_path.resolve() or (
        path.exists() and run.scene_path.exists() and path.samefile(run.scene_path)
    ):
        raise DdgsError(f"{path} is the run's splat scene: choose another name")
    check_output_path(path, overwrite)


def _get_modification_time(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _replace_mesh_metrics(run: "Run", mesh_metrics: dict[str, float]) -> None:
    """Keeps `metrics.json` consistent with a new `mesh.ply`."""
    from taichi_ddgs.pipeline.run import write_json

    if run.metrics_path.exists():
        metrics = json.loads(run.metrics_path.read_bytes())
        scene_metrics = {name: value for name, value in metrics.items() if not name.endswith(_MESH_METRIC_SUFFIXES)}
        write_json(run.metrics_path, scene_metrics | mesh_metrics)
