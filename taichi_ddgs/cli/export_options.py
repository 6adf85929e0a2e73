"""The options that `ddgs-mesh` and `ddgs-convert` share: the object alone, the true size and the run's edits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from taichi_ddgs.errors import DdgsError

if TYPE_CHECKING:
    from taichi_ddgs.pipeline.edits import Edits, Scale
    from taichi_ddgs.pipeline.meshing import MeshStages
    from taichi_ddgs.pipeline.run import Run

_METRES_PER_UNIT = {"mm": 0.001, "cm": 0.01, "m": 1.0}


def add_export_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the fields of `ExportOptions`."""
    decorators = [
        click.option(
            "--object",
            "object_only",
            is_flag=True,
            help="Keep only what the cameras circle, without its table, levelled and standing on the origin.",
        ),
        click.option(
            "--distance",
            type=(str, str, float),
            metavar="A B METRES",
            help="Set the run's true size from a known distance. A and B are points X,Y,Z or photographs' names.",
        ),
        click.option(
            "--height", type=float, metavar="METRES", help="Set the run's true size from the object's height."
        ),
        click.option(
            "--unit",
            type=click.Choice(list(_METRES_PER_UNIT)),
            help="Set the run's true size from the unit of its poses.",
        ),
        click.option(
            "--no-edits", "ignore_edits", is_flag=True, help="Ignore the run's level, scale, crop and deletions."
        ),
    ]
    for option in reversed(decorators):
        command = option(command)
    return command


@dataclass(frozen=True)
class ExportOptions:
    object_only: bool
    distance: tuple[str, str, float] | None
    height: float | None
    unit: str | None
    ignore_edits: bool

    def __post_init__(self) -> None:
        if sum(value is not None for value in (self.distance, self.height, self.unit, self.ignore_edits or None)) > 1:
            raise click.UsageError("choose one of --distance, --height, --unit and --no-edits")
        if self.height is not None and not 0 < self.height < float("inf"):
            raise click.UsageError(f"--height must be a positive number of metres, not {self.height}")

    @property
    def needs_object(self) -> bool:
        return self.object_only or self.height is not None

    def prepare_edits(self, run: "Run | None") -> "Edits":
        """The edits to export with. A scale from `distance` or `unit` is first saved in the run."""
        from taichi_ddgs.pipeline.edits import Edits, Scale, load_edits
        from taichi_ddgs.pipeline.known_distance import compute_scale

        if run is None and (self.needs_object or self.distance or self.unit):
            raise DdgsError("--object, --distance, --height and --unit need a run directory as the input")
        if run is None or self.ignore_edits:
            return Edits()
        if self.distance:
            _store_scale(run, compute_scale(run, load_edits(run), self.distance[:2], self.distance[2]))
        elif self.unit:
            _store_scale(run, Scale(_METRES_PER_UNIT[self.unit]))
        return load_edits(run)

    def apply_height(self, run: "Run", stages: "MeshStages") -> None:
        from taichi_ddgs.pipeline.edits import Scale

        if self.height is not None:
            scale = Scale(self.height / stages.measure_object_height())
            _store_scale(run, scale)
            stages.set_scale(scale)


def _store_scale(run: "Run", scale: "Scale") -> None:
    from taichi_ddgs.host.locking import lock_directory
    from taichi_ddgs.pipeline.edits import load_edits, save_edits

    with lock_directory(run.final_directory):
        edits = load_edits(run)
        save_edits(run, edits.with_scale(scale))
    previous = f" (it was {edits.scale.metres_per_unit:.6g} m)" if edits.scale and edits.scale != scale else ""
    click.echo(f"The capture's unit is {scale.metres_per_unit:.6g} m{previous}. Saved in {run.edits_path}.")
