"""A batch's results as one table, for the console and as CSV."""

import csv
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.pipeline.batch import TaskResult

_MAX_HEADER_BYTES = 1 << 16
_COLUMNS = {
    "dtu_chamfer": ("Chamfer (mm)", ".3f"),
    "test_psnr": ("Test PSNR", ".2f"),
    "test_ssim": ("SSIM", ".4f"),
    "test_lpips": ("LPIPS", ".4f"),
    "train_psnr": ("Train PSNR", ".2f"),
    "gaussians_2d": ("2D", ",.0f"),
    "gaussians_3d": ("3D", ",.0f"),
    "mesh_faces": ("Faces", ",.0f"),
    "net_training_seconds": ("Training (s)", ",.0f"),
    "net_seconds": ("Total (s)", ",.0f"),
}
"""The title and format specification of each metric that the console shows."""


def format_table(results: Sequence[TaskResult]) -> str:
    """A row for each run and one of means for each preset, then the cause of each failure."""
    rows = _compute_rows(results)
    columns = {name: column for name, column in _COLUMNS.items() if any(name in row.metrics for row in rows)}
    cells = [["Capture", "Preset", *(title for title, _ in columns.values()), ""]]
    for row in rows:
        values = [
            format(row.metrics[name], spec) if name in row.metrics else "-" for name, (_, spec) in columns.items()
        ]
        cells.append([row.name, row.preset, *values, "failed" if row.error else ""])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join([*map(str.ljust, row[:2], widths), *map(str.rjust, row[2:], widths[2:])]) for row in cells]
    has_several_presets = len({row.preset for row in results}) > 1
    for row in (row for row in results if row.error):
        lines.append(f"{row.name}{f' ({row.preset})' if has_several_presets else ''}: {row.error.splitlines()[0]}")
    return "\n".join(map(str.rstrip, lines))


def write_csv(results: Sequence[TaskResult], path: Path) -> None:
    """Writes the rows of `format_table`, with every numeric metric."""
    rows = _compute_rows(results)
    metric_names = list(dict.fromkeys(name for row in rows for name in row.metrics))
    with (
        replace_file_atomically(path) as partial_path,
        partial_path.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["run", "capture", "preset", *metric_names, "error"])
        for row in rows:
            *labels, error = map(_escape_formula, (row.name, str(row.capture or ""), row.preset, row.error))
            writer.writerow([*labels, *(row.metrics.get(name, "") for name in metric_names), error])


def is_results_file(path: Path) -> bool:
    """Whether `path` has the header that `write_csv` gives it. Any other file there belongs to the user."""
    try:
        with path.open("rb") as file:
            header = file.readline(_MAX_HEADER_BYTES).rstrip()
    except OSError:
        return False
    return header.startswith(b"run,capture,") and header.endswith(b",error")


def _compute_rows(results: Sequence[TaskResult]) -> list[TaskResult]:
    """The results, and for each preset the mean of each metric that all its successful runs have."""
    rows = [replace(result, metrics=_compute_table_metrics(result.metrics)) for result in results]
    mean_rows = []
    for preset in dict.fromkeys(row.preset for row in rows if not row.error):
        samples = [row.metrics for row in rows if row.preset == preset and not row.error]
        names = [name for name in samples[0] if all(name in metrics for metrics in samples)]
        means = {name: fmean(metrics[name] for metrics in samples) for name in names}
        mean_rows.append(TaskResult(f"Mean of {len(samples)}", None, means, preset=preset))
    return rows + mean_rows


def _compute_table_metrics(metrics: dict[str, Any]) -> dict[str, float]:
    """The numeric metrics, and each time less its compilation. A run of an earlier version did not measure that."""
    numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
    for prefix in ("training_", ""):
        if f"{prefix}compile_seconds" in numbers and "training_compile_seconds" in numbers:
            numbers[f"net_{prefix}seconds"] = numbers[f"{prefix}seconds"] - numbers[f"{prefix}compile_seconds"]
    return numbers


def _escape_formula(cell: str) -> str:
    """A spreadsheet evaluates a cell that starts with one of these characters as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
