"""Training that starts from a saved scene."""

from dataclasses import replace
from typing import Any

import numpy as np

from taichi_ddgs.device import runtime
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.geometry.normalisation import project_into_image
from taichi_ddgs.train.initialisation import normalise_gaussians
from taichi_ddgs.train.model import ModelConfig
from taichi_ddgs.train.views import TrainingViews

_VISIBILITY_SAMPLE_COUNT = 10_000
_LR_SCALE = 0.3
"""Higher converges further in a long run. At 1, the first steps of Adam cost a trained scene about 1 dB."""


def get_fine_tuning_overrides(scene: Scene) -> dict[str, Any]:
    """Settings that keep what `scene` has learnt: its harmonics, and detail that the coarse phase would blur."""
    overrides = {"sh_interval": 0, "coarse_to_fine_end_fraction": 0, "fixed_lr_scale": _LR_SCALE}
    overrides["fit_background"] = False
    return overrides | ({"sh_degree": scene.gaussians.sh_degree} if scene.gaussians.sh_degree else {})


def convert_initial_scene(scene: Scene, views: TrainingViews, config: ModelConfig) -> Gaussians:
    """All of the scene's Gaussians, in the normalised frame. `max_gaussians` limits only their growth."""
    gaussians = normalise_gaussians(scene, views.normalisation)
    capacity = replace(config, max_gaussians=2**31).compute_budget(2**62, runtime.start().memory)
    if len(gaussians) > capacity:
        raise DdgsError(f"the initial scene has {len(gaussians):,} Gaussians; this device can train {capacity:,}")
    sample = gaussians.means[:: len(gaussians) // _VISIBILITY_SAMPLE_COUNT + 1]
    if not any(project_into_image(camera, sample)[0].any() for camera in views.cameras):
        raise DdgsError("no camera sees the initial scene; it must be in the capture's coordinate frame")
    # Unit length gives the rotations' learning rate its usual effect.
    rotations = gaussians.rotations_wxyz / np.linalg.norm(gaussians.rotations_wxyz, axis=1, keepdims=True)
    sh = gaussians.sh[:, : (config.sh_degree + 1) ** 2]
    return replace(gaussians, rotations_wxyz=rotations, sh=sh)
