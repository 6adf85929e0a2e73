"""What all commands share: error reporting, progress bars and the device option."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from taichi_ddgs.cli.streams import tolerate_stream_errors
from taichi_ddgs.errors import DdgsError, describe_error
from taichi_ddgs.host.atomic import forbid_replacement
from taichi_ddgs.host.interrupts import handle_interrupts, is_interrupted

_INTERRUPTED_STATUS = 130

device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cuda", "vulkan", "metal", "cpu"]),
    default="auto",
    help="The back end to compute on. [default: the fastest hardware device]",
)


class Command(click.Command):
    """Reports expected failures in one line, cleans up after a signal, and continues if its console closes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings["help_option_names"] = ["-h", "--help"]

    def main(self, *args: Any, **kwargs: Any) -> Any:
        with tolerate_stream_errors(), handle_interrupts():
            return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            click.echo(str(interrupt) or "Interrupted.", err=True)
            raise SystemExit(_INTERRUPTED_STATUS) from None
        except Exception as error:
            message = describe_error(error)
            if is_interrupted():  # extension modules may convert KeyboardInterrupt to another exception
                click.echo(f"Interrupted: {message}" if message else "Interrupted.", err=True)
                raise SystemExit(_INTERRUPTED_STATUS) from None
            if message is None:
                raise
            raise click.ClickException("; ".join([message, *getattr(error, "__notes__", ())])) from error


def preload_pycolmap() -> None:
    """Imports pycolmap with SIGTERM blocked. Call it before any thread starts, since each has its own signal mask.

    While the import runs, SIGTERM goes to glog's handler, which prints a stack trace or deadlocks in `malloc`.
    """
    if sys.platform != "win32":
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            from taichi_ddgs.capture.pycolmap_import import import_pycolmap

            import_pycolmap()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def select_defaulted_options(values: dict[str, Any]) -> dict[str, Any]:
    """The entries of `values` for the options that the command line does not give."""
    get_source = click.get_current_context().get_parameter_source
    return {name: value for name, value in values.items() if get_source(name) is not ParameterSource.COMMANDLINE}


def check_output_path(path: Path, overwrite: bool) -> None:
    """Without `overwrite`, refuses an existing `path`, and protects one that appears before the command writes it."""
    if not path.parent.is_dir():
        raise DdgsError(f"cannot write {path}: there is no directory {path.parent}")
    if not overwrite:
        if os.path.lexists(path):
            raise DdgsError(f"{path} exists: choose another name, or add --overwrite")
        click.get_current_context().with_resource(forbid_replacement(path))


class ProgressBars:
    """A `Progress` that draws one bar per stage. In a log it writes a line every half minute."""

    def __init__(self) -> None:
        self._stage = ""
        self._bar: Any = None

    def __call__(self, stage: str, completed_count: int, total_count: int, status: str = "") -> None:
        from tqdm import tqdm

        if stage != self._stage:
            self.close()
            self._stage = stage
            self._bar = tqdm(
                desc=stage,
                total=total_count,
                initial=completed_count,
                mininterval=0.1 if sys.stderr.isatty() else 30,
                maxinterval=60,
                dynamic_ncols=True,
                bar_format="{desc} {percentage:3.0f}%|{bar}| {n}/{total}{postfix} [{elapsed}, {remaining} left]",
            )
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(completed_count - self._bar.n)
        if completed_count >= total_count:
            self._bar.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> "ProgressBars":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
