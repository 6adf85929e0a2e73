"""Measuring the speed of the running device, under its current load."""

import time

from taichi_ddgs.device.buffers import allocate_zeros
from taichi_ddgs.device.language import Array, is_gpu, ti
from taichi_ddgs.device.launch import kernel

_ROW_COUNT, _ROW_LENGTH = 2**16, 64
"""A launch of this size takes a GPU about as long as its latency, as most launches of a training step do."""
_DURATION_SECONDS = 0.05
"""A longer measurement averages more of the system's scheduling, and delays every run."""
_REFERENCE_LAUNCH_RATE = 175.0
"""Per second, on two otherwise idle Zen 3 cores."""


@kernel
def _update_values(values: Array):
    for row in range(_ROW_COUNT):
        for column in range(_ROW_LENGTH):
            index = column * _ROW_COUNT + row if ti.static(is_gpu()) else row * _ROW_LENGTH + column
            values[index] = ti.sqrt(0.5 * values[index] + 1)


def measure_relative_speed() -> float:
    """The device's throughput as a multiple of that of two Zen 3 cores."""
    values = allocate_zeros(ti.f32, _ROW_COUNT * _ROW_LENGTH)
    _update_values(values)  # compiles
    ti.sync()
    start_time, launch_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < _DURATION_SECONDS:
        for _ in range(batch_size := launch_count // 2 + 1):  # growing batches amortise the wait for a GPU
            _update_values(values)
        ti.sync()
        launch_count += batch_size
    return launch_count / (time.perf_counter() - start_time) / _REFERENCE_LAUNCH_RATE
