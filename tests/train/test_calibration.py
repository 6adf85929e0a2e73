from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from taichi_ddgs.capture import Photo
from taichi_ddgs.train.models.calibration import PhotometricCalibration
from tests.scenes import make_view, make_wall_capture
from tests.train.fixtures import compute_psnr, make_config, make_trainer, run_training

CAPTURE = make_wall_capture()
GAINS = np.exp(np.c_[[0.2, -0.2, 0.1, -0.1, 0.25, -0.25]] + np.outer([1, 1, -1, -1, 0, 0], [0.05, 0, -0.05]))


def edit_photographs(edit_rgb):
    """`edit_rgb` takes a view's index and its float RGB."""
    rgbs = [edit_rgb(index, view.load().rgb.astype(float)) for index, view in enumerate(CAPTURE.views)]
    photos = [Photo(rgb.round().clip(0, 255).astype(np.uint8)) for rgb in rgbs]
    return replace(CAPTURE, views=list(map(make_view, [view.camera for view in CAPTURE.views], photos, "abcdef")))


def test_scene_gets_the_mean_exposure_by_default(cpu):
    capture = edit_photographs(lambda index, rgb: rgb * GAINS[index])
    trainer = run_training(capture, make_config())
    np.testing.assert_allclose(trainer.context.gains.to_numpy()[:, :3], GAINS, rtol=0.02)
    assert min(compute_psnr(trainer.scene(), view) for view in CAPTURE.views[4:]) > 27
    del trainer
    uncalibrated = make_trainer(capture, make_config(calibrate_exposure=False))
    np.testing.assert_array_equal(uncalibrated.context.gains.to_numpy(), [(1, 1, 1, 0)] * 6)


@pytest.mark.parametrize("prefer_sharp_views", [True, False])
def test_blurred_view_is_selected_less_often(cpu, monkeypatch, prefer_sharp_views):
    capture, indices = edit_photographs(lambda index, rgb: gaussian_filter(rgb, 2 * (index == 2), axes=(0, 1))), []
    monkeypatch.setattr(PhotometricCalibration, "finish_step", lambda _, step: indices.append(step.view_index))
    run_training(capture, make_config(steps=48, prefer_sharp_views=prefer_sharp_views))
    counts = np.bincount(indices)
    if prefer_sharp_views:
        assert 0 < counts[2] < np.delete(counts, 2).min() / 2
    else:
        assert counts.tolist() == [8] * 6
