import numpy as np
import pytest
from scipy.ndimage import convolve, maximum_filter

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Photo
from taichi_ddgs.device.buffers import DeviceArray, upload_array
from taichi_ddgs.device.language import ti
from taichi_ddgs.train.component import WORK_PLANE_COUNT
from taichi_ddgs.train.losses.transient_weights import (
    CELLS_PER_SIDE,
    MIN_OUTLIER_COUNT,
    MIN_THRESHOLD,
    MIN_WEIGHT,
    downweight_transients,
    find_static_cells,
)
from tests.scenes import make_image_cache, make_view
from tests.stereo.scenes import make_floor_maps

RELATIVE_THRESHOLD = 3.0


def compute_weights(rgb, render, gains=(1, 1, 1), is_static=((0,),)):
    height, width = rgb.shape[:2]
    images = make_image_cache([make_view(Camera(width, height, 100, 100, width / 2, height / 2), Photo(rgb))])
    image, gradient = upload_array(np.moveaxis(render, -1, 0)), upload_array(np.ones((5, height, width)))
    comparison = image, images.colours, images.get_region(0, 0), upload_array(np.array([[*gains, 0.0]])), 0
    work = DeviceArray(ti.f32, WORK_PLANE_COUNT * width * height)
    downweight_transients(
        *comparison, RELATIVE_THRESHOLD, upload_array(np.array([is_static], np.int32)), work, gradient
    )
    return gradient.to_numpy()


@pytest.mark.parametrize(("cell_size", "noise"), [(2, 0.001), (4, 0.1)])
def test_weights_match_array_filters(device, cell_size, noise):
    """The low noise leaves the threshold at its minimum. The image ends inside the last row of cells."""
    rng, gains = np.random.default_rng(0), np.array([1.1, 1, 0.9])
    rgb = rng.integers(0, 250, (30 * cell_size - 1, CELLS_PER_SIDE * cell_size, 3), np.uint8)
    error = rng.normal(0, noise, rgb.shape)
    for y, x, size, magnitude in rng.uniform((0, 0, 3, -0.2), (30, CELLS_PER_SIDE, 10, 0.2), (16, 4)):
        rows, columns = (slice(int(cell_size * start), int(cell_size * (start + size))) for start in (y, x))
        error[rows, columns] += magnitude * rng.uniform(0.2, 1, 3)

    cell_means = np.r_[error, error[-1:]].reshape(30, cell_size, -1, cell_size, 3).mean(axis=(1, 3))
    cell_errors = np.abs(cell_means).mean(axis=-1)
    threshold = max(RELATIVE_THRESHOLD * np.sqrt(cell_errors).mean() ** 2, MIN_THRESHOLD)
    assert (threshold == MIN_THRESHOLD) == (noise < 0.01)
    is_core = convolve(1 * (cell_errors > threshold), np.ones((5, 5), int), mode="nearest") >= MIN_OUTLIER_COUNT
    is_transient = maximum_filter(is_core, 5).repeat(cell_size, 0).repeat(cell_size, 1)[:-1]
    assert 0.03 < is_transient.mean() < 0.5 and is_transient[: 15 * cell_size, len(rgb[0]) // 2 :].any()
    is_transient[: 15 * cell_size, len(rgb[0]) // 2 :] = False
    actual = compute_weights(rgb, (rgb / 255 + error) / gains, gains, is_static=[[0, 1], [0, 0]])
    np.testing.assert_allclose(actual, [np.where(is_transient, MIN_WEIGHT, 1)] * 5, rtol=1e-6)


def test_passer_by_is_downweighted_but_missing_detail_and_a_thin_line_are_not(cpu):
    rgb, render = np.full((96, 256, 3), 128, np.uint8), np.full((96, 256, 3), 0.5)
    rgb[20:80, 20:50] = 200, 40, 40
    rgb[:, 100:160] = np.where(np.indices((96, 60)).sum(axis=0)[..., None] % 2, 200, 56)
    rgb[:, 200:203] = 0
    weights = compute_weights(rgb, render)[0]
    assert weights[20:80, 20:50].max() == pytest.approx(MIN_WEIGHT) and (weights[:, 70:] == 1).all()


def test_only_unmatched_cells_in_front_of_measured_surface_can_be_transient():
    maps = make_floor_maps(lambda points: points[..., 0] < 0)  # nothing is measured in the right half
    maps[0].is_measured[60:100, 20:60] = False
    is_static = find_static_cells(maps)[0]
    scale = len(is_static) / 160
    assert not is_static[int(66 * scale) : int(94 * scale), int(26 * scale) : int(54 * scale)].any()
    assert is_static[:, int(90 * scale) :].all() and is_static[: int(54 * scale), : int(70 * scale)].all()


def test_uniform_error_is_not_a_transient(cpu):
    assert (compute_weights(np.full((40, 60, 3), 200, np.uint8), np.zeros((40, 60, 3))) == 1).all()
