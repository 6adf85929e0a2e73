"""Converts the settings and checkpoint of a version 1 run to the current version."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from taichi_ddgs.train.settings import MAX_FLOAT

RENAMED_SETTINGS = {
    "nominal_steps": "reference_step_count",
    "min_visits": "min_steps_per_view",
    "halvings": "initial_pyramid_level",
    "halved_until": "coarse_to_fine_end_fraction",
    "halve_filter": "scale_filter_with_level",
    "long_side": "max_image_size",
    "polish_depths": "refine_depth_maps",
    "start": "init_method",
    "start_gaussians": "init_point_count",
    "stereo_pixels": "stereo_max_pixel_count",
    "position_rates": "position_lr_range",
    "position_unit": "position_lr_unit",
    "drift_rate": "min_position_lr_per_scale",
    "scale_rate": "scale_lr",
    "rotation_rate": "rotation_lr",
    "opacity_rate": "opacity_lr",
    "colour_rate": "sh_dc_lr",
    "harmonics_rate": "sh_rest_lr",
    "last_rate_share": "final_lr_ratio",
    "pose_rates": "pose_lr_range",
    "gradient_weight": "image_gradient_weight",
    "solid_subject": "supervise_alpha_in_mask",
    "distortion_focal": "distortion_reference_focal",
    "distortion_from": "distortion_start_fraction",
    "normal_from": "normal_start_fraction",
    "match_from": "match_start_fraction",
    "glare_until": "highlight_mask_end_fraction",
    "switch_until": "switch_end_fraction",
    "thinning": "min_log_scale_decay",
    "short_run_thinning": "short_run_log_scale_decay",
    "densify_from": "densify_start_fraction",
    "densify_until": "densify_end_fraction",
    "densify_by": "densify_score",
    "paced_growth": "use_linear_growth",
    "split_size": "split_scale_threshold",
}


def migrate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Renames the settings and clamps them to today's ranges. Those that version 1 lacks default to its behaviour."""
    renamed = {RENAMED_SETTINGS.get(name, name): value for name, value in settings.items()}
    return {name: _clamp_value(name, value) for name, value in renamed.items()}


def _clamp_value(name: str, value: Any) -> Any:
    """Version 1 had no upper limit for floats."""
    if isinstance(value, list):
        return [_clamp_value(name, element) for element in value]
    if not isinstance(value, int | float):
        return value
    return min(value, 1 if name.endswith("_fraction") or name == "ssim_weight" else int(MAX_FLOAT))


def migrate_checkpoint(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Version 1 kept the scores before the moments in one table, and the gains before the errors in another."""
    return {
        "step": arrays["step"],
        "near_plane": arrays["near"],
        "parameters": arrays["values"],
        "densification_scores": arrays["optimiser"][:, :2],
        "adam_moments": arrays["optimiser"][:, 2:],
        "exposure_gains": arrays["tallies"][:, :3],
        "squared_errors": arrays["tallies"][:, 3],
        "pose_corrections": arrays["poses"],
        "initial_poses": arrays["aligned"],
        "seconds": arrays["seconds"],
    }
