"""A whole run, from a capture on disk to the files in its directory. A stage is skipped if its output exists."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Capture
from taichi_ddgs.device import runtime
from taichi_ddgs.device.launch import get_compile_seconds
from taichi_ddgs.device.speed import measure_relative_speed
from taichi_ddgs.errors import DdgsError, describe_error, is_resource_exhausted
from taichi_ddgs.evaluate.perceptual import load_network
from taichi_ddgs.formats import load_scene, save_scene
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.normalisation import estimate_up_direction
from taichi_ddgs.host.atomic import remove_partial_files
from taichi_ddgs.host.interrupts import defer_interrupts, is_interrupted
from taichi_ddgs.host.locking import lock_directory
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.pipeline.edits import load_edits
from taichi_ddgs.pipeline.forecast import estimate_run_seconds, format_duration
from taichi_ddgs.pipeline.georeferencing import store_gps_edits
from taichi_ddgs.pipeline.history import HistoryRecorder, import_tensorboard_writer
from taichi_ddgs.pipeline.replacement import archive_meshes, commit_replacement, discard_replacement, finish_commit
from taichi_ddgs.pipeline.run import CaptureSource, Run, write_json
from taichi_ddgs.pipeline.run_choice import check_existing_outputs
from taichi_ddgs.pipeline.saved_scene import SavedScene, check_scene_frame
from taichi_ddgs.pipeline.scene_scores import evaluate_scene, score_split
from taichi_ddgs.pipeline.stage_store import open_stage_store
from taichi_ddgs.pipeline.training import create_trainer
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.train.checkpoint import get_checked_array, load_checkpoint, save_checkpoint
from taichi_ddgs.train.config import TrainingConfig, apply_overrides, scale_config_to_view_count
from taichi_ddgs.train.fine_tuning import get_fine_tuning_overrides
from taichi_ddgs.train.models.poses import PoseRefinement
from taichi_ddgs.train.presets import PRESETS, QUALITY_OVERRIDES, resolve_preset_name
from taichi_ddgs.train.trainer import Trainer


@dataclass(frozen=True)
class Job:
    """The requested run. Resuming requires equal fields, except for those from `mesh` on."""

    capture: Path
    downscale: float | None = None
    holdout: int = 0
    masks: str = "auto"
    preset: str = "default"
    """A preset or a quality, as `select_preset_name` gives it."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Settings that replace the preset's."""
    initial_scene: SavedScene | None = None
    skip_training: bool = False
    """Imports `initial_scene` as the run's result."""
    mesh: bool = True
    texture: bool = True
    checkpoint_seconds: float = 60.0
    lpips: bool = False
    tensorboard: bool = False

    def get_requested_options(self) -> dict[str, Any]:
        """The options that a resumed run must repeat, as `settings.json` stores them under "asked"."""
        options = {"downscale": self.downscale, "holdout": self.holdout, "masks": self.masks, "preset": self.preset}
        if self.initial_scene:
            options["imported_scene" if self.skip_training else "initial_scene"] = self.initial_scene.digest
        return json.loads(json.dumps(options | self.overrides))


@dataclass(frozen=True)
class Listener:
    """The callbacks through which a front end receives a run's events."""

    log_message: Callable[[str], None] = lambda line: None
    progress: Progress = ignore_progress
    on_training_update: Callable[[Trainer], None] = lambda trainer: None
    """Called before the first step, and then a few times a second."""


