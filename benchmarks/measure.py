"""Timing, and printing Markdown tables."""

import time
from collections.abc import Callable, Iterable, Sequence
from statistics import median


def measure_milliseconds(
    function: Callable[[], object], synchronise: Callable[[], object], seconds: float = 0.3
) -> float:
    """The time of one call of `function`: after a warm-up, the median of three rounds of about `seconds` each."""

    def time_calls(call_count: int) -> float:
        synchronise()
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        synchronise()
        return (time.perf_counter() - start_time) / call_count

    time_calls(1)
    call_count = min(max(round(seconds / time_calls(1)), 1), 200)
    return 1e3 * median(time_calls(call_count) for _ in range(3))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as soon as `rows` yields it."""

    def print_row(cells: Sequence[object]) -> None:
        texts = [f"{cell:.{4 if cell >= 1000 else 3}g}" if isinstance(cell, float) else str(cell) for cell in cells]
        print("| " + " | ".join(texts) + " |", flush=True)

    print_row(header)
    print_row(["---"] * len(header))
    for row in rows:
        print_row(row)
    print()
