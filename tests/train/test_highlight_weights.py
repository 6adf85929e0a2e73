"""Which pixels are taken for highlights."""

import numpy as np
import pytest
from scipy.ndimage import maximum_filter

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Photo
from taichi_ddgs.device.buffers import upload_array
from taichi_ddgs.images.highlights import MIN_WHITENESS
from taichi_ddgs.train.losses.highlight_weights import HALF_WEIGHT_CONTRAST, downweight_highlights
from tests.scenes import make_image_cache, make_view


def compute_weights(photo, render):
    height, width = photo.shape[:2]
    image_cache = make_image_cache([make_view(Camera(width, height, 100, 100, width / 2, height / 2), Photo(photo))])
    image, gradient = upload_array(np.moveaxis(render, -1, 0)), upload_array(np.ones((5, height, width)))
    gains, work = upload_array(np.array([[1.0, 1, 1, 0]])), upload_array(np.full(3 * width * height, 7.0))
    downweight_highlights(image, image_cache.colours, image_cache.get_region(0, 0), gains, 0, work, gradient)
    return gradient.to_numpy()


@pytest.mark.parametrize("cell_size", [1, 3])
def test_weights_match_array_filters(device, cell_size):
    rng = np.random.default_rng(cell_size)
    photo = rng.integers(0, 200, (30, 200, 3)) + 255 * (rng.random((30, 200, 1)) < 0.01)
    photo = (photo.clip(max=255) - rng.integers(0, 40, (30, 200, 1))).clip(0).repeat(cell_size, 0).repeat(cell_size, 1)
    render = (photo / 255 - rng.uniform(-0.05, 0.18, photo.shape)).clip(0, 1)

    whiteness, residual = (
        plane.reshape(30, cell_size, 200, cell_size).mean(axis=(1, 3))
        for plane in (photo.min(axis=-1) / 255, (photo / 255 - render).mean(axis=-1))
    )
    radii = np.hypot(*np.mgrid[-4:5, -4:5]).round()
    spots = np.minimum(residual, whiteness - maximum_filter(whiteness, footprint=radii == 4, mode="nearest"))
    strength = maximum_filter(spots.clip(0) * (whiteness > MIN_WHITENESS), footprint=radii < 4, mode="constant")
    expected = (1 / (1 + (strength / HALF_WEIGHT_CONTRAST) ** 4)).repeat(cell_size, 0).repeat(cell_size, 1)
    assert 0.05 < (expected < 0.5).mean() < 0.5
    np.testing.assert_allclose(compute_weights(photo.astype(np.uint8), render), [expected] * 5, atol=2e-3)


def test_only_a_white_spot_that_the_render_lacks_is_a_highlight(cpu):
    y, x = np.mgrid[:60, :200]
    photo, render = np.full((60, 200, 3), 90, np.uint8), np.full((60, 200, 3), 90 / 255)
    highlight, is_rendered = np.hypot(x - 20, y - 30) < 2, np.hypot(x - 50, y - 30) < 2
    photo[highlight | is_rendered | (np.abs(x - 70 - 0.4 * y) < 1) | (np.abs(y - 30) < 0.2 * (x - 150))] = 255
    photo[np.hypot(x - 120, y - 30) < 2] = 255, 255, 0
    render[is_rendered] = 1
    weights = compute_weights(photo, render)[0]
    assert weights[np.hypot(x - 20, y - 30) < 3].max() < 0.01
    assert (weights[:, 30:] == 1).all()