class _Stopwatch:
    """The time that a run has taken, over all its attempts, and the part of it that compiled kernels."""

    def __init__(self) -> None:
        self._offsets = -time.monotonic(), -get_compile_seconds()

    def add_earlier_attempts(self, times: Mapping[str, Any]) -> None:
        """`times` are a checkpoint or metrics. Those of earlier versions have no `compile_seconds`."""
        seconds, compile_seconds = self._offsets
        self._offsets = seconds + float(times["seconds"]), compile_seconds + float(times.get("compile_seconds", 0))

    def read_times(self) -> dict[str, float]:
        seconds, compile_seconds = self._offsets
        return {"seconds": seconds + time.monotonic(), "compile_seconds": compile_seconds + get_compile_seconds()}


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped training, and its state was saved."""


def reconstruct_capture(
    job: Job,
    run: Run,
    *,
    resume: bool = False,
    overwrite: bool = False,
    run_id: str | None = None,
    listener: Listener | None = None,
) -> dict[str, Any]:
    """Trains, scores and meshes into `run`, and returns the metrics.

    With `overwrite`, existing outputs stay until the new run is complete. A run that was started with the same
    `run_id` is always resumed, so that repeating the call after a crash loses nothing.
    """
    listener = listener or Listener()
    with lock_directory(run.directory):
        finish_commit(run)
        remove_partial_files(run.directory)
        remove_partial_files(run.replacement.directory)
        remove_partial_files(run.stage_directory)
        target, resume = _select_target(job, run, resume, overwrite, run_id)
        try:
            metrics = _run_stages(job, target, resume, run_id, listener)
        except Exception as error:
            if is_resource_exhausted(error):
                error.add_note(f"to continue, use --resume{' in place of --overwrite' if overwrite else ''}")
            elif target != run:
                discard_replacement(run)
            raise
        if target != run:
            commit_replacement(run)
        return metrics


def _select_target(job: Job, run: Run, resume: bool, overwrite: bool, run_id: str | None) -> tuple[Run, bool]:
    """Chooses between `run` and its replacement, and returns whether it is resumed."""

    def matches_job(candidate: Run) -> bool:
        has_same_options = candidate.read_settings().get("asked") == job.get_requested_options()
        return has_same_options and candidate.find_capture() == job.capture.resolve()

    candidates = [candidate for candidate in (run.replacement, run) if Run.find_containing(candidate.directory)]
    matches = [candidate for candidate in candidates if run_id and candidate.read_settings().get("run_id") == run_id]
    if resume and not matches:
        matches = [*filter(matches_job, candidates), *filter(Run.has_training_state, candidates)]
    if matches:
        # A replacement that has saved nothing starts again, since its capture may have been repaired.
        return matches[0], matches[0] == run or matches[0].has_training_state()
    check_existing_outputs(run, resume=resume, overwrite=overwrite)
    if overwrite and any(path.exists() for path in (*run.list_files(), run.replacement.directory)):
        return run.replacement, False
    return run, run in candidates


def _run_stages(job: Job, run: Run, resume: bool, run_id: str | None, listener: Listener) -> dict[str, Any]:
    # A missing extra is reported before anything is written.
    if job.tensorboard:
        import_tensorboard_writer()
    if job.lpips:
        load_network(spatial=False)
    stopwatch = _Stopwatch()
    capture, config, initial_scene = _prepare_run(job, run, resume, run_id, listener)
    if not (run.metrics_path.exists() and run.scene_path.exists()):
        if job.skip_training and initial_scene is not None:
            cameras = [view.camera for view in capture.training_views]
            scene = replace(initial_scene, up=estimate_up_direction(cameras), camera=cameras[0].to_upright())
        else:
            scene, cameras = _run_training(job, run, capture, config, initial_scene, listener, stopwatch)
        archive_meshes(run, [run.mesh_path, run.textured_mesh_path])  # they were made from an unfinished scene
        save_scene(scene, run.scene_path)
        if config.get_section(PoseRefinement.Config).refine_poses:
            capture = capture.with_training_cameras(cameras)
            run.write_cameras(capture)
        metrics: dict[str, Any] = {f"training_{name}": value for name, value in stopwatch.read_times().items()}
        metrics["steps"] = 0 if job.skip_training else config.schedule.steps
        metrics |= evaluate_scene(scene, capture, run.preview_path, listener.progress)
        write_json(run.metrics_path, stopwatch.read_times() | metrics)
        del scene
        stopwatch = _Stopwatch()
    del initial_scene
    run.checkpoint_path.unlink(missing_ok=True)

    from taichi_ddgs.pipeline.report import write_run_report  # its imports would delay the start of training

    metrics = json.loads(run.metrics_path.read_bytes())
    stopwatch.add_earlier_attempts(metrics)
    requested = {run.mesh_path: job.mesh, run.textured_mesh_path: job.mesh and job.texture}
    missing_paths = [path for path, is_requested in requested.items() if is_requested and not path.exists()]
    if missing_paths:
        from taichi_ddgs.evaluate.geometry_files import load_mesh
        from taichi_ddgs.pipeline.meshing import MeshOptions, write_meshes

        try:
            scene, capture = load_scene(run.scene_path), run.apply_stored_cameras(capture)
            options = MeshOptions(config.pipeline.refine_depth_maps, edits=load_edits(run))
            with open_stage_store(run.stage_directory, job.masks) as store:
                mesh = write_meshes(scene, capture, missing_paths, options, store, listener.progress)
        except (DdgsError, OSError, MemoryError, RuntimeError) as error:
            if not is_resource_exhausted(error):  # the report may show why there is no surface
                write_run_report(run, capture, listener.log_message, listener.progress)
            cause = describe_error(error) or error
            raise DdgsError(f"the scene is saved in {run.scene_path}, but meshing failed: {cause}") from error
        if run.mesh_path in missing_paths:
            metrics |= {"mesh_faces": len(mesh.faces), "voxel": mesh.metadata["voxel"]}
        elif "mesh_faces" not in metrics:  # an earlier attempt stopped between mesh.ply and mesh.glb
            metrics |= {"mesh_faces": len(load_mesh(run.mesh_path).faces), "voxel": mesh.metadata["voxel"]}
        metrics["omissions"] = list(mesh.metadata.get("omissions", []))
        for line in metrics["omissions"]:
            listener.log_message(line)
        metrics |= stopwatch.read_times()
        write_json(run.metrics_path, metrics)
    if job.lpips and "test_lpips" not in metrics:  # outside the run's time: on a CPU it can exceed training's
        metrics |= score_split(
            Renderer(load_scene(run.scene_path)), capture.test_views, "test", ("lpips",), listener.progress
        )
        write_json(run.metrics_path, metrics)
    if missing_paths or not run.report_path.exists():
        write_run_report(run, capture, listener.log_message, listener.progress)
    return metrics


def _prepare_run(
    job: Job, run: Run, is_resumed: bool, run_id: str | None, listener: Listener
) -> tuple[Capture, TrainingConfig, Scene | None]:
    """Loads the capture and any initial scene, and checks `job` against the stored settings or writes new ones."""
    requested_options = job.get_requested_options()
    device = runtime.start()
    listener.log_message(f"Device: {device}")
    initial_scene = load_scene(job.initial_scene.path, report=listener.log_message) if job.initial_scene else None
    if is_resumed:
        settings = run.read_settings()
        for name in sorted(requested_options.keys() | settings["asked"].keys()):
            current_value, stored_value = requested_options.get(name), settings["asked"].get(name)
            if current_value != stored_value:
                stored_value, current_value = (
                    "unset" if value is None else value for value in (stored_value, current_value)
                )
                if name == "preset" and QUALITY_OVERRIDES.keys() & {stored_value, current_value}:
                    name = "the quality or preset"
                raise DdgsError(f"cannot resume {run.directory}: {name} was {stored_value}, and is now {current_value}")
        config = apply_overrides(TrainingConfig(), settings["recipe"])
    else:
        preset = resolve_preset_name(job.preset, device)
        fine_tuning_overrides = get_fine_tuning_overrides(initial_scene) if initial_scene else {}
        config = apply_overrides(PRESETS[preset], fine_tuning_overrides | job.overrides)

    source = CaptureSource(
        str(job.capture.resolve()),
        job.downscale,
        job.holdout,
        job.masks,
        config.pipeline.max_image_size,
        config.pipeline.use_input_depth,
    )
    identity = {"asked": requested_options} | ({"run_id": run_id} if run_id else {})
    if not is_resumed and run.directory.resolve() != run.final_directory:
        listener.log_message(f"Working in {run.directory}: the existing outputs are replaced when it is complete.")
        if not run.has_training_state():
            # Loading can take minutes. After a kill, --resume must know that a replacement was requested.
            run.directory.mkdir(exist_ok=True)
            run.write_settings(source, identity)
    if job.initial_scene:
        job.initial_scene.copy_estimated_poses(run.final_directory)
    capture = source.load(run.final_directory, listener.progress, check_consistency=not is_resumed)
    for line in capture.summary:
        listener.log_message(line)
    if job.lpips and not capture.test_views:
        raise DdgsError(f"--lpips scores held-out views, and {capture.name} has none: add --holdout 8")
    if job.initial_scene and initial_scene:
        capture = job.initial_scene.apply_refined_cameras(capture)
        check_scene_frame(initial_scene, capture, job.initial_scene.path)
    if is_resumed:
        if capture.fingerprint != settings["fingerprint"]:
            raise DdgsError(f"cannot resume {run.directory}: the capture's photographs, masks or cameras are different")
    else:
        config = scale_config_to_view_count(config, len(capture.training_views), job.overrides)
        if not job.skip_training:
            listener.log_message(_describe_plan(job, preset, config, capture))
        for path in run.list_files():  # only an abandoned replacement has any
            if path != run.settings_path:
                path.unlink(missing_ok=True)
        if gps_line := store_gps_edits(run, capture):
            listener.log_message(gps_line)
        settings = identity | {"preset": preset, "recipe": config.to_settings(), "device": str(device)}
    run.write_description(source, capture, settings)
    return capture, config, initial_scene


def _describe_plan(job: Job, preset: str, config: TrainingConfig, capture: Capture) -> str:
    cameras, memory_bytes = [view.camera for view in capture.training_views], runtime.start().memory
    budget = config.model.compute_budget(sum(camera.width * camera.height for camera in cameras), memory_bytes)
    seconds = estimate_run_seconds(config, cameras, memory_bytes, measure_relative_speed(), with_mesh=job.mesh)
    label = f"Quality {preset}" if preset in QUALITY_OVERRIDES else f"Preset {preset}"
    if job.preset == "default":
        label += " (this device's default; see --quality)"
    return (
        f"{label}: {config.schedule.steps:,} steps, up to {budget:,} Gaussians. "
        f"Estimated time: about {format_duration(seconds)}."
    )


def _run_training(
    job: Job,
    run: Run,
    capture: Capture,
    config: TrainingConfig,
    initial_scene: Scene | None,
    listener: Listener,
    stopwatch: _Stopwatch,
) -> tuple[Scene, list[Camera]]:
    """Returns the scene and its training cameras."""
    checkpoint = load_checkpoint(run.checkpoint_path) if run.checkpoint_path.exists() else None
    if checkpoint is not None:
        names = {"seconds"} | (checkpoint.keys() & {"compile_seconds"})
        stopwatch.add_earlier_attempts({name: get_checked_array(checkpoint, name, ()) for name in names})
    listener.log_message("Compiling kernels as they are needed; later runs reuse them.")
    with open_stage_store(run.stage_directory, job.masks) as store:
        trainer = create_trainer(
            capture, config, store, listener.progress, checkpoint=checkpoint, initial_scene=initial_scene
        )
    if trainer.views.stereo is not None and trainer.views.stereo.summary:
        listener.log_message(trainer.views.stereo.summary)
    if checkpoint is not None:
        listener.log_message(f"Resuming at step {trainer.step:,}.")
    del checkpoint
    tensorboard_directory = run.directory / "tensorboard" if job.tensorboard else None
    history = HistoryRecorder(trainer, capture.test_views, run.history_path, tensorboard_directory)

    def save_state() -> None:
        history.save()
        times = {name: np.array(seconds) for name, seconds in stopwatch.read_times().items()}
        save_checkpoint(run.checkpoint_path, trainer.get_state() | times)

    with defer_interrupts(), closing(history):
        listener.on_training_update(trainer)
        next_checkpoint_time = time.monotonic() + job.checkpoint_seconds
        for _ in trainer.iterate_time_slices(loss_interval=history.interval):
            times = stopwatch.read_times()
            history.record_row(times["seconds"] - times["compile_seconds"])
            listener.on_training_update(trainer)
            if is_interrupted():
                save_state()
                save_scene(trainer.scene(), run.scene_path)
                raise TrainingInterrupted(
                    f"Training stopped at step {trainer.step:,} and saved {run.scene_path}; use --resume to continue."
                )
            if time.monotonic() >= next_checkpoint_time or trainer.finished:
                save_state()
                next_checkpoint_time = time.monotonic() + job.checkpoint_seconds
    return trainer.scene(), trainer.world_cameras()
