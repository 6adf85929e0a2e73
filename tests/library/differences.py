"""Central differences of the float64 reference, for checking the gradients of the NumPy, tape and PyTorch APIs."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.reference import splatting
from tests.scenes import make_asymmetric_camera, make_random_gaussians

DIFFERENCE_STEP = 1e-6
REFERENCE_OPTIONS = {"projection": "exact", "variance": 0.3, "near": 0.01}


def make_small_scene(seed=1):
    return make_random_gaussians(seed, 10, sh_degree=1, scales=(0.1, 0.6))


def make_camera_pair():
    return make_asymmetric_camera(width=27, height=21), make_asymmetric_camera(
        eye=(-2.0, -1.7, 0.4), width=27, height=21
    )


class WeightedFrameLoss:
    """A loss that is a random weighted sum of one camera's first channels."""

    def __init__(self, gaussians, camera, channel_count, seed=0, **options):
        self.camera, self._options = camera, REFERENCE_OPTIONS | options
        frame, self._decisions = splatting.render(gaussians, camera, **self._options)
        self.frame = frame[:channel_count]
        self.weights = np.random.default_rng(seed).normal(size=self.frame.shape).astype(np.float32)

    def __call__(self, values, pose):
        return self.compute_pixel_losses(values, pose).sum()

    def compute_pixel_losses(self, values, pose):
        camera = SimpleNamespace(**vars(self.camera) | {"camera_from_world": pose})
        frame = splatting.render(SimpleNamespace(**values), camera, decisions=self._decisions, **self._options)[0]
        return (self.weights * frame[: len(self.weights)]).sum(axis=0)


def assert_gradients(gaussians, terms, parameter_gradients, pose_gradients):
    """`parameter_gradients` are those of the sum of `terms`, by name. `pose_gradients` has one per term, or none."""
    rng = np.random.default_rng(0)
    values = {name: value.astype(float) for name, value in vars(gaussians).items()}
    poses = [term.camera.camera_from_world[:3] for term in terms]

    def assert_directional_derivative(name, gradient, direction, compute_loss):
        difference = (compute_loss(DIFFERENCE_STEP * direction) - compute_loss(-DIFFERENCE_STEP * direction)) / (
            2 * DIFFERENCE_STEP
        )
        gradient_norm = float(np.linalg.norm(gradient))
        assert gradient_norm > 0.01, name
        assert (gradient * direction).sum() == pytest.approx(difference, abs=2e-3 * gradient_norm), name

    for name, gradient in parameter_gradients.items():
        value = values[name]

        def compute_loss(perturbation, name=name, value=value):
            return sum(
                term(values | {name: value + perturbation}, pose) for term, pose in zip(terms, poses, strict=True)
            )

        assert_directional_derivative(name, gradient, rng.normal(size=value.shape), compute_loss)
    for term, pose, gradient in zip(terms, poses, pose_gradients, strict=bool(len(pose_gradients))):
        rigid_direction = np.c_[np.cross(rng.normal(size=3), pose[:, :3], axisb=0, axisc=0), rng.normal(size=3)]
        assert_directional_derivative(
            "pose",
            gradient,
            rigid_direction,
            lambda perturbation, term=term, pose=pose: term(values, pose + perturbation),
        )
