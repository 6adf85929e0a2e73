"""Each loss's gradient against central differences of its float64 reference."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from taichi_ddgs.capture import Photo
from taichi_ddgs.device.buffers import DeviceArray, allocate_counters, upload_array
from taichi_ddgs.device.language import ti
from taichi_ddgs.render import tiles
from taichi_ddgs.stereo.refine import MATCH_STRIDE, match_depths
from taichi_ddgs.train.component import WORK_PLANE_COUNT
from taichi_ddgs.train.losses.alpha import ALPHA_TERM
from taichi_ddgs.train.losses.depth import add_depth_gradient
from taichi_ddgs.train.losses.distortion import DISTORTION_TERM
from taichi_ddgs.train.losses.multi_view import HUBER_DELTA, SAMPLE_SPACING, add_multi_view_gradient
from taichi_ddgs.train.losses.normal import NORMAL_TERM
from taichi_ddgs.train.losses.photometric import PhotometricConfig, measure_colour_losses, set_colour_gradient
from taichi_ddgs.train.losses.pixel_losses import measure_pixel_losses, set_pixel_gradients
from taichi_ddgs.train.models.exposure import update_gains
from taichi_ddgs.train.pixel_pairs import estimate_squared_error
from tests.reference import losses
from tests.scenes import (
    WALL_NORMAL,
    compute_wall_depth,
    make_exact_stereo,
    make_image_cache,
    make_view,
    make_wall_capture,
)


def assert_is_gradient(gradient, compute_loss, image, channels, step=1e-8):
    rng = np.random.default_rng(1)
    for channel in channels:
        for _ in range(3):
            direction = np.zeros_like(image)
            direction[channel] = rng.normal(size=image[channel].shape)
            expected = (compute_loss(image + step * direction) - compute_loss(image - step * direction)) / (2 * step)
            tolerance = 3e-3 * float(np.linalg.norm(gradient[channel])) + 1e-7
            assert (gradient[channel] * direction[channel]).sum() == pytest.approx(expected, abs=tolerance), channel


def make_frame(image):
    """As much of a rasteriser as the losses use. The gradient starts undefined."""
    return SimpleNamespace(
        image=upload_array(image), grad_image=DeviceArray(ti.f32, image.shape), frame_shape=image.shape
    )


@pytest.mark.parametrize("weights", [(0, 0, 0), (1, 0, 0), (0.2, 0.3, 0), (0.2, 0.3, 0.7)])
def test_colour_and_alpha_gradients(device, weights):
    size = {"width": 171, "height": 163} if weights[2] else {}  # several of a CPU's tiles
    rng, view = np.random.default_rng(0), make_wall_capture(views=1, **size).views[0]
    rgb, gains = view.load().rgb.copy(), np.array([1.1, 1, 0.9, -0.3])
    pixel_gains = gains[:3, None, None] * losses.compute_vignetting(*rgb.shape[:2], gains[3])
    rgb[:9, :9] = rgb[24:33, 32:41] = 255
    photo = Photo(rgb, alpha=rng.integers(0, 256, rgb.shape[:2], np.uint8), valid=np.ones(rgb.shape[:2], bool))
    photo.valid[30:40, 50:] = False
    target = np.moveaxis(rgb, -1, 0) / 255 * photo.valid
    image = np.r_[target + rng.normal(0, 0.1, target.shape), rng.uniform(size=(1, *rgb.shape[:2]))]
    image = image.astype(np.float32).astype(float)
    is_masked = ~photo.valid | ((pixel_gains * image[:3] > 1) & (target == 1))

    def compute_loss(image):
        rendered = np.where(is_masked, target, pixel_gains * image[:3])
        alpha_loss = losses.compute_huber(10 * (image[3] - (photo.alpha.clip(2) - 2) / 253)) / 10 * photo.valid
        return losses.compute_colour_loss(rendered, target, *weights) + 0.4 * alpha_loss.mean()

    images, frame = make_image_cache([make_view(view.camera, photo)]), make_frame(image)
    photograph, work = (images.colours, images.get_region(0, 0)), DeviceArray(ti.f32, WORK_PLANE_COUNT * image[0].size)
    config = PhotometricConfig(*weights)
    set_colour_gradient(config, frame.image, *photograph, upload_array(gains[None]), 0, work, frame.grad_image)
    set_pixel_gradients([(ALPHA_TERM, (0.4,))], frame, *photograph, view.camera, 0.0)
    assert_is_gradient(frame.grad_image.to_numpy(), compute_loss, image, range(4))
    assert not frame.grad_image.to_numpy()[:, ~photo.valid].any()
    values = measure_colour_losses(config, frame.image, *photograph, upload_array(gains[None]), 0, 0)
    values |= measure_pixel_losses([(ALPHA_TERM, (0.4,))], frame, *photograph, view.camera, 0.0, 0)
    assert sum(values.values()) == pytest.approx(compute_loss(image), rel=0.04)


def make_noisy_geometry(camera, rng):
    size = camera.height, camera.width
    alpha, depth = rng.uniform(0.6, 1, size), compute_wall_depth(camera) + rng.normal(0, 0.003, size)
    normal = (camera.rotation @ WALL_NORMAL)[:, None, None] + rng.normal(0, 0.2, (3, *size))
    channels = [*np.zeros((3, *size)), alpha, *(alpha * normal), alpha * depth, depth, rng.uniform(0, 1e-3, size)]
    return np.array(channels, np.float32).astype(float)


@pytest.mark.parametrize(
    ("distortion_weight", "normal_parameters", "thickness"),
    [(8.6, (0, 0, 1), 0), (0, (0.05, 0, 0), 0), (0, (0.05, 1, 1), 0), (100, (0.15, 1, 1), 0.02)],
)
def test_distortion_and_normal_gradients(device, distortion_weight, normal_parameters, thickness):
    view = make_wall_capture(views=1).views[0]
    images, image = make_image_cache([view]), make_noisy_geometry(view.camera, np.random.default_rng(2))
    image[7:9, :, 30:] *= 1.125  # an outline
    frame, target = make_frame(image), np.moveaxis(view.load().rgb, -1, 0) / 255
    terms = [(DISTORTION_TERM, (distortion_weight,)), (NORMAL_TERM, normal_parameters)]
    set_pixel_gradients(terms, frame, images.colours, images.get_region(0, 0), view.camera, thickness)

    def compute_loss(variable):
        distortion = losses.compute_distortion_loss(variable, image, thickness)
        normal = losses.compute_normal_loss(variable, image, target, view.camera, thickness, *normal_parameters[1:])
        return distortion_weight * distortion + normal_parameters[0] * normal

    assert frame.grad_image.to_numpy()[3:].any()
    assert_is_gradient(frame.grad_image.to_numpy(), compute_loss, image, range(3, 10))
    values = measure_pixel_losses(terms, frame, images.colours, images.get_region(0, 0), view.camera, thickness, 0)
    assert sum(values.values()) == pytest.approx(compute_loss(image), rel=0.05)


@pytest.mark.parametrize("level_scale", [0.25, 0.5, 1.0, 2.0])
def test_depth_gradient(device, level_scale):
    rng, camera = np.random.default_rng(4), make_wall_capture(views=1).views[0].camera
    image, initial_gradient = make_noisy_geometry(camera, rng), rng.normal(0, 1e-3, (10, 56, 72)).astype(np.float32)
    image[8, 10:21, 10:21] = 0
    target = compute_wall_depth(camera.resized(int(72 * level_scale), int(56 * level_scale)))
    target *= rng.normal(1, 0.01, target.shape) * (rng.uniform(size=target.shape) < 0.9)
    gradient, depths = upload_array(initial_gradient), upload_array(np.r_[np.full(5, np.nan), target.ravel()])
    regions = [0, 72, 56], [5, *target.shape[::-1]]
    add_depth_gradient(upload_array(image), regions[0], depths, regions[1], level_scale, 0.01, 0.3, 0.02, gradient)

    def compute_loss(variable):
        return 0.3 * losses.compute_depth_loss(variable, image, target, 0.01, 0.02)

    assert_is_gradient(gradient.to_numpy() - initial_gradient, compute_loss, image, range(3, 10))


def test_depth_loss_ignores_pixels_near_a_depth_step_but_not_near_a_hole():
    (view,) = make_exact_stereo(make_wall_capture(views=1).views).maps
    view.depth[:, 40:] *= 2
    view.depth[20:30, 10:20] = 0
    actual = view.remove_depth_edges()
    assert not actual[:, 39:41].any()
    np.testing.assert_array_equal(np.delete(actual, np.s_[36:44], 1), np.delete(view.depth, np.s_[36:44], 1))


@pytest.mark.parametrize("error", [-0.2, 0.15, 1.0])
def test_multi_view_gradient_points_to_the_true_depth(device, error):
    """Against differences of a Huber loss on the true error, whose optimum the photographs must find."""
    views = make_wall_capture().views
    camera, images = views[0].camera, make_image_cache(views)
    true_depth, image = compute_wall_depth(camera), make_noisy_geometry(camera, np.random.default_rng(3))
    image[4:7], image[8] = (camera.rotation @ WALL_NORMAL)[:, None, None], true_depth * (1 + error / camera.fx)
    device_image, gradient = upload_array(image), upload_array(np.zeros_like(image))
    photographs = images.colours, images.greys, images.view_pairs, images.get_region(0, 0)
    add_multi_view_gradient(device_image, *photographs, 0, 0, 7, 0.1, 0.0, gradient)
    actual = gradient.to_numpy()[8]
    is_sampled = actual != 0
    assert is_sampled.sum() > 0.6 * is_sampled.size / SAMPLE_SPACING**2

    def compute_loss(depth):
        return 0.1 * HUBER_DELTA * losses.compute_huber((depth / true_depth - 1) * camera.fx / HUBER_DELTA)

    information = match_depths(images, 0, device_image, 1.0)[1]
    certainty = information.repeat(MATCH_STRIDE, 0).repeat(MATCH_STRIDE, 1) * HUBER_DELTA**2
    expected = (compute_loss(image[8] + 1e-8) - compute_loss(image[8] - 1e-8)) / 2e-8 * certainty / (1 + certainty)
    ratios = actual[is_sampled] / (expected[is_sampled] * SAMPLE_SPACING**2 / is_sampled.size)
    assert np.median(ratios) == pytest.approx(1, abs=0.06 / abs(error))  # a match is good to 0.06 pixel widths


def test_error_and_exposure_are_estimated(device):
    view, exposures = make_wall_capture(views=1).views[0], (0.9, 1 / 0.9)
    rgb = view.load().rgb
    photos = [Photo((rgb * exposure).round().clip(0, 255).astype(np.uint8)) for exposure in exposures]
    images = make_image_cache([replace(view, load=lambda photo=photo: photo) for photo in photos])
    image, gains = upload_array(np.moveaxis(rgb, -1, 0) / 255), upload_array(np.tile((1.0, 1, 1, 0), (2, 1)))
    errors, status, work = DeviceArray(ti.f32, 2), allocate_counters(tiles.STATUS_LENGTH), DeviceArray(ti.f32, 6)
    estimate_squared_error(image, images.colours, images.get_region(0, 0), gains, 0, 0, errors)
    assert errors[0] == pytest.approx(np.mean((0.1 * rgb / 255) ** 2), rel=0.05)

    status[tiles.REQUIRED_CAPACITY] = 1
    update_gains(image, images.colours, images.get_region(0, 0), gains, 0, 0, status, work)
    assert (gains.to_numpy() == (1, 1, 1, 0)).all()
    status.fill(0)
    for step in range(30):
        update_gains(image, images.colours, images.get_region(step % 2, 0), gains, step % 2, step, status, work)
    np.testing.assert_allclose(gains.to_numpy(), np.outer(exposures, (1, 1, 1, 0)), rtol=0.01)
