"""A small ray-traced capture of a known object, and the ground truth for evaluating a mesh of it."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.demo_solids import BOUNDS, SOLIDS, compute_normals, compute_unsigned_distance, trace_rays
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.host.threads import map_in_parallel

UNIT = "mm"

_PALETTES = (
    ((92, 62, 44), (188, 148, 104), (246, 228, 196)),
    ((14, 52, 96), (38, 142, 172), (196, 240, 236)),
    ((122, 22, 44), (232, 96, 62), (255, 222, 160)),
    ((24, 76, 50), (112, 170, 64), (240, 244, 170)),
)
"""The dark, middle and light colour of each solid"""
_OCTAVES = ((17.0, 0.8), (7.9, 0.7), (3.7, 0.8), (1.9, 0.7))
"""The cell size in millimetres and the amplitude of each noise octave"""
_NOISE_CELLS = 96
_LIGHT_DIRECTION = (np.array([[0.35], [-0.45], [0.82]]) / np.linalg.norm([0.35, -0.45, 0.82])).astype(np.float32)
_SUPERSAMPLING = 2
"""Rays per pixel along each axis. More reduces aliasing, and the time grows with its square."""


def demo_cameras(views: int = 24, width: int = 256, height: int = 192) -> list[Camera]:
    """One orbit of the object, at elevations between 22 and 62 degrees."""
    azimuths = np.radians(-75) + 2 * np.pi * np.arange(views) / views
    elevations = np.radians(np.resize([32, 62, 45, 22] if views >= 16 else [35, 50], views))
    directions = np.c_[np.cos(azimuths), np.sin(azimuths), np.tan(elevations)] * np.cos(elevations)[:, None]
    target = np.array([0, 0, -3])
    distance = 295 * max(1, 1.15 * height / width)
    return [
        Camera.look_at(target + distance * direction, target, (0, 0, 1), width, height, 30) for direction in directions
    ]


def write_demo_capture(folder: str | Path, *, views: int = 24, width: int = 256, height: int = 192) -> None:
    """Writes `images/`, the subject's masks in `mask/`, and a COLMAP model with sparse points in `sparse/0/`."""
    directory = Path(folder)
    for subdirectory in ("images", "mask", "sparse/0"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    cameras = demo_cameras(views, width, height)
    poses = []
    for index, (rgb, coverage) in enumerate(map_in_parallel(draw, cameras)):
        name, camera = f"{index:03}.png", cameras[index]
        for subdirectory, image in (("images", rgb), ("mask", coverage >= 0.5)):
            with replace_file_atomically(directory / subdirectory / name) as partial:
                Image.fromarray(image).save(partial, compress_level=1)
        wxyz = Rotation.from_matrix(camera.rotation).as_quat(scalar_first=True)
        poses.append(_format_row(index + 1, *wxyz, *camera.camera_from_world[:3, 3], 1, name) + "\n")
    points = _sample_visible_points(cameras, 600, min_views=2)
    noisy = points + np.random.default_rng(1).normal(0, 0.15, points.shape)  # triangulation noise, in mm
    colours = _shade_points(points.T).round().astype(int).clip(0, 255)
    intrinsics = cameras[0]
    model = {
        "cameras": [
            _format_row(1, "PINHOLE", width, height, intrinsics.fx, intrinsics.fy, intrinsics.cx, intrinsics.cy)
        ],
        "images": poses,
        "points3D": [_format_row(index + 1, *noisy[index], *colours[index], 0.5) for index in range(len(points))],
    }
    for name, rows in model.items():
        with replace_file_atomically(directory / "sparse/0" / f"{name}.txt") as partial:
            partial.write_text("".join(rows), encoding="utf-8")


def surface_distance(points: np.ndarray) -> np.ndarray:
    """The exact distance from each of (n, 3) points to the true surface."""
    return compute_unsigned_distance(np.asarray(points, np.float64).T)


def surface_points(count: int = 20_000, *, views: int = 24, min_views: int = 3) -> np.ndarray:
    """About `count` uniform samples of the true surface, where at least `min_views` cameras observe it."""
    return _sample_visible_points(demo_cameras(views), count, min_views)


def draw(camera: Camera) -> tuple[np.ndarray, np.ndarray]:
    """The object over black as (height, width, 3) uint8, and the fraction of each pixel that it covers."""
    supersampled = camera.resized(camera.width * _SUPERSAMPLING, camera.height * _SUPERSAMPLING)
    rays = (supersampled.unproject(supersampled.pixel_centres().reshape(-1, 2), 1.0) - camera.position).T.astype(
        np.float32, order="C"
    )
    rays /= np.linalg.norm(rays, axis=0)
    eye = camera.position.astype(np.float32)[:, None]
    distances = trace_rays(eye, rays)
    is_hit = np.isfinite(distances)
    samples = np.zeros((len(is_hit), 4), np.float32)
    samples[is_hit, :3] = _shade_points(eye + distances[is_hit] * rays.compress(is_hit, axis=1))
    samples[:, 3] = is_hit
    blocks = samples.reshape(camera.height, _SUPERSAMPLING, camera.width, _SUPERSAMPLING, 4)
    pixels = blocks.sum(axis=1).sum(axis=2) / _SUPERSAMPLING**2
    return pixels[..., :3].round().clip(0, 255).astype(np.uint8), pixels[..., 3]


def _format_row(*fields: object) -> str:
    return " ".join(map(str, fields)) + "\n"


def _shade_points(points: np.ndarray) -> np.ndarray:
    """(n, 3) colours of (3, n) points on the surface. Shading is Lambertian, so they are view-independent."""
    distances = np.abs([solid.compute_signed_distance(points) for solid in SOLIDS])
    solid_indices = distances.argmin(axis=0)
    colours = np.zeros((len(solid_indices), 3), np.float32)
    for index, (solid, palette) in enumerate(zip(SOLIDS, _PALETTES, strict=True)):
        is_on_solid = solid_indices == index
        solid_points = points.compress(is_on_solid, axis=1)
        normals = compute_normals(solid, solid_points)
        texture = _sample_texture(solid_points)
        albedo = np.stack([np.interp(texture, (-1, 0, 1), channel) for channel in zip(*palette, strict=True)], axis=1)
        diffuse = np.maximum((normals * _LIGHT_DIRECTION).sum(axis=0), 0)
        diffuse *= np.isinf(
            trace_rays(solid_points + 0.1 * normals, np.broadcast_to(_LIGHT_DIRECTION, solid_points.shape))
        )
        ambient_occlusion = (
            1 - 0.4 * np.exp(-np.delete(distances, index, axis=0).compress(is_on_solid, axis=1) / 5)
        ).prod(axis=0)
        colours[is_on_solid] = albedo * ((0.62 + 0.1 * normals[2]) * ambient_occlusion + 0.4 * diffuse)[:, None]
    return colours


@cache
def _make_noise_lattice() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(7)
    return rng.uniform(-1, 1, (_NOISE_CELLS,) * 3).astype(np.float32), Rotation.random(len(_OCTAVES), rng).as_matrix()


def _sample_texture(points: np.ndarray) -> np.ndarray:
    """Solid noise from -1 to 1, whose lattice is larger than the object, so that no patch repeats."""
    lattice, rotations = _make_noise_lattice()
    total = np.zeros(points.shape[1])
    for (size, weight), rotation in zip(_OCTAVES, rotations, strict=True):
        total += weight * map_coordinates(lattice, rotation @ points / size + _NOISE_CELLS / 2, order=1)
    return np.tanh(1.15 * total)


def _sample_visible_points(cameras: list[Camera], count: int, min_views: int) -> np.ndarray:
    # Points that are uniform in a thin shell around a surface project to points that are uniform on it.
    samples = (
        np.random.default_rng(0).uniform(np.subtract(BOUNDS[0], 1), np.add(BOUNDS[1], 1), (40 * count, 3)).T.copy()
    )
    parts = []
    for solid in SOLIDS:
        distances = solid.compute_signed_distance(samples)
        is_near = np.abs(distances) < 0.5
        parts.append(samples[:, is_near] - distances[is_near] * compute_normals(solid, samples[:, is_near]))
    points = np.concatenate(parts, axis=1)
    points = points.compress(compute_unsigned_distance(points) < 1e-4, axis=1)
    observation_counts = np.zeros(points.shape[1], int)
    for camera in cameras:
        eye = camera.position[:, None]
        ranges = np.linalg.norm(points - eye, axis=0)
        observation_counts += np.abs(trace_rays(eye, (points - eye) / ranges) - ranges) < 0.05
    return np.random.default_rng(0).permutation(points.T[observation_counts >= min_views])[:count]
