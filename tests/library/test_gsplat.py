"""Checks against the parts of gsplat that run without CUDA: its signatures, PyTorch references and strategies."""

import inspect

import numpy as np
import pytest

from taichi_ddgs.capture import demo
from tests.conftest import skip_or_fail
from tests.library.differences import make_camera_pair, make_small_scene
from tests.library.test_pytorch import make_arguments


@pytest.fixture
def gsplat(torch):
    try:
        import gsplat.cuda._torch_impl
        import gsplat.cuda._torch_impl_2dgs
    except ModuleNotFoundError:
        skip_or_fail("needs gsplat, from the ci dependency group")
    return gsplat


@pytest.mark.parametrize("name", ["rasterization", "rasterization_2dgs"])
def test_gsplat_defaults_are_accepted_by_position_and_are_ours(cpu, torch, gsplat, request, name):
    function, parameters = request.getfixturevalue(name), inspect.signature(getattr(gsplat, name)).parameters
    ours = inspect.signature(function).parameters
    assert list(ours)[: len(parameters)] == list(parameters)
    assert {key for key in parameters if ours[key].default != parameters[key].default} <= {"rolling_shutter"}
    arguments = make_arguments(torch, make_small_scene(), make_camera_pair())[1] | {"sh_degree": 1}
    assert function(*(arguments.get(key, parameter.default) for key, parameter in parameters.items()))[1].any()


def test_intermediates_match_gsplat(cpu, torch, gsplat, rasterization):
    reference = gsplat.cuda._torch_impl
    leaves, arguments = make_arguments(torch, make_small_scene(), make_camera_pair())
    options = {"sh_degree": 1, "projection": "affine", "rasterize_mode": "antialiased", "tile_size": 8}
    meta = rasterization(**arguments, **options, packed=False)[2]
    covariances = reference._quat_scale_to_covar_preci(arguments["quats"], arguments["scales"], True, False)[0]
    radii, means2d, depths, conics, compensations = reference._fully_fused_projection(
        arguments["means"], covariances, arguments["viewmats"], arguments["Ks"], 27, 21, calc_compensations=True
    )
    is_visible = meta["radii"][..., 0] > 0
    assert is_visible.sum() > 15
    opacities = arguments["opacities"] * compensations
    for name, expected in {"means2d": means2d, "depths": depths, "conics": conics, "opacities": opacities}.items():
        torch.testing.assert_close(meta[name][is_visible], expected[is_visible], rtol=1e-3, atol=1e-4)
        gradients = [
            torch.autograd.grad(values[is_visible].square().sum(), leaves["means"], retain_graph=True)[0]
            for values in (meta[name], expected)
        ]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    # gsplat's CUDA kernel shrinks the reference's radius of 3.33σ to where alpha falls to 1/255.
    variances = conics[..., [2, 0]] / (conics[..., :1] * conics[..., 2:] - conics[..., 1:2] ** 2)
    expected_radii = (2 * (255 * opacities[..., None]).log() * variances).sqrt().ceil().int()
    assert torch.equal(meta["radii"][is_visible], expected_radii[is_visible]) and (meta["radii"] <= radii).all()

    lists = reference._isect_tiles(meta["means2d"], meta["radii"], meta["depths"], 8, 4, 3)
    expected_lists = *lists, reference._isect_offset_encode(lists[1], 2, 4, 3)
    for name, expected in zip(
        ("tiles_per_gauss", "isect_ids", "flatten_ids", "isect_offsets"), expected_lists, strict=True
    ):
        assert name in meta and torch.equal(meta[name], expected), name
    packed_meta = rasterization(**arguments, **options)[2]
    assert torch.equal(packed_meta["means2d"], meta["means2d"][is_visible])
    assert torch.equal(packed_meta.get("isect_ids"), meta["isect_ids"])


def test_2dgs_intermediates_match_gsplat(cpu, torch, gsplat, rasterization_2dgs):
    arguments = make_arguments(torch, make_small_scene(), make_camera_pair())[1]
    arguments["scales"] = torch.tensor([0.5, 0.3, 1.0]).repeat(10, 1)
    renders, _, _, depth_normals, _, _, meta = rasterization_2dgs(**arguments, sh_degree=1, render_mode="RGB+ED")
    names = "means", "quats", "scales", "viewmats", "Ks", "width", "height"
    expected = gsplat.cuda._torch_impl_2dgs._fully_fused_projection_2dgs(*(arguments[name] for name in names))
    is_visible = meta["radii"][..., 0] > 0
    for name, values in zip(("depths", "ray_transforms", "normals"), expected[2:], strict=True):
        torch.testing.assert_close(meta[name][is_visible], values[is_visible], rtol=1e-3, atol=1e-3)
    expected_normals = gsplat.utils.depth_to_normal(renders[..., 3:], arguments["viewmats"].inverse(), arguments["Ks"])
    is_interior = -torch.max_pool2d(-renders[..., 3], 3, stride=1, padding=1) > 0
    torch.testing.assert_close(depth_normals[is_interior], expected_normals[is_interior], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "strategy_options"),
    [
        ("rasterization", {"packed": False}, {}),
        ("rasterization", {"packed": True, "absgrad": True}, {"absgrad": True, "grow_grad2d": 8e-4}),
        ("rasterization_2dgs", {"packed": False}, {"key_for_gradient": "gradient_2dgs"}),
    ],
)
def test_training_with_default_strategy(cpu, torch, gsplat, request, name, options, strategy_options):
    torch.manual_seed(0)
    function, cameras = request.getfixturevalue(name), demo.demo_cameras(views=4, width=48, height=36)
    targets = torch.tensor(np.float32([demo.draw(camera)[0] / 255 for camera in cameras]))
    viewmats = torch.tensor(np.float32([camera.camera_from_world for camera in cameras]))
    Ks = torch.tensor(np.float32([camera.intrinsics for camera in cameras]))
    means = torch.tensor(np.float32(demo.surface_points(150)))
    initial_count = len(means)
    values_and_rates = {
        "means": (means, 0.3),
        "quats": (torch.randn(initial_count, 4), 0.05),
        "scales": (torch.full((initial_count, 3), 2.0), 0.03),
        "opacities": (torch.zeros(initial_count), 0.1),
        "sh": (torch.zeros(initial_count, 4, 3), 0.1),
    }
    parameters = {key: torch.nn.Parameter(values) for key, (values, _) in values_and_rates.items()}
    optimisers = {key: torch.optim.Adam([parameters[key]], lr=rate) for key, (_, rate) in values_and_rates.items()}
    strategy = gsplat.DefaultStrategy(refine_start_iter=5, refine_every=12, refine_stop_iter=30, **strategy_options)
    strategy.check_sanity(parameters, optimisers)
    state, losses = strategy.initialize_state(scene_scale=400.0), []
    for step in range(60):
        view = slice(step % 4, step % 4 + 1)
        means, quats, scales, opacities, sh = parameters.values()
        renders, *_, meta = function(
            means,
            quats,
            scales.exp(),
            opacities.sigmoid(),
            sh,
            viewmats[view],
            Ks[view],
            48,
            36,
            sh_degree=1,
            **options,
        )
        strategy.step_pre_backward(parameters, optimisers, state, step, meta)
        loss = (renders - targets[view]).abs().mean()
        loss.backward()
        losses.append(loss.item())
        for optimiser in optimisers.values():
            optimiser.step()
            optimiser.zero_grad()
        strategy.step_post_backward(parameters, optimisers, state, step, meta, packed=options["packed"])
    assert len(parameters["means"]) > 1.5 * initial_count
    assert sum(losses[-4:]) < 0.5 * sum(losses[:4])
