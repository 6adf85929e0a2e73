"""The callback through which readers and writers report ignored or lost content."""

from collections.abc import Callable, Iterable

Report = Callable[[str], None]
"""Called with one line of text."""

_MAX_REPORTED_NAMES = 100
"""Bounds the length of a line for files with per-Gaussian feature vectors."""


def discard_report(line: str) -> None:
    """The default `Report`, which discards `line`."""


def report_ignored(report: Report, category: str, names: Iterable[str]) -> None:
    """Reports the `names` of a file's contents that have no effect on the loaded scene, if there are any."""
    # repr escapes control characters, which would otherwise reach the terminal.
    if quoted_names := [f"{name!r:.80}" for name in dict.fromkeys(names)]:
        omitted_count = len(quoted_names) - _MAX_REPORTED_NAMES
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        report(f"Ignored {category}: {', '.join(quoted_names[:_MAX_REPORTED_NAMES])}{suffix}.")
