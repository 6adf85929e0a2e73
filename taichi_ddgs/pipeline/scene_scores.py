"""The metrics and the preview of a run's scene."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from taichi_ddgs.capture import Capture, View
from taichi_ddgs.evaluate.images import score_views
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.host.progress import Progress
from taichi_ddgs.pipeline.inria_output import is_rendered_capture
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.render.shading import render_image

_MAX_SCORED_TRAINING_VIEWS = 100
"""More views give a more precise `train_psnr`; each costs one render and one image decode."""


def evaluate_scene(scene: Scene, capture: Capture, preview_path: Path, progress: Progress) -> dict[str, Any]:
    """Scores the scene as it is saved, and renders its preview."""
    renderer, flat_count = Renderer(scene), int(scene.gaussians.is_flat.sum())
    views, camera = capture.training_views, (capture.test_views or capture.views)[0].camera
    metrics: dict[str, Any] = {"gaussians_2d": flat_count, "gaussians_3d": len(scene.gaussians) - flat_count}
    metrics |= {"width": camera.width, "height": camera.height}
    metrics |= {"training_views": len(views), "test_views": len(capture.test_views)}
    if not is_rendered_capture(capture):
        sampled_views = views[:: -(-len(views) // _MAX_SCORED_TRAINING_VIEWS)]
        metrics |= score_split(renderer, sampled_views, "train", ("psnr",), progress)
        metrics |= score_split(renderer, capture.test_views, "test", ("psnr", "ssim"), progress)
    with replace_file_atomically(preview_path) as partial_path:
        panels = [render_image(renderer, camera, mode) for mode in ("colour", "normal", "dimension")]
        Image.fromarray(np.hstack(panels)).save(partial_path)
    return metrics


def score_split(
    renderer: Renderer, views: Sequence[View], split: str, metrics: Sequence[str], progress: Progress
) -> dict[str, float]:
    """Each metric's mean under the name `<split>_<metric>`. No views give no metrics."""
    if not views:
        return {}
    scores = score_views(
        lambda camera: renderer.render(camera, "colour").colour, views, metrics=metrics, progress=progress
    )
    return {f"{split}_{name}": value for name, value in scores.items()}
