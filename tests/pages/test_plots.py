import numpy as np
import pytest

from taichi_ddgs.pages.plots import Axis, build_plots


@pytest.mark.parametrize(
    ("values", "is_logarithmic", "expected_labels"),
    [
        ([0, 1600], False, ["0", "500", "1,000", "1,500", "2,000"]),
        ([0.72, 0.93], False, ["0.7", "0.75", "0.8", "0.85", "0.9", "0.95"]),
        ([7], False, ["7", "8"]),
        ([-2.5, -0.9], True, ["1e-3", "1e-2", "1e-1", "1e0"]),
    ],
)
def test_tick_labels(values, is_logarithmic, expected_labels):
    assert Axis.from_values(np.array(values), is_logarithmic).tick_labels == expected_labels


def test_values_that_cannot_be_drawn_are_left_out():
    history = [
        {"step": 50, "loss_multi_view": 0.1, "loss_alpha": 0.0, "train_psnr": np.nan},
        {"step": 100, "loss_multi_view": 0.001, "loss_alpha": 0.0, "train_psnr": 30, "test_ssim": np.inf},
    ]
    losses, scores = build_plots(history)
    assert losses.lines == {"multi view": [[0.5, 1.0], [1.0, 0.0]]}
    assert scores.lines == {"training": [[1.0, 0.0]]}
    assert build_plots([]) == []
