"""The stereo stage. Its depth maps initialise and supervise training, and are the evidence for the mesh."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from taichi_ddgs.capture import Capture
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.host.progress import Progress
from taichi_ddgs.images.cache import scale_camera_to_level
from taichi_ddgs.pipeline.stage_store import StageStore, describe_training_views
from taichi_ddgs.stereo.data_types import StereoMap, StereoResult
from taichi_ddgs.train.views import TrainingViews, identify_views

DEFAULT_MAX_PIXEL_COUNT = 150_000
"""For a scene that was trained without stereo. It is that of the default preset."""
_ARRAY_NAMES = ("colours", "depth", "slopes", "is_measured")
_SCALAR_NAMES = ("tolerance", "summary", "has_sensor_depth")


def find_stereo_evidence(scene: Scene, capture: Capture, store: StageStore, progress: Progress) -> StereoResult:
    """For meshing: the result that `scene` was trained with, if that is of the same views, or else the stage's."""
    record = scene.training
    if (
        record is not None
        and record.stereo is not None
        and record.stereo_views == identify_views(capture.training_views)
    ):
        return record.stereo
    return run_stereo_stage(capture, TrainingViews(capture), DEFAULT_MAX_PIXEL_COUNT, store, progress)


def run_stereo_stage(
    capture: Capture, views: TrainingViews, max_pixel_count: int, store: StageStore, progress: Progress
) -> StereoResult:
    """In the normalised frame of `views`. A stored result is used whatever its resolution."""

    def write_maps(path: Path) -> None:
        stereo = views.estimate_stereo(max_pixel_count, progress)
        if any(loaders := [view.load_depth for view in views.views]):
            from taichi_ddgs.stereo.input_depth import merge_input_depths  # OpenCV's import would delay other runs

            stereo = merge_input_depths(stereo, loaders, views.points, progress)
        level = round(np.log2(views.cameras[0].fx / stereo.maps[0].camera.fx))
        arrays = {f"{name}_{k}": getattr(view, name) for k, view in enumerate(stereo.maps) for name in _ARRAY_NAMES}
        np.savez(path, level=level, **{name: getattr(stereo, name) for name in _SCALAR_NAMES}, **arrays)

    def read_maps(path: Path) -> StereoResult:
        with np.load(path) as file:
            cameras = [scale_camera_to_level(camera, int(file["level"])) for camera in views.cameras]
            maps = [
                StereoMap(camera, *(file[f"{name}_{k}"] for name in _ARRAY_NAMES)) for k, camera in enumerate(cameras)
            ]
            scalars = {name: file[name].item() for name in _SCALAR_NAMES if name in file}
            return StereoResult(maps, scene_scale=views.normalisation.scene_scale, **scalars)

    poses = zip(capture.training_views, views.initial_poses, strict=True)
    posed = capture.with_training_cameras([replace(view.camera, camera_from_world=pose) for view, pose in poses])
    return store.get_result("stereo", describe_training_views(posed), write_maps, read_maps)
