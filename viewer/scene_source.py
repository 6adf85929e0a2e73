"""The viewer's input: a scene and, for a run directory, its views, photographs, meshes and edits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.model import Photo
from taichi_ddgs.formats.files import load_scene, resolve_scene_path
from taichi_ddgs.formats.report import Report, discard_report
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.framing import FIELD_OF_VIEW, Subject
from taichi_ddgs.geometry.normalisation import project_into_image
from taichi_ddgs.geometry.up_direction import find_up_direction
from taichi_ddgs.pipeline.edits import Edits, load_edits
from taichi_ddgs.pipeline.run import Run, RunView


@dataclass(eq=False)
class SceneSource:
    name: str
    scene: Scene
    views: Sequence[RunView] = ()
    load_photograph: Callable[[int], Photo] | None = None
    """Loads a view's photograph, by the view's index."""
    mesh_path: Path | None = None
    up_override: np.ndarray | None = None
    """Overrides the scene's up direction."""
    textured_mesh_path: Path | None = None
    edits: Edits = field(default_factory=Edits)
    """They are drawn, but `scene` and all cameras stay in the capture's frame."""
    run: Run | None = None
    """The run that changes to `edits` are saved in."""
    fov_degrees: float | None = None
    """Overrides the initial camera's vertical field of view."""

    @cached_property
    def subject(self) -> Subject:
        return Subject.from_scene(self.scene)

    @property
    def up(self) -> np.ndarray:
        if self.up_override is not None:
            return self.up_override
        return self._scene_up if self.edits.level is None else np.array(self.edits.level.rotation[2])

    @cached_property
    def _scene_up(self) -> np.ndarray:
        return find_up_direction(self.scene, self.subject)

    @property
    def stored_camera(self) -> Camera | None:
        """A camera that the scene was trained from, if any is known."""
        return self.scene.camera or (self.views[0].camera.to_upright() if self.views else None)

    @cached_property
    def _camera_target(self) -> np.ndarray | None:
        if self.stored_camera is None:
            return self.subject.centre
        return self.subject.estimate_camera_target([view.camera for view in self.views])

    def compute_pivot(self, camera: Camera) -> np.ndarray:
        """The point to orbit about: the cropped content's centre or what the cameras aim at, if `camera` sees it."""
        target = self._camera_target
        if self.edits.crop is not None:
            points = self.subject.points[self.edits.is_inside_crop(self.subject.points)]
            target = np.quantile(points, [0.02, 0.98], axis=0).mean(axis=0) if len(points) else target
        if target is not None and project_into_image(camera, target)[0]:
            return target
        return camera.position + self.subject.compute_pivot_depth(camera) * camera.rotation[2]

    def compute_initial_camera(self, width: int, height: int) -> Camera:
        stored_camera = self.stored_camera
        return (
            self.subject.compute_camera(self.up, width, height, self.fov_degrees or FIELD_OF_VIEW)
            if stored_camera is None
            else set_field_of_view(fit_camera_to_size(stored_camera, width, height), self.fov_degrees)
        )


def open_source(
    path: Path, up: np.ndarray | None = None, report: Report = discard_report, *, use_edits: bool = True
) -> SceneSource:
    """Reads a splat file or a run. A run's photographs and mesh are loaded on first use."""
    scene = load_scene(path, report=report)
    scene_path = resolve_scene_path(path).resolve()
    run = Run.find_containing(path)
    if run is None:
        name_path = scene_path.parent if scene_path.name in ("meta.json", "scene.ply") else scene_path
        return SceneSource(name_path.name, scene, up_override=up)
    load_capture_once = cache(run.load_capture)
    mesh_path, textured_mesh_path = (
        path if path.is_file() else None for path in (run.mesh_path, run.textured_mesh_path)
    )
    return SceneSource(
        scene_path.parent.name,
        scene,
        run.read_views(),
        lambda index: load_capture_once().views[index].load(),
        mesh_path,
        up,
        textured_mesh_path,
        load_edits(run) if use_edits else Edits(),
        run if use_edits else None,
    )


def set_field_of_view(camera: Camera, fov_degrees: float | None) -> Camera:
    """`camera` with the focal length at which its height spans `fov_degrees`, unless that is None."""
    if fov_degrees is None:
        return camera
    focal_length = float(camera.height / 2 / np.tan(np.radians(fov_degrees) / 2))
    return replace(camera, fx=focal_length * camera.fx / camera.fy, fy=focal_length)


def fit_camera_to_size(camera: Camera, width: int, height: int) -> Camera:
    """The same pose with square pixels, and the narrowest field of view at this size that contains `camera`'s."""
    scale = min(width * camera.fx / camera.width, height * camera.fy / camera.height)
    cx = width / 2 + (camera.cx - camera.width / 2) * scale / camera.fx
    cy = height / 2 + (camera.cy - camera.height / 2) * scale / camera.fy
    return Camera(width, height, scale, scale, cx, cy, camera.camera_from_world)
