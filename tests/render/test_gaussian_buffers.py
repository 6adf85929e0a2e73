from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from taichi_ddgs.device.language import ti, uses_spirv
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import MAX_GAUSSIANS
from taichi_ddgs.render import gaussian_buffers
from taichi_ddgs.render.gaussian_buffers import MIN_CAPACITY, acquire_buffers, free_buffers, read_rows, write_rows
from tests.render.test_forward import make_renderer
from tests.scenes import make_asymmetric_camera, make_random_gaussians


class Owner:
    pass


def test_buffers_are_reused_only_after_their_owner_is_collected(cpu):
    first_owner, second_owner = Owner(), Owner()
    buffers = acquire_buffers(first_owner, 10, 0, False)
    assert acquire_buffers(second_owner, 10, 0, False) is not buffers
    del first_owner
    assert acquire_buffers(second_owner, MIN_CAPACITY, 0, False) is buffers


def test_count_over_max_gaussians_is_rejected(cpu):
    with pytest.raises(DdgsError, match="limit"):
        acquire_buffers(Owner(), MAX_GAUSSIANS + 1, 0, False)


def test_auxiliary_buffers_of_equal_width_are_distinct_by_name(cpu):
    owner = Owner()
    buffers = acquire_buffers(owner, 10, 0, False)
    for name, value in (("first", 1), ("second", 2)):
        write_rows(buffers.get_auxiliary_buffer(name, 2), np.full((10, 2), value))
    assert (read_rows(buffers.get_auxiliary_buffer("first", 2), 10) == 1).all()


def test_copies_in_several_chunks(cpu, monkeypatch):
    gaussians, camera = make_random_gaussians(0), make_asymmetric_camera()
    renderer = make_renderer(gaussians)
    expected_gradients = renderer.backward(renderer.render(camera)).gaussians
    buffers, reversed_gaussians = renderer.rasteriser.buffers, gaussians[::-1]
    monkeypatch.setattr(gaussian_buffers, "_ROWS_PER_COPY", 25)
    np.testing.assert_array_equal(buffers.download_gradients(len(gaussians)).sh, expected_gradients.sh)
    buffers.upload(reversed_gaussians)
    np.testing.assert_array_equal(buffers.download(len(gaussians)).sh, reversed_gaussians.sh)


def test_freeing_releases_the_memory_of_every_table(cpu):
    owner, capacity, auxiliary_width = Owner(), 2**19, 32
    buffers = acquire_buffers(owner, capacity, 0, True)
    buffers.get_auxiliary_buffer("state", auxiliary_width)
    column_count = buffers.parameter_count + buffers.gradients.n + auxiliary_width + 2 * buffers.splats.shape[1]
    ti.sync()
    initial_size = psutil.Process().memory_info().rss
    free_buffers(buffers)
    assert initial_size - psutil.Process().memory_info().rss > 4 * capacity * column_count
    with pytest.raises(AttributeError):
        buffers.download(1)


def test_kernels_and_tapes_work_after_freeing(device):
    gaussians, camera = make_random_gaussians(0, sh_degree=0), make_asymmetric_camera()
    renderer, owner = make_renderer(gaussians), Owner()
    expected_frame = renderer.render(camera)
    expected_gradients = renderer.backward(expected_frame).gaussians
    buffers = acquire_buffers(owner, MIN_CAPACITY + 1, 0, True)
    buffers.upload(gaussians[:5])
    free_buffers(buffers)
    del owner

    ti.ad.clear_all_gradients()  # the first thing that a tape does
    owner = Owner()
    new_buffers = acquire_buffers(owner, MIN_CAPACITY + 1, 0, True)
    assert (new_buffers is buffers) == uses_spirv()
    new_buffers.upload(gaussians)
    np.testing.assert_array_equal(new_buffers.download(len(gaussians)).means, gaussians.means)
    frame = renderer.render(camera)
    np.testing.assert_array_equal(frame.channels, expected_frame.channels)
    np.testing.assert_allclose(renderer.backward(frame).gaussians.means, expected_gradients.means, rtol=1e-3, atol=1e-2)
    free_buffers(new_buffers)


def test_freeing_after_another_thread_compiled_a_kernel(cpu):
    owner, gaussians = Owner(), make_random_gaussians(0, sh_degree=0)
    buffers = acquire_buffers(owner, 4 * MIN_CAPACITY, 0, True)
    ti.sync()  # only the main thread may finalise pending fields
    with ThreadPoolExecutor(1) as pool:
        pool.submit(buffers.upload, gaussians).result()
    free_buffers(buffers)
    ti.ad.clear_all_gradients()
    new_buffers = acquire_buffers(owner, 4 * MIN_CAPACITY, 0, True)
    new_buffers.upload(gaussians)
    np.testing.assert_array_equal(new_buffers.download(len(gaussians)).means, gaussians.means)
