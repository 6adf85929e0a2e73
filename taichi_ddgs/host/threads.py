"""Parallel loops, for libraries that release the global interpreter lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_MAX_THREADS = 16
"""Each thread may hold a photograph at full size, so more would cost memory for little speed."""
DEPTH_MAP_THREAD_COUNT = 4
"""The limit for work on whole depth maps, which take many times a photograph's memory."""


def count_threads() -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, _MAX_THREADS)


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_thread_count: int = _MAX_THREADS
) -> Iterator[Result]:
    """`map` on every core, up to `max_thread_count`, with at most two pending results for each thread."""
    worker_count = min(count_threads(), max_thread_count)
    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
