"""Progress reports from long jobs."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, its count of completed units, and its total count."""


def ignore_progress(stage: str, completed_count: int, total_count: int) -> None:
    """The `Progress` that reports nothing."""
