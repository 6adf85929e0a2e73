"""A first, coarse fit that corrects rough poses, since stereo needs them right to about a pixel."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Capture
from taichi_ddgs.geometry.normalisation import project_into_image
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.images.cache import LEVEL_COUNT
from taichi_ddgs.train.config import TrainingConfig, apply_overrides
from taichi_ddgs.train.initialisation import initialise_gaussians
from taichi_ddgs.train.presets import PRESETS
from taichi_ddgs.train.trainer import Trainer
from taichi_ddgs.train.views import TrainingViews

_STEPS_PER_VIEW = 70
"""Each moves a pose by a fraction of a pixel, so fewer correct smaller errors."""
_COARSEST_SIDE = 100
"""In pixels. At this size a pose that is a degree off is still within a pixel or two of its optimum."""
_MAX_GAUSSIANS = 20_000
"""Too few to overfit wrong poses."""


def align_poses(capture: Capture, sh_degree: int, progress: Progress = ignore_progress) -> list[Camera]:
    """The training cameras, fitted together with a temporary scene. `sh_degree` only spares compiling for another."""
    cameras, views = [view.camera for view in capture.training_views], TrainingViews(capture)
    config = _build_coarse_config(cameras, sh_degree)
    if config.initialisation.needs_stereo(views):
        views.stereo = views.estimate_stereo(config.initialisation.stereo_max_pixel_count, progress)
    trainer = Trainer(views, config, initialise_gaussians(views, config.initialisation, _MAX_GAUSSIANS))
    for _ in trainer.iterate_time_slices():
        progress("Aligning poses", trainer.step, config.schedule.steps)
    scene = trainer.scene()
    points = scene.gaussians.means[:: len(scene.gaussians) // 200 + 1] + scene.offset
    return restore_gauge(trainer.world_cameras(), cameras, points)


def _build_coarse_config(cameras: Sequence[Camera], sh_degree: int) -> TrainingConfig:
    """The colour and alpha losses alone, on photographs that grow from `_COARSEST_SIDE`."""
    side = np.median([max(camera.width, camera.height) for camera in cameras])
    level = int(np.clip(np.round(np.log2(side / _COARSEST_SIDE)), 0, LEVEL_COUNT - 1))
    steps = _STEPS_PER_VIEW * len(cameras)
    disabled: tuple[str, ...] = (
        "switch_end_fraction",
        "match_weight",
        "normal_weight",
        "distortion_weight",
        "laplacian_weight",
    )
    disabled += "depth_weight", "transient_threshold"
    overrides = {
        "steps": steps,
        "reference_step_count": max(steps, 100),
        "sh_degree": sh_degree,
        "sh_interval": 10**7,
        "max_gaussians": _MAX_GAUSSIANS,
        "init_method": "sparse",
        "init_point_count": 8000,
        "stereo_max_pixel_count": 8000,
        "initial_pyramid_level": level,
        "coarse_to_fine_end_fraction": 1.0 if level > 1 else 0.5,
        "scale_filter_with_level": False,
        "densify_score": "gradient",
        "image_gradient_weight": 0,
        "position_lr_range": (0.1 * 2**level, 0.05),
        "pose_lr_range": (0.12 * 2**level, 0.03),
        "refine_poses": True,
        "calibrate_exposure": False,
        "prefer_sharp_views": False,
    }
    return apply_overrides(PRESETS["standard"], overrides | dict.fromkeys(disabled, 0))


def restore_gauge(cameras: Sequence[Camera], originals: Sequence[Camera], points: np.ndarray) -> list[Camera]:
    """`cameras` under the one similarity that makes them project `points` most nearly as `originals` do.

    Photographs leave that similarity free, and it would otherwise move the result out of the capture's frame.
    """
    pivot = np.median(points, axis=0)
    radius = np.median(np.linalg.norm(points - pivot, axis=1))
    observations = [project_into_image(camera, points)[:2] for camera in originals]

    def transform_cameras(similarity: np.ndarray) -> list[Camera]:
        rotation = np.eye(4)
        rotation[:3, :3] = Rotation.from_rotvec(similarity[:3]).as_matrix()
        scale = np.exp(similarity[3])
        centred = (camera.recentred(pivot + radius * similarity[4:]) for camera in cameras)
        rotated = (replace(camera, camera_from_world=camera.camera_from_world @ rotation) for camera in centred)
        return [camera.recentred(-pivot * scale, scale) for camera in rotated]

    def compute_residuals(similarity: np.ndarray) -> np.ndarray:
        pairs = zip(transform_cameras(similarity), observations, strict=True)
        return np.concatenate([(camera.project(points)[0] - pixels)[seen].ravel() for camera, (seen, pixels) in pairs])

    return transform_cameras(least_squares(compute_residuals, np.zeros(7), jac="3-point", loss="soft_l1", f_scale=10).x)
