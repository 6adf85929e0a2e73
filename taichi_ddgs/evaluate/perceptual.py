"""LPIPS, through the optional `lpips` package and PyTorch."""

import contextlib
import sys
import warnings
from functools import cache
from typing import Any

import numpy as np

from taichi_ddgs.errors import DdgsError

_MIN_IMAGE_SIZE = 16
"""In pixels: VGG-16 halves the resolution four times."""


def compute_vgg_distance(image_a: np.ndarray, image_b: np.ndarray, valid: np.ndarray) -> float:
    """LPIPS 0.1 on VGG-16, averaged over the valid pixels."""
    if min(valid.shape) < _MIN_IMAGE_SIZE:
        raise DdgsError(f"LPIPS needs a height and width of at least {_MIN_IMAGE_SIZE} pixels, not {valid.shape}")
    has_mask = not valid.all()
    network = load_network(spatial=has_mask)
    import torch

    tensors = (
        torch.from_numpy(np.where(valid, image.transpose(2, 0, 1), 0).astype(np.float32)[None])
        for image in (image_a, image_b)
    )
    with torch.no_grad():
        # 3DGS passes 0..1 to a network that expects -1..1, and published figures follow it.
        distances = network(*tensors, normalize=False)[0, 0].numpy()
    return float(distances.mean(where=valid if has_mask else True))


@cache
def load_network(spatial: bool) -> Any:
    try:
        import lpips
    except ImportError as error:
        raise DdgsError("LPIPS needs the lpips extra, with PyTorch: use `uv run --extra lpips ...`") from error
    try:
        # torchvision logs its download to stdout, and warns about the deprecated arguments that lpips passes.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore", category=UserWarning):
            return lpips.LPIPS(net="vgg", spatial=spatial, verbose=False)
    except OSError as error:
        raise DdgsError(f"LPIPS downloads VGG-16's weights on first use, and that failed: {error}") from error
