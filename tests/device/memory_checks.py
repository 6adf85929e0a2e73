"""Makes every back end as unforgiving about memory as the least forgiving one. The `device` and `cpu` fixtures apply
it.
"""

import numpy as np

from taichi_ddgs.device.buffers import DeviceArray
from taichi_ddgs.device.language import OutputArray, ti
from taichi_ddgs.device.launch import Kernel

POISON_BITS = 0x7FC0DEAD
"""A NaN as a float, and far out of range as an index."""


def install_memory_checks(monkeypatch):
    allocate, launch = DeviceArray.__init__, Kernel.__call__

    def allocate_poisoned(array, dtype, shape):
        allocate(array, dtype, shape)
        array.fill(float("nan") if dtype == ti.f32 else POISON_BITS)

    def launch_checked(kernel, *arguments):
        host_arrays = [pair for pair in zip(arguments, kernel.annotations, strict=True) if type(pair[0]) is np.ndarray]
        outputs = [array.view(np.int32) for array, annotation in host_arrays if annotation is OutputArray]
        inputs = [(array, array.tobytes()) for array, annotation in host_arrays if annotation is not OutputArray]
        for output in outputs:
            output[...] = POISON_BITS
        result = launch(kernel, *arguments)
        assert not any((output == POISON_BITS).any() for output in outputs), f"{kernel.name} left output unwritten"
        assert all(array.tobytes() == before for array, before in inputs), f"{kernel.name} wrote to a host input"
        return result

    monkeypatch.setattr(DeviceArray, "__init__", allocate_poisoned)
    monkeypatch.setattr(Kernel, "__call__", launch_checked)
