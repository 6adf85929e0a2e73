"""The maths of the colour losses at one pixel. The CPU and GPU kernels are built from these branch-free functions."""

from typing import Any

import numpy as np

from taichi_ddgs.device.language import Static, Vector, ti

HALO = 5
"""The radius of SSIM's window, which is a Gaussian with a deviation of 1.5 pixels."""
_GAUSSIAN = np.exp(-0.5 * (np.arange(-HALO, HALO + 1) / 1.5) ** 2)
WINDOW = (_GAUSSIAN / _GAUSSIAN.sum()).tolist()
WINDOW_LENGTH = len(WINDOW)
C1, C2 = 0.01**2, 0.03**2

Weights: Any = ti.types.vector(3, ti.f32)
SSIM_WEIGHT, _GRADIENT_WEIGHT, _LAPLACIAN_WEIGHT = range(3)


@ti.func
def compute_moments(rendered: float, target: float) -> Any:
    """The four values whose windowed means give SSIM."""
    return ti.Vector([rendered, target, rendered * rendered + target * target, rendered * target])


@ti.func
def sum_window(samples: Static) -> float:
    """The weighted sum of a list of `WINDOW_LENGTH` samples."""
    total = WINDOW[HALO] * samples[HALO]
    for k in ti.static(range(HALO)):
        total += WINDOW[k] * (samples[k] + samples[2 * HALO - k])
    return total


@ti.func
def apply_window(values: Static, first: int, stride: int) -> float:
    return sum_window([values[first + k * stride] for k in ti.static(range(WINDOW_LENGTH))])


@ti.func
def differentiate_ssim(moments: Static, ssim_weight: float) -> Any:
    """For a window with these mean moments, the gradient of its loss for a pixel in it is the pixel's window weight
    times the dot product of this vector and (1, rendered, target).
    """
    a, b, squares, product = moments
    luminance, covariance = 2 * a * b + C1, 2 * (product - a * b) + C2
    inverse_power, inverse_variance = 1 / (a * a + b * b + C1), 1 / (squares - a * a - b * b + C2)
    scale = -ssim_weight * inverse_power * inverse_variance
    loss = scale * luminance * covariance
    constant = 2 * b * (covariance - luminance) * scale - 2 * a * loss * (inverse_power - inverse_variance)
    return ti.Vector([constant, -2 * loss * inverse_variance, 2 * luminance * scale])


@ti.func
def _compute_sign(value: float) -> float:
    return ti.select(value > 0, 1.0, 0.0) - ti.select(value < 0, 1.0, 0.0)


@ti.func
def _compute_laplacian(errors: Static, rows: Vector, row: Static, column: int, stride: int) -> float:
    index = rows[row] + column
    vertical_sum = errors[rows[row - 1] + column] + errors[rows[row + 1] + column]
    return errors[index - stride] + errors[index + stride] + vertical_sum - 4 * errors[index]


@ti.func
def compute_local_gradient(errors: Static, rows: Vector, column: int, stride: int, weights: Vector) -> float:
    """The gradient of the terms other than SSIM, for the pixel whose error is `errors[rows[2] + column]`.

    `rows` has the offsets of five consecutive rows, and `stride` is the distance between adjacent columns.
    """
    error = errors[rows[2] + column]
    grad_differences, grad_laplacian = 0.0, -4 * _compute_sign(_compute_laplacian(errors, rows, 2, column, stride))
    for row, dx in ti.static(((2, 1), (2, -1), (3, 0), (1, 0))):
        grad_differences += _compute_sign(error - errors[rows[row] + column + dx * stride])
        grad_laplacian += _compute_sign(_compute_laplacian(errors, rows, row, column + dx * stride, stride))
    return (
        (1 - weights[SSIM_WEIGHT]) * _compute_sign(error)
        + weights[_GRADIENT_WEIGHT] * grad_differences
        + weights[_LAPLACIAN_WEIGHT] * grad_laplacian
    )
