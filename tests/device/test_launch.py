import numpy as np
import pytest

from taichi_ddgs.device.buffers import allocate_zeros
from taichi_ddgs.device.language import OutputArray, Static, ti
from taichi_ddgs.device.launch import kernel


@kernel
def store_arguments(
    sign: Static, output: OutputArray, integer: int, real: float, pair: ti.math.ivec2, matrix: ti.math.mat2
):
    output[0], output[1], output[2], output[3] = sign * integer, real, pair.x, pair.y
    output[4], output[5] = matrix[0, 1], matrix[1, 0]


@pytest.mark.parametrize("sign", [1, -1])
def test_launches_with_device_and_host_arrays_agree(device, sign):
    for integer in (3, np.int64(-7)):
        arguments = integer, np.float32(0.5), (4, np.int32(-5)), ti.Matrix([[1.0, 2.0], [3.0, 4.0]])
        device_output, host_output = allocate_zeros(ti.f32, 6), np.zeros(6, np.float32)
        store_arguments(sign, device_output, *arguments)
        store_arguments(sign, host_output, *arguments)
        assert device_output.to_numpy().tolist() == host_output.tolist() == [sign * integer, 0.5, 4, -5, 2, 3]


def test_a_vector_of_the_wrong_length_is_refused(cpu):
    with pytest.raises(ValueError, match="longer"):
        store_arguments(1, allocate_zeros(ti.f32, 6), 0, 0.0, (1, 2, 3), ti.Matrix([[1.0, 2.0], [3.0, 4.0]]))


def test_class_kernels_and_functions_of_a_host_program_still_work(cpu):
    """`launch` replaces the test by which Taichi's decorators recognise a method."""

    @ti.data_oriented
    class Doubler:
        @ti.func
        def double_value(self, value):
            return 2 * value

        @ti.kernel
        def compute_double(self, value: int) -> int:
            return self.double_value(value)

    assert Doubler().compute_double(21) == 42
