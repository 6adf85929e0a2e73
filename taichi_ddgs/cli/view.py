"""`ddgs-view`: shows a scene in a window, or saves one image of it."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from taichi_ddgs.cli.console import Command, check_output_path
from taichi_ddgs.cli.view_options import add_view_options, open_source_and_options
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.viewer.display import WINDOW_SIZE, require_display
from taichi_ddgs.viewer.render_options import MODES


@click.command(cls=Command)
@click.argument("path", metavar="FILE_OR_RUN", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--screenshot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the initial view as a PNG, JPEG or WebP file, and open no window.",
)
@click.option("--mode", type=click.Choice(MODES), default="colour", help="The quantity to render.")
@add_view_options
def main(
    path: Path,
    screenshot: Path | None,
    size: tuple[int, int] | None,
    overwrite: bool,
    **option_values: Any,
) -> None:
    """View and edit a splat scene: PLY, compressed PLY, .splat, SPZ, SOG, glTF or a run directory."""
    from taichi_ddgs.viewer.image_files import IMAGE_SUFFIXES, save_image

    if screenshot is None:
        require_display("to save an image instead, add --screenshot out.png")
    elif screenshot.suffix.lower() not in IMAGE_SUFFIXES:
        raise DdgsError(f"cannot write {screenshot}: its name must end with one of {', '.join(IMAGE_SUFFIXES)}")
    else:
        check_output_path(screenshot, overwrite)
    source, options = open_source_and_options(path, **option_values)
    deletion = source.edits.deletion
    if screenshot is None and deletion and not deletion.matches_scene(source.scene):
        source.edits = replace(source.edits, deletion=None)
        click.echo(f"The scene has changed since {deletion.count:,} Gaussians were deleted: delete them again.")

    from taichi_ddgs.viewer.device_scene import DeviceScene

    device_scene = DeviceScene(source)
    size = size or WINDOW_SIZE
    if screenshot is not None:
        save_image(device_scene.render_image(source.compute_initial_camera(*size), options), screenshot)
        click.echo(f"Wrote {screenshot}.")
        return

    from taichi_ddgs.viewer.event_loop import Viewer
    from taichi_ddgs.viewer.window import open_window

    if options.mode == "mesh":
        click.echo(f"The mesh has {device_scene.get_mesh_rasteriser(options).face_count:,} triangles.")
    with closing(open_window(f"{source.name} - ddgs-view", size)) as window:
        Viewer(window, device_scene, options).run()
