"""Analytic shapes with exact depth maps and signed distances, coloured by position."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.model import Photo
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.mesh import DepthMap
from tests.scenes import WALL_NORMAL


@dataclass
class Ellipsoid:
    """With `is_hollow`, rays hit its inner side, as in a room."""

    centre: tuple = (0, 0, 0)
    radii: float | tuple = 1.0
    is_hollow: bool = False

    def intersect_rays(self, eye, rays):
        origin, rays = (eye - self.centre) / self.radii, rays / self.radii
        a, b, c = (rays**2).sum(-1), rays @ origin, origin @ origin - 1
        with np.errstate(invalid="ignore"):
            return (-b + (1 if self.is_hollow else -1) * np.sqrt(b * b - a * c)) / a

    def compute_distance(self, points):
        return (np.linalg.norm((points - self.centre) / self.radii, axis=-1) - 1) * np.min(self.radii)


@dataclass
class Floor:
    height: float = -1.0

    def intersect_rays(self, eye, rays):
        return (self.height - eye[2]) / (rays[..., 2] + 1e-12)

    def compute_distance(self, points):
        return points[..., 2] - self.height


def compute_colour(points):
    return 128 + 100 * np.sin(4 * points + (0, 1, 2))


def make_orbit_cameras(count=14, heights=(-3, 0.4, 3), size=(96, 72), fov=40, distance=4):
    """Cameras around the origin, with unequal focal lengths and an off-centre principal point."""
    cameras = []
    for index, angle in enumerate(np.linspace(0.1, 2 * np.pi + 0.1, count, endpoint=False)):
        eye = np.array([3 * np.cos(angle), 3 * np.sin(angle), heights[index % len(heights)]])
        camera = Camera.look_at(distance * eye / np.linalg.norm(eye), (0, 0, 0), (0, 0, 1), *size, fov)
        cameras.append(replace(camera, fx=1.1 * camera.fx, cx=camera.cx + 3.3, cy=camera.cy - 1.2))
    return cameras


def make_depth_map(camera, shapes, mask=None):
    """`mask` names the mask of `Photo` that marks the first shape."""
    rays = camera.unproject(camera.pixel_centres(), np.ones((camera.height, camera.width))) - camera.position
    depths = np.array([shape.intersect_rays(camera.position, rays) for shape in shapes])
    depths = np.where(depths > 0, depths, np.inf)
    is_hit = np.isfinite(depths).any(axis=0)
    depth = np.where(is_hit, depths.min(axis=0), 0)
    rgb = (compute_colour(camera.position + depth[..., None] * rays) * is_hit[..., None]).round().astype(np.uint8)
    is_first_shape = is_hit & (depths.argmin(axis=0) == 0)
    masks = {mask: is_first_shape * np.uint8(255) if mask == "alpha" else is_first_shape} if mask else {}
    return DepthMap(camera, depth.astype(np.float32), np.ones(depth.shape, np.float32), Photo(rgb, **masks))


def make_depth_maps(shapes, mask=None, **cameras):
    return [make_depth_map(camera, shapes, mask) for camera in make_orbit_cameras(**cameras)]


def transform_maps(maps, scale, shift):
    """`maps` in the frame `scale * world + shift`."""
    origin = -np.asarray(shift) / scale
    return [
        replace(depth_map, camera=depth_map.camera.recentred(origin, 1 / scale), depth=depth_map.depth * scale)
        for depth_map in maps
    ]


def make_wall_scene(offset=0.0):
    """One large opaque disc, `offset` in front of the wall of `make_wall_capture`."""
    rotation = Rotation.align_vectors([WALL_NORMAL], [[0, 0, 1]])[0].as_quat(scalar_first=True)
    return Scene(Gaussians.from_values([offset * WALL_NORMAL], [[3, 3, 0]], [rotation], [0.98], [[0.5] * 3]))


def compute_vertex_errors(mesh, shapes):
    return np.min([abs(shape.compute_distance(np.asarray(mesh.vertices))) for shape in shapes], axis=0)


FOOTPRINT = 3.2 / make_orbit_cameras()[0].fy
"""The width of a pixel on the unit sphere."""
