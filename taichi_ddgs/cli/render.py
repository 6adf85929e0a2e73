"""`ddgs-render`: renders a run's views, a turntable or a camera path to images or a video."""

from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import click

from taichi_ddgs.cli.console import Command, ProgressBars, check_output_path
from taichi_ddgs.cli.view_options import (
    add_view_options,
    open_source_and_options,
    validate_finite,
)
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.render.palette import Mode
from taichi_ddgs.viewer.display import WINDOW_SIZE
from taichi_ddgs.viewer.render_options import MODES

if TYPE_CHECKING:
    from taichi_ddgs.camera import Camera
    from taichi_ddgs.viewer.scene_source import SceneSource

_UNSUPPORTED_SUFFIXES = (".png", ".jpg", ".gif", ".mov", ".mkv", ".avi", ".webm")
"""An OUT with one of these is meant as a file, so no directory of that name is created."""


@click.command(cls=Command)
@click.argument("path", metavar="FILE_OR_RUN", type=click.Path(exists=True, path_type=Path))
@click.argument("output_path", metavar="OUT", type=click.Path(path_type=Path))
@click.option("--views", type=click.Choice(["train", "test", "all"]), help="Render from a run's cameras.")
@click.option("--turntable", is_flag=True, help="Orbit once around the subject.")
@click.option(
    "--path",
    "keyframe_path",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Interpolate the cameras in a JSON file, such as the one that K saves in ddgs-view.",
)
@click.option(
    "--frames",
    "frame_count",
    type=click.IntRange(1, 100_000),
    default=180,
    show_default=True,
    help="The number of frames in an animation.",
)
@click.option(
    "--fps",
    type=click.FloatRange(0.1, 240),
    default=30,
    show_default=True,
    callback=validate_finite,
    help="The frame rate of a video.",
)
@click.option(
    "--mode",
    "modes",
    type=click.Choice(MODES),
    multiple=True,
    default=["colour"],
    help="The quantity to render. May be repeated.",
)
@add_view_options
def main(
    path: Path,
    output_path: Path,
    views: str | None,
    turntable: bool,
    keyframe_path: Path | None,
    frame_count: int,
    fps: float,
    modes: tuple[Mode, ...],
    size: tuple[int, int] | None,
    overwrite: bool,
    **option_values: Any,
) -> None:
    """Render a scene to OUT, which is a directory or an .mp4 file.

    By default, a run rendered to a directory uses all of its views; any other combination is a turntable.
    """
    if sum(map(bool, (views, turntable, keyframe_path))) > 1:
        raise click.UsageError("choose one of --views, --turntable and --path")
    is_video = output_path.suffix.lower() == ".mp4"
    _check_output(output_path, is_video, modes, overwrite)
    source, options = open_source_and_options(path, **option_values)

    from taichi_ddgs.viewer import camera_paths, video_export
    from taichi_ddgs.viewer.device_scene import DeviceScene
    from taichi_ddgs.viewer.scene_source import set_field_of_view

    if views or (source.views and not (is_video or turntable or keyframe_path)):
        cameras = _select_view_cameras(source, views or "all", size)
    else:
        size = size or WINDOW_SIZE
        animation_cameras = (
            camera_paths.interpolate_keyframes(camera_paths.read_keyframes(keyframe_path), frame_count, size)
            if keyframe_path
            else camera_paths.make_turntable(source, frame_count, size)
        )
        cameras = {f"{index:05}": camera for index, camera in enumerate(animation_cameras)}
    cameras = {name: set_field_of_view(camera, source.fov_degrees) for name, camera in cameras.items()}
    device_scene, mode_options = DeviceScene(source), [replace(options, mode=mode) for mode in dict.fromkeys(modes)]
    with ProgressBars() as progress:
        if is_video:
            video_export.write_video(device_scene, list(cameras.values()), mode_options, output_path, fps, progress)
        else:
            kept_paths = video_export.write_frames(
                device_scene, cameras, mode_options, output_path, overwrite, progress
            )
            if overwrite:
                _report_kept_outputs(kept_paths, [output_path / mode for mode in MODES if mode not in modes])
    click.echo(f"Wrote {len(cameras):,} {'frame' if is_video else 'view'}{'s' * (len(cameras) > 1)} to {output_path}.")


def _report_kept_outputs(kept_paths: list[Path], other_mode_directories: list[Path]) -> None:
    if kept_paths:
        click.echo(f"Earlier files that are not marked as frames remain: {len(kept_paths):,}, such as {kept_paths[0]}.")
    for directory in filter(Path.is_dir, other_mode_directories):
        click.echo(f"{directory} remains from an earlier render: repeat its --mode to replace it.")


def _check_output(output_path: Path, is_video: bool, modes: tuple[Mode, ...], overwrite: bool) -> None:
    if is_video:
        check_output_path(output_path, overwrite)
    elif output_path.is_file() or output_path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise DdgsError(
            f"{output_path} must be a directory or end with .mp4; for one image, use ddgs-view --screenshot"
        )
    else:
        for directory in (output_path / mode for mode in modes):
            if directory.exists():
                check_output_path(directory, overwrite)


def _select_view_cameras(source: "SceneSource", split: str, size: tuple[int, int] | None) -> dict[str, "Camera"]:
    """The cameras of `split`, keyed by unique file stems without path separators, so that output stays in OUT."""
    from taichi_ddgs.viewer.scene_source import fit_camera_to_size

    if not source.views:
        raise DdgsError(f"{source.name} has no cameras: --views needs a run directory")
    views = [view for view in source.views if split == "all" or view.held_out == (split == "test")]
    if not views:
        raise DdgsError(
            f"{source.name} has no {split} views; ddgs-train --holdout 8 holds out every eighth view for testing"
        )
    stems = [PurePosixPath(view.name.translate(str.maketrans("/\\:", "___"))).stem for view in views]
    stem_counts = Counter(map(str.lower, stems))
    names = [stem if stem_counts[stem.lower()] == 1 else f"{stem}-{index}" for index, stem in enumerate(stems)]
    cameras = [fit_camera_to_size(view.camera, *size) if size else view.camera for view in views]
    return dict(zip(names, cameras, strict=True))
