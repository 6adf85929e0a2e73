"""A saved scene that a run starts from, or that it imports without training."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from taichi_ddgs.capture import Capture, load_photos
from taichi_ddgs.capture.discovery.files import hash_file
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.files import resolve_scene_path
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.host.atomic import get_partial_path
from taichi_ddgs.pipeline.inria_output import InriaOutput
from taichi_ddgs.pipeline.run import Run
from taichi_ddgs.render.renderer import Renderer

_CHECKED_VIEW_COUNT = 5
_MIN_CORRELATION = 0.5
"""Between a render and its photograph. Higher also refuses rough scenes, and lower accepts more wrong frames."""


@dataclass(frozen=True)
class SavedScene:
    path: Path
    digest: str
    """Of the file. `settings.json` stores it in place of the path, which would reveal directory names."""

    @classmethod
    def find(cls, path: Path) -> Self:
        """`path` is a splat file, a run, or an output directory of 3DGS."""
        inria_output = InriaOutput.find_containing(path)
        path = inria_output.scene_path if inria_output else resolve_scene_path(path)
        return cls(path.absolute(), hash_file(path).hex()[:12])

    def copy_estimated_poses(self, work_directory: Path) -> None:
        """If the scene is a run's, copies that run's cached poses. Estimating them again would give another frame."""
        run = Run.find_containing(self.path)
        for source in run.final_directory.glob(f"poses-{'[0-9a-f]' * 12}/") if run else ():
            if not (target := work_directory / source.name).exists():
                shutil.copytree(source, get_partial_path(target), dirs_exist_ok=True).rename(target)

    def apply_refined_cameras(self, capture: Capture) -> Capture:
        """If the scene is a run's, `capture` with that run's cameras, which pose refinement may have corrected."""
        run = Run.find_containing(self.path)
        if run is None or run.read_settings().get("fingerprint") != capture.fingerprint:
            return capture
        cameras = {view.name: view.camera for view in run.read_views()}
        return capture.with_training_cameras([cameras.get(view.name, view.camera) for view in capture.training_views])


def check_scene_frame(scene: Scene, capture: Capture, scene_path: Path) -> None:
    """Refuses a scene whose renders, where it is opaque, do not resemble the photographs."""
    views = capture.training_views[:: -(-len(capture.training_views) // _CHECKED_VIEW_COUNT)]
    renderer, correlations = Renderer(scene), []
    for view, photo in zip(views, load_photos(views), strict=True):
        frame = renderer.render(view.camera, "colour")
        is_compared = (frame.alpha > 0.5) & (True if photo.valid is None else photo.valid)
        if photo.subject is not None:  # a plain backdrop around the subject correlates in any frame
            is_compared &= photo.subject
        if is_compared.any():
            rendered, target = (
                image[is_compared] - image[is_compared].mean(axis=0) for image in (frame.colour.clip(0, 1), photo.rgb)
            )
            correlations.append((rendered * target).sum() / (np.linalg.norm(rendered) * np.linalg.norm(target) + 1e-9))
    correlation = float(np.median(correlations or [0]))
    if not correlation >= _MIN_CORRELATION:
        raise DdgsError(
            f"{scene_path} does not match the photographs of {capture.name} from their cameras (correlation "
            f"{correlation:.2f}, below {_MIN_CORRELATION}). It must be in the frame of the capture's own poses; "
            "nerfstudio and gsplat save theirs in a normalised frame unless that is disabled"
        )
