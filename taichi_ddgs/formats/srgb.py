"""The sRGB transfer function. glTF stores vertex colours in linear light."""

import numpy as np

LINEAR_SEGMENT_END = 0.04045
"""The sRGB value below which the transfer function is linear."""


def decode_srgb(colours: np.ndarray) -> np.ndarray:
    """Converts sRGB to linear light, clipped to 0..1."""
    colours = np.clip(colours, 0, 1)
    return np.where(colours > LINEAR_SEGMENT_END, ((colours + 0.055) / 1.055) ** 2.4, colours / 12.92)
