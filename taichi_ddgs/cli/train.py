"""`ddgs-train`: photographs to a splat scene and a mesh."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from taichi_ddgs.cli.console import Command, ProgressBars, device_option, preload_pycolmap, select_defaulted_options

if TYPE_CHECKING:
    from taichi_ddgs.pipeline.reconstruct import Listener
    from taichi_ddgs.pipeline.run import Run
    from taichi_ddgs.train.trainer import Trainer

_DEMO_STEPS = 800
"""More steps reduce the demo's surface error; its duration grows in proportion."""


def _parse_overrides(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for text in texts:
        name, separator, value = text.partition("=")
        if not separator:
            raise click.BadParameter(f"{text!r} is not NAME=VALUE")
        overrides[name] = value
        with suppress(ValueError):
            overrides[name] = json.loads(value)
    return overrides


@click.command(cls=Command)
@click.argument("captures", nargs=-1, metavar="[CAPTURE]...", type=click.Path(readable=False, path_type=Path))
@click.option("--demo", is_flag=True, help="Train on a small generated capture, and print the mesh's error.")
@click.option("--check", is_flag=True, help="Test each back end, and print a report for bug reports.")
@click.option(
    "--out",
    "output_directory",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The run's directory, or the parent of a batch's. [default: runs/<capture name>, numbered]",
)
@click.option(
    "--quality",
    "qualities",
    multiple=True,
    type=click.Choice(["draft", "standard", "best"]),
    help="Trades time for detail, with the same settings on every device. Several make a batch. "
    "[default: best on a GPU, else standard]",
)
@click.option(
    "--preset",
    "presets",
    multiple=True,
    type=click.Choice(["default", "light", "paper", "2dgs", "3dgs"]),
    default=["default"],
    help="A published method in place of ours, which is default. light means --quality standard. Several make a batch.",
)
@click.option(
    "--steps", type=click.IntRange(min=1), metavar="N", help="The schedule's length; its phases scale with it."
)
@click.option("--seed", type=int, metavar="N", help="Selects the view order and random numbers. [default: 0]")
@click.option(
    "--init-scene",
    "initial_scene_path",
    type=click.Path(exists=True, path_type=Path),
    metavar="SCENE",
    help="Start from this run or splat file, which is in the capture's frame.",
)
@click.option(
    "--import",
    "imported_path",
    type=click.Path(exists=True, path_type=Path),
    metavar="SCENE",
    help="Score and mesh another trainer's splat file or 3DGS output directory, without training.",
)
@click.option("--downscale", type=click.FloatRange(min=1), metavar="K", help="Divide the photographs' size by K.")
@click.option("--holdout", type=click.IntRange(min=0), default=0, metavar="N", help="Keep every Nth view for testing.")
@click.option(
    "--masks",
    type=click.Choice(["auto", "subject", "ignore", "empty", "none"]),
    default="auto",
    help="What masks and alpha mean. [default: by where they are found]",
)
@click.option("--refine-poses", is_flag=True, help="Correct the cameras' poses too.")
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_overrides,
    help="Override a setting of the preset.",
)
@click.option("--mesh/--no-mesh", default=True, help="Write mesh.ply.")
@click.option("--texture/--no-texture", default=True, help="Write the textured mesh.glb.")
@click.option("--lpips", is_flag=True, help="Score held-out views by LPIPS too. It needs the lpips extra.")
@click.option("--tensorboard", is_flag=True, help="Log to RUN/tensorboard too. It needs the tensorboard extra.")
@click.option("--view", is_flag=True, help="Watch training in a window.")
@click.option("--resume", is_flag=True, help="Continue the run, or start it if there is none.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier run, once the new one is complete.")
@click.option(
    "--checkpoint-every",
    "checkpoint_seconds",
    type=click.FloatRange(min=0),
    default=60.0,
    show_default=True,
    metavar="SECONDS",
)
@click.option(
    "--dtu",
    "dtu_directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Score each mesh by DTU's protocol, with the directory that holds Points and ObsMask.",
)
@click.option("--ray", "ray_address", metavar="ADDRESS", help="Dispatch the captures to a Ray cluster, or to 'local'.")
@device_option
def main(
    captures: tuple[Path, ...],
    demo: bool,
    check: bool,
    output_directory: Path | None,
    qualities: tuple[str, ...],
    presets: tuple[str, ...],
    steps: int | None,
    seed: int | None,
    initial_scene_path: Path | None,
    imported_path: Path | None,
    refine_poses: bool,
    overrides: dict[str, Any],
    view: bool,
    resume: bool,
    overwrite: bool,
    dtu_directory: Path | None,
    ray_address: str | None,
    device: str,
    **options: Any,
) -> None:
    """Turn CAPTURE into a splat scene and a mesh.

    CAPTURE is a directory in COLMAP, nerfstudio, instant-ngp, Blender, IDR/NeuS or LLFF layout, a directory of
    photographs, a zip file of either, or a video.

    Several captures, qualities or presets, or --ray or --dtu, make a batch: each run gets a directory in --out and a
    row in a results table.
    """
    if check:
        from taichi_ddgs.device.report import print_report

        print_report(click.echo)
        return
    is_batch = max(map(len, (captures, qualities, presets))) > 1 or ray_address is not None or dtu_directory is not None
    if demo == bool(captures or imported_path):
        raise click.UsageError("give either a capture or --demo")
    for is_conflict, names in (
        (resume and overwrite, "--resume and --overwrite"),
        (demo and is_batch, "--demo and a batch"),
        (imported_path and initial_scene_path, "--import and --init-scene"),
        (
            imported_path and (steps or refine_poses or view),
            "--import and training's --steps, --refine-poses or --view",
        ),
        ((imported_path or initial_scene_path) and len(captures) > 1, "one saved scene and several captures"),
        (view and ray_address is not None, "--view and --ray"),
        (dtu_directory and not options["mesh"], "--dtu and --no-mesh"),
    ):
        if is_conflict:
            raise click.UsageError(f"{names} exclude each other")
    if captures and not is_batch and not captures[0].exists():
        raise click.UsageError(f"{captures[0]} does not exist")
    steps = steps or (_DEMO_STEPS if demo and not qualities else None)
    overrides = ({"steps": steps} if steps else {}) | ({"refine_poses": True} if refine_poses else {}) | overrides
    overrides = ({"seed": seed} if seed else {}) | overrides
    preload_pycolmap()

    from taichi_ddgs.device import runtime
    from taichi_ddgs.host.locking import lock_directory, remove_if_empty
    from taichi_ddgs.pipeline.inria_output import InriaOutput
    from taichi_ddgs.pipeline.reconstruct import Job, reconstruct_capture
    from taichi_ddgs.pipeline.run_choice import DEFAULT_PARENT, claim_run
    from taichi_ddgs.pipeline.saved_scene import SavedScene
    from taichi_ddgs.train.config import apply_overrides
    from taichi_ddgs.train.presets import PRESETS, select_preset_name

    presets = tuple(select_preset_name(preset, quality) for preset in presets for quality in qualities or [None])
    apply_overrides(PRESETS.get(presets[0], PRESETS["standard"]), overrides)  # refuses bad settings before any work
    if scene_path := imported_path or initial_scene_path:
        options |= {"initial_scene": SavedScene.find(scene_path), "skip_training": imported_path is not None}
    inria_output = InriaOutput.find_containing(imported_path) if imported_path else None
    if inria_output:
        if not captures and (recorded_capture := inria_output.find_capture()):
            captures = (recorded_capture,)
        if captures:
            options |= select_defaulted_options(inria_output.read_capture_options(captures[0]))
    if imported_path and not captures and (is_batch or not inria_output):
        raise click.UsageError(f"give the capture that {imported_path} was trained on")
    if view:
        from taichi_ddgs.viewer.display import require_display

        require_display("train without --view")
    if is_batch:
        from taichi_ddgs.cli.train_batch import train_batch

        jobs = [
            Job(capture, preset=preset, overrides=overrides, **options) for capture in captures for preset in presets
        ]
        parent_directory, create_listener = output_directory or DEFAULT_PARENT, partial(_create_listener, view=view)
        train_batch(
            jobs,
            parent_directory,
            create_listener,
            resume=resume,
            overwrite=overwrite,
            dtu_directory=dtu_directory,
            ray_address=ray_address,
            device=device,
        )
        return
    runtime.start(device)
    capture = captures[0] if captures else None
    source_path = capture or (inria_output.directory if inria_output else None)
    run = claim_run(source_path, output_directory, resume=resume, overwrite=overwrite)
    try:
        with lock_directory(run.directory):
            if demo and not (resume and run.cameras_path.exists() and run.demo_capture_directory.exists()):
                from taichi_ddgs.capture.demo import write_demo_capture

                write_demo_capture(run.demo_capture_directory)
            with _create_listener(run, view) as listener:
                if inria_output and capture is None:
                    click.echo("With no capture given, renders replace the photographs, and the scene is not scored.")
                    capture = inria_output.write_rendered_capture(run.directory, listener.progress)
                job = Job(capture or run.demo_capture_directory, preset=presets[0], overrides=overrides, **options)
                metrics = reconstruct_capture(job, run, resume=resume, overwrite=overwrite, listener=listener)
            _print_summary(run, metrics)
            if demo and options["mesh"]:
                _score_demo(run, metrics)
    finally:
        if output_directory is None:
            remove_if_empty(run.directory)


