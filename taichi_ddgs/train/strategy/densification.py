"""Adaptive density control: when Gaussians are pruned, cloned and split, and when their opacities are reset."""

from dataclasses import dataclass
from math import ceil, inf
from typing import Annotated, Literal

from msgspec import Meta

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.train.component import Component, Step, TrainingContext
from taichi_ddgs.train.schedule import Schedule
from taichi_ddgs.train.settings import Count, Fraction, Positive
from taichi_ddgs.train.strategy.densification_scores import (
    SCORE_WIDTH,
    SCORES,
    accumulate_error_scores,
    accumulate_gradient_scores,
)
from taichi_ddgs.train.strategy.row_operations import (
    compute_typical_scale,
    densify_gaussians,
    prune_gaussians,
    reset_opacity,
    sort_gaussians_spatially,
)

_MIN_DENSIFY_INTERVAL, _MIN_RESET_INTERVAL = 30, 600
"""In steps. Shorter intervals would score too few views, or reset opacities that have not recovered."""
_RESET_OPACITY = 0.01
_MAX_SCALE = 0.1
"""As a fraction of the extent. After the first opacity reset, larger Gaussians are pruned."""
_MIN_OVERSIZE_RATIO = 30
"""To the typical scale. A smaller Gaussian is never pruned for its size: where the cameras are close together or the
Gaussians few, walls need larger ones than `_MAX_SCALE`. Higher keeps more large floaters."""


class Densification(Component):
    @dataclass(frozen=True)
    class Config:
        """Densification"""

        densify_start_fraction: Fraction = 1 / 60
        """When pruning and densification start."""
        densify_end_fraction: Fraction = 0.5
        """When pruning, densification and opacity resets end. 0 disables them."""
        densify_interval: Count = 100
        """Steps between two rounds of pruning and densification."""
        densify_score: Literal["gradient", "error"] = "gradient"
        """What selects Gaussians: the `gradient` by a splat's screen position, or the image `error` under it."""
        densify_threshold: Positive = 2e-4
        """The minimum mean score of a Gaussian that is cloned or split."""
        use_linear_growth: bool = False
        """Grow linearly to the maximum number of Gaussians, instead of as fast as `densify_threshold` allows."""
        split_scale_threshold: Positive = 0.01
        """Gaussians larger than this fraction of the cameras' extent are split, and smaller ones cloned."""
        inherit_moments: bool = True
        """New Gaussians keep their parent's second moments. Otherwise their Adam state starts from zero."""
        prune_opacity: Annotated[float, Meta(gt=0, lt=1)] = 0.05
        """Gaussians of lower opacity are pruned."""
        opacity_reset_interval: Count = 3000
        """Steps between two resets of all opacities to at most 0.01. 0 disables them."""

        @property
        def is_enabled(self) -> bool:
            return self.densify_end_fraction > 0

        def get_densify_interval(self, schedule: Schedule) -> int:
            return schedule.scale_interval(self.densify_interval, _MIN_DENSIFY_INTERVAL)

        def count_resets(self, schedule: Schedule, step_count: int) -> int:
            """The opacity resets up to and including the one after `step_count` steps."""
            if not self.opacity_reset_interval:
                return 0
            last_step_count = min(max(step_count, 0), ceil(self.densify_end_fraction * schedule.steps) - 1)
            return last_step_count // schedule.scale_interval(self.opacity_reset_interval, _MIN_RESET_INTERVAL)

        def is_reset_due(self, schedule: Schedule, step_count: int) -> bool:
            return self.count_resets(schedule, step_count) > self.count_resets(schedule, step_count - 1)

        def is_densification_due(self, schedule: Schedule, step_count: int) -> bool:
            """After a reset, opacities get a whole unscaled interval to recover before any is pruned."""
            return (
                self.densify_start_fraction < step_count / schedule.steps < self.densify_end_fraction
                and step_count % self.get_densify_interval(schedule) == 0
                and self.count_resets(schedule, step_count - 1)
                <= self.count_resets(schedule, step_count - self.densify_interval)
            )

    def __init__(self, config: Config, context: TrainingContext) -> None:
        super().__init__(config, context)
        context.model.add_attribute(SCORES, SCORE_WIDTH)

    def needs_geometry(self, step_index: int) -> bool:
        return self.config.densify_score == "error" and self._is_scoring(step_index)

    def observe_splat_gradients(self, step: Step) -> None:
        if not self._is_scoring(step.index):
            return
        tables = step.rasteriser.buffers, self.context.model.attributes[SCORES]
        if self.config.densify_score == "gradient":
            accumulate_gradient_scores(*tables, step.rasteriser.binning_status)
        else:
            comparison = step.rasteriser.image, step.images.colours, step.region, self.context.gains, step.view_index
            accumulate_error_scores(*tables, *comparison, step.seed)

    def has_event(self, step_count: int) -> bool:
        config, schedule = self.config, self.context.schedule
        return config.is_densification_due(schedule, step_count) or config.is_reset_due(schedule, step_count)

    def apply_event(self, step_count: int) -> None:
        if self.config.is_densification_due(self.context.schedule, step_count):
            self._prune(step_count, inf)
            self._densify(step_count)
            if self.config.count_resets(self.context.schedule, step_count - 1):  # as published: splitting comes first
                self._prune(step_count, self._compute_max_scale())
            sort_gaussians_spatially(self.context.model)
        if self.config.is_reset_due(self.context.schedule, step_count):
            reset_opacity(self.context.model, _RESET_OPACITY)

    def _is_scoring(self, step_index: int) -> bool:
        return not self.context.schedule.has_reached(self.config.densify_end_fraction, step_index)

    def _compute_max_scale(self) -> float:
        typical_scale = compute_typical_scale(self.context.model)
        return max(_MAX_SCALE * self.context.views.extent, _MIN_OVERSIZE_RATIO * typical_scale)

    def _prune(self, step_count: int, max_scale: float) -> None:
        config, model, previous_count = self.config, self.context.model, self.context.model.count
        prune_gaussians(model, config.prune_opacity, max_scale)
        if model.count == 0:
            raise DdgsError(
                f"pruning removed all {previous_count:,} Gaussians at step {step_count:,} "
                f"(prune_opacity={config.prune_opacity}, max_scale={max_scale:.3g}); "
                "check that the camera poses match the photographs"
            )

    def _densify(self, step_count: int) -> None:
        config, schedule, model = self.config, self.context.schedule, self.context.model
        model.reserve_growth()
        max_count = min(model.budget, model.buffers.capacity)
        if config.use_linear_growth:
            remaining_steps = config.densify_end_fraction * schedule.steps - step_count
            remaining_rounds = max(ceil(remaining_steps / config.get_densify_interval(schedule)), 1)
            max_count = model.count + int((max_count - model.count) / remaining_rounds)
        split_scale = config.split_scale_threshold * self.context.views.extent
        seed = schedule.get_step_seed(step_count)
        densify_gaussians(
            model, max_count, config.densify_threshold, split_scale, seed, inherit_moments=config.inherit_moments
        )
