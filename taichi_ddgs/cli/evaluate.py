"""`ddgs-eval`: scores for a run, a splat file, a mesh or a directory of images."""

import json
import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from taichi_ddgs.cli.console import Command, ProgressBars, device_option, preload_pycolmap, select_defaulted_options
from taichi_ddgs.cli.streams import print_result
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.progress import Progress

if TYPE_CHECKING:
    import numpy as np

    from taichi_ddgs.camera import Camera
    from taichi_ddgs.capture import Capture

Result = tuple[str, dict[str, Any]]
"""A description of what was compared, and the scores."""

_PATH = click.Path(exists=True, path_type=Path)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
_LENGTH = click.FloatRange(min=0, min_open=True)
_ROW_FORMATS = {
    "psnr": "PSNR          {:.2f} dB",
    "ssim": "SSIM          {:.4f}",
    "lpips": "LPIPS (VGG)   {:.4f}",
    "accuracy": "Accuracy      {:.4g}",
    "completeness": "Completeness  {:.4g}",
    "chamfer": "Chamfer       {:.4g}",
    "precision": "Precision     {:.4f}",
    "recall": "Recall        {:.4f}",
    "f1": "F1            {:.4f}",
    "threshold": "F1 threshold  {:g}",
}

_report_to_stderr = partial(click.echo, err=True)


