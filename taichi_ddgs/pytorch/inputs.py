"""Checks the tensors of a call, and converts them to the rasteriser's parameters."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isqrt, prod
from typing import Any

import torch

from taichi_ddgs.camera import Camera
from taichi_ddgs.pytorch.autograd import to_kernel_tensor
from taichi_ddgs.render import layout
from taichi_ddgs.render.rasteriser import check_image_size


@dataclass(eq=False)
class Inputs:
    """The arguments of that name in gsplat. An image is one camera of one scene of the batch."""

    means: torch.Tensor
    quats: torch.Tensor
    scales: torch.Tensor
    opacities: torch.Tensor
    colors: torch.Tensor
    viewmats: torch.Tensor
    Ks: torch.Tensor
    width: int
    height: int
    sh_degree: int | None

    def __post_init__(self) -> None:
        check_choices(sh_degree=(self.sh_degree, (None, 0, 1, 2, 3)))
        self.width, self.height = int(self.width), int(self.height)
        check_image_size(self.width, self.height)
        if self.means.ndim < 2 or self.viewmats.ndim < 3 or not self.viewmats.numel():
            shapes = tuple(self.means.shape), tuple(self.viewmats.shape)
            raise ValueError(f"means and viewmats have shapes {shapes}, expected (..., N, 3) and (..., C, 4, 4)")
        batch_shape, self.count = self.means.shape[:-2], self.means.shape[-2]
        self.image_shape = (*batch_shape, self.viewmats.shape[-3])
        self.scene_count, self.camera_count = prod(batch_shape), self.viewmats.shape[-3]
        gaussians, images = (*batch_shape, self.count), self.image_shape
        check_shapes(means=(self.means, *gaussians, 3), quats=(self.quats, *gaussians, 4))
        check_shapes(scales=(self.scales, *gaussians, 3), opacities=(self.opacities, *gaussians))
        check_shapes(viewmats=(self.viewmats, *images, 4, 4), Ks=(self.Ks, *images, 3, 3))
        colour_shape = self.colors.shape[-1:] if self.sh_degree is None else (*self.colors.shape[-2:-1], 3)
        is_per_camera = self.colors.ndim > len(gaussians) + len(colour_shape)
        check_shapes(colors=(self.colors, *(images if is_per_camera else batch_shape), self.count, *colour_shape))
        if self.sh_degree is not None and colour_shape[0] < (self.sh_degree + 1) ** 2:
            raise ValueError(
                f"sh_degree {self.sh_degree} needs {(self.sh_degree + 1) ** 2} coefficients, not {colour_shape[0]}"
            )
        self.colors = self.colors.reshape(
            self.scene_count, self.camera_count if is_per_camera else 1, self.count, *colour_shape
        )
        self.colour_count = colour_shape[-1]
        # Not `sh_degree`, which rises in training and would recompile kernels.
        self.stored_sh_degree = 0 if self.sh_degree is None else min(isqrt(colour_shape[0]) - 1, 3)

    def make_cameras(self) -> list[Camera]:
        """The intrinsics of each image."""
        matrices = self.Ks.reshape(-1, 3, 3).tolist()
        return [Camera(self.width, self.height, k[0][0], k[1][1], k[0][2], k[1][2]) for k in matrices]

    def iterate_rows(self) -> Iterator[tuple[torch.Tensor, object]]:
        """For each image, the rows of `GaussianBuffers.parameters`, and a key that images with the same rows share."""
        values = self.means, _compute_log_scales(self.scales), self.quats, _compute_logits(self.opacities)[..., None]
        columns = [column.reshape(self.scene_count, self.count, column.shape[-1]) for column in values]
        for scene_index, colour_sets in enumerate(self.colors):
            if self.sh_degree is None:  # the colours replace those of the projected splats
                sh_sets = self.means.new_zeros(1, self.count, 3)
            else:
                sh_sets = colour_sets[:, :, : (self.stored_sh_degree + 1) ** 2].flatten(2)
            for sh in sh_sets:
                rows = to_kernel_tensor(torch.cat([*(column[scene_index] for column in columns), sh], dim=1))
                yield from [(rows, object())] * (self.camera_count // len(sh_sets))


def check_choices(**values_and_choices: tuple[Any, tuple[Any, ...]]) -> None:
    for name, (value, choices) in values_and_choices.items():
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")


def check_defaults(**values_and_defaults: tuple[Any, Any]) -> None:
    for name, (value, default) in values_and_defaults.items():
        if torch.is_tensor(value) or value != default:
            raise NotImplementedError(f"only {name}={default!r} is supported")


def check_shapes(**tensors_and_shapes: tuple[Any, ...]) -> None:
    for name, (tensor, *shape) in tensors_and_shapes.items():
        if list(tensor.shape) != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {tuple(shape)}")


def _compute_log_scales(scales: torch.Tensor) -> torch.Tensor:
    is_flat = scales == 0
    return scales.masked_fill(is_flat, 1).abs().log().masked_fill(is_flat, layout.FLAT_LOG_SCALE)


def _compute_logits(opacities: torch.Tensor) -> torch.Tensor:
    """Finite for an opacity of exactly 0 or 1. The clamp is straight-through, so the gradient is kept."""
    opacities = opacities.float()
    return torch.logit(opacities + (opacities.clamp(1e-6, 1 - 1e-6) - opacities).detach())
