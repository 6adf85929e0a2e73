"""How well a scene reproduces each photograph, and the likely cause where it does so badly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.ndimage import gaussian_filter

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Photo, View, load_photos
from taichi_ddgs.evaluate.images import psnr
from taichi_ddgs.geometry.normalisation import project_into_image
from taichi_ddgs.host.progress import Progress
from taichi_ddgs.pages.templating import encode_image_url
from taichi_ddgs.render.renderer import Frame, Renderer

Cause = Literal["exposure", "blur", "content"]

_MAX_SAMPLE_COUNT = 30_000
"""Pixels scored in each photograph. More bring its score closer to that of all its pixels, and take longer."""
_THUMBNAIL_SIDE = 160
"""In pixels. Higher makes the report of a large capture larger."""
_GAMMA = 2.2
_OCCLUSION_TOLERANCE = 0.05
"""As a fraction of the depth. Higher accepts more oblique surface, and more points behind thin objects."""
_MIN_OUTLIER_DEFICIT, _OUTLIER_SIGMAS = 3.0, 3.0
"""Below the median score, in dB and in robust standard deviations. Lower flags more photographs that are only hard."""
_MIN_EXPLAINED_FRACTION = 0.3
"""Of the squared error, which a model must remove to be named as the cause. Lower names a wrong cause more often."""
_MAX_BLURRED_ENERGY = 0.8
"""A blurred photograph's gradient energy over the render's. Higher finds milder blur, and mistakes more for it."""
_BLUR_SIGMAS = 1, 2, 4
"""In pixels. More of them fit the blur more closely, at one filter of the image each."""


@dataclass(frozen=True, eq=False)
class PhotoScore:
    view: View
    psnr: float | None
    """None if every sampled pixel is masked."""
    exposure_stops: float
    """The photograph's brightness relative to the render's."""
    thumbnail_url: str
    depth_camera: Camera
    depth: np.ndarray
    """The scene's median depth in `depth_camera`, or 0 where it is empty."""

    def compute_visibility(self, points: np.ndarray) -> np.ndarray:
        """Which of the (n, 3) `points` are in the image and not occluded."""
        is_visible, pixels, depths = project_into_image(self.depth_camera, points)
        x, y = pixels[is_visible].astype(int).T
        scene_depths = self.depth[y, x]
        is_visible[is_visible] = (scene_depths == 0) | (scene_depths > depths[is_visible] * (1 - _OCCLUSION_TOLERANCE))
        return is_visible


def score_photographs(renderer: Renderer, views: Sequence[View], progress: Progress) -> list[PhotoScore]:
    """Scores a regular grid of each photograph's pixels, which estimates its full PSNR at a fraction of the cost."""
    scores = []
    for view, photo in zip(views, load_photos(views), strict=True):
        stride = math.ceil(math.sqrt(view.camera.width * view.camera.height / _MAX_SAMPLE_COUNT))
        camera, frame = render_pixel_grid(renderer, view.camera, stride)
        rendered, target = np.nan_to_num(frame.colour).clip(0, 1), subsample_image(photo.rgb, stride) / np.float32(255)
        valid = subsample_image(get_valid_mask(photo), stride)
        gain = (target[valid].sum() + 1) / (rendered[valid].sum() + 1)
        scores.append(
            PhotoScore(
                view,
                psnr(rendered, target, valid) if valid.any() else None,
                _GAMMA * math.log2(gain),
                encode_image_url(rotate_upright(photo.rgb, view.camera), _THUMBNAIL_SIDE),
                _subsample_camera(camera, 2),
                subsample_image(frame.median_depth, 2).copy(),
            )
        )
        progress("Writing the report", len(scores), len(views))
    return scores


def render_pixel_grid(renderer: Renderer, camera: Camera, stride: int) -> tuple[Camera, Frame]:
    """The pixels that `subsample_image` selects from the image of `camera`, without rendering the others."""
    settings, grid_camera = renderer.settings, _subsample_camera(camera, stride)
    if settings.projection == "2dgs":  # its filter cannot be scaled
        return grid_camera, Frame(renderer.render(camera).channels[:, stride // 2 :: stride, stride // 2 :: stride])
    renderer.settings = replace(settings, filter_variance=settings.filter_variance / stride**2)
    try:
        return grid_camera, renderer.render(grid_camera)
    finally:
        renderer.settings = settings


def find_outliers(scores: Sequence[PhotoScore]) -> list[PhotoScore]:
    """The training photographs that score far below the others, worst first."""
    psnr_by_score = {score: score.psnr for score in scores if score.psnr is not None and not score.view.held_out}
    if not psnr_by_score:
        return []
    values = np.array(list(psnr_by_score.values()))
    median = np.median(values)
    threshold = median - max(_MIN_OUTLIER_DEFICIT, _OUTLIER_SIGMAS * 1.4826 * np.median(np.abs(values - median)))
    return sorted((score for score, value in psnr_by_score.items() if value < threshold), key=psnr_by_score.__getitem__)


def diagnose_error(photo: Photo, rendered_rgb: np.ndarray) -> Cause:
    """Fits a gain per channel, and a blur, from the uint8 render to the photograph; names the one that fits best."""
    valid = get_valid_mask(photo)
    rendered, target = (np.where(valid[..., None], image, 0).astype(np.float32) for image in (rendered_rgb, photo.rgb))
    # Least squares would darken and blur any render that is misaligned, so the gains match the means instead, and
    # blur is tried only if the photograph has less detail than the render.
    gains = (np.einsum("yxc->c", target) + 1) / (np.einsum("yxc->c", rendered) + 1)
    gain_ratio = np.square(rendered * gains - target).sum() / (np.square(rendered - target).sum() + 1)
    rendered, target, blur_ratio = rendered[..., 1], target[..., 1], 1.0  # blur is the same in every channel
    if _compute_gradient_energy(target) < _MAX_BLURRED_ENERGY * _compute_gradient_energy(gains[1] * rendered):
        blur_error = min(np.square(gaussian_filter(rendered, sigma) - target).sum() for sigma in _BLUR_SIGMAS)
        blur_ratio = blur_error / (np.square(rendered - target).sum() + 1)
    if min(gain_ratio, blur_ratio) > 1 - _MIN_EXPLAINED_FRACTION:
        return "content"
    return "exposure" if gain_ratio < blur_ratio else "blur"


def get_valid_mask(photo: Photo) -> np.ndarray:
    return np.ones(photo.rgb.shape[:2], bool) if photo.valid is None else photo.valid


def rotate_upright(pixels: np.ndarray, camera: Camera) -> np.ndarray:
    return np.rot90(pixels, -camera.display_rotation // 90)


def subsample_image(image: np.ndarray, stride: int) -> np.ndarray:
    """The grid is centred, because the first row and column of a photograph have more error than the others."""
    return image[stride // 2 :: stride, stride // 2 :: stride]


def _subsample_camera(camera: Camera, stride: int) -> Camera:
    """The camera whose pixel centres are those that `subsample_image` selects."""
    start = stride // 2
    return replace(
        camera,
        width=len(range(start, camera.width, stride)),
        height=len(range(start, camera.height, stride)),
        fx=camera.fx / stride,
        fy=camera.fy / stride,
        cx=(camera.cx - start - 0.5) / stride + 0.5,
        cy=(camera.cy - start - 0.5) / stride + 0.5,
    )


def _compute_gradient_energy(image: np.ndarray) -> float:
    return float(np.square(np.diff(image, axis=0)).sum() + np.square(np.diff(image, axis=1)).sum())
