from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import SH_DC, Gaussians
from taichi_ddgs.render import blend_cpu, blend_gpu
from taichi_ddgs.render.renderer import Frame
from tests.library.differences import (
    DIFFERENCE_STEP,
    WeightedFrameLoss,
    assert_gradients,
    make_camera_pair,
    make_small_scene,
)
from tests.reference import splatting
from tests.render.test_forward import assert_frame_matches


def make_arguments(torch, gaussians, cameras, torch_device="cpu"):
    """The leaves by their names in `Gaussians`, and `rasterization`'s arguments."""
    leaves = {
        name: torch.tensor(value, device=torch_device, requires_grad=True) for name, value in vars(gaussians).items()
    }
    poses, intrinsics = (
        np.float32([getattr(c, name) for c in cameras]) for name in ("camera_from_world", "intrinsics")
    )
    return leaves, {
        "means": leaves["means"],
        "quats": leaves["rotations_wxyz"],
        "scales": leaves["log_scales"].exp(),
        "opacities": leaves["opacity_logits"].sigmoid(),
        "colors": leaves["sh"],
        "viewmats": torch.tensor(poses, device=torch_device, requires_grad=True),
        "Ks": torch.tensor(intrinsics, device=torch_device),
        "width": cameras[0].width,
        "height": cameras[0].height,
    }


def test_gradients_of_two_cameras_after_another_call(device, torch, rasterization):
    gaussians, cameras = make_small_scene(), make_camera_pair()
    torch_device = "cuda" if device.backend == "cuda" and torch.cuda.is_available() else "cpu"
    terms = [WeightedFrameLoss(gaussians, camera, 10, seed) for seed, camera in enumerate(cameras)]
    leaves, arguments = make_arguments(torch, gaussians, cameras, torch_device)
    with torch.cuda.stream(torch.cuda.Stream() if torch_device == "cuda" else None):
        renders, alphas, meta = rasterization(**arguments, sh_degree=1, render_mode="RGB+D", geometry=True)
        rasterization(
            **make_arguments(torch, make_small_scene(2)[:7], [cameras[0].resized(40, 9)], torch_device)[1], sh_degree=1
        )
        parts = renders[..., :3], alphas, meta["normals"], renders[..., 3:], meta["median_depths"], meta["distortion"]
        frames = torch.cat(parts, dim=-1).permute(0, 3, 1, 2)
        assert frames.device.type == torch_device
        np.testing.assert_allclose(frames.detach().cpu(), [term.frame for term in terms], atol=2e-3)
        loss = (frames * torch.tensor(np.array([term.weights for term in terms]), device=torch_device)).sum()
        with ThreadPoolExecutor(1) as pool:  # as autograd does for CUDA tensors
            pool.submit(loss.backward).result()
        gradients = {name: leaf.grad.cpu().numpy() for name, leaf in leaves.items()}
        assert_gradients(gaussians, terms, gradients, arguments["viewmats"].grad[:, :3].cpu().numpy())


def test_signed_feature_channels_over_a_background(cpu, torch, rasterization):
    gaussians, cameras = make_small_scene(), make_camera_pair()
    features = torch.tensor(np.random.default_rng(0).normal(size=(2, 10, 4)), requires_grad=True)
    features.data[:, :3] = 0
    backgrounds = torch.rand(2, 4, generator=torch.Generator().manual_seed(0))
    arguments = make_arguments(torch, gaussians, cameras)[1] | {"colors": features, "backgrounds": backgrounds}
    renders, alphas, _ = rasterization(**arguments, render_mode="RGB+ED", packed=False)
    assert renders.shape == (2, 21, 27, 5) and alphas.shape == (2, 21, 27, 1)
    renders[..., :4].sum().backward()

    for k, camera in enumerate(cameras):
        weights = []  # each Gaussian's blending weights: the frame in which only it is white
        for one_hot in np.eye(10):
            sh = np.ones((10, 1, 3)) * (one_hot[:, None, None] - 0.5) / SH_DC
            frame = WeightedFrameLoss(Gaussians(**vars(gaussians) | {"sh": sh}), camera, 10).frame
            weights.append(frame[0])
        expected = (
            np.einsum("nyx,nd->yxd", weights, features[k].detach()) + (1 - frame[3, ..., None]) * backgrounds[k].numpy()
        )
        np.testing.assert_allclose(renders[k, ..., :4].detach(), expected, atol=2e-3)
        np.testing.assert_allclose(renders[k, ..., 4].detach(), frame[7] / frame[3].clip(1e-10), atol=2e-3)
        np.testing.assert_allclose(features.grad[k], np.c_[4 * [np.sum(weights, axis=(1, 2))]].T, atol=0.01)


