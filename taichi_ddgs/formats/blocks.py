"""Multithreaded row-wise NumPy processing, in cache-sized blocks."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from taichi_ddgs.host.threads import count_threads

MAX_THREADS = 8
"""Beyond this, memory bandwidth and the GIL limit throughput."""


def process_in_blocks(function: Callable[[slice], None], row_count: int, block_size: int) -> None:
    """Calls `function` on slices of `block_size` rows that cover `row_count`, with floating-point warnings off."""
    blocks = [slice(start, min(start + block_size, row_count)) for start in range(0, row_count, block_size)]
    worker_count = max(1, min(count_threads(), MAX_THREADS, len(blocks)))

    def run_worker(worker_index: int) -> None:
        start, stop = (index * len(blocks) // worker_count for index in (worker_index, worker_index + 1))
        with np.errstate(all="ignore"):
            for rows in blocks[start:stop]:
                function(rows)

    if worker_count == 1:
        run_worker(0)
    else:
        with ThreadPoolExecutor(worker_count) as pool:
            list(pool.map(run_worker, range(worker_count)))
