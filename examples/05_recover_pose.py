"""Recovers an image's camera pose by gradient descent in NumPy. Writes recover_pose.png: initial, final, target."""

from dataclasses import replace

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

import taichi_ddgs as ddgs

rng = np.random.default_rng(0)
gaussians = ddgs.Gaussians.from_values(
    means=rng.uniform(-1, 1, (150, 3)),
    scales=rng.uniform(0.03, 0.2, (150, 3)),
    rotations_wxyz=rng.normal(size=(150, 4)),
    opacities=np.full(150, 0.7),
    colours=rng.uniform(0, 1, (150, 3)),
)
renderer = ddgs.Renderer(ddgs.Scene(gaussians), differentiable=True)
true_camera = ddgs.Camera.look_at(eye=(0, -3.5, 1), target=(0, 0, 0), up=(0, 0, 1), width=128, height=96)
initial_camera = ddgs.Camera.look_at(eye=(0.4, -3.7, 0.8), target=(0.1, 0, 0.1), up=(0.08, 0, 1), width=128, height=96)
target_image = renderer.render(true_camera, "colour").colour

STEP_COUNT, camera, momentum, mean_square = 120, initial_camera, 0, 0
for step in range(STEP_COUNT):
    frame = renderer.render(camera, "colour")
    gradient = frame.zeros_like()
    gradient.colour = frame.colour - target_image  # of half the squared error
    grad_pose = renderer.backward(gradient).camera_from_world

    # A pose must stay rigid, so Adam updates six parameters: a rotation vector and a translation.
    grad_motion = np.r_[np.cross(camera.rotation.T, grad_pose[:, :3].T).sum(axis=0), grad_pose[:, 3]]
    momentum, mean_square = 0.8 * momentum + 0.2 * grad_motion, 0.95 * mean_square + 0.05 * grad_motion**2
    rotation_vector, translation = np.split(
        -0.015 * (1 - step / STEP_COUNT) * momentum / np.sqrt(mean_square + 1e-20), 2
    )
    pose = camera.camera_from_world.copy()
    pose[:3] = np.c_[Rotation.from_rotvec(rotation_vector).as_matrix() @ camera.rotation, pose[:3, 3] + translation]
    camera = replace(camera, camera_from_world=pose)


def compute_pose_errors(camera):
    angle = Rotation.from_matrix(camera.rotation @ true_camera.rotation.T).magnitude()
    return np.degrees(angle), np.linalg.norm(camera.position - true_camera.position)


panels = [renderer.render(panel_camera, "colour").colour for panel_camera in (initial_camera, camera, true_camera)]
Image.fromarray(np.uint8(255 * np.hstack(panels).clip(0, 1))).save("recover_pose.png")
for label, estimate in (("Initial", initial_camera), ("Final", camera)):
    angle, distance = compute_pose_errors(estimate)
    print(f"{label} error: {angle:.3f}° in rotation, {distance:.4f} in position")
