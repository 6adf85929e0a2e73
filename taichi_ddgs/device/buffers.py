"""The owner of every device array. Ruff forbids `ti.ndarray` elsewhere."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from taichi_ddgs.device.language import get_session, ti, uses_metal, uses_spirv

_released: deque[tuple[Any, Any]] = deque()
"""The session and allocation of each array that is no longer referenced, and has not been freed yet."""


class DeviceArray(ti.ScalarNdarray):
    """An array whose memory is freed once it is unreferenced. Its initial contents are undefined.

    On Vulkan and Metal, Taichi's own arrays leak if a kernel used them since the last `ti.sync`. A finaliser may run on
    any thread, where it cannot wait for the device, so there the next allocation frees this array.
    """

    def __init__(self, dtype: Any, shape: int | Sequence[int]) -> None:
        self._session, self._defers_free = get_session(), uses_spirv()
        free_released_arrays()
        super().__init__(dtype, [shape] if isinstance(shape, int) else list(shape))
        self.signature = f"{dtype}[{len(self.shape)}]"
        """All that a compiled kernel assumes of the array."""

    def __del__(self) -> None:
        if self.arr is None or self._session.prog is None:  # the allocation failed, or ended with its session
            return
        if self._defers_free:
            _released.append((self._session, self.arr))
        else:
            self._session.prog.delete_ndarray(self.arr)


def free_released_arrays() -> None:
    """Waits for the device if any array is to be freed."""
    released = [_released.popleft() for _ in range(len(_released))]
    if allocations := [allocation for session, allocation in released if session is get_session()]:
        ti.sync()
        for allocation in allocations:
            get_session().prog.delete_ndarray(allocation)


def allocate_zeros(dtype: Any, shape: int | Sequence[int]) -> DeviceArray:
    array = DeviceArray(dtype, shape)
    array.fill(0)
    return array


def allocate_counters(shape: int | Sequence[int]) -> DeviceArray:
    """Zeros for `ti.atomic_add` to count in, exactly up to 2²⁴. Convert what is read from them with `int`.

    They are floats on Metal, where the memory barrier that Taichi puts before every integer atomic becomes a
    threadgroup barrier, which may hang in divergent code. Elsewhere floats would be worse: many Vulkan drivers need a
    compare-and-swap loop to add one, and SwiftShader returns a wrong previous value from it.
    """
    return allocate_zeros(ti.f32 if uses_metal() else ti.i32, shape)


def upload_array(values: np.ndarray) -> DeviceArray:
    """A copy on the device: int32 if `values` are integers, and otherwise float32."""
    is_integer = np.issubdtype(values.dtype, np.integer)
    array = DeviceArray(ti.i32 if is_integer else ti.f32, values.shape)
    array.from_numpy(np.ascontiguousarray(values, np.int32 if is_integer else np.float32))
    return array
