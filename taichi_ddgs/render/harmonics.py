"""View-dependent colour from real spherical harmonics, with the signs that splat files use."""

from math import pi, sqrt
from typing import Any

from taichi_ddgs.device.language import Static, Vector, ti
from taichi_ddgs.gaussians import SH_DC
from taichi_ddgs.render.layout import SH, load_columns

_K1 = sqrt(3 / (4 * pi))
_K20, _K21, _K22 = (sqrt(k / (16 * pi)) for k in (5, 60, 15))
_K30, _K31, _K32, _K33 = (sqrt(k / (32 * pi)) for k in (14, 21, 210, 35))


@ti.func
def _evaluate_band(direction: Vector, degree: Static) -> Any:
    x, y, z = direction
    if ti.static(degree == 1):
        return _K1 * ti.Vector([-y, z, -x])
    elif ti.static(degree == 2):
        return ti.Vector([_K21 * x * y, -_K21 * y * z, _K20 * (3 * z * z - 1), -_K21 * x * z, _K22 * (x * x - y * y)])
    else:
        order1_factor = -_K31 * (5 * z * z - 1)
        return ti.Vector(
            [
                _K33 * y * (y * y - 3 * x * x),
                2 * _K32 * x * y * z,
                order1_factor * y,
                _K30 * z * (5 * z * z - 3),
                order1_factor * x,
                _K32 * z * (x * x - y * y),
                _K33 * x * (3 * y * y - x * x),
            ]
        )


@ti.func
def evaluate_sh_colour(buffers: Static, i: int, direction: Vector, active_degree: float) -> Any:
    """Gaussian i's colour along a unit direction away from the camera."""
    colour = 0.5 + SH_DC * load_columns(buffers.parameters, i, SH, 3)
    for degree in ti.static(range(1, buffers.sh_degree + 1)):
        basis = _evaluate_band(direction, degree) * ti.select(active_degree >= degree, 1.0, 0.0)
        for k in ti.static(range(2 * degree + 1)):
            colour += basis[k] * load_columns(buffers.parameters, i, SH + 3 * (degree * degree + k), 3)
    return ti.max(colour, 0.0)


@ti.func
def expand_sh_gradient(gradient: Static, direction: Vector, active_degree: float, sh_degree: Static):
    """Completes a row of parameter gradients. Those of the higher SH bands are multiples of the DC coefficient's."""
    for degree in ti.static(range(1, sh_degree + 1)):
        ratios = _evaluate_band(direction, degree) * ti.select(active_degree >= degree, 1 / SH_DC, 0.0)
        for k, channel in ti.static(ti.ndrange(2 * degree + 1, 3)):
            gradient[SH + 3 * (degree * degree + k) + channel] = ratios[k] * gradient[SH + channel]