def test_extreme_opacities_far_plane_sh_degree_and_empty_scene(cpu, torch, rasterization):
    gaussians, cameras = make_small_scene(), make_camera_pair()[:1]
    arguments = make_arguments(torch, gaussians, cameras)[1] | {"sh_degree": 1}
    opacities = torch.tensor([0.0, 1.0] * 5, requires_grad=True)
    rasterization(**arguments | {"opacities": opacities})[1].sum().backward()
    assert opacities.grad.isfinite().all() and opacities.grad[1::2].sum() > 1

    depths = cameras[0].project(gaussians.means)[1]
    median_depth = float(np.median(depths))
    expected = WeightedFrameLoss(gaussians[depths < median_depth], cameras[0], 4).frame[3]
    np.testing.assert_allclose(
        rasterization(**arguments, far_plane=median_depth)[1][0, ..., 0].detach(), expected, atol=1e-3
    )
    dc_only = Gaussians(**vars(gaussians) | {"sh": gaussians.sh[:, :1]})
    renders = rasterization(**arguments | {"sh_degree": 0})[0][0].permute(2, 0, 1)
    np.testing.assert_allclose(renders.detach(), WeightedFrameLoss(dc_only, cameras[0], 3).frame, atol=1e-3)
    assert not rasterization(**make_arguments(torch, gaussians[:0], cameras)[1], sh_degree=1)[1].any()


def test_eps2d_near_plane_and_projection_are_applied(cpu, torch, rasterization):
    gaussians, cameras = make_small_scene(), make_camera_pair()[:1]
    near = float(np.median(cameras[0].project(gaussians.means)[1]))
    arguments = make_arguments(torch, gaussians, cameras)[1]
    alphas = rasterization(**arguments, sh_degree=1, eps2d=2.0, near_plane=near, projection="affine")[1]
    expected = splatting.render(gaussians, cameras[0], projection="affine", variance=2.0, near=near)[0][3]
    np.testing.assert_allclose(alphas[0, ..., 0].detach(), expected, atol=5e-3)


def test_features_of_several_launches_and_their_gradients(device, torch, rasterization, monkeypatch):
    """20 features are padded to two launches of 16."""
    for module in (blend_cpu, blend_gpu):
        monkeypatch.setattr(module, "MAX_FEATURE_COUNT", 16)
    gaussians, camera = make_small_scene(), make_camera_pair()[0]
    gaussians = SimpleNamespace(**vars(gaussians), features=np.random.default_rng(0).normal(size=(10, 20)))
    term = WeightedFrameLoss(gaussians, camera, 31)
    term.weights[[0, 1, 2, 4, 5, 6, 8, 9, 10]] = 0
    leaves, arguments = make_arguments(torch, gaussians, [camera])
    renders, alphas, _ = rasterization(**arguments | {"colors": leaves["features"]}, render_mode="RGB+D")
    assert renders.is_contiguous()
    frame = torch.cat([alphas, renders], dim=-1)[0].permute(2, 0, 1)
    channels = [3, *range(11, 31), 7]
    np.testing.assert_allclose(frame.detach(), term.frame[channels], atol=2e-3)
    (frame * torch.tensor(term.weights[channels])).sum().backward()
    del leaves["sh"]
    gradients = {name: leaf.grad.numpy() for name, leaf in leaves.items()}
    assert_gradients(gaussians, [term], gradients, arguments["viewmats"].grad[:, :3].numpy())


@pytest.mark.parametrize("packed", [False, True])
def test_gradient_and_absgrad_of_means2d(device, torch, rasterization, packed):
    gaussians, cameras = make_small_scene(), make_camera_pair()
    gaussians.means[3] *= 100  # off screen
    terms = [WeightedFrameLoss(gaussians, camera, 4, seed) for seed, camera in enumerate(cameras)]
    arguments = make_arguments(torch, gaussians, cameras)[1]
    renders, alphas, meta = rasterization(**arguments, sh_degree=1, packed=packed, absgrad=True)
    meta["means2d"].retain_grad()
    weights = torch.tensor(np.array([term.weights for term in terms]))
    (torch.cat([renders, alphas], dim=-1).permute(0, 3, 1, 2) * weights).sum().backward()

    def differentiate_pixel_losses(term, shifts):
        high, low = (
            term.compute_pixel_losses(vars(gaussians) | {"shifts": step * shifts}, term.camera.camera_from_world)
            for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
        )
        return (high - low).ravel() / (2 * DIFFERENCE_STEP)

    directions = np.eye(20).reshape(20, 10, 2)
    expected = np.reshape([differentiate_pixel_losses(term, d) for term in terms for d in directions], (2, 10, 2, -1))
    if packed:
        assert 3 not in meta["gaussian_ids"]
        expected = expected[meta["camera_ids"], meta["gaussian_ids"]]
    else:
        assert not meta["radii"][:, 3].any()
    np.testing.assert_allclose(meta["means2d"].grad, expected.sum(axis=-1), atol=5e-3)
    np.testing.assert_allclose(meta["means2d"].absgrad, np.abs(expected).sum(axis=-1), atol=5e-3, rtol=1e-3)


