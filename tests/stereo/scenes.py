"""Exact stereo maps of the plane z = 0."""

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.images.cache import UNKNOWN
from taichi_ddgs.stereo.data_types import OrientedPointCloud, StereoMap


def compute_plane_depth(camera, height=0.0):
    """The depth map of the plane z = `height`."""
    return (height - camera.position[2]) / (camera.unproject(camera.pixel_centres(), 1.0) - camera.position)[..., 2]


def compute_plane_points(camera, height=0.0):
    return camera.unproject(camera.pixel_centres(), compute_plane_depth(camera, height))


def compute_square_mask(points, half_width):
    return np.abs(points[..., :2]).max(axis=-1) < half_width


def make_floor_maps(has_depth=lambda points: True, get_grey_level=lambda points: 200, width=160):
    """Six views from z = 1, with a measured depth at the points for which `has_depth` is true."""
    maps = []
    for angle in np.linspace(0, 2 * np.pi, 6, endpoint=False):
        camera = Camera.look_at((0.3 * np.cos(angle), 0.3 * np.sin(angle), 1), (0, 0, 0), (0, 1, 0), width, width, 50)
        points, colours = compute_plane_points(camera), np.full((width, width, 4), UNKNOWN, np.uint8)
        colours[..., :3] = np.expand_dims(get_grey_level(points), -1)
        depth = (compute_plane_depth(camera) * has_depth(points)).astype(np.float32)
        maps.append(StereoMap(camera, colours, depth, np.zeros((width, width, 2), np.float16), depth > 0))
    return maps


def make_cloud(points, colours=200 / 255, footprint=0.01):
    """With normals along +Z."""
    normals, colours = np.broadcast_to([0.0, 0, 1], points.shape), np.broadcast_to(colours, points.shape)
    return OrientedPointCloud(points, normals, colours, np.full(len(points), footprint))
