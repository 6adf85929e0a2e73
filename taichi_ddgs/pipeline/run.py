"""A run directory: the files that training writes and the other commands read."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Capture, load_capture
from taichi_ddgs.capture.discovery.files import RUN_SETTINGS_NAME, RUN_VERSION_KEY, is_run_directory
from taichi_ddgs.errors import DdgsError, is_resource_exhausted
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.pipeline.capture_path import decode_path, encode_path_from_root, encode_relative_path, guess_paths
from taichi_ddgs.train.migration import migrate_settings

VERSION = 2
STAGE_DIRECTORY_NAME = "stages"
_REPLACEMENT_NAME = "ddgs-replacement"


@dataclass(frozen=True)
class CaptureSource:
    """A capture on disk, and the options of `load_capture`."""

    path: str
    """Absolute, or relative to the run directory. In `settings.json` it is encoded: see `capture_path`."""
    downscale: float | None = None
    holdout: int = 0
    masks: str = "auto"
    long_side: int = 1600
    use_depth: bool = True

    def load(
        self, run_directory: Path, progress: Progress = ignore_progress, *, check_consistency: bool = True
    ) -> Capture:
        """A capture that a run was trained on needs no `check_consistency`: its fingerprint identifies it."""
        options = asdict(self)
        options["check_consistency"] = check_consistency
        del options["use_depth"]
        path = run_directory / options.pop("path")
        capture = load_capture(path, work_dir=run_directory, progress=progress, **options)
        return capture if self.use_depth else capture.without_depth()


@dataclass(frozen=True)
class RunView:
    name: str
    camera: Camera
    held_out: bool


@dataclass(frozen=True)
class Run:
    directory: Path

    scene_path = property(lambda run: run.directory / "scene.ply")
    mesh_path = property(lambda run: run.directory / "mesh.ply")
    textured_mesh_path = property(lambda run: run.directory / "mesh.glb")
    preview_path = property(lambda run: run.directory / "preview.png")
    checkpoint_path = property(lambda run: run.directory / "checkpoint.npz")
    settings_path = property(lambda run: run.directory / RUN_SETTINGS_NAME)
    cameras_path = property(lambda run: run.directory / "cameras.json")
    metrics_path = property(lambda run: run.directory / "metrics.json")
    edits_path = property(lambda run: run.directory / "edits.json")
    history_path = property(lambda run: run.directory / "history.csv")
    report_path = property(lambda run: run.directory / "report.html")
    demo_capture_directory = property(lambda run: run.directory / "demo_capture")

    @property
    def replacement(self) -> "Run":
        """The run that `--overwrite` builds, and that replaces this one when it is complete."""
        return Run(self.directory / _REPLACEMENT_NAME)

    @property
    def final_directory(self) -> Path:
        """The directory that holds the cached poses and frames, and that the capture's path is relative to."""
        directory = self.directory.resolve()
        return directory.parent if directory.name == _REPLACEMENT_NAME else directory

    @property
    def stage_directory(self) -> Path:
        """A run shares it with its replacement, since each result is named by its inputs."""
        return self.final_directory / STAGE_DIRECTORY_NAME

    @classmethod
    def find_containing(cls, path: Path) -> "Run | None":
        """The run whose directory or `scene.ply` is `path`."""
        run = cls(path.parent if path.name == "scene.ply" else path)
        return run if is_run_directory(run.directory) else None

    @classmethod
    def open(cls, path: Path) -> "Run":
        run = cls.find_containing(path)
        if run is None:
            raise DdgsError(f"{path} is not a run directory: it has no settings.json written by ddgs-train")
        return run

    def list_files(self) -> list[Path]:
        """The output paths. The settings are last, so that a partly deleted run is still recognised as one."""
        outputs = [self.scene_path, self.mesh_path, self.textured_mesh_path, self.preview_path, self.metrics_path]
        outputs += [self.history_path, self.report_path, self.edits_path]
        return [*outputs, self.checkpoint_path, self.cameras_path, self.settings_path]

    def has_training_state(self) -> bool:
        return self.checkpoint_path.exists() or self.scene_path.exists()

    def write_description(self, source: CaptureSource, capture: Capture, settings: dict[str, Any]) -> None:
        """Writes the settings with the capture's location and fingerprint, and the cameras unless they exist."""
        self.write_settings(source, settings | {"fingerprint": capture.fingerprint})
        if not self.cameras_path.exists():
            self.write_cameras(capture)

    def write_settings(self, source: CaptureSource, settings: dict[str, Any]) -> None:
        capture_path = self.final_directory / source.path
        location = {
            "capture": asdict(replace(source, path=encode_relative_path(capture_path, self.final_directory))),
            "capture_path_from_root": encode_path_from_root(capture_path),
        }
        write_json(self.settings_path, settings | {RUN_VERSION_KEY: VERSION} | location)

    def write_cameras(self, capture: Capture) -> None:
        views = [{"name": view.name, "held_out": view.held_out} | view.camera.to_json() for view in capture.views]
        write_json(self.cameras_path, views)

    def read_settings(self) -> dict[str, Any]:
        settings = json.loads(self.settings_path.read_bytes())
        if settings[RUN_VERSION_KEY] == 1:
            return settings | {
                name: migrate_settings(settings[name]) for name in ("asked", "recipe") if name in settings
            }
        if settings[RUN_VERSION_KEY] != VERSION:
            raise DdgsError(f"{self.directory} was written by a newer taichi-ddgs; upgrade to open it")
        return settings

    def read_views(self) -> list[RunView]:
        """The cameras at the working resolution, in the capture's frame. It needs no photographs."""
        try:
            entries = json.loads(self.cameras_path.read_bytes())
            return [RunView(str(entry["name"]), Camera.from_json(entry), bool(entry["held_out"])) for entry in entries]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DdgsError(f"cannot read {self.cameras_path}: {error}") from error

    def read_source(self) -> CaptureSource:
        """Its `path` is absolute if the capture is at a recorded location, and otherwise as stored."""
        source = self._read_stored_source()
        return replace(source, path=str(self.find_capture() or source.path))

    def find_capture(self, *, search: bool = False) -> Path | None:
        """The capture's absolute path. `search` also accepts one of the same name near the run, without checking it."""
        return next(self._iterate_capture_paths(search), None)

    def load_capture(self, progress: Progress = ignore_progress) -> Capture:
        """The capture as it was trained on, from the first location whose fingerprint matches."""
        source, fingerprint = self._read_stored_source(), self.read_settings().get("fingerprint")
        errors = []
        # No search if a recorded location exists: a changed capture must be reported, and SfM must not run on another.
        for path in dict.fromkeys(self._iterate_capture_paths(search=self.find_capture() is None)):
            try:
                capture = replace(source, path=str(path)).load(self.final_directory, progress, check_consistency=False)
                if capture.fingerprint != fingerprint:
                    raise DdgsError(
                        f"the photographs or cameras in {path} have changed since {self.directory} was trained"
                    )
            except DdgsError as error:
                if is_resource_exhausted(error):
                    raise
                errors.append(error)
            else:
                return self.apply_stored_cameras(capture)
        if errors and self.find_capture():
            raise errors[0]
        raise DdgsError(
            f"the capture is no longer at {source.path}; set capture.path in {self.settings_path} to its new path"
        )

    def _read_stored_source(self) -> CaptureSource:
        try:
            return CaptureSource(**self.read_settings()["capture"])
        except (KeyError, TypeError) as error:
            raise DdgsError(f"{self.settings_path} has no valid 'capture' entry") from error

    def _iterate_capture_paths(self, search: bool) -> Iterator[Path]:
        encoded_path = str(self._read_stored_source().path)
        yield from decode_path(encoded_path, self.final_directory)
        if path_from_root := self.read_settings().get("capture_path_from_root"):
            yield from decode_path(str(path_from_root), Path(self.final_directory.anchor))
        if search:
            yield from (
                path for path in guess_paths(encoded_path, self.final_directory) if not Run.find_containing(path)
            )

    def apply_stored_cameras(self, capture: Capture) -> Capture:
        """`capture` with the training cameras of `cameras.json`, which pose refinement may have corrected."""
        return capture.with_training_cameras([view.camera for view in self.read_views() if not view.held_out])


def write_json(path: Path, data: Any) -> None:
    with replace_file_atomically(path) as partial_path:
        partial_path.write_text(json.dumps(data, indent=2, allow_nan=False) + "\n", encoding="utf-8")
