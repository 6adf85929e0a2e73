"""The types of training settings. msgspec checks a user's values against them."""

from typing import Annotated

from msgspec import Meta

MAX_FLOAT = 1e30

Fraction = Annotated[float, Meta(ge=0, le=1)]
NonNegative = Annotated[float, Meta(ge=0, le=MAX_FLOAT)]
Positive = Annotated[float, Meta(gt=0, le=MAX_FLOAT)]
Count = Annotated[int, Meta(ge=0)]
LargeCount = Annotated[int, Meta(ge=100)]
RateRange = tuple[Positive, Positive]
"""A learning rate at the first step and at the last. It decays exponentially between them."""
