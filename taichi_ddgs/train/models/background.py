"""What is drawn beyond the trained scene: a sphere of distant Gaussians, and the unobserved part of a plain plane.

Both show only where the scene is transparent. So a new view that looks past the photographed part of a table, or above
the photographed sky, sees the nearest photographed colour instead of black.
"""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from taichi_ddgs.camera import Camera
from taichi_ddgs.gaussians import Gaussians
from taichi_ddgs.geometry.normalisation import project_into_image
from taichi_ddgs.images.cache import CLEAR, IGNORED
from taichi_ddgs.render.renderer import Frame
from taichi_ddgs.stereo.data_types import OrientedPointCloud, StereoMap, StereoResult
from taichi_ddgs.stereo.downsampling import downsample_cloud
from taichi_ddgs.stereo.hole_filling import BACKGROUND_DEPTH_FACTOR
from taichi_ddgs.stereo.plane_extension import extend_plain_plane
from taichi_ddgs.train.initialisation import create_oriented_gaussians

_MAX_GAUSSIAN_COUNT, _BUDGET_FRACTION = 8000, 0.04
"""Set aside from the Gaussian budget. More resolve a horizon better."""
_VIEW_COUNT, _SAMPLES_PER_VIEW = 48, 2000
_DIRECTIONS_PER_SAMPLE = 5
"""As many as overlap at one pixel, so that a bright direction does not show in a neighbour that must stay dark."""
_MIN_TRANSMITTANCE = 0.02
"""Behind a more opaque pixel the background is invisible, and a fit would amplify its noise."""
_HOLE_WEIGHT = 3e-5
"""Of the colour of a pixel that has no depth, against 1 for a pixel that is transparent."""
_MAX_EXTRAPOLATION = 0.6
"""In radians from a photographed direction. Wider fills more of a new view with guessed colour."""
_GAUSSIAN_RADIUS = 1.6
"""In point spacings: two standard deviations."""
_MAX_COLOUR_ERROR = 20
"""L1 over RGB, in 8-bit levels. Higher continues a shaded plane further, and blurs the edges of training views."""
_MIN_BRIGHTNESS = 0.03
"""A darker direction gets no Gaussian."""


def count_background_gaussians(budget: int) -> int:
    return min(_MAX_GAUSSIAN_COUNT, int(_BUDGET_FRACTION * budget))


def fit_background(
    stereo: StereoResult, gains: np.ndarray, render_view: Callable[[Camera], Frame], max_count: int
) -> Gaussians | None:
    """In the normalised frame. `gains` is (view, channel). None if the capture has transparency."""
    if max_count < 2 * _DIRECTIONS_PER_SAMPLE or any((view.colours[..., 3] == CLEAR).any() for view in stereo.maps):
        return None
    indices = range(0, len(stereo.maps), len(stereo.maps) // _VIEW_COUNT + 1)
    frames = {index: render_view(stereo.maps[index].camera) for index in indices}
    cloud = _fit_sphere(stereo, gains, frames, max_count // 2)
    plane, is_observed = extend_plain_plane(stereo)
    plane = plane[~is_observed]  # training has fitted the rest
    if len(plane) > max_count - len(cloud):
        plane = downsample_cloud(plane, max_count - len(cloud))
    for index, frame in frames.items():
        plane = plane[~_find_visible_errors(plane, stereo.maps[index], frame)]
    cloud = OrientedPointCloud.concatenate([cloud, plane])
    return create_oriented_gaussians(cloud, 0.8 * cloud.footprints, np.full(len(cloud), 0.95))


def _find_visible_errors(cloud: OrientedPointCloud, view: StereoMap, frame: Frame) -> np.ndarray:
    """The points whose Gaussian would show in `frame`, at a pixel where the photograph has another colour."""
    has_error = np.zeros(len(cloud), bool)
    for axis in (np.zeros(3), *np.eye(3), *-np.eye(3)):
        tangents = axis - cloud.normals * (cloud.normals @ axis)[:, None]
        points = cloud.points + _GAUSSIAN_RADIUS * cloud.footprints[:, None] * tangents
        is_in_image, pixels, depths = project_into_image(view.camera, points)
        x, y = pixels[is_in_image].astype(int).T
        # Splats blend in the order of their centres, so a large one shows through a surface just in front of it.
        nearest_depths = (depths - 2 * _GAUSSIAN_RADIUS * cloud.footprints)[is_in_image]
        is_visible = (frame.median_depth[y, x] == 0) | (frame.median_depth[y, x] > nearest_depths)
        colour_errors = np.abs(view.colours[y, x, :3] - 255 * cloud.colours[is_in_image]).sum(axis=1)
        has_error[is_in_image] |= is_visible & (colour_errors > _MAX_COLOUR_ERROR)
    return has_error


def _fit_sphere(
    stereo: StereoResult, gains: np.ndarray, frames: dict[int, Frame], direction_count: int
) -> OrientedPointCloud:
    """Each direction's colour is the least-squares fit to what the renders lack."""
    directions = _spread_directions(direction_count)
    tree, totals, weights = KDTree(directions), np.zeros((direction_count, 3)), np.zeros(direction_count)
    for index, frame in frames.items():
        view = stereo.maps[index]
        y, x = np.unravel_index(
            np.arange(0, view.depth.size, view.depth.size // _SAMPLES_PER_VIEW | 1), view.depth.shape
        )
        is_valid = view.colours[y, x, 3] != IGNORED
        y, x = y[is_valid], x[is_valid]
        colours, transmittance = view.colours[y, x, :3] / (255 * gains[index]), 1 - frame.alpha[y, x, None]
        transmittance *= transmittance > _MIN_TRANSMITTANCE
        hole_weights = _HOLE_WEIGHT * (view.depth[y, x, None] == 0)
        rays = view.camera.unproject(np.c_[x, y] + 0.5, np.ones(len(x))) - view.camera.position
        nearest = tree.query(rays / np.linalg.norm(rays, axis=1, keepdims=True), _DIRECTIONS_PER_SAMPLE)[1]
        np.add.at(
            totals,
            nearest,
            (transmittance * (colours - frame.colour[y, x].clip(max=1)) + hole_weights * colours)[:, None],
        )
        np.add.at(weights, nearest, transmittance**2 + hole_weights)

    is_fitted = weights > _DIRECTIONS_PER_SAMPLE * _HOLE_WEIGHT
    if not is_fitted.any():
        return OrientedPointCloud(directions, directions, totals, weights)[:0]
    distances, nearest = KDTree(directions[is_fitted]).query(directions)
    colours = (totals[is_fitted] / weights[is_fitted, None])[nearest].clip(0, 1)
    is_drawn = (distances < _MAX_EXTRAPOLATION) & (colours.max(axis=1) > _MIN_BRIGHTNESS)
    radius = 2 * BACKGROUND_DEPTH_FACTOR * max(1.0, *(np.linalg.norm(view.camera.position) / 2 for view in stereo.maps))
    spacings = np.full(direction_count, radius * np.sqrt(4 * np.pi / direction_count))
    return OrientedPointCloud(radius * directions, -directions, colours, spacings)[is_drawn]


def _spread_directions(count: int) -> np.ndarray:
    """A Fibonacci lattice on the unit sphere."""
    heights, angles = 1 - (2 * np.arange(count) + 1) / count, np.pi * (3 - np.sqrt(5)) * np.arange(count)
    return np.c_[np.sqrt(1 - heights**2)[:, None] * np.c_[np.cos(angles), np.sin(angles)], heights]
