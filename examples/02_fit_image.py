"""Fits Gaussians to an image through ti.ad.Tape, with a custom loss and optimiser. Writes fit_image.png."""

import numpy as np
import taichi as ti
from PIL import Image

import taichi_ddgs as ddgs
from taichi_ddgs.capture import demo

ddgs.start()  # or your own ti.init
WIDTH, HEIGHT, GAUSSIAN_COUNT, STEP_COUNT = 128, 96, 800, 150
target_image = demo.draw(demo.demo_cameras(width=WIDTH, height=HEIGHT)[0])[0] / np.float32(255)

rng = np.random.default_rng(0)
camera = ddgs.Camera(WIDTH, HEIGHT, fx=WIDTH, fy=WIDTH, cx=WIDTH / 2, cy=HEIGHT / 2)
gaussians = ddgs.Gaussians.from_values(
    means=camera.unproject(rng.uniform(0, (WIDTH, HEIGHT), (GAUSSIAN_COUNT, 2)), rng.uniform(1, 1.2, GAUSSIAN_COUNT)),
    scales=rng.uniform(0.01, 0.02, (GAUSSIAN_COUNT, 3)),
    rotations_wxyz=rng.normal(size=(GAUSSIAN_COUNT, 4)),
    opacities=np.full(GAUSSIAN_COUNT, 0.5),
    colours=np.full((GAUSSIAN_COUNT, 3), 0.5),
)
renderer = ddgs.TapeRenderer(ddgs.Scene(gaussians))
view = renderer.view(camera)

target = ti.Vector.field(3, ti.f32, (HEIGHT, WIDTH))
loss = ti.field(ti.f32, (), needs_grad=True)
mean_squares = [
    ti.field(ti.types.vector(f.n, ti.f32) if hasattr(f, "n") else ti.f32, f.shape) for f in renderer.parameters
]
target.from_numpy(target_image)


@ti.kernel
def add_squared_error():
    for y, x in target:
        loss[None] += (view.colour[y, x] - target[y, x]).norm_sqr() / (3 * WIDTH * HEIGHT)


@ti.kernel
def apply_rmsprop(field: ti.template(), mean_square: ti.template(), learning_rate: float):
    for i in ti.grouped(field):
        mean_square[i] = 0.9 * mean_square[i] + 0.1 * field.grad[i] ** 2
        field[i] -= learning_rate * field.grad[i] / ti.sqrt(mean_square[i] + 1e-20)


for step in range(STEP_COUNT):
    with ti.ad.Tape(loss):
        view.render()
        add_squared_error()
    for field, mean_square, learning_rate in zip(
        renderer.parameters, mean_squares, [0.004, 0.1, 0.2, 0.1, 0.15], strict=True
    ):
        apply_rmsprop(field, mean_square, learning_rate * (1 - step / STEP_COUNT))

psnr = -10 * np.log10(loss[None])
Image.fromarray(np.uint8(255 * np.hstack([target_image, view.colour.to_numpy()]).clip(0, 1))).save("fit_image.png")
print(f"{GAUSSIAN_COUNT} Gaussians reach {psnr:.1f} dB in {STEP_COUNT} steps.")
