"""Camera paths for animations: a turntable around the subject, or a spline through keyframes."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.interpolate import CubicSpline, PchipInterpolator
from scipy.spatial.transform import Rotation, RotationSpline

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError

from .controls import Orbit
from .scene_source import SceneSource, fit_camera_to_size


def make_turntable(source: SceneSource, frame_count: int, size: tuple[int, int]) -> list[Camera]:
    """One revolution about the up axis from the initial camera. The end point is excluded, so that it loops."""
    initial_camera = source.compute_initial_camera(*size)
    orbit = replace(Orbit.from_camera(initial_camera, source.compute_pivot(initial_camera), source.up), roll=0.0)
    return [
        orbit.rotate(2 * np.pi * frame_index / frame_count, 0).to_camera(initial_camera)
        for frame_index in range(frame_count)
    ]


def interpolate_keyframes(keyframes: list[Camera], frame_count: int, size: tuple[int, int]) -> list[Camera]:
    """A spline from the first keyframe to the last, which passes through them at equal time intervals."""
    cameras = [fit_camera_to_size(camera, *size) for camera in keyframes]
    knots, times = np.arange(len(cameras)), np.linspace(0, len(cameras) - 1, frame_count)
    eyes = CubicSpline(knots, [camera.position for camera in cameras], bc_type="natural")(times)
    rotations = RotationSpline(knots, Rotation.from_matrix([camera.rotation for camera in cameras]))(times).as_matrix()
    intrinsics = PchipInterpolator(knots, [(camera.fx, camera.fy, camera.cx, camera.cy) for camera in cameras])(times)
    return [
        Camera(*size, fx, fy, cx, cy, np.vstack([np.c_[rotation, -rotation @ eye], (0, 0, 0, 1)]))
        for eye, rotation, (fx, fy, cx, cy) in zip(eyes, rotations, intrinsics.tolist(), strict=True)
    ]


def read_keyframes(path: Path) -> list[Camera]:
    """Reads a JSON list of cameras, the format of the viewer's keyframe files and of a run's `cameras.json`."""
    try:
        cameras = [Camera.from_json(entry) for entry in json.loads(path.read_bytes())]
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise DdgsError(f"cannot read {path}: it is not a list of cameras ({error!r:.100})") from error
    if len(cameras) < 2:
        raise DdgsError(f"cannot read {path}: a path needs two cameras or more, but it has {len(cameras)}")
    for number, camera in enumerate(cameras, 1):
        if not (
            np.isfinite([*camera.intrinsics.flat, *camera.camera_from_world.flat]).all()
            and min(camera.width, camera.height, camera.fx, camera.fy, np.linalg.det(camera.rotation)) > 0
            and np.allclose(camera.rotation @ camera.rotation.T, np.eye(3), atol=1e-2)
        ):
            raise DdgsError(
                f"cannot read {path}: camera {number} needs a rigid pose, and a positive size and focal length"
            )
    return cameras
