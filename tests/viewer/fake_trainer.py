"""A fake training loop that drives a `LiveView`. The ball becomes 2D once a file named `flatten` exists."""

import time
from itertools import count
from pathlib import Path

import numpy as np

from taichi_ddgs.capture.demo import demo_cameras
from taichi_ddgs.device import runtime
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.viewer.live import LiveView
from tests.viewer.scene_fixtures import PLATE_COUNT, make_plate_and_ball_scene


def get_scene():
    scene = make_plate_and_ball_scene()
    if Path("flatten").exists():
        scene.gaussians.log_scales[:, 2] = -np.inf
    else:
        scene.gaussians = scene.gaussians[: PLATE_COUNT + 500]
    return scene


def main(backend):
    runtime.start(backend)
    live_view = LiveView(up=(0, 0, 1), cameras=demo_cameras(6), name="fake training")
    with Path("steps").open("ab", buffering=0) as step_log:
        for step in count():
            time.sleep(0.02)
            step_log.write(b".")
            live_view.update(get_scene, f"Step {step}")
            if Path("finish").exists():
                break
    live_view.close()
    rasteriser = Renderer(get_scene()).rasteriser
    assert len(rasteriser.buffers.download(rasteriser.count)) == 1000, "the device must outlive the window"
