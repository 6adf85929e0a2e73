"""A run's losses, Gaussian counts and scores over time, as CSV and optionally as TensorBoard events."""

import csv
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from taichi_ddgs.capture import View
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.images import score_views
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.host.parsing import wrap_parse_errors

if TYPE_CHECKING:
    from taichi_ddgs.train.trainer import Trainer

Row = dict[str, float]

_ROW_COUNT = 100
_MIN_ROW_INTERVAL = 10
"""In steps. A row waits for the device, and costs about a tenth of a step."""
_ROWS_PER_TEST = 10
_STEPS_PER_TEST_VIEW = 500
"""Held-out scores use one view for this many steps of the run, which keeps them to about 2% of its time."""
_SAVE_INTERVAL_SECONDS = 10
_FIRST_COLUMNS = ("step", "seconds", "gaussians_2d", "gaussians_3d", "train_psnr")


def read_history(path: Path) -> list[Row]:
    """The rows without their empty cells. There are none if the file is absent."""
    if not path.exists():
        return []
    with wrap_parse_errors(path, csv.Error), path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        if tuple(reader.fieldnames or ())[: len(_FIRST_COLUMNS)] != _FIRST_COLUMNS:
            raise ValueError(f"its columns do not start with {', '.join(_FIRST_COLUMNS)}; move it elsewhere")
        return [{name: float(cell) for name, cell in row.items() if cell} for row in reader]


def import_tensorboard_writer() -> Any:
    try:
        from tensorboard.summary import Writer
    except ImportError as error:
        raise DdgsError("--tensorboard needs its extra: use `uv run --extra tensorboard ddgs-train ...`") from error
    return Writer


class HistoryRecorder:
    """Adds a row after every `interval` steps and after the last. Rows past a resumed trainer's step are dropped."""

    def __init__(
        self, trainer: "Trainer", test_views: Sequence[View], path: Path, tensorboard_directory: Path | None = None
    ) -> None:
        steps = trainer.config.schedule.steps
        self.interval = max(steps // _ROW_COUNT, _MIN_ROW_INTERVAL)
        self._trainer, self._path, self._next_save_time = trainer, path, 0.0
        self._rows = [row for row in read_history(path) if row.get("step", math.inf) <= trainer.step]
        self._test_views = test_views[:: math.ceil(len(test_views) / math.ceil(steps / _STEPS_PER_TEST_VIEW)) or 1]
        self._writer = tensorboard_directory and import_tensorboard_writer()(str(tensorboard_directory.absolute()))

    def record_row(self, seconds: float) -> None:
        """Call it after each of the trainer's time slices, with `loss_interval=interval`."""
        trainer = self._trainer
        if trainer.step % self.interval and not trainer.finished:
            return
        status = trainer.status()
        values = trainer.step, seconds, status.gaussians_2d, status.gaussians_3d, status.psnr
        row: Row = dict(zip(_FIRST_COLUMNS, values, strict=True))
        row |= {f"loss_{name}": value for name, value in trainer.losses.items()}
        if self._test_views and (trainer.finished or trainer.step % (_ROWS_PER_TEST * self.interval) == 0):
            scores = score_views(trainer.render_colour, self._test_views, allow_empty=True)
            row |= {f"test_{name}": value for name, value in scores.items()}
        self._rows.append(row)
        if self._writer:
            for name in row.keys() - {"step"}:
                self._writer.add_scalar(name.replace("_", "/", 1), row[name], trainer.step)
        if time.monotonic() >= self._next_save_time:
            self.save()

    def save(self) -> None:
        columns = list(dict.fromkeys([*_FIRST_COLUMNS, *(name for row in self._rows for name in row)]))
        with replace_file_atomically(self._path) as path, path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows({name: f"{value:.8g}" for name, value in row.items()} for row in self._rows)
        if self._writer:
            self._writer.flush()
        self._next_save_time = time.monotonic() + _SAVE_INTERVAL_SECONDS

    def close(self) -> None:
        if self._writer:
            self._writer.close()
