"""A scene with colour-coded parts, and functions that locate a colour in an image."""

import numpy as np

from taichi_ddgs.gaussians import Gaussians, Scene

PLATE_CENTRE, BALL_CENTRE, BALL_RADIUS = np.array([-35.0, 0, 0]), np.array([35.0, 0, 0]), 22.0
PLATE_COUNT, BALL_COUNT = 400, 600


def make_plate_and_ball_scene():
    """A level red plate of 2D Gaussians and, on its +X side, a green ball of 3D ones, of which half have a scale
    ratio of 5.
    """
    plate = PLATE_CENTRE + np.pad(np.mgrid[-20:20:20j, -20:20:20j].reshape(2, -1).T, ((0, 0), (0, 1)))
    z, angle = np.linspace(-1, 1, BALL_COUNT), 2.39996 * np.arange(BALL_COUNT)
    ball = BALL_CENTRE + BALL_RADIUS * np.c_[np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z]
    scales = [(1.6, 1.6, 0)] * PLATE_COUNT + [(2, 2, 1.5), (2, 2, 0.4)] * (BALL_COUNT // 2)
    colours = [(1, 0, 0)] * PLATE_COUNT + [(0, 1, 0)] * BALL_COUNT
    count = PLATE_COUNT + BALL_COUNT
    gaussians = Gaussians.from_values(np.r_[plate, ball], scales, [(1, 0, 0, 0)] * count, [0.95] * count, colours)
    gaussians.sh = np.pad(gaussians.sh, ((0, 0), (0, 3), (0, 0)))
    gaussians.sh[:PLATE_COUNT, 1:, 0] = 0.1
    return Scene(gaussians, up=np.array([0.0, 0, 1]))


HUES = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0, 1),
    "orange": (230, 159, 0),
    "sky_blue": (86, 180, 233),
    "grey": (1, 1, 1),
}


def find_pixels(image, hue):
    """The (x, y) of each pixel of `hue`, independently of its brightness."""
    lengths = np.linalg.norm(image.astype(float), axis=-1)
    is_match = image @ (HUES[hue] / np.linalg.norm(HUES[hue])) > 0.995 * lengths
    return np.argwhere(is_match & (lengths > 70))[:, ::-1]


def count_pixels(image, hue):
    return len(find_pixels(image, hue))


def compute_centroid(image, hue):
    """NaN if no pixel has `hue`, so that any comparison is false."""
    pixels = find_pixels(image, hue)
    return pixels.mean(axis=0) + 0.5 if len(pixels) else np.full(2, np.nan)
