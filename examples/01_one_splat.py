"""One large, tilted disc under exact and affine projection. Writes one_splat.png: exact, affine, their difference."""

import numpy as np
from PIL import Image

import taichi_ddgs as ddgs

tilt = np.radians(65)
disc = ddgs.Gaussians.from_values(
    means=[[0, 0, 0]],
    scales=[[0.3, 0.45, 0]],  # no extent along its third axis makes it 2D
    rotations_wxyz=[[np.cos(tilt / 2), np.sin(tilt / 2), 0, 0]],
    opacities=[0.99],
    colours=[[1.0, 0.7, 0.2]],
)
camera = ddgs.Camera.look_at(eye=(0, 0, -1.6), target=(0, 0, 0), up=(0, -1, 0), width=320, height=320, fov_degrees=70)

exact = ddgs.Renderer(ddgs.Scene(disc, projection="exact")).render(camera, "colour")
affine = ddgs.Renderer(ddgs.Scene(disc, projection="affine")).render(camera, "colour")

# Perspective widens the disc's near side and shortens its far side. The affine model draws a symmetric ellipse.
difference = exact.alpha - affine.alpha
signed_difference = (
    np.dstack([difference, 0.4 * abs(difference), -difference]) / abs(difference).max()
)  # orange: exact has more
image = np.hstack([exact.colour, affine.colour, signed_difference])
Image.fromarray(np.uint8(255 * image.clip(0, 1))).save("one_splat.png")
print(f"The two models differ by up to {abs(difference).max():.2f} in alpha.")
