"""A run's length, resolution and order of views. Each is a function of the step's index, so a run can resume at any."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import Annotated

import numpy as np
from msgspec import Meta

from taichi_ddgs.train.settings import Count, Fraction, LargeCount, NonNegative, RateRange

_EPOCHS_PER_PARTITION = 3
"""Passes over one partition of the views before the next is loaded. More load less often, and mix the views less."""
_MIN_SH_INTERVAL = 20
"""In steps: fewer would add a degree before the previous one has been fitted."""


@dataclass(frozen=True)
class Schedule:
    """Schedule"""

    steps: Annotated[int, Meta(ge=1, le=10_000_000)] = 30_000
    """The number of training steps. Settings whose names end in `_fraction` are fractions of it."""
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    """Selects the order of the views and the random numbers of each step. On a CPU, equal seeds give equal results."""
    reference_step_count: LargeCount = 30_000
    """The run length for which intervals and learning rates are given. Intervals scale with `steps`, down to a minimum,
    and a shorter run gets larger learning rates."""
    fixed_lr_scale: NonNegative = 0.0
    """If not 0, the factor on all of the Gaussians' learning rates, in place of the one that a shorter run gets."""
    min_steps_per_view: Count = 0
    """Unless `steps` is given, the run takes at least this many steps per training view."""
    sh_interval: Count = 1000
    """Steps between two increases of the active degree of the spherical harmonics."""
    initial_pyramid_level: Annotated[int, Meta(ge=0, le=4)] = 1
    """How many times the photographs are halved at the start of the coarse-to-fine phase."""
    coarse_to_fine_end_fraction: Fraction = 0.0
    """When the photographs reach full size. Each pyramid level lasts equally long. 0 trains at full size throughout."""

    @property
    def lr_scale(self) -> float:
        """The factor on the learning rates of a run that is shorter than the reference."""
        return self.fixed_lr_scale or min(max(self.reference_step_count / self.steps, 1) ** 0.3, 4)

    def get_step_seed(self, step_index: int) -> int:
        """The seed of a step's random numbers. The large odd factor keeps the ranges of nearby run seeds apart."""
        return (step_index + self.seed * 0x9E3779B1) % 2**31

    def has_reached(self, fraction: float, step_index: int) -> bool:
        return step_index >= fraction * self.steps

    def scale_interval(self, reference_interval: int, min_interval: int) -> int:
        """An interval in proportion to this run's length, but not shortened below `min_interval`."""
        scaled = round(reference_interval * self.steps / self.reference_step_count)
        return max(min(min_interval, reference_interval), scaled, 1)

    def interpolate_rate(self, rate_range: RateRange, step_index: int) -> float:
        return rate_range[0] * (rate_range[1] / rate_range[0]) ** (step_index / self.steps)

    def get_pyramid_level(self, step_index: int) -> int:
        span = self.coarse_to_fine_end_fraction * self.steps
        return ceil(self.initial_pyramid_level * (1 - step_index / span)) if step_index < span else 0

    def get_max_sh_degree(self, step_index: int) -> int:
        return step_index // self.scale_interval(self.sh_interval, _MIN_SH_INTERVAL)


def select_view(partition_sizes: tuple[int, ...], step_index: int, seed: int = 0) -> tuple[int, int]:
    """The index of a partition, and of a view in it. Each of a partition's views comes once before any comes again."""
    cycle_index, offset = divmod(step_index, _EPOCHS_PER_PARTITION * sum(partition_sizes))
    return _shuffle_views(partition_sizes, cycle_index + (seed << 32))[offset]


@lru_cache(4)
def _shuffle_views(partition_sizes: tuple[int, ...], cycle_seed: int) -> list[tuple[int, int]]:
    rng = np.random.default_rng(cycle_seed)
    epochs = [(index, size) for index, size in enumerate(partition_sizes) for _ in range(_EPOCHS_PER_PARTITION)]
    return [(partition_index, int(view)) for partition_index, size in epochs for view in rng.permutation(size)]
