"""Adds two loss terms to training: one from NumPy, one as a Taichi kernel. Writes custom_loss.png: without, with."""

import tempfile

import numpy as np
import taichi as ti
from PIL import Image

import taichi_ddgs as ddgs
from taichi_ddgs.capture import demo


def add_binary_alpha_loss(step):
    """The mean of alpha · (1 - alpha), which is minimal where alpha is 0 or 1, with a hand-written gradient."""
    frame = step.frame()
    gradient = frame.zeros_like()
    gradient.alpha = 0.5 * (1 - 2 * frame.alpha) / frame.alpha.size
    step.add_gradient(gradient)


@ti.kernel
def compute_saturation_loss(frame: ti.template(), height: int, width: int, loss: ti.template(), weight: float):
    """The mean squared distance of the colours from grey. Taichi differentiates it."""
    for y, x in ti.ndrange(height, width):
        colour = frame.colour[y, x]
        loss[None] += weight * (colour - colour.sum() / 3).norm_sqr() / (height * width)


def add_saturation_loss(step):
    step.add_kernel(compute_saturation_loss, 30.0)


with tempfile.TemporaryDirectory() as capture_directory:
    demo.write_demo_capture(capture_directory, views=8, width=96, height=72)
    capture = ddgs.load_capture(capture_directory)
    scenes = [
        ddgs.train_scene(capture, steps=100, losses=losses)
        for losses in ([], [add_binary_alpha_loss, add_saturation_loss])
    ]

baseline, custom = (ddgs.Renderer(scene).render(capture.views[0].camera, "geometry") for scene in scenes)
Image.fromarray(np.uint8(255 * np.hstack([baseline.colour, custom.colour]).clip(0, 1))).save("custom_loss.png")
for name, frame in (("Without", baseline), ("With", custom)):
    alpha_loss = np.mean(frame.alpha * (1 - frame.alpha))
    print(f"{name} the terms: alpha loss {alpha_loss:.4f}, saturation {frame.colour.std(axis=2).mean():.4f}")