def test_antialiased_frame_and_gradients(cpu, torch, rasterization):
    gaussians, camera = make_small_scene(), make_camera_pair()[0]
    term = WeightedFrameLoss(gaussians, camera, 4, projection="affine", variance=2.0, antialiased=True)
    leaves, arguments = make_arguments(torch, gaussians, [camera])
    outputs = rasterization(**arguments, sh_degree=1, eps2d=2.0, rasterize_mode="antialiased", projection="affine")
    frame = torch.cat(outputs[:2], dim=-1)[0].permute(2, 0, 1)
    np.testing.assert_allclose(frame.detach(), term.frame, atol=2e-3)
    (frame * torch.tensor(term.weights)).sum().backward()
    gradients = {name: leaf.grad.numpy() for name, leaf in leaves.items()}
    assert_gradients(gaussians, [term], gradients, arguments["viewmats"].grad[:, :3].numpy())


def test_2dgs_outputs_and_gradients(device, torch, rasterization_2dgs):
    gaussians, camera = make_small_scene(), make_camera_pair()[0]
    gaussians.log_scales = np.float32(np.log(np.random.default_rng(0).uniform(0.02, 0.7, (10, 3))))
    leaves, arguments = make_arguments(torch, gaussians, [camera])
    gaussians.log_scales[:, 2] = -np.inf
    term = WeightedFrameLoss(gaussians, camera, 10, projection="2dgs", centre_depths=True)
    renders, alphas, normals, _, distortion, medians, meta = rasterization_2dgs(
        **arguments, sh_degree=1, render_mode="RGB+D", distloss=True
    )
    camera_normals = normals @ arguments["viewmats"][0, :3, :3].T
    parts = renders[..., :3], alphas, camera_normals, renders[..., 3:], medians, distortion
    frame = torch.cat(parts, dim=-1)[0].permute(2, 0, 1)
    assert term.frame[9].max() > 0.05
    assert_frame_matches(Frame(frame.detach().numpy()), term.frame)
    (frame * torch.tensor(term.weights)).sum().backward()
    gradients = {name: leaf.grad.numpy() for name, leaf in leaves.items()}
    assert_gradients(gaussians, [term], gradients, arguments["viewmats"].grad[:, :3].numpy())
    assert meta["gradient_2dgs"].grad.shape == (1, 10, 2) and meta["gradient_2dgs"].grad.any()


@pytest.mark.parametrize("sh_degree", [None, 1])
def test_batch_of_scenes_equals_separate_calls(cpu, torch, rasterization, sh_degree):
    scenes = [make_arguments(torch, make_small_scene(seed), make_camera_pair())[1] for seed in (1, 2)]
    for scene in scenes:
        scene["colors"] = scene["colors"] if sh_degree else scene["colors"][:, 0]
    batch = {
        name: torch.stack([s[name] for s in scenes]) for name, value in scenes[0].items() if torch.is_tensor(value)
    }
    renders, _, meta = rasterization(**scenes[0] | batch, sh_degree=sh_degree)
    assert meta["batch_ids"].unique().tolist() == meta["camera_ids"].unique().tolist() == [0, 1]
    assert torch.equal(renders, torch.stack([rasterization(**scene, sh_degree=sh_degree)[0] for scene in scenes]))


def test_radius_clip_omits_small_splats_and_may_omit_all(cpu, torch, rasterization):
    gaussians, camera = make_small_scene(), make_camera_pair()[0]
    leaves, arguments = make_arguments(torch, gaussians, [camera])
    radii = rasterization(**arguments, sh_degree=1, packed=False)[2]["radii"][0].amax(dim=-1).numpy()
    alphas = rasterization(**arguments, sh_degree=1, radius_clip=float(np.median(radii)))[1]
    expected = WeightedFrameLoss(gaussians[radii > np.median(radii)], camera, 4).frame[3]
    np.testing.assert_allclose(alphas[0, ..., 0].detach(), expected, atol=1e-3)
    renders = rasterization(**arguments, sh_degree=1, radius_clip=1e4)[0]
    renders.sum().backward()
    assert not renders.any() and not leaves["means"].grad.any()


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"sh_degree": 2}, ValueError, "9 coefficients"),
        ({"sh_degree": 4}, ValueError, "sh_degree"),
        ({"sh_degree": None}, ValueError, "colors has shape"),
        ({"render_mode": "RGBD"}, ValueError, "render_mode"),
        ({"rasterize_mode": "mip"}, ValueError, "antialiased"),
        ({"camera_model": "fisheye"}, NotImplementedError, "pinhole"),
        ({"width": 0}, DdgsError, "cannot draw"),
        ({"colour": 1}, TypeError, "colour"),
    ],
)
def test_unsupported_arguments_are_rejected(torch, rasterization, overrides, error, message):
    with pytest.raises(error, match=message):
        rasterization(**make_arguments(torch, make_small_scene(), make_camera_pair())[1] | {"sh_degree": 1} | overrides)
