import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from taichi_ddgs.stereo.photometry import estimate_photometry
from tests.scenes import make_exact_stereo, make_wall_capture

VIEWS = make_wall_capture(144, 112).views
LOG_GAINS = np.random.default_rng(0).normal(0, 0.15, (6, 1)) + np.random.default_rng(1).normal(0, 0.05, (6, 3))
LOG_GAINS -= LOG_GAINS.mean(axis=0)


def estimate_after_editing(edit_rgb, views=VIEWS):
    """`edit_rgb` takes a view's index and its float RGB."""
    stereo = make_exact_stereo(views)
    for index, view in enumerate(stereo.maps):
        view.colours[..., :3] = edit_rgb(index, view.colours[..., :3].astype(float)).round().clip(0, 255)
    return estimate_photometry(stereo)


def test_constant_exposure_gives_exactly_no_correction():
    rng = np.random.default_rng(0)
    photometry = estimate_after_editing(lambda index, rgb: rgb + rng.normal(0, 3, rgb.shape))
    assert not photometry.log_gains.any() and photometry.vignetting == 0
    assert np.abs(photometry.blur).max() < 0.1


def test_exposure_and_white_balance_are_recovered_despite_an_occluder():
    def edit_rgb(index, rgb):
        rgb[30:80, 20 * index : 20 * index + 25] = 200, 60, 40
        return rgb * np.exp(LOG_GAINS[index])

    photometry = estimate_after_editing(edit_rgb)
    np.testing.assert_allclose(photometry.log_gains, LOG_GAINS, atol=0.01)
    assert photometry.vignetting == pytest.approx(0, abs=0.02)


def test_vignetting_is_recovered():
    # Cameras that converge on one point see each surface point at about the same radius, which hides vignetting.
    views = make_wall_capture(144, 112, target_radius=0.08).views
    y, x = np.mgrid[:112, :144] + 0.5
    falloff = 1 - 0.2 * ((x - 72) ** 2 + (y - 56) ** 2)[..., None] / (72**2 + 56**2)
    photometry = estimate_after_editing(lambda index, rgb: rgb * falloff * np.exp(LOG_GAINS[index]), views)
    assert photometry.vignetting == pytest.approx(-0.2, abs=0.03)
    np.testing.assert_allclose(photometry.log_gains, LOG_GAINS, atol=0.01)


def test_only_the_blurred_view_has_blur_whatever_its_exposure():
    def edit_rgb(index, rgb):
        return gaussian_filter(rgb, 3 * (index == 2), axes=(0, 1)) * np.exp(LOG_GAINS[index])

    blur = estimate_after_editing(edit_rgb).blur
    assert blur[2] > 0.3 and np.abs(np.delete(blur, 2)).max() < 0.15


def test_views_without_matches_get_no_correction():
    stereo = make_exact_stereo(VIEWS)
    for view in stereo.maps:
        view.depth[:], view.is_measured[:] = 0, False
    photometry = estimate_photometry(stereo)
    assert photometry.log_gains.shape == (6, 3) and not photometry.log_gains.any() and not photometry.blur.any()