@contextmanager
def _create_listener(run: "Run", view: bool) -> Iterator["Listener"]:
    """Shows a run in the console and, with `view`, in a window."""
    from taichi_ddgs.pipeline.reconstruct import Listener

    windows: list[Any] = []

    def show_training_status(trainer: "Trainer") -> None:
        status = trainer.status()
        summary = f"PSNR {status.psnr:.2f} dB, {status.gaussians_2d:,} 2D, {status.gaussians_3d:,} 3D"
        progress_bars("Training", status.step, status.steps, summary)
        if view and not windows:
            from taichi_ddgs.viewer.live import LiveView

            views = trainer.views.views
            cameras, name = trainer.world_cameras(), run.directory.name
            windows.append(
                LiveView(
                    cameras=cameras, capacity=trainer.model.budget, name=name, photograph=lambda k: views[k].load().rgb
                )
            )
        for window in windows:
            window.update(trainer.scene, f"Step {status.step:,} of {status.steps:,}, PSNR {status.psnr:.1f} dB")
            if trainer.finished:
                window.close()

    with ProgressBars() as progress_bars:
        yield Listener(click.echo, progress_bars, show_training_status)


def _print_summary(run: "Run", metrics: dict[str, Any]) -> None:
    test_summary = f", {metrics['test_psnr']:.2f} dB on held-out views" if "test_psnr" in metrics else ""
    if "train_psnr" in metrics:
        click.echo(f"PSNR: {metrics['train_psnr']:.2f} dB on training views{test_summary}")
    click.echo(f"Gaussians: {metrics['gaussians_2d']:,} 2D and {metrics['gaussians_3d']:,} 3D")
    file_names = ", ".join(path.name for path in run.list_files() if path.exists())
    click.echo(f"Finished in {metrics['seconds']:.0f} s. {run.directory} holds {file_names}.")


def _score_demo(run: "Run", metrics: dict[str, Any]) -> None:
    import trimesh

    from taichi_ddgs.capture import demo
    from taichi_ddgs.evaluate.surfaces import distances_to_mesh
    from taichi_ddgs.pipeline.run import write_json

    mesh = trimesh.load_mesh(run.mesh_path, process=False)
    accuracy = float(demo.surface_distance(trimesh.sample.sample_surface(mesh, 50_000, seed=0)[0]).mean())
    completeness = float(distances_to_mesh(demo.surface_points(), mesh).mean())
    errors = {"chamfer": (accuracy + completeness) / 2, "accuracy": accuracy, "completeness": completeness}
    write_json(run.metrics_path, metrics | errors)
    camera = run.read_views()[0].camera
    pixel_footprint = float(camera.camera_from_world[2, 3] / camera.fx)
    formatted_errors = ", ".join(f"{name} {value:.3f}" for name, value in errors.items())
    click.echo(
        f"Error against the true surface, in {demo.UNIT}: {formatted_errors}. A pixel covers {pixel_footprint:.2f}."
    )
