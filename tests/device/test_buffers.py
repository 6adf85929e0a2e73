"""Memory stays flat. It is measured in the process, which holds the device's memory on a CPU and on emulated GPUs."""

import gc

import numpy as np
import psutil
import pytest

from taichi_ddgs import Renderer, Scene
from taichi_ddgs.device import runtime
from taichi_ddgs.device.buffers import DeviceArray, allocate_zeros, upload_array
from taichi_ddgs.device.language import Array, OutputArray, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.mesh import DepthMap, sampling
from taichi_ddgs.mesh.tsdf import TsdfVolume
from tests.scenes import make_asymmetric_camera, make_image_cache, make_random_gaussians, make_wall_capture

MEGABYTE = 2**20


@kernel
def write_first_element(array: OutputArray):
    array[0] = 1


@kernel
def write_to_input(array: Array):
    array[0] = array[0] + 1


def measure_growth(device, action, repeat_count):
    """The least growth in bytes over several rounds: an allocator's pools grow in some, and a leak in all."""
    if device.is_gpu and not device.emulated:
        pytest.skip("a real GPU's memory is not part of the process")
    sizes = []
    for _ in range(4):
        for _ in range(repeat_count):
            action()
        gc.collect()
        ti.sync()
        sizes.append(psutil.Process().memory_info().rss)
    return np.diff(sizes).min()


def test_an_array_dropped_right_after_a_launch_is_freed(device):
    assert measure_growth(device, lambda: write_first_element(allocate_zeros(ti.f32, 4 * MEGABYTE)), 10) < 16 * MEGABYTE


def test_memory_is_flat_over_frames(device):
    renderer, camera = (
        Renderer(Scene(make_random_gaussians(0)), differentiable=True),
        make_asymmetric_camera(width=320, height=240),
    )
    # One leaked channel per frame would exceed the limit. Lavapipe itself leaks 5 KB per dispatch, so frames are few.
    assert measure_growth(device, lambda: renderer.backward(renderer.render(camera)), 8) < 2 * MEGABYTE


def test_memory_is_flat_over_image_cache_swaps(device):
    views = make_wall_capture(width=400, height=300, views=3).views
    assert measure_growth(device, lambda: make_image_cache(views), 8) < 8 * MEGABYTE


def test_memory_is_flat_over_fused_maps(device):
    view = make_wall_capture(width=400, height=300, views=1).views[0]
    ones = np.ones((300, 400), np.float32)
    depth_map, volume = DepthMap(view.camera, ones, ones, view.load()), TsdfVolume(np.zeros(1, np.int64), 1)
    assert (
        measure_growth(device, lambda: volume.integrate(*sampling.upload_depth_map(depth_map, np.zeros(3), 1)), 10)
        < 8 * MEGABYTE
    )


def test_arrays_of_an_earlier_session_do_not_free_new_ones(cpu):
    stale_arrays = [DeviceArray(ti.f32, 8) for _ in range(50)]
    ti.reset()
    runtime.start("cpu")
    arrays = [upload_array(np.full(8, index)) for index in range(50)]
    stale_arrays.clear()
    assert [array.to_numpy().tolist() for array in arrays] == [[index] * 8 for index in range(50)]


def test_the_memory_checks_of_the_fixtures_are_active(cpu):
    assert np.isnan(DeviceArray(ti.f32, 5).to_numpy()).all()
    with pytest.raises(AssertionError, match="unwritten"):
        write_first_element(np.zeros(2, np.float32))
    with pytest.raises(AssertionError, match="host input"):
        write_to_input(np.zeros(2, np.float32))
