"""A run's configuration: the trainer's own sections and a list of components, addressed by flat setting names."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import msgspec

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.train.component import Component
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
from taichi_ddgs.train.migration import RENAMED_SETTINGS
from taichi_ddgs.train.model import ModelConfig
from taichi_ddgs.train.models.calibration import PhotometricCalibration
from taichi_ddgs.train.models.exposure import ExposureModel
from taichi_ddgs.train.models.poses import PoseRefinement
from taichi_ddgs.train.optimiser import OptimiserConfig
from taichi_ddgs.train.schedule import Schedule
from taichi_ddgs.train.settings import LargeCount
from taichi_ddgs.train.strategy.densification import Densification
from taichi_ddgs.train.strategy.dimension_switch import DimensionSwitch

COMPONENT_TYPES: tuple[type[Component], ...] = (
    PhotometricCalibration,
    ExposureModel,
    PoseRefinement,
    AlphaLoss,
    DistortionLoss,
    NormalLoss,
    DepthLoss,
    MultiViewLoss,
    OpacityPenalty,
    HighlightWeights,
    TransientWeights,
    DimensionSwitch,
    Densification,
)
"""Every component, in the order in which each hook is called. Listing one here makes its settings available."""


@dataclass(frozen=True)
class PipelineConfig:
    """Before and after training"""

    max_image_size: LargeCount = 1600
    """In pixels. Photographs with a longer side are reduced to this, unless `--downscale` is given."""
    use_input_depth: bool = True
    """Merge the capture's own depth maps, if it has any, into stereo's."""
    fit_background: bool = False
    """After training from stereo, add distant Gaussians that continue the background beyond what was photographed."""
    refine_depth_maps: bool = False
    """Before fusion, move the rendered depths to where the photographs match best."""


@dataclass(frozen=True)
class TrainingConfig:
    schedule: Schedule = field(default_factory=Schedule)
    model: ModelConfig = field(default_factory=ModelConfig)
    initialisation: InitialisationConfig = field(default_factory=InitialisationConfig)
    optimiser: OptimiserConfig = field(default_factory=OptimiserConfig)
    photometric: PhotometricConfig = field(default_factory=PhotometricConfig)
    pipeline: PipelineConfig = field(default_factory=PipelineConfig)
    components: tuple[Any, ...] = ()
    """The `Config` of each component."""

    def get_sections(self) -> dict[type, Any]:
        sections = [*(getattr(self, name) for name in _CORE_SECTIONS), *self.components]
        return {type(section): section for section in sections}

    def get_section[Section](self, section_type: type[Section]) -> Section:
        """The defaults, if the component is absent."""
        return self.get_sections().get(section_type) or section_type()

    def list_components(self) -> list[tuple[type[Component], Any]]:
        """The type and config of each enabled component."""
        sections = self.get_sections()
        pairs = ((component, sections.get(component.Config)) for component in COMPONENT_TYPES)
        return [(component, section) for component, section in pairs if section is not None and section.is_enabled]

    def to_settings(self) -> dict[str, Any]:
        """`apply_overrides` on a default config is the inverse."""
        return {name: value for section in self.get_sections().values() for name, value in asdict(section).items()}


_CORE_SECTIONS = {name: type(section) for name, section in vars(TrainingConfig()).items() if name != "components"}
SECTION_TYPES = (*_CORE_SECTIONS.values(), *(component.Config for component in COMPONENT_TYPES))
_SETTINGS = {setting.name: (section, setting.type) for section in SECTION_TYPES for setting in fields(section)}


def apply_overrides(config: TrainingConfig, overrides: Mapping[str, Any]) -> TrainingConfig:
    """`config` with settings as JSON gives them. A setting of an absent component adds that component."""
    sections = config.get_sections()
    for name, value in overrides.items():
        if name not in _SETTINGS:
            raise DdgsError(_explain_unknown_setting(name))
        section_type, setting_type = _SETTINGS[name]
        section = sections.get(section_type) or section_type()
        try:
            sections[section_type] = replace(section, **{name: msgspec.convert(value, setting_type)})
        except msgspec.ValidationError as error:
            current = json.dumps(getattr(section, name))
            raise DdgsError(f"{name} cannot be {value!r} ({error}); in this preset it is {current}") from error
    core = {name: sections.pop(section_type) for name, section_type in _CORE_SECTIONS.items()}
    return TrainingConfig(**core, components=tuple(sections.values()))


def scale_config_to_view_count(config: TrainingConfig, view_count: int, overrides: Mapping[str, Any]) -> TrainingConfig:
    """Made longer and larger for a capture of very many views, except in the settings that `overrides` gives."""
    scaled = {
        "steps": max(config.schedule.steps, config.schedule.min_steps_per_view * view_count),
        "max_gaussians": max(config.model.max_gaussians, config.model.gaussians_per_view * view_count),
    }
    return apply_overrides(config, {name: value for name, value in scaled.items() if name not in overrides})


def _explain_unknown_setting(name: str) -> str:
    if name in RENAMED_SETTINGS:
        return f"the setting {name} is now called {RENAMED_SETTINGS[name]}"
    suggestions = " or ".join(difflib.get_close_matches(name, _SETTINGS))
    return f"there is no setting {name!r}; " + (
        f"did you mean {suggestions}?" if suggestions else "see docs/settings.md"
    )
