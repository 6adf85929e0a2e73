"""The named configurations. A section's defaults are the values that 3DGS and 2DGS publish."""

from taichi_ddgs.device.hardware import Device
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.train.config import PipelineConfig, TrainingConfig, apply_overrides
from taichi_ddgs.train.initialisation import InitialisationConfig
from taichi_ddgs.train.losses.alpha import AlphaLoss
from taichi_ddgs.train.losses.depth import DepthLoss
from taichi_ddgs.train.losses.distortion import DistortionLoss
from taichi_ddgs.train.losses.highlight_weights import HighlightWeights
from taichi_ddgs.train.losses.multi_view import MultiViewLoss
from taichi_ddgs.train.losses.normal import NormalLoss
from taichi_ddgs.train.losses.opacity import OpacityPenalty
from taichi_ddgs.train.losses.photometric import PhotometricConfig
from taichi_ddgs.train.losses.transient_weights import TransientWeights
from taichi_ddgs.train.model import ModelConfig
from taichi_ddgs.train.models.calibration import PhotometricCalibration
from taichi_ddgs.train.optimiser import OptimiserConfig
from taichi_ddgs.train.schedule import Schedule
from taichi_ddgs.train.strategy.densification import Densification
from taichi_ddgs.train.strategy.dimension_switch import DimensionSwitch

_PHOTOGRAPHS_ONLY = PipelineConfig(use_input_depth=False)

_3DGS = TrainingConfig(
    model=ModelConfig(projection="affine"),
    optimiser=OptimiserConfig(opacity_lr=0.025, sparse_updates=False),
    pipeline=_PHOTOGRAPHS_ONLY,
    components=(Densification.Config(prune_opacity=0.005, inherit_moments=False),),
)
_2DGS = TrainingConfig(
    model=ModelConfig(projection="2dgs"),
    initialisation=InitialisationConfig(init_method="sparse discs"),
    optimiser=OptimiserConfig(sparse_updates=False),
    pipeline=_PHOTOGRAPHS_ONLY,
    components=(
        DistortionLoss.Config(distortion_min_start_step=500),
        NormalLoss.Config(normal_weight=0.05, edge_aware_normals=False, normal_loss_per_splat=False),
        Densification.Config(inherit_moments=False),
    ),
)
_PAPER = TrainingConfig(
    optimiser=OptimiserConfig(sparse_updates=False),
    photometric=PhotometricConfig(image_gradient_weight=0.3, laplacian_weight=0.7),
    pipeline=_PHOTOGRAPHS_ONLY,
    components=(
        # 8.6 is the published 1000, in our unit-free form of the loss (docs/method.md).
        DistortionLoss.Config(distortion_weight=8.6, distortion_min_start_step=500),
        NormalLoss.Config(normal_weight=0.05),
        DimensionSwitch.Config(switch_end_fraction=0.4),
        Densification.Config(inherit_moments=False),
    ),
)
_DEFAULT = TrainingConfig(
    Schedule(
        steps=2400, reference_step_count=2000, min_steps_per_view=30, sh_interval=100, coarse_to_fine_end_fraction=0.3
    ),
    ModelConfig(
        max_gaussians=200_000,
        gaussians_per_view=4000,
        pixels_per_gaussian=40,
        scale_filter_with_level=True,
        plane_normals=True,
        surface_thickness=3,
    ),
    InitialisationConfig(init_method="stereo", init_point_count=80_000, stereo_max_pixel_count=150_000),
    OptimiserConfig(
        position_lr_range=(0.15, 0.01),
        position_lr_unit="pixel",
        min_position_lr_per_scale=0.02,
        scale_lr=0.015,
        rotation_lr=4e-3,
        sh_dc_lr=0.01,
        sh_rest_lr=3e-3,
        final_lr_ratio=0.2,
    ),
    PhotometricConfig(image_gradient_weight=0.1, laplacian_weight=0.1),
    PipelineConfig(fit_background=True, refine_depth_maps=True),
    components=(
        PhotometricCalibration.Config(calibrate_exposure=True, prefer_sharp_views=True),
        AlphaLoss.Config(alpha_weight=0.2, supervise_alpha_in_mask=True),
        DistortionLoss.Config(distortion_weight=1200, distortion_start_fraction=0, distortion_reference_focal=1450),
        NormalLoss.Config(normal_weight=0.25, normal_start_fraction=0),
        DepthLoss.Config(depth_weight=0.1),
        MultiViewLoss.Config(match_weight=0.05),
        OpacityPenalty.Config(opacity_penalty=0.005),
        HighlightWeights.Config(highlight_mask_end_fraction=0.8),
        TransientWeights.Config(transient_threshold=3),
        DimensionSwitch.Config(switch_end_fraction=0.4, switch_interval=50, min_log_scale_decay=16),
        Densification.Config(
            densify_start_fraction=0.1,
            densify_end_fraction=0.7,
            densify_score="error",
            use_linear_growth=True,
            split_scale_threshold=0.001,
            opacity_reset_interval=0,
        ),
    ),
)

QUALITY_OVERRIDES = {
    "draft": {
        "steps": 400,
        "min_steps_per_view": 6,
        "max_gaussians": 40_000,
        "gaussians_per_view": 0,
        "sh_degree": 2,
        "max_image_size": 500,
        "init_point_count": 25_000,
        "stereo_max_pixel_count": 50_000,
    },
    "standard": {
        "steps": 1600,
        "min_steps_per_view": 10,
        "max_gaussians": 130_000,
        "gaussians_per_view": 0,
        "sh_degree": 2,
        "max_image_size": 1000,
    },
    "best": {"steps": 7000},
}
"""The settings in which each quality differs from the default recipe. They do not depend on the device."""

_PUBLISHED_PRESETS = {"paper": _PAPER, "2dgs": _2DGS, "3dgs": _3DGS}
PRESETS = {name: apply_overrides(_DEFAULT, overrides) for name, overrides in QUALITY_OVERRIDES.items()}
PRESETS |= _PUBLISHED_PRESETS
"""The configuration of each quality and of each published preset."""


def select_preset_name(preset: str, quality: str | None) -> str:
    """Validates a user's `preset` and `quality`, and combines them into one name for `resolve_preset_name`."""
    if preset not in ("default", "light", *_PUBLISHED_PRESETS):
        raise DdgsError(f"unknown preset {preset!r}: choose from default, {', '.join(_PUBLISHED_PRESETS)}")
    if quality is None:
        return preset
    if quality not in QUALITY_OVERRIDES:
        raise DdgsError(f"unknown quality {quality!r}: choose from {', '.join(QUALITY_OVERRIDES)}")
    if preset != "default":
        raise DdgsError(f"quality {quality} applies only to the default preset: preset {preset} has its own schedule")
    return quality


def resolve_preset_name(name: str, device: Device) -> str:
    """The key of `PRESETS` that `name` means on `device`."""
    if name == "default":
        return "best" if device.is_gpu and not device.emulated else "standard"
    return "standard" if name == "light" else name
