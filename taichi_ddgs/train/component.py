"""The interface between the trainer and its components."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.device.buffers import DeviceArray
from taichi_ddgs.images.cache import ImageCache
from taichi_ddgs.render.rasteriser import Rasteriser
from taichi_ddgs.train.losses.pixel_losses import PixelTerm
from taichi_ddgs.train.model import GaussianModel
from taichi_ddgs.train.schedule import Schedule
from taichi_ddgs.train.views import TrainingViews


@dataclass(frozen=True, eq=False)
class TrainingContext:
    """What the components of a run share. Lengths are in the normalised frame of `views`."""

    schedule: Schedule
    views: TrainingViews
    model: GaussianModel
    gains: DeviceArray
    """(view, 4): the factor from a render to each channel of each photograph, and the vignetting (`pixel_pairs`)."""
    work: DeviceArray
    """Scratch memory for one hook at a time: `WORK_PLANE_COUNT` floats for each pixel of the largest view."""
    view_frequencies: np.ndarray
    """Per view, a positive integer in proportion to which it is selected. Only constructors may change it."""


WORK_PLANE_COUNT = 12


@dataclass(eq=False)
class Step:
    """One step, whose frame has been drawn."""

    index: int
    view_index: int
    camera: Camera
    """As drawn, at `level`."""
    level: int
    """Of the image pyramid."""
    images: ImageCache
    cache_index: int
    """The view's index in `images`."""
    region: Any
    """The `ImageRegion` of its photograph at `level`."""
    surface_thickness: float
    """Relative to depth."""
    rasteriser: Rasteriser
    """A loss reads its `image`, and adds to its `grad_image`."""
    opacity_penalty: float = 0.0
    """The loss's derivative by each drawn Gaussian's opacity, beyond what comes through the image."""
    seed: int = 0
    """For `device.rng`: a function of `index` and the run's seed."""


class Component:
    """A loss, strategy or fitted model. It overrides the hooks that it needs, which are in the order of a step.

    A step whose intersection buffer overflows is taken again, and so are those after it. A hook that changes state must
    therefore do nothing while `rasteriser.binning_status[REQUIRED_CAPACITY]` is set. No Gaussian has a gradient in such
    a step.
    """

    Config: ClassVar[type]
    """A frozen dataclass of its settings, with an `is_enabled` property. The settings' names are unique among all."""
    needs_pose_gradient: ClassVar[bool] = False
    needs_stereo: ClassVar[bool] = False
    """Whether it reads `context.views.stereo`."""

    def __init__(self, config: Any, context: TrainingContext) -> None:
        self.config, self.context = config, context

    def needs_geometry(self, step_index: int) -> bool:
        """Whether the step must draw depths and normals."""
        return False

    def fit_appearance(self, step: Step) -> None:
        """Before any loss compares the frame with the photograph."""

    def get_pixel_term(self, step: Step) -> tuple[PixelTerm, tuple[float, ...]] | None:
        """A per-pixel loss and its parameters. The terms of all components run in one kernel."""
        return None

    def measure_losses(self, step: Step) -> dict[str, float]:
        """The weighted values of its losses other than a pixel term, by name. Only logged steps call it, so it may read
        from the device."""
        return {}

    def add_gradient(self, step: Step) -> None:
        """For a loss that needs kernels of its own."""

    def weight_gradient(self, step: Step) -> None:
        """Scales the sum of the built-in losses' gradients, pixel by pixel."""

    def observe_splat_gradients(self, step: Step) -> None:
        """Between the backward passes of blending and of projection, while `buffers.splats.grad` is valid."""

    def finish_step(self, step: Step) -> None:
        """After the optimiser's update."""

    def has_event(self, step_count: int) -> bool:
        """Whether `apply_event` is due after `step_count` steps."""
        return False

    def apply_event(self, step_count: int) -> None:
        """Runs once, when all steps so far are complete. It may read from the device."""

    def get_state(self) -> dict[str, np.ndarray]:
        """Its named arrays for a checkpoint, other than its attributes of the model."""
        return {}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        """`state` holds at least the arrays of `get_state`, in their shapes."""
