import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Photo
from taichi_ddgs.device.buffers import upload_array
from taichi_ddgs.gaussians import Gaussians
from taichi_ddgs.train.strategy.densification_scores import (
    ERROR_SCORE_SCALE,
    SCORES,
    accumulate_error_scores,
    accumulate_gradient_scores,
)
from tests.scenes import make_image_cache, make_view
from tests.train.fixtures import make_model, render_model

CAMERA = Camera(64, 48, 100, 100, 32, 24)


def make_discs(means, radii, opacity):
    count = len(means)
    scales, rotations = np.outer(radii, (1, 1, 0)), np.tile([1.0, 0, 0, 0], (count, 1))
    return Gaussians.from_values(np.array(means), scales, rotations, np.full(count, opacity), np.zeros((count, 3)))


def compute_error_scores(gaussians, grey_level, step_count):
    model = make_model(gaussians)
    images = make_image_cache([make_view(CAMERA, Photo(np.full((48, 64, 3), grey_level, np.uint8)))])
    render_model(model, CAMERA, "geometry")
    gains = upload_array(np.array([[1.0, 1, 1, 0]]))
    comparison = model.rasteriser.image, images.colours, images.get_region(0, 0), gains, 0
    for seed in range(step_count):
        accumulate_error_scores(model.buffers, model.attributes[SCORES], *comparison, seed)
    return model.get_state()[SCORES]


def test_gradient_score_is_the_slope_by_screen_position(device):
    model = make_model(make_discs([(0.02, 0, 1), (5, 0, 1)], (0.03, 0.03), 0.8))
    weights = np.zeros((4, 48, 64), np.float32)
    weights[3] = np.random.default_rng(0).normal(size=(48, 64)) + np.arange(64)

    def compute_loss(dx, dy):
        return (render_model(model, Camera(64, 48, 100, 100, 32 + dx, 24 + dy)).channels * weights).sum(dtype=float)

    slope_x = (compute_loss(0.2, 0) - compute_loss(-0.2, 0)) / 0.4 * 32
    slope_y = (compute_loss(0, 0.2) - compute_loss(0, -0.2)) / 0.4 * 24
    render_model(model, CAMERA)
    model.rasteriser.grad_image.from_numpy(weights)
    model.rasteriser.blend_splats_backward()
    accumulate_gradient_scores(model.buffers, model.attributes[SCORES], model.rasteriser.binning_status)
    model.rasteriser.project_gaussians_backward()
    np.testing.assert_allclose(model.get_state()[SCORES], [(np.hypot(slope_x, slope_y), 1), (0, 0)], rtol=0.03)


def test_error_score_grows_with_width_and_skips_hidden_splats(device):
    means, radii = [(0, 0, 1.01), (0.1, 0, 1), (-0.1, 0, 1), (0, 0, 1.5)], np.array([3, 0.01, 0.04, 0.03])
    sums, counts = compute_error_scores(make_discs(means, radii, 0.9), 51, 20)[1:].T
    assert not counts.any() and sums[2] == 0  # error scores are summed over views, not averaged
    widths = np.sqrt((100 * radii[1:3]) ** 2 + 0.3)
    np.testing.assert_allclose(sums[:2] / 20, ERROR_SCORE_SCALE * 0.6 * 0.9 * widths**1.5, rtol=1e-3)


def test_tilted_splat_scores_without_colour_error(device):
    gaussians = make_discs([(0, 0, 1), (0.1, 0, 1.02), (-0.1, 0, 1.02)], (30, 0.01, 0.01), 0.99)
    gaussians.rotations_wxyz[2] = np.cos(0.1), np.sin(0.1), 0, 0
    expected = ERROR_SCORE_SCALE * 0.99 * 1.25**0.75 * np.array([0, 0.2])
    np.testing.assert_allclose(compute_error_scores(gaussians, 0, 1)[1:, 0], expected, rtol=0.03, atol=1e-4)
