"""Results of gsplat that the kernels do not need, computed in PyTorch."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch.nn.functional import normalize, pad

TILE_LIST_KEYS = "tiles_per_gauss", "isect_ids", "flatten_ids", "isect_offsets"


class Meta(dict[str, Any]):
    """gsplat's dictionary of intermediates. Those that cost time and are seldom read are computed on first access."""

    def __init__(self, **values: Any) -> None:
        super().__init__(values)
        self._deferred: dict[str, tuple[Sequence[str], Callable[[], Sequence[Any]]]] = {}

    def defer(self, keys: Sequence[str], compute_values: Callable[[], Sequence[Any]]) -> None:
        self._deferred |= dict.fromkeys(keys, (keys, compute_values))

    def __missing__(self, key: str) -> Any:
        keys, compute_values = self._deferred[key]
        self.update(zip(keys, compute_values(), strict=True))
        return self[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._deferred

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def compute_conics(cholesky_factors: torch.Tensor) -> torch.Tensor:
    """The upper triangle of the inverse 2D covariance, from a splat's CONIC_CHOLESKY."""
    w0, w1, w2 = cholesky_factors.unbind(dim=-1)
    return torch.stack([w0 * w0, w0 * w1, w1 * w1 + w2 * w2], dim=-1)


@torch.no_grad()
def compute_tile_lists(
    means2d: torch.Tensor,
    radii: torch.Tensor,
    depths: torch.Tensor,
    image_ids: torch.Tensor,
    tile_size: int,
    grid_shape: tuple[int, ...],
) -> tuple[torch.Tensor, ...]:
    """The values of TILE_LIST_KEYS: gsplat's binning by bounding boxes. `grid_shape` is (..., C, rows, columns)."""
    row_count, column_count = grid_shape[-2:]
    limits = torch.tensor([column_count, row_count], device=radii.device)
    low = ((means2d - radii) / tile_size).floor().clamp(min=0).minimum(limits).long().reshape(-1, 2)
    high = ((means2d + radii) / tile_size).ceil().clamp(min=0).minimum(limits).long().reshape(-1, 2)
    counts = (high - low).prod(dim=-1) * (radii[..., 0].flatten() > 0)
    splat_ids = torch.repeat_interleave(counts)
    ranks = torch.arange(len(splat_ids), device=radii.device) - (counts.cumsum(0) - counts)[splat_ids]
    low, box_widths = low[splat_ids], (high - low)[splat_ids, 0]
    tile_ids = (low[:, 1] + ranks // box_widths) * column_count + low[:, 0] + ranks % box_widths
    image_ids, tile_count = image_ids.flatten()[splat_ids], row_count * column_count
    depth_bits = depths.flatten().float().clamp(min=0).view(torch.int32)[splat_ids]
    keys, order = (((image_ids << tile_count.bit_length()) | tile_ids) << 32 | depth_bits).sort(stable=True)
    lengths = torch.bincount(image_ids * tile_count + tile_ids, minlength=prod(grid_shape))
    offsets = (lengths.cumsum(0) - lengths).reshape(grid_shape)
    return counts.reshape(depths.shape).int(), keys, splat_ids[order].int(), offsets.int()


def compute_ray_transforms(
    means: torch.Tensor, quats: torch.Tensor, scales: torch.Tensor, screen_from_world: torch.Tensor
) -> torch.Tensor:
    """2DGS's 3×3 maps from a disc's local (u, v, 1) to homogeneous pixels. `screen_from_world` is (..., 3, 4)."""
    w, x, y, z = normalize(quats, dim=-1).unbind(dim=-1)
    u_axis = torch.stack([1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)], dim=-1)
    v_axis = torch.stack([2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)], dim=-1)
    world_from_local = torch.stack([u_axis * scales[..., :1], v_axis * scales[..., 1:2], means], dim=-1)
    return screen_from_world[..., :3] @ world_from_local + pad(screen_from_world[..., 3:], (2, 0))


def compute_depth_normals(depths: torch.Tensor, Ks: torch.Tensor) -> torch.Tensor:
    """Unit normals in camera coordinates, by central differences of (..., height, width, 1). The border's are 0."""
    height, width = depths.shape[-3:-1]
    Ks = Ks[..., None, None, :, :]
    x = (torch.arange(width).to(depths) + 0.5 - Ks[..., 0, 2]) / Ks[..., 0, 0]
    y = (torch.arange(height).to(depths)[:, None] + 0.5 - Ks[..., 1, 2]) / Ks[..., 1, 1]
    points = torch.cat([depths * x[..., None], depths * y[..., None], depths], dim=-1)
    down = points[..., 2:, 1:-1, :] - points[..., :-2, 1:-1, :]
    right = points[..., 1:-1, 2:, :] - points[..., 1:-1, :-2, :]
    return pad(normalize(torch.linalg.cross(down, right), dim=-1), (0, 0, 1, 1, 1, 1))
