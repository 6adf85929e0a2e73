"""Fits 2D Gaussians to four views with PyTorch's Adam. Writes torch_fit.png: the photographs above the renders."""

import numpy as np
import torch
from PIL import Image

from taichi_ddgs.capture import demo
from taichi_ddgs.pytorch import rasterization

WIDTH, HEIGHT, STEP_COUNT = 96, 72, 60
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


def make_tensor(arrays):
    return torch.tensor(np.array(arrays), dtype=torch.float32, device=device)


cameras = demo.demo_cameras(views=4, width=WIDTH, height=HEIGHT)
photographs = make_tensor([demo.draw(camera)[0] / 255 for camera in cameras])
viewmats, Ks = make_tensor([c.camera_from_world for c in cameras]), make_tensor([c.intrinsics for c in cameras])

means = make_tensor(demo.surface_points(1500))  # in millimetres
quats = torch.randn(len(means), 4, device=device)
log_scales = torch.ones(len(means), 2, device=device)
opacity_logits = torch.zeros(len(means), device=device)
colours = torch.full((len(means), 3), 0.5, device=device)
learning_rates = [(means, 0.2), (quats, 0.1), (log_scales, 0.05), (opacity_logits, 0.1), (colours, 0.03)]
optimiser = torch.optim.Adam([{"params": [values.requires_grad_()], "lr": lr} for values, lr in learning_rates])

for _ in range(STEP_COUNT):
    scales = torch.nn.functional.pad(log_scales.exp(), (0, 1))  # a third scale of 0 makes them 2D
    opacities = opacity_logits.sigmoid()
    renders, alphas, meta = rasterization(means, quats, scales, opacities, colours, viewmats, Ks, WIDTH, HEIGHT)
    loss = torch.nn.functional.mse_loss(renders, photographs)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

psnr = -10 * loss.log10().item()
image_grid = torch.vstack([torch.hstack(list(row)) for row in (photographs, renders.detach())])
Image.fromarray((255 * image_grid.clamp(0, 1)).byte().cpu().numpy()).save("torch_fit.png")
print(f"{len(means)} discs reach {psnr:.1f} dB in {STEP_COUNT} steps.")
