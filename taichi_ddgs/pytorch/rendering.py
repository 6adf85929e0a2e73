"""Projects and blends the images of a call, and collects gsplat's intermediates."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.functional import pad

from taichi_ddgs.pytorch.autograd import (
    BlendFunction,
    Culling,
    ProjectFunction,
    get_shared_rasteriser,
    to_kernel_tensor,
)
from taichi_ddgs.pytorch.inputs import Inputs
from taichi_ddgs.pytorch.intermediates import TILE_LIST_KEYS, Meta, compute_conics, compute_tile_lists
from taichi_ddgs.render import layout
from taichi_ddgs.render.rasteriser import RenderSettings

_SPLAT_BOUNDARIES = layout.CONIC_CHOLESKY, layout.Z, layout.OPACITY, layout.COLOUR, layout.CAMERA_NORMAL


@dataclass(eq=False)
class Rendering:
    channels: torch.Tensor
    """(..., C, height, width, channel), in the order of `layout`."""
    colours: torch.Tensor
    """(..., C, height, width, D), over black."""
    meta: Meta
    image_ids: torch.Tensor
    """For each splat, with the shape of `meta["depths"]`, the index of its image."""
    gaussian_ids: torch.Tensor
    """Likewise, that of its Gaussian in its scene."""

    def get_channels(self, first: int, count: int = 1) -> torch.Tensor:
        return self.channels[..., first : first + count].contiguous()


def render_images(
    inputs: Inputs, settings: RenderSettings, culling: Culling, *, packed: bool, absgrad: bool, tile_size: int
) -> Rendering:
    shared, cameras = get_shared_rasteriser(inputs.count, inputs.stored_sh_degree), inputs.make_cameras()
    poses = inputs.viewmats.reshape(-1, 4, 4).to("cpu", torch.float64)
    projections = [
        ProjectFunction.apply(rows, pose, rows_key, shared, camera, settings, culling)
        for (rows, rows_key), pose, camera in zip(inputs.iterate_rows(), poses, cameras, strict=True)
    ]
    splats, radii = (torch.stack(parts).to(inputs.means.device) for parts in zip(*projections, strict=True))

    # From here on, the splats of all images are (nnz, ...) if they are packed, and otherwise (..., C, N, ...).
    if packed:
        image_ids, gaussian_ids = radii[..., 0].nonzero(as_tuple=True)
        counts = radii[..., 0].count_nonzero(dim=1).tolist()
        splats, radii = (_select_splats(values, image_ids, gaussian_ids) for values in (splats, radii))
    else:
        shape, counts = (*inputs.image_shape, inputs.count), [inputs.count] * len(cameras)
        image_ids = torch.arange(len(cameras), device=radii.device).reshape(*inputs.image_shape, 1).expand(shape)
        gaussian_ids = torch.arange(inputs.count, device=radii.device).expand(shape)
        splats, radii = splats.reshape(*shape, layout.SPLAT_WIDTH), radii.reshape(*shape, 2)
    splats = splats.to(inputs.means.dtype)
    widths = torch.tensor([0, *_SPLAT_BOUNDARIES, layout.SPLAT_WIDTH]).diff().tolist()
    means2d, outlines, depths, opacities, colours, normals = (
        part.contiguous() for part in splats.split(widths, dim=-1)
    )
    depths, opacities, features = depths.squeeze(-1), opacities.squeeze(-1), None
    if inputs.sh_degree is None:
        colour_set_ids = image_ids if inputs.colors.shape[1] > 1 else image_ids // inputs.camera_count
        values = _select_splats(inputs.colors.flatten(0, 1), colour_set_ids, gaussian_ids)
        if inputs.colour_count <= 3:
            colours = pad(values, (0, 3 - inputs.colour_count))
        else:
            padding = shared.rasteriser.pad_feature_count(inputs.colour_count) - inputs.colour_count
            features = to_kernel_tensor(pad(values, (0, padding)).flatten(0, -2))

    splats = torch.cat([means2d, outlines, depths[..., None], opacities[..., None], colours, normals], dim=-1)
    frames = BlendFunction.apply(
        to_kernel_tensor(splats.flatten(0, -2)), features, counts, shared, cameras, settings, [means2d] * absgrad
    )
    frames = frames.to(inputs.means).unflatten(0, inputs.image_shape).movedim(-3, -1)
    channel_count = layout.CHANNEL_COUNTS[settings.outputs]
    channels, feature_image = frames.split([channel_count, frames.shape[-1] - channel_count], dim=-1)

    tile_grid = -(-inputs.height // tile_size), -(-inputs.width // tile_size)
    meta = Meta(radii=radii, means2d=means2d, depths=depths, opacities=opacities, normals=normals)
    meta.update(conics=compute_conics(outlines[..., :3]), width=inputs.width, height=inputs.height)
    meta.update(tile_size=tile_size, tile_height=tile_grid[0], tile_width=tile_grid[1])
    meta.update(n_batches=inputs.scene_count, n_cameras=inputs.camera_count)
    ids = image_ids // inputs.camera_count, image_ids % inputs.camera_count, gaussian_ids
    meta.update(zip(("batch_ids", "camera_ids", "gaussian_ids"), ids if packed else [None] * 3, strict=True))
    grid_shape = *inputs.image_shape, *tile_grid
    meta.defer(TILE_LIST_KEYS, partial(compute_tile_lists, means2d, radii, depths, image_ids, tile_size, grid_shape))
    colour_image = channels if features is None else feature_image
    if colour_image.shape[-1] > inputs.colour_count:
        colour_image = colour_image[..., : inputs.colour_count]
    return Rendering(channels, colour_image, meta, image_ids, gaussian_ids)


def _select_splats(values: torch.Tensor, set_ids: torch.Tensor, gaussian_ids: torch.Tensor) -> torch.Tensor:
    """`values[set_ids, gaussian_ids]`, by `index_select`, whose backward pass is faster and repeatable on a CPU."""
    rows = values.flatten(0, 1).index_select(0, (set_ids * values.shape[1] + gaussian_ids).flatten())
    return rows.reshape(*gaussian_ids.shape, values.shape[-1])
