"""Line plots of a run's history, as coordinates for SVG. Importing Matplotlib would add seconds to every run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

History = Sequence[Mapping[str, float]]

_MAX_INTERVAL_COUNT = 5
"""Between the ticks that span the data. More are easier to read values from, and crowd the labels."""


@dataclass(frozen=True)
class Axis:
    tick_labels: list[str]
    """Evenly spaced from `low` to `high`."""
    low: float
    high: float

    @classmethod
    def from_values(cls, values: np.ndarray, is_logarithmic: bool = False) -> Self:
        """Ticks at 1, 2 or 5 times a power of ten. If `is_logarithmic`, `values` are base-10 exponents."""
        min_step = max(np.ptp(values) / _MAX_INTERVAL_COUNT, 1 if is_logarithmic else 0) or 1
        power = 10 ** math.floor(math.log10(min_step))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
        first = math.floor(values.min() / step)
        ticks = step * np.arange(first, max(math.ceil(values.max() / step), first + 1) + 1)
        labels = [f"1e{tick:.0f}" if is_logarithmic else f"{tick:,.8g}" for tick in ticks]
        return cls(labels, ticks[0], ticks[-1])

    def compute_fractions(self, values: np.ndarray) -> np.ndarray:
        return (values - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Plot:
    title: str
    x_axis: Axis
    y_axis: Axis
    lines: dict[str, list[list[float]]]
    """By label: points as fractions of the two axes."""


def build_plots(history: History) -> list[Plot]:
    """Leaves out the values that are not finite, and the lines and plots that have no others."""
    columns = dict.fromkeys(name for row in history for name in row)
    loss_labels = {name: name.removeprefix("loss_").replace("_", " ") for name in columns if name.startswith("loss_")}
    plots = (
        _build_plot(history, "Weighted loss terms", loss_labels, is_logarithmic=True),
        _build_plot(history, "Gaussians", {"gaussians_2d": "2D", "gaussians_3d": "3D"}),
        _build_plot(history, "PSNR (dB)", {"train_psnr": "training", "test_psnr": "held out"}),
        _build_plot(history, "SSIM", {"test_ssim": "held out"}),
    )
    return [plot for plot in plots if plot]


def _build_plot(history: History, title: str, labels: dict[str, str], is_logarithmic: bool = False) -> Plot | None:
    series = {}
    for name, label in labels.items():
        points = np.array([(row["step"], row.get(name, np.nan)) for row in history], np.float64).reshape(-1, 2)
        if is_logarithmic:
            points = points[points[:, 1] > 0]
            points[:, 1] = np.log10(points[:, 1])
        if len(points := points[np.isfinite(points).all(axis=1)]):
            series[label] = points
    if not series:
        return None
    x_axis = Axis.from_values(np.array([0, *(row["step"] for row in history)]))
    y_axis = Axis.from_values(np.concatenate(list(series.values()))[:, 1], is_logarithmic)
    lines = {
        label: np.c_[x_axis.compute_fractions(points[:, 0]), y_axis.compute_fractions(points[:, 1])].tolist()
        for label, points in series.items()
    }
    return Plot(title, x_axis, y_axis, lines)
