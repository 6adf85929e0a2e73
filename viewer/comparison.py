"""The image beside a run's view: its photograph, or the error of the render against it."""

import numpy as np
from PIL import Image

from taichi_ddgs.capture.model import Photo
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.render.palette import ERROR_RAMP

from .overlay_canvas import SECONDARY_COLOUR
from .render_options import RenderOptions
from .state import ViewerState

MAX_ERROR = 64
"""The end of the colour ramp, in levels of 255. It is fixed so that views compare. Lower shows smaller errors."""


def build_comparison_image(state: ViewerState, view_index: int) -> tuple[Image.Image | None, str]:
    """The image, if it is available, and its caption."""
    view, future = state.source.views[view_index], state.photograph_future
    if future is None or not future.done():
        return None, "No photograph" if future is None else "Loading the photograph"
    try:
        photo = future.result()
    except (DdgsError, OSError) as error:
        return None, str(error)
    if not state.shows_error:
        return Image.fromarray(photo.rgb), view.name
    # Imported here because it loads scikit-image, which would delay opening every file.
    from taichi_ddgs.evaluate.images import psnr

    render = state.device_scene.render_image(view.camera.resized(*photo.rgb.shape[1::-1]), RenderOptions())
    caption = view.name
    if photo.valid is None or photo.valid.any():
        caption += f": {psnr(render / 255, photo.rgb / 255, photo.valid):.1f} dB"
    return Image.fromarray(compute_error_map(render, photo)), caption


def compute_error_map(render: np.ndarray, photo: Photo) -> np.ndarray:
    """The mean absolute error of the channels on `ERROR_RAMP`. Pixels that training ignores are grey."""
    errors = np.abs(np.subtract(render, photo.rgb, dtype=np.int16)).mean(axis=-1)
    stops = np.linspace(0, MAX_ERROR, len(ERROR_RAMP))
    colours = np.dstack([np.interp(errors, stops, channel) for channel in zip(*ERROR_RAMP, strict=True)])
    if photo.valid is not None:
        colours[~photo.valid] = SECONDARY_COLOUR
    return colours.round().astype(np.uint8)
