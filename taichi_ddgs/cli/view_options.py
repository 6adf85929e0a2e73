"""The options that `ddgs-view` and `ddgs-render` share."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from taichi_ddgs.cli.console import device_option
from taichi_ddgs.render.palette import Rgb
from taichi_ddgs.viewer.render_options import DEFAULT_SCALE_RATIO, DIMENSION_CHOICES, MeshSurface, RenderOptions

if TYPE_CHECKING:
    from taichi_ddgs.viewer.scene_source import SceneSource

MAX_IMAGE_SIZE = 8192
"""In pixels, for the width and for the height."""
_AXES = {"x": (1.0, 0.0, 0.0), "y": (0.0, 1.0, 0.0), "z": (0.0, 0.0, 1.0)}


def _parse_size(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})[xX×](\d{1,9})", text)
    if not match or not all(16 <= int(side) <= MAX_IMAGE_SIZE for side in match.groups()):
        raise click.BadParameter(f"give a size such as 1280x720, with sides from 16 to {MAX_IMAGE_SIZE}")
    return int(match[1]), int(match[2])


def _parse_colour(_context: click.Context, _option: click.Parameter, text: str) -> Rgb:
    from PIL import ImageColor

    try:
        red, green, blue = (min(channel, 255) for channel in ImageColor.getrgb(text)[:3])
    except ValueError as error:
        raise click.BadParameter("give a name such as white, or a code such as '#203040'") from error
    return red, green, blue


def validate_finite(_context: click.Context, _option: click.Parameter, value: Any) -> Any:
    """Click's `FloatRange` accepts NaN."""
    if value is not None and not all(map(math.isfinite, value if isinstance(value, tuple) else [value])):
        raise click.BadParameter("give finite numbers")
    return value


def add_view_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `size` and `overwrite`, and the keyword arguments of `open_source_and_options`."""
    decorators = [
        click.option("--size", metavar="WxH", callback=_parse_size, help="The image size in pixels."),
        click.option(
            "--show",
            "dimensions",
            type=click.Choice(DIMENSION_CHOICES),
            default="both",
            help="Which Gaussians to draw.",
        ),
        click.option(
            "--ratio",
            "scale_ratio",
            type=click.FloatRange(1.01, 1e6),
            callback=validate_finite,
            help="Count a Gaussian as 2D if its middle scale is this many times its smallest. "
            f"[default: {DEFAULT_SCALE_RATIO:g} for a scene with no 2D Gaussians]",
        ),
        click.option("--projection", type=click.Choice(["exact", "affine"]), help="[default: as trained]"),
        click.option(
            "--sh-degree", type=click.IntRange(0, 3), default=3, help="The maximum spherical harmonics degree."
        ),
        click.option(
            "--splat-scale",
            type=click.FloatRange(1e-3, 10),
            default=1.0,
            callback=validate_finite,
            help="Multiply every Gaussian's scales.",
        ),
        click.option(
            "--background", metavar="COLOUR", default="black", callback=_parse_colour, help="A name or #rrggbb."
        ),
        click.option(
            "--crop",
            type=float,
            nargs=6,
            callback=validate_finite,
            metavar="X0 Y0 Z0 X1 Y1 Z1",
            help="Draw only what lies in this box, instead of in the run's crop box.",
        ),
        click.option("--mesh-colours", is_flag=True, help="Draw the mesh with its vertex colours instead of grey."),
        click.option("--mesh-texture", is_flag=True, help="Draw the run's textured mesh.glb instead of its mesh.ply."),
        click.option(
            "--fov",
            "fov_degrees",
            type=click.FloatRange(1, 170),
            callback=validate_finite,
            metavar="DEGREES",
            help="The vertical field of view. [default: the camera's own]",
        ),
        click.option("--no-edits", is_flag=True, help="Ignore the run's edits, and save none."),
        click.option(
            "--up",
            type=click.Choice([sign + axis for axis in _AXES for sign in ("", "-")]),
            help="The up axis. [default: from the file or its content]",
        ),
        click.option("--overwrite", is_flag=True, help="Replace existing output."),
        device_option,
    ]
    for option in reversed(decorators):
        command = option(command)
    return command


def open_source_and_options(
    path: Path,
    *,
    up: str | None,
    device: str,
    crop: tuple[float, ...] | None,
    fov_degrees: float | None,
    no_edits: bool,
    mesh_colours: bool,
    mesh_texture: bool,
    **option_values: Any,
) -> tuple["SceneSource", RenderOptions]:
    """Starts the device, and reads the scene on a worker thread to overlap the two."""
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np

    from taichi_ddgs.viewer.scene_source import open_source

    direction = None if up is None else np.array(_AXES[up[-1]]) * (-1 if up[0] == "-" else 1)
    with ThreadPoolExecutor(1) as pool:
        source_future = pool.submit(open_source, path, direction, click.echo, use_edits=not no_edits)
        from taichi_ddgs.device import runtime

        runtime.start(device)
        source = source_future.result()
    source.fov_degrees = fov_degrees
    if crop:
        source.edits = source.edits.with_crop(np.sort(np.reshape(crop, (2, 3)), axis=0))
    mesh_surface: MeshSurface = "texture" if mesh_texture else "colours" if mesh_colours else "grey"
    return source, _resolve_render_options(source, RenderOptions(mesh_surface=mesh_surface, **option_values))


def _resolve_render_options(source: "SceneSource", options: RenderOptions) -> RenderOptions:
    """Values that match the scene's own become the defaults (`projection=None`, `sh_degree=3`), as in the panel."""
    scene = source.scene
    return replace(
        options,
        scale_ratio=options.scale_ratio or (None if scene.gaussians.is_flat.any() else DEFAULT_SCALE_RATIO),
        projection=None if options.projection == scene.projection else options.projection,
        sh_degree=options.sh_degree if options.sh_degree < scene.gaussians.sh_degree else 3,
    )
