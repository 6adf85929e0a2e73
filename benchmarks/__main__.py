"""Prints every speed table."""

import subprocess
import sys
from pathlib import Path

import click

from taichi_ddgs.cli.console import Command, device_option

_EXISTING_PATH = click.Path(exists=True, path_type=Path)


@click.command(cls=Command)
@click.option("--scene", type=_EXISTING_PATH, help="A run directory or an .npz of arrays, for the rasteriser.")
@click.option("--capture", type=_EXISTING_PATH, help="The capture on which the commands are timed.")
@device_option
def main(scene: Path | None, capture: Path | None, device: str) -> None:
    """Time the rasteriser, the commands and every other stage. Inputs that are not given are generated."""
    parts = [("rasteriser", scene), *([("rasteriser", "--case=800", "1", "--no-viewer")] if scene else [])]
    for name, *arguments in [*parts, ("commands", capture), ("stages",)]:
        present_arguments = [str(argument) for argument in arguments if argument]
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *present_arguments, "--device", device], check=True)


main()