@click.command(cls=Command)
@click.argument("subject", type=_PATH)
@click.argument("against", type=_PATH, required=False)
@click.option(
    "--views",
    type=click.Choice(["test", "train", "all"]),
    help="Which views to score. [default: test, or train if none is held out]",
)
@click.option("--lpips", is_flag=True, help="Also compute LPIPS. It needs the lpips extra.")
@click.option(
    "--background",
    type=click.Choice(["black", "white"]),
    default="black",
    help="What renders and transparent photographs are composited over. [default: black]",
)
@click.option("--holdout", type=int, default=0, metavar="N", help="Every Nth view of CAPTURE is a test view.")
@click.option("--downscale", type=float, metavar="K", help="Divide the size of CAPTURE's photographs by K.")
@click.option("--masks", default="auto", metavar="MEANING", help="What CAPTURE's masks mean, as in ddgs-train.")
@click.option("--reference", type=_FILE, help="Score the mesh against this mesh or point cloud.")
@click.option("--visible", type=_FILE, help="Points on the parts of the reference that the mesh should cover.")
@click.option(
    "--threshold",
    type=_LENGTH,
    metavar="LENGTH",
    help="F1's distance threshold. [default: 0.2% of the reference's size]",
)
@click.option("--cap", type=_LENGTH, default=math.inf, metavar="LENGTH", help="Clamp each distance to at most LENGTH.")
@click.option("--dtu", type=_DIRECTORY, help="Follow DTU's protocol, with the directory that holds Points and ObsMask.")
@click.option("--scan", type=click.IntRange(min=1), metavar="N", help="The DTU scan's number.")
@click.option("--tanks", type=_DIRECTORY, help="Follow Tanks and Temples' protocol, with one scene's directory.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
@device_option
def main(subject: Path, against: Path | None, as_json: bool, device: str, **options: Any) -> None:
    """Score images by PSNR, SSIM and LPIPS, or a mesh by Chamfer distance and F1.

    \b
    ddgs-eval RUN                          its held-out views
    ddgs-eval SPLATS CAPTURE               any splat file, against photographs
    ddgs-eval 3DGS_OUTPUT [CAPTURE]        with the split and size it was trained at
    ddgs-eval IMAGES REFERENCE_IMAGES      directories, paired by file name
    ddgs-eval RUN|MESH --reference FILE
    ddgs-eval RUN|MESH [CAPTURE] --dtu DIR --scan N
    ddgs-eval RUN|MESH [CAPTURE] --tanks DIR
    """
    metrics = ["psnr", "ssim", "lpips"] if options["lpips"] else ["psnr", "ssim"]
    preload_pycolmap()
    from taichi_ddgs.pipeline.inria_output import InriaOutput

    is_mesh_task = options["reference"] or options["dtu"] or options["tanks"]
    if not is_mesh_task and (inria_output := InriaOutput.find_containing(subject)):
        subject, against = inria_output.scene_path, against or inria_output.find_capture()
        if against is None:
            raise DdgsError(f"follow {inria_output.directory} with the capture that it was trained on")
        options |= select_defaulted_options(inria_output.read_capture_options(against))
    with ProgressBars() as progress:
        if options["reference"]:
            _reject_other_options("--reference", "reference", "visible", "threshold", "cap")
            title, scores = _evaluate_against_reference(subject, options)
        elif options["dtu"]:
            _reject_other_options("--dtu", "dtu", "scan", "against")
            title, scores = _evaluate_dtu(subject, against, options["dtu"], options["scan"])
        elif options["tanks"]:
            _reject_other_options("--tanks", "tanks", "against")
            title, scores = _evaluate_tanks(subject, against, options["tanks"], progress)
        elif against is None:
            _reject_other_options("a run's views", "views", "lpips", "background")
            capture = _load_run_capture(subject, progress)
            title, scores = _evaluate_views(subject, capture, options, metrics, device, progress)
        elif _is_scene(subject):
            _reject_other_options(
                "a splat file's views", "against", "views", "lpips", "background", "holdout", "downscale", "masks"
            )
            capture = _load_posed_capture(
                against, progress, **{k: options[k] for k in ("holdout", "downscale", "masks")}
            )
            title, scores = _evaluate_views(subject, capture, options, metrics, device, progress)
        else:
            _reject_other_options("two image directories", "against", "lpips")
            title, scores = _evaluate_image_directories(subject, against, metrics, progress)
    rows = [row.format(scores[name]) for name, row in _ROW_FORMATS.items() if name in scores]
    print_result(json.dumps(scores, allow_nan=False) if as_json else "\n  ".join([title, *rows]))


def _reject_other_options(task: str, *names: str) -> None:
    """Rejects any option that would have no effect on `task`."""
    context = click.get_current_context()
    for parameter in context.command.params:
        name = str(parameter.name)
        is_given = (
            context.get_parameter_source(name) is ParameterSource.COMMANDLINE and context.params[name] is not None
        )
        if is_given and name not in (*names, "subject", "as_json", "device"):
            raise click.UsageError(f"{parameter.get_error_hint(context)} does not go with {task}")


def _is_scene(path: Path) -> bool:
    from taichi_ddgs.formats.files import resolve_scene_path

    try:
        return bool(resolve_scene_path(path))
    except DdgsError:
        return False


def _load_run_capture(path: Path, progress: Progress) -> "Capture":
    from taichi_ddgs.pipeline.run import Run

    if (run := Run.find_containing(path)) is None:
        raise DdgsError(
            f"{path} is not a run directory. Follow a splat file with its capture, "
            "an image directory with the reference images, and a mesh with --reference, --dtu or --tanks"
        )
    return run.load_capture(progress)


def _load_posed_capture(path: Path, progress: Progress, **options: Any) -> "Capture":
    from taichi_ddgs.capture import load_capture

    capture = load_capture(path, progress=progress, **options)
    if capture.has_estimated_poses:
        raise DdgsError(f"{path} has no cameras, and newly estimated poses are in another frame; score its run instead")
    return capture


def _resolve_mesh_path(subject: Path) -> Path:
    from taichi_ddgs.pipeline.run import Run

    path = Run.open(subject).mesh_path if subject.is_dir() else subject
    if not path.exists():
        raise DdgsError(f"{subject} has no {path.name}: make it with ddgs-mesh")
    return path


def _evaluate_views(
    subject: Path, capture: "Capture", options: dict[str, Any], metrics: list[str], device: str, progress: Progress
) -> Result:
    from taichi_ddgs.device import runtime
    from taichi_ddgs.evaluate.images import score_views
    from taichi_ddgs.formats import load_scene
    from taichi_ddgs.pipeline.inria_output import is_rendered_capture
    from taichi_ddgs.render.renderer import Renderer

    if is_rendered_capture(capture):
        raise DdgsError(f"{subject} was imported without photographs: follow it with the capture to score against")
    split = options["views"] or ("test" if capture.test_views else "train")
    views, kind = {
        "test": (capture.test_views, "held-out views"),
        "train": (capture.training_views, "training views" if capture.test_views else "training views (none held out)"),
        "all": (capture.views, "views, held out or not"),
    }[split]
    if not views:
        raise DdgsError("no view is held out: train with --holdout 8, and give the same to score a splat file")
    scene = load_scene(subject, report=_report_to_stderr)
    runtime.start(device)
    renderer = Renderer(scene)
    is_white = options["background"] == "white"

    def render_view(camera: "Camera") -> "np.ndarray":
        frame = renderer.render(camera, "colour")
        return frame.colour + is_white * (1 - frame.alpha[..., None])

    scores = score_views(render_view, views, metrics=metrics, progress=progress, white_background=is_white)
    width, height = max((view.camera.width, view.camera.height) for view in views)
    view_details = {"split": split, "views": len(views), "width": width, "height": height}
    return (
        f"{len(views)} {kind} of {capture.name}, at {width}x{height}{', over white' * is_white}",
        scores | view_details,
    )


def _evaluate_image_directories(
    directory: Path, reference_directory: Path, metrics: list[str], progress: Progress
) -> Result:
    from taichi_ddgs.evaluate.image_directories import pair_image_files, score_image_files

    path_pairs = pair_image_files(directory, reference_directory)
    scores = score_image_files(path_pairs, metrics=metrics, progress=progress)
    return f"{len(path_pairs)} images in {directory} against {reference_directory}", scores | {"views": len(path_pairs)}


def _evaluate_against_reference(subject: Path, options: dict[str, Any]) -> Result:
    from taichi_ddgs.evaluate.geometry_files import load_geometry, load_mesh, load_points
    from taichi_ddgs.evaluate.surfaces import score_surface

    path, reference = _resolve_mesh_path(subject), options["reference"]
    visible = load_points(options["visible"]) if options["visible"] else None
    scores = score_surface(
        load_mesh(path), load_geometry(reference), threshold=options["threshold"], cap=options["cap"], visible=visible
    )
    return f"{path} against {reference}, in their own units", scores


def _evaluate_dtu(subject: Path, capture: Path | None, directory: Path, scan: int | None) -> Result:
    from taichi_ddgs.evaluate.dtu import score_dtu
    from taichi_ddgs.evaluate.geometry_files import load_mesh
    from taichi_ddgs.pipeline.run import Run

    if scan is None:
        raise click.UsageError("--dtu needs --scan")
    path = _resolve_mesh_path(subject)
    if capture is None and (run := Run.find_containing(path.parent)):
        capture = run.find_capture(search=True) or Path(run.read_source().path)
    scores = score_dtu(load_mesh(path), directory, scan, capture)
    trimming = f"trimmed by the masks of {capture}" if capture else "not trimmed by masks"
    return f"{path} on DTU scan {scan}, in mm, {trimming}", scores | {"scan": scan, "trimmed": capture is not None}


def _evaluate_tanks(subject: Path, capture: Path | None, directory: Path, progress: Progress) -> Result:
    from taichi_ddgs.evaluate.geometry_files import load_geometry
    from taichi_ddgs.evaluate.tanks import score_tanks
    from taichi_ddgs.pipeline.run import Run

    path = _resolve_mesh_path(subject)
    if capture is not None:
        positions = {view.name: view.camera.position for view in _load_posed_capture(capture, progress).views}
    elif run := Run.find_containing(path.parent):
        positions = {view.name: view.camera.position for view in run.read_views()}
    else:
        raise DdgsError(f"--tanks aligns by the cameras: follow {path} with the capture that it was made from")
    return f"{path} on Tanks and Temples ({directory}), in metres", score_tanks(
        load_geometry(path), positions, directory
    )
