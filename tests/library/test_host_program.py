from taichi_ddgs.device.language import ti
from tests.library.test_tape import check_two_renders_in_one_tape


def test_gradients_after_ti_init_by_host_program():
    ti.init(ti.cpu)  # its default force_scalarize_matrix=False gives wrong gradients
    host_field = ti.field(ti.f32, ())
    host_field[None] = 7
    check_two_renders_in_one_tape()
    assert host_field[None] == 7
