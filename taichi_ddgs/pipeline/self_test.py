"""The self-test of a back end: tiny inputs to each kind of kernel, compared with closed forms in NumPy.

`device.verification` runs this module in a subprocess, and reads one JSON object per line from its output.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Photo, View
from taichi_ddgs.device import hardware, runtime
from taichi_ddgs.gaussians import SH_DC, Gaussians, Scene
from taichi_ddgs.images.cache import ImageCache
from taichi_ddgs.mesh import DepthMap, fuse
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.stereo.patchmatch import estimate_planes

_CAMERA = Camera(48, 40, 60.0, 60.0, 24.0, 20.0)
_DISC_SCALE = 0.5
_PLANE_DEPTH = 2.0


class MismatchError(Exception):
    """A kernel's result differs from the closed form."""


def _assert_close(quantity: str, actual: ArrayLike, expected: ArrayLike, tolerance: float) -> None:
    error = np.abs(np.subtract(actual, expected)).max()
    if not error <= tolerance:  # also true for NaN
        raise MismatchError(f"gave {quantity} wrong by {error:.3g}, where {tolerance:g} is allowed")


def _make_discs(count: int, opacity: float) -> Gaussians:
    """Discs that face the camera, at distinct depths in random order, each of which covers much of the image."""
    rng = np.random.default_rng(0)
    means = np.c_[rng.uniform(-0.3, 0.3, (count, 2)), 2 + rng.permutation(count) / count]
    scales, rotations = np.tile((_DISC_SCALE, _DISC_SCALE, 0), (count, 1)), np.tile((1.0, 0, 0, 0), (count, 1))
    return Gaussians.from_values(means, scales, rotations, np.full(count, opacity), rng.uniform(0.1, 1, (count, 3)))


def _composite_discs(means: np.ndarray, discs: Gaussians) -> np.ndarray:
    """The colour image of `discs`, moved to `means`, in float64."""
    image, transmittance = np.zeros((_CAMERA.height, _CAMERA.width, 3)), np.ones((_CAMERA.height, _CAMERA.width, 1))
    for index in np.argsort(means[:, 2])[:200]:  # the rest are occluded
        offsets = _CAMERA.unproject(_CAMERA.pixel_centres(), means[index, 2]) - means[index]
        alpha = discs.opacities[index] * np.exp(-0.5 * (offsets**2).sum(axis=-1, keepdims=True) / _DISC_SCALE**2)
        image += transmittance * alpha * (0.5 + SH_DC * discs.sh[index, 0])
        transmittance *= 1 - alpha
    return image


def _render_and_check_colour(discs: Gaussians) -> Renderer:
    renderer = Renderer(Scene(discs, filter_variance=0.0), differentiable=True)
    _assert_close("a colour", renderer.render(_CAMERA).colour, _composite_discs(discs.means, discs), 0.02)
    return renderer


def check_frame() -> None:
    _render_and_check_colour(_make_discs(6, 0.5))


def check_gradient() -> None:
    discs = _make_discs(6, 0.5)
    renderer = _render_and_check_colour(discs)
    weights = renderer.render(_CAMERA).zeros_like()
    weights.colour = np.random.default_rng(1).uniform(size=weights.colour.shape) * _CAMERA.pixel_centres()[..., :1]
    actual = renderer.backward(weights).gaussians.means
    steps = 1e-6 * np.eye(actual.size).reshape(-1, *actual.shape)
    differences = [
        _composite_discs(discs.means + step, discs) - _composite_discs(discs.means - step, discs) for step in steps
    ]
    expected = (np.array(differences) * weights.colour).sum(axis=(1, 2, 3)) / 2e-6
    scale = np.abs(expected).max()
    _assert_close("a relative gradient", actual.ravel() / scale, expected / scale, 0.02)


def check_sort() -> None:
    """Every tile's list is longer than shared memory, and only its nearest discs are visible."""
    _render_and_check_colour(_make_discs(3000, 0.5))


def _make_plane_views() -> list[View]:
    """Photographs of a textured plane, from cameras in a row."""
    frequencies = np.random.default_rng(0).normal(0, 18, (2, 24))
    views = []
    for translation in (0.0, -0.2, 0.2, 0.1):
        pose = np.eye(4)
        pose[0, 3] = translation
        camera = replace(_CAMERA, camera_from_world=pose)
        points = camera.unproject(camera.pixel_centres(), _PLANE_DEPTH)
        grey = (128 + 12 * np.sin(points[..., :2] @ frequencies + np.arange(24)).sum(axis=-1)).clip(0, 255)
        photo = Photo(np.dstack([grey.astype(np.uint8)] * 3))
        views.append(View(str(translation), camera, lambda photo=photo: photo))  # type: ignore[misc]
    return views


def check_stereo() -> None:
    views = _make_plane_views()
    image_cache = ImageCache(views, [view.camera for view in views], np.full(len(views), _PLANE_DEPTH))
    inverse_depths = next(estimate_planes(image_cache, 0, np.tile((1.0, _PLANE_DEPTH), (len(views), 1))))[
        8:-8, 12:-12, 0
    ]
    _assert_close("a relative depth", np.percentile(inverse_depths * _PLANE_DEPTH, [10, 90]), 1, 0.03)


def check_fusion() -> None:
    ones = np.ones((_CAMERA.height, _CAMERA.width), np.float32)
    mesh = fuse([DepthMap(view.camera, _PLANE_DEPTH * ones, ones, view.load()) for view in _make_plane_views()])
    _assert_close("a vertex", mesh.vertices[:, 2], _PLANE_DEPTH, 0.002)
    _assert_close("the area", mesh.area / (ones.size * (_PLANE_DEPTH / _CAMERA.fx) ** 2), 1, 0.25)


CHECKS: dict[str, Callable[[], None]] = {
    "frame": check_frame,
    "gradient": check_gradient,
    "sort": check_sort,
    "stereo": check_stereo,
    "fusion": check_fusion,
}


def _print_event(check: str, **details: object) -> None:
    print(json.dumps({"check": check} | details), flush=True)


def run_checks(backend: str) -> None:
    """Stops at the first failure."""
    name = "start"
    try:
        device = hardware.find_device(backend)
        if device is None:
            raise MismatchError("found no device")
        runtime.start_unverified(device)
        for name, check in CHECKS.items():
            _print_event(name)
            check()  # also compiles
            start_time = time.perf_counter()
            check()
            _print_event(name, milliseconds=1e3 * (time.perf_counter() - start_time))
    except MismatchError as error:
        _print_event(name, failure=str(error))
    except Exception as error:
        _print_event(name, failure=f"raised {type(error).__name__}: {' '.join(str(error).split())[:200]}")


if __name__ == "__main__":
    run_checks(sys.argv[1])
