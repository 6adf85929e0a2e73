"""The rasteriser benchmark's workloads in gsplat, which needs PyTorch and an NVIDIA GPU."""

from collections.abc import Callable

import gsplat
import numpy as np
import torch
from torch.nn.functional import conv2d

from benchmarks.measure import measure_milliseconds
from taichi_ddgs.camera import Camera
from taichi_ddgs.gaussians import Gaussians


def benchmark_gsplat(gaussians: Gaussians, camera: Camera) -> tuple[dict[str, float], np.ndarray]:
    """Returns each workload's milliseconds with the peak megabytes of training, and gsplat's 3DGS image."""

    def upload_tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32, device="cuda")

    scales = np.exp(gaussians.log_scales).clip(1e-6)
    columns = gaussians.means, gaussians.rotations_wxyz, scales, gaussians.opacities, gaussians.sh
    parameters = [upload_tensor(column).requires_grad_() for column in columns]
    poses, intrinsics = upload_tensor(camera.camera_from_world)[None], upload_tensor(camera.intrinsics)[None]
    arguments = *parameters, poses, intrinsics, camera.width, camera.height

    def render_2dgs() -> list[torch.Tensor]:
        outputs = gsplat.rasterization_2dgs(*arguments, sh_degree=3, render_mode="RGB+D", distloss=True)
        colours, alphas, normals, normals_from_depth, distortion = outputs[:5]
        return [colours, alphas, normals, distortion, normals_from_depth]

    def render_3dgs() -> list[torch.Tensor]:
        return list(gsplat.rasterization(*arguments, sh_degree=3, packed=False)[:2])

    def add_backward_pass(forward: Callable[[], list[torch.Tensor]]) -> Callable[[], object]:
        weights = [torch.randn_like(output) for output in forward()[:4]]
        return lambda: torch.autograd.grad(forward()[:4], parameters, weights)

    target = torch.rand(3, 1, camera.height, camera.width, device="cuda")
    optimiser = torch.optim.Adam(parameters, lr=0.0, fused=True)

    def take_step() -> None:
        colours, _, normals, distortion, normals_from_depth = render_2dgs()
        image = colours[..., :3].permute(3, 0, 1, 2)
        loss = 0.8 * (image - target).abs().mean() + 0.2 * (1 - _compute_ssim(image, target))
        (loss + 0.05 * (1 - (normals * normals_from_depth).sum(-1)).mean() + 0.01 * distortion.mean()).backward()
        optimiser.step()
        optimiser.zero_grad()

    functions = {
        "2DGS": add_backward_pass(render_2dgs),
        "3DGS": add_backward_pass(render_3dgs),
        "3DGS forward": torch.no_grad()(render_3dgs),
        "2DGS step": take_step,
    }
    measurements = {}
    for name, function in functions.items():
        torch.cuda.reset_peak_memory_stats()
        measurements[name] = measure_milliseconds(function, torch.cuda.synchronize)
    measurements["megabytes"] = torch.cuda.max_memory_allocated() / 1e6
    return measurements, render_3dgs()[0][0].detach().cpu().numpy()


def _compute_ssim(rendered: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    window = torch.softmax(-0.5 * (torch.arange(-5, 6, device=rendered.device) / 1.5) ** 2, 0)
    moments = torch.cat([rendered, target, rendered * rendered + target * target, rendered * target])
    blurred_rows = conv2d(moments, window.view(1, 1, 1, 11), padding=(0, 5))
    blurred = conv2d(blurred_rows, window.view(1, 1, 11, 1), padding=(5, 0))
    rendered_mean, target_mean, squares, product = blurred.chunk(4)
    squared_means = rendered_mean * rendered_mean + target_mean * target_mean
    numerator = (2 * rendered_mean * target_mean + 1e-4) * (2 * (product - rendered_mean * target_mean) + 9e-4)
    return (numerator / ((squared_means + 1e-4) * (squares - squared_means + 9e-4))).mean()
