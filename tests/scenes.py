"""Small seeded scenes and cameras that many tests share."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter, map_coordinates

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Capture, Photo, View
from taichi_ddgs.gaussians import Gaussians


def make_random_gaussians(seed, count=60, sh_degree=3, scales=(0.03, 0.35), opacity_logits=(-2.5, 5.5)):
    """Gaussians in the cube from -1 to 1; every other one is 2D, on any of its axes."""
    rng = np.random.default_rng(seed)
    log_scales = rng.uniform(*np.log(scales), (count, 3))
    flat_indices = np.arange(0, count, 2)
    log_scales[flat_indices, rng.integers(3, size=len(flat_indices))] = -np.inf
    sh = rng.normal(0, 0.15, (count, (sh_degree + 1) ** 2, 3))
    sh[:, 0] = rng.normal(0, 1, (count, 3))
    means, logits = rng.uniform(-1, 1, (count, 3)), rng.uniform(*opacity_logits, count)
    return Gaussians(means, log_scales, rng.normal(size=(count, 4)), logits, sh)


def make_asymmetric_camera(eye=(1.2, -2.6, 1.0), width=53, height=41):
    """Off-centre, with pixels that are not square and a size that no tile divides."""
    pose = Camera.look_at(eye, (0.1, 0, -0.05), (0.1, 0, 1), width, height).camera_from_world
    return Camera(width, height, 0.9 * width, 1.05 * width, 0.44 * width, 0.57 * height, pose)


WALL_NORMAL = np.array([0.3, -0.2, -1.0]) / np.linalg.norm([0.3, -0.2, -1.0])


def compute_wall_depth(camera, pixels=None):
    """The depth of the slanted plane through the origin that `make_wall_capture` shows; by default, at every pixel."""
    rays = camera.unproject(camera.pixel_centres() if pixels is None else pixels, 1.0) - camera.position
    return -(camera.position @ WALL_NORMAL) / (rays @ WALL_NORMAL)


def compute_wall_planes(camera):
    """In the format of `estimate_planes`, with a cost of 0."""
    inverse_depth = 1 / compute_wall_depth(camera)
    return np.dstack([inverse_depth, *np.gradient(inverse_depth)[::-1], 0 * inverse_depth])


def make_view(camera, photo, name="view", held_out=False):
    return View(name, camera, lambda: photo, held_out)


def make_wall_capture(width=72, height=56, views=6, compute_depth=compute_wall_depth, target_radius=0):
    """Photographs of an unbounded textured plane from a ring of cameras one unit away, without sparse points.

    The cameras aim at points `target_radius` from the origin.
    """
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(3, 256, 256)), (0.7, 2.2, 2.2))
    wall_views = []
    for k in range(views):
        direction = np.array([np.cos(2 * np.pi * k / views), np.sin(2 * np.pi * k / views), 0])
        camera = Camera.look_at(0.22 * direction - (0, 0, 1), target_radius * direction, (0, -1, 0), width, height, 30)
        camera = replace(camera, fy=1.1 * camera.fy, cx=camera.cx + 2.5)
        points = camera.unproject(camera.pixel_centres(), compute_depth(camera))
        texture_coordinates = 128 + 150 * np.moveaxis(points[..., :2], -1, 0)
        rgb = np.dstack(
            [128 + 30 * map_coordinates(plane, texture_coordinates, order=3) / noise.std() for plane in noise]
        )
        wall_views.append(make_view(camera, Photo(rgb.round().clip(0, 255).astype(np.uint8)), f"{k}.png"))
    return Capture("wall", wall_views)


def make_exact_stereo(views):
    """The result of perfect stereo on views of the wall."""
    from taichi_ddgs.stereo.data_types import MIN_DEPTH_TOLERANCE, StereoMap, StereoResult

    maps = []
    for view in views:
        planes, colours = compute_wall_planes(view.camera), np.insert(view.load().rgb, 3, 255, axis=-1)
        depth, slopes = (1 / planes[..., 0]).astype("f4"), (planes[..., 1:3] / planes[..., :1]).astype("f2")
        maps.append(StereoMap(view.camera, colours, depth, slopes, depth > 0))
    return StereoResult(maps, MIN_DEPTH_TOLERANCE)


def make_image_cache(views, **options):
    from taichi_ddgs.images.cache import ImageCache

    return ImageCache(views, [view.camera for view in views], np.ones(len(views)), **options)
