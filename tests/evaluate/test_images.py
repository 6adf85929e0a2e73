import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Photo, View
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate import perceptual
from taichi_ddgs.evaluate.images import MAX_PSNR, lpips, psnr, score_views, ssim


def make_image_pair(seed=0, shape=(30, 41, 3)):
    rng = np.random.default_rng(seed)
    a = rng.random(shape)
    return a, (0.8 * a + rng.normal(0.1, 0.1, shape)).clip(0, 1)


def make_view(level, valid=None):
    return View("a", Camera(16, 12, 9, 9, 8, 6), lambda: Photo(np.full((12, 16, 3), level, np.uint8), valid=valid))


@pytest.mark.parametrize("seed", range(3))
def test_scores_agree_with_scikit_image(seed):
    a, b = make_image_pair(seed)
    window = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    assert psnr(a, b) == pytest.approx(peak_signal_noise_ratio(a, b, data_range=1))
    assert ssim(a, b) == pytest.approx(structural_similarity(a, b, data_range=1, channel_axis=2, **window))


def test_ssim_of_one_window_follows_its_definition():
    a, b = make_image_pair(shape=(11, 11, 1))
    taps = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
    weights, both = np.outer(taps, taps).ravel(), np.stack([a.ravel(), b.ravel()])
    means, covariance = np.average(both, 1, weights), np.cov(both, aweights=weights, bias=True)
    luminance = (2 * means.prod() + 0.01**2) / (means @ means + 0.01**2)
    assert ssim(a, b) == pytest.approx(luminance * (2 * covariance[0, 1] + 0.03**2) / (covariance.trace() + 0.03**2))


@pytest.mark.parametrize("metric", [psnr, ssim])
def test_masking_matches_cropping(metric):
    a, b = make_image_pair()
    valid = np.broadcast_to(np.arange(41) < 25, (30, 41))
    a[~valid] = np.nan
    assert metric(a, b, valid) == pytest.approx(metric(a[:, :25], b[:, :25]))


@pytest.mark.parametrize("shape", [(30, 41, 3), (8, 9, 3)])
def test_identical_images_have_finite_scores(shape):
    a, b = make_image_pair(shape=shape)
    assert (psnr(a, a), ssim(a, a)) == (MAX_PSNR, pytest.approx(1))
    assert 0 < ssim(a, b) < 1


def test_views_are_clipped_masked_and_averaged_in_decibels():
    rendered = np.full((12, 16, 3), 7.0, np.float32)
    rendered[:, 8:] = 0
    left = np.broadcast_to(np.arange(16) < 8, (12, 16))
    views = [make_view(0, left), make_view(204, left), make_view(9, np.zeros((12, 16), bool))]
    assert score_views(lambda camera: rendered, views, metrics=["psnr"]) == {"psnr": pytest.approx(-10 * np.log10(0.2))}


def test_nan_render_has_finite_scores():
    scores = score_views(lambda camera: np.full((12, 16, 3), np.nan), [make_view(255)])
    assert scores == {"psnr": 0, "ssim": pytest.approx(0, abs=1e-3)}


def test_invalid_arguments_are_rejected():
    a, b = make_image_pair()
    for message, call in {
        "shape": lambda: psnr(a, b[1:]),
        "floats": lambda: ssim(a, b.astype(np.uint8)),
        "mask": lambda: psnr(a, b, np.zeros((30, 41), bool)),
        "16 pixels": lambda: lpips(a[:15], b[:15]),
        "nothing to score": lambda: score_views(lambda camera: a, []),
        "unknown metric": lambda: score_views(lambda camera: a, [make_view(0)], metrics=["mse"]),
    }.items():
        with pytest.raises(DdgsError, match=message):
            call()


@pytest.fixture
def install_lpips(monkeypatch):
    """Replaces the lpips and torch modules with fakes, or makes importing them fail."""
    torch = SimpleNamespace(from_numpy=np.asarray, no_grad=contextlib.nullcontext)
    monkeypatch.setattr(perceptual, "load_network", perceptual.load_network.__wrapped__)

    def install(network):
        monkeypatch.setitem(sys.modules, "torch", torch if network else None)
        monkeypatch.setitem(sys.modules, "lpips", SimpleNamespace(LPIPS=network) if network else None)

    return install


def test_lpips_reports_missing_package_or_weights(install_lpips):
    def raise_network_error(**options):
        raise OSError("no network")

    for network, message in ((None, "--extra lpips"), (raise_network_error, "weights.*no network")):
        install_lpips(network)
        with pytest.raises(DdgsError, match=message):
            lpips(*make_image_pair())


def test_lpips_gets_unscaled_channels_first_input_and_averages_valid_pixels(install_lpips):
    class Tensor(np.ndarray):
        numpy = np.ndarray.__array__

    def network(net, spatial, verbose):
        def forward(a, b, normalize):
            assert (net, normalize, a.shape, a.dtype) == ("vgg", False, (1, 3, 30, 41), np.float32)
            return np.abs(a - b).mean(axis=1 if spatial else None, keepdims=True).view(Tensor)

        return forward

    install_lpips(network)
    a, b = make_image_pair()
    valid = a[..., 0] > 0.5
    assert lpips(a, b) == pytest.approx(np.abs(a - b).mean())
    assert lpips(a, b, valid) == pytest.approx(np.abs(a - b)[valid].mean())


def test_white_background_composites_transparent_photographs():
    alpha = np.tile(np.array([0, 102, 255], np.uint8), (12, 4))
    photo = Photo(np.dstack([alpha // 3] * 3), alpha=alpha)
    view = View("a", Camera(12, 12, 10, 10, 6, 6), lambda: photo)
    over_white = np.tile([1, 0.6 + 0.4 / 3, 1 / 3], (12, 4))[..., None].repeat(3, axis=2)
    assert score_views(lambda camera: over_white, [view], white_background=True)["psnr"] > 90
    assert score_views(lambda camera: over_white, [view])["psnr"] < 5
