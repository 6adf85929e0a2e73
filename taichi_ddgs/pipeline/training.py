"""The stages from a capture to a scene: poses, stereo and training. The command and the library both run these."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from taichi_ddgs.capture import Capture
from taichi_ddgs.device import runtime
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.pipeline.stage_store import StageStore, describe_training_views, open_temporary_store
from taichi_ddgs.pipeline.stereo_stage import run_stereo_stage
from taichi_ddgs.train.checkpoint import get_checked_array
from taichi_ddgs.train.config import TrainingConfig, apply_overrides, scale_config_to_view_count
from taichi_ddgs.train.fine_tuning import convert_initial_scene, get_fine_tuning_overrides
from taichi_ddgs.train.initialisation import initialise_gaussians
from taichi_ddgs.train.losses.alpha import AlphaLoss
from taichi_ddgs.train.losses.custom import LossFunction
from taichi_ddgs.train.models.poses import PoseRefinement
from taichi_ddgs.train.pose_alignment import align_poses
from taichi_ddgs.train.presets import PRESETS, resolve_preset_name, select_preset_name
from taichi_ddgs.train.trainer import Trainer, TrainerState
from taichi_ddgs.train.views import TrainingViews


def train_scene(
    capture: Capture,
    preset: str = "default",
    *,
    quality: str | None = None,
    initial_scene: Scene | None = None,
    losses: Sequence[LossFunction] = (),
    callbacks: Sequence[Callable[[Trainer], object]] = (),
    every: int = 100,
    progress: Progress = ignore_progress,
    **overrides: Any,
) -> Scene:
    """Trains on `capture` as `ddgs-train` does, but keeps no files. `overrides`, such as `steps`, alter the preset.

    `quality` is draft, standard or best, and applies to the default preset. None means best on a GPU, else standard.
    Each of `losses` is called in every step, and adds its gradient to the preset's. Each of `callbacks` is called after
    `every` steps and after the last, and may raise StopIteration to end training there. `initial_scene`, in the
    capture's frame, replaces the preset's initialisation.
    """
    if every < 1:
        raise DdgsError(f"every must be at least 1, not {every}")
    if initial_scene is not None:
        overrides = get_fine_tuning_overrides(initial_scene) | overrides
    preset_name = resolve_preset_name(select_preset_name(preset, quality), runtime.start())
    config = apply_overrides(PRESETS[preset_name], overrides)
    config = scale_config_to_view_count(config, len(capture.training_views), overrides)
    if "max_image_size" in overrides or not capture.has_explicit_size:
        capture = capture.limit_image_size(config.pipeline.max_image_size)
    if not config.pipeline.use_input_depth:
        capture = capture.without_depth()
    with open_temporary_store() as store:
        trainer = create_trainer(capture, config, store, progress, initial_scene=initial_scene, losses=losses)
    while not trainer.finished:
        trainer.run_steps(every, measure_losses=bool(callbacks))
        progress("Training", trainer.step, config.schedule.steps)
        try:
            for callback in callbacks:
                callback(trainer)
        except StopIteration:
            break
    return trainer.scene()


def create_trainer(
    capture: Capture,
    config: TrainingConfig,
    store: StageStore,
    progress: Progress = ignore_progress,
    *,
    checkpoint: TrainerState | None = None,
    initial_scene: Scene | None = None,
    losses: Sequence[LossFunction] = (),
) -> Trainer:
    """A trainer at the checkpoint's step, or else at step 0, after the stages that come before training."""
    poses = None
    if config.get_section(PoseRefinement.Config).refine_poses:
        if checkpoint is not None:
            poses = get_checked_array(checkpoint, "initial_poses", (len(capture.training_views), 4, 4))
        elif initial_scene is None:
            poses = run_pose_stage(capture, config, store, progress)
    views = TrainingViews(capture, poses, config.get_section(AlphaLoss.Config).supervise_alpha_in_mask)
    initialises_from_stereo = checkpoint is None and initial_scene is None and config.initialisation.needs_stereo(views)
    if initialises_from_stereo or any(component.needs_stereo for component, _ in config.list_components()):
        views.stereo = run_stereo_stage(capture, views, config.initialisation.stereo_max_pixel_count, store, progress)
    if checkpoint is not None:
        return Trainer(views, config, checkpoint, losses)
    if initial_scene is not None:
        return Trainer(views, config, convert_initial_scene(initial_scene, views, config.model), losses)
    budget = config.model.compute_budget(views.pixel_count, runtime.start().memory)
    return Trainer(views, config, initialise_gaussians(views, config.initialisation, budget), losses)


def run_pose_stage(capture: Capture, config: TrainingConfig, store: StageStore, progress: Progress) -> np.ndarray:
    """The training views' `camera_from_world`, corrected on a coarse scene."""

    def write_poses(path: Path) -> None:
        cameras = align_poses(capture, config.model.sh_degree, progress)
        np.savez(path, poses=[camera.camera_from_world for camera in cameras])

    def read_poses(path: Path) -> np.ndarray:
        with np.load(path) as arrays:
            return arrays["poses"]

    inputs = *describe_training_views(capture), config.model.sh_degree
    return store.get_result("poses", inputs, write_poses, read_poses)
