"""The two functions of gsplat 1.5, with its parameters in its order. docs/api.md lists the differences."""

from typing import Any, Literal, get_args

import torch

from taichi_ddgs.gaussians import Projection
from taichi_ddgs.pytorch.autograd import Culling
from taichi_ddgs.pytorch.inputs import Inputs, check_choices, check_defaults, check_shapes
from taichi_ddgs.pytorch.intermediates import Meta, compute_depth_normals, compute_ray_transforms
from taichi_ddgs.pytorch.rendering import Rendering, render_images
from taichi_ddgs.render import layout
from taichi_ddgs.render.rasteriser import Outputs, RenderSettings

RenderMode = Literal["RGB", "D", "ED", "RGB+D", "RGB+ED"]
_LARGEST_FLOAT = torch.finfo(torch.float32).max


def rasterization(
    means: torch.Tensor,
    quats: torch.Tensor,
    scales: torch.Tensor,
    opacities: torch.Tensor,
    colors: torch.Tensor,
    viewmats: torch.Tensor,
    Ks: torch.Tensor,
    width: int,
    height: int,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    radius_clip: float = 0.0,
    eps2d: float = 0.3,
    sh_degree: int | None = None,
    packed: bool = True,
    tile_size: int = 16,
    backgrounds: torch.Tensor | None = None,
    render_mode: RenderMode = "RGB",
    sparse_grad: bool = False,
    absgrad: bool = False,
    rasterize_mode: Literal["classic", "antialiased"] = "classic",
    channel_chunk: int = 32,
    distributed: bool = False,
    camera_model: str = "pinhole",
    segmented: bool = False,
    covars: None = None,
    with_ut: bool = False,
    with_eval3d: bool = False,
    radial_coeffs: None = None,
    tangential_coeffs: None = None,
    thin_prism_coeffs: None = None,
    ftheta_coeffs: None = None,
    rolling_shutter: Any = "GLOBAL",
    viewmats_rs: None = None,
    *,
    projection: Projection = "exact",
    geometry: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """Draws N Gaussians from C cameras: colours (C, height, width, X), alphas (C, height, width, 1) and a dict.

    `means` (N, 3), wxyz `quats` (N, 4), linear `scales` (N, 3) and `opacities` (N,) are as in gsplat; a scale of 0
    makes a Gaussian 2D. `colors` is ([C,] N, D), or ([C,] N, K, 3) harmonics with `sh_degree`. `viewmats` (C, 4, 4) are
    camera from world, `Ks` is (C, 3, 3) and `backgrounds` (C, D). All may have leading batch dimensions, and all but
    `Ks` receive gradients.

    `projection="affine"` is gsplat's model. With `geometry`, the dict also has "normals", "median_depths" and
    "distortion".
    """
    check_choices(
        render_mode=(render_mode, get_args(RenderMode)),
        rasterize_mode=(rasterize_mode, ("classic", "antialiased")),
        projection=(projection, ("exact", "affine", "2dgs")),
    )
    if projection == "2dgs" and rasterize_mode == "antialiased":
        raise ValueError('rasterize_mode="antialiased" compensates for eps2d, which projection="2dgs" does not apply')
    check_defaults(
        sparse_grad=(sparse_grad, False),
        distributed=(distributed, False),
        camera_model=(camera_model, "pinhole"),
        covars=(covars, None),
        with_ut=(with_ut, False),
        with_eval3d=(with_eval3d, False),
        radial_coeffs=(radial_coeffs, None),
        tangential_coeffs=(tangential_coeffs, None),
        thin_prism_coeffs=(thin_prism_coeffs, None),
        ftheta_coeffs=(ftheta_coeffs, None),
        rolling_shutter=(getattr(rolling_shutter, "name", rolling_shutter), "GLOBAL"),  # an enumeration in gsplat
        viewmats_rs=(viewmats_rs, None),
    )
    inputs = Inputs(means, quats, scales, opacities, colors, viewmats, Ks, width, height, sh_degree)
    outputs: Outputs = "geometry" if geometry or "D" in render_mode else "colour"
    antialiased = rasterize_mode == "antialiased"
    settings = RenderSettings(outputs, projection, eps2d, near_plane, sh_degree or 0, antialiased=antialiased)
    # The kernels apply the near plane: to each pixel, or under the affine projection to the centre.
    culling = Culling(-_LARGEST_FLOAT, min(far_plane, _LARGEST_FLOAT), radius_clip)
    rendering = render_images(inputs, settings, culling, packed=packed, absgrad=absgrad, tile_size=tile_size)
    meta = rendering.meta
    del meta["normals"]
    if geometry:
        meta["normals"] = rendering.get_channels(layout.NORMAL, 3)
        meta["median_depths"] = rendering.get_channels(layout.MEDIAN_DEPTH)
        meta["distortion"] = rendering.get_channels(layout.DISTORTION)
    return *_compose_renders(rendering, backgrounds, render_mode), meta


def rasterization_2dgs(
    means: torch.Tensor,
    quats: torch.Tensor,
    scales: torch.Tensor,
    opacities: torch.Tensor,
    colors: torch.Tensor,
    viewmats: torch.Tensor,
    Ks: torch.Tensor,
    width: int,
    height: int,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    radius_clip: float = 0.0,
    eps2d: float = 0.3,
    sh_degree: int | None = None,
    packed: bool = False,
    tile_size: int = 16,
    backgrounds: torch.Tensor | None = None,
    render_mode: RenderMode = "RGB",
    sparse_grad: bool = False,
    absgrad: bool = False,
    distloss: bool = False,
    depth_mode: Literal["expected", "median"] = "expected",
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor, Meta]:
    """As `rasterization`, for discs with 2DGS's screen filter. The third scale and `eps2d` are ignored.

    Returns colours, alphas, normals in world coordinates, the normals of the depth map (None unless `render_mode` has
    both colour and depth), the L1 distortion (zeros without `distloss`), median depths and a dict. As in gsplat, each
    disc has the depth of its centre.
    """
    check_choices(render_mode=(render_mode, get_args(RenderMode)), depth_mode=(depth_mode, ("expected", "median")))
    check_defaults(sparse_grad=(sparse_grad, False))
    inputs = Inputs(means, quats, scales, opacities, colors, viewmats, Ks, width, height, sh_degree)
    inputs.scales = torch.nn.functional.pad(scales[..., :2], (0, 1))
    settings = RenderSettings("geometry", "2dgs", near=near_plane, sh_degree=sh_degree or 0, centre_depths=True)
    culling = Culling(near_plane, min(far_plane, _LARGEST_FLOAT), radius_clip)
    rendering = render_images(inputs, settings, culling, packed=packed, absgrad=absgrad, tile_size=tile_size)
    renders, alphas = _compose_renders(rendering, backgrounds, render_mode)
    median_depths = rendering.get_channels(layout.MEDIAN_DEPTH)
    distortion = rendering.get_channels(layout.DISTORTION) if distloss else torch.zeros_like(alphas)
    rotations = viewmats[..., None, :3, :3].to(renders)  # a row vector times this is in world coordinates
    normals, depth_normals = rendering.get_channels(layout.NORMAL, 3) @ rotations, None
    if "+" in render_mode:
        depths = renders[..., -1:] if depth_mode == "expected" else median_depths
        depth_normals = (compute_depth_normals(depths, Ks.to(depths)) @ rotations).squeeze(0)

    meta, image_ids, gaussian_ids = rendering.meta, rendering.image_ids, rendering.gaussian_ids

    def compute_transforms() -> list[torch.Tensor]:
        rows = image_ids // inputs.camera_count * inputs.count + gaussian_ids
        centres, rotations, sizes = (values.flatten(0, -2)[rows] for values in (means, quats, scales))
        screen_from_world = (Ks @ viewmats[..., :3, :]).flatten(0, -3)[image_ids]
        return [compute_ray_transforms(centres, rotations, sizes, screen_from_world)]

    meta.defer(["ray_transforms"], compute_transforms)
    meta.update(render_distort=distortion, gradient_2dgs=meta["means2d"])
    if meta["means2d"].requires_grad:  # gsplat's "gradient_2dgs" is a leaf
        meta["means2d"].retain_grad()
    return renders, alphas, normals, depth_normals, distortion, median_depths, meta


def _compose_renders(
    rendering: Rendering, backgrounds: torch.Tensor | None, render_mode: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """The channels of `render_mode`, and alpha."""
    colours, alphas = rendering.colours, rendering.get_channels(layout.ALPHA)
    if backgrounds is not None:
        check_shapes(backgrounds=(backgrounds, *colours.shape[:-3], colours.shape[-1]))
        colours = colours + (1 - alphas) * backgrounds[..., None, None, :]
    if render_mode == "RGB":
        return colours.contiguous(), alphas
    depths = rendering.get_channels(layout.DEPTH)
    depths = depths / alphas.clamp(min=1e-10) if "ED" in render_mode else depths
    return torch.cat([colours, depths], dim=-1).contiguous() if "RGB" in render_mode else depths, alphas
