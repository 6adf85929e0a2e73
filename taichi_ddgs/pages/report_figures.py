"""The report's images: comparisons with photographs, the mesh's support, and the cameras from above."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from trimesh import Trimesh

from taichi_ddgs.camera import Camera
from taichi_ddgs.formats.parameters import compute_max_scales
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.framing import Subject, compute_level_axes
from taichi_ddgs.pages.photo_scores import Cause, PhotoScore, diagnose_error, get_valid_mask, rotate_upright
from taichi_ddgs.pages.templating import encode_image_url
from taichi_ddgs.pages.weak_regions import WeakRegion
from taichi_ddgs.render.palette import DEPTH_RAMP, Rgb
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.render.shading import render_image, shade_to_host
from taichi_ddgs.render.triangles import TriangleRasteriser

MEASURED_COLOUR: Rgb = (215, 228, 240)
INTERPOLATED_COLOUR: Rgb = (255, 90, 20)
BACKGROUND_COLOUR: Rgb = (40, 42, 46)
MAX_DISPLAYED_ERROR = 0.25
"""Of the range of a channel. Lower shows smaller errors, and saturates sooner."""

_IMAGE_SIDE = 800
"""In pixels. Higher shows more detail, and makes the report larger and slower to write."""
_PLAN_DISTANCE = 50
"""In widths of the plan. Higher is closer to an orthographic view, and loses more precision in float32."""
_MAX_PLAN_SCALE = 0.02
"""In widths of the plan. Larger Gaussians are left out: higher keeps more plain floor, and more haze above it."""


@dataclass(frozen=True, eq=False)
class Comparison:
    score: PhotoScore
    cause: Cause | None
    image_urls: dict[str, str]
    """By caption."""


@dataclass(frozen=True, eq=False)
class Plan:
    """The scene from above. Positions are in the pixels of `camera`."""

    camera: Camera
    image_url: str

    def project_point(self, point: np.ndarray) -> tuple[float, float]:
        x, y = self.camera.project(point)[0].round(1).tolist()
        return x, y

    def project_axis(self, camera: Camera) -> tuple[float, float]:
        """The horizontal component of the optical axis of `camera`."""
        x, y = (self.camera.rotation[:2] @ camera.rotation[2]).round(3).tolist()
        return x, y


def compare_with_photograph(renderer: Renderer, score: PhotoScore, is_outlier: bool) -> Comparison:
    camera, photo = score.view.camera, score.view.load()
    rendered = render_image(renderer, camera)
    errors = (np.maximum(rendered, photo.rgb) - np.minimum(rendered, photo.rgb)).max(axis=2) * get_valid_mask(photo)
    ramp = np.array([(0, 0, 0), *DEPTH_RAMP[::-1]])
    ramp_errors = np.linspace(0, 255 * MAX_DISPLAYED_ERROR, len(ramp))
    palette = np.column_stack([np.interp(np.arange(256), ramp_errors, channel) for channel in ramp.T]).astype(np.uint8)
    images = {"Photograph": photo.rgb, "Render": rendered, "Error": palette[errors]}
    urls = {name: encode_image_url(rotate_upright(image, camera), _IMAGE_SIDE) for name, image in images.items()}
    return Comparison(score, diagnose_error(photo, rendered) if is_outlier else None, urls)


class SupportRenderer:
    """Draws a mesh in the colours of its `support` attribute, or in a plain colour if it has none."""

    def __init__(self, mesh: Trimesh, near: float) -> None:
        self._has_support, self._near = "support" in mesh.vertex_attributes, near
        support = mesh.vertex_attributes.get("support", np.ones(len(mesh.vertices), np.float32)).clip(0, 1)
        colours = INTERPOLATED_COLOUR + np.outer(support, np.subtract(MEASURED_COLOUR, INTERPOLATED_COLOUR))
        self._rasteriser = TriangleRasteriser(np.asarray(mesh.vertices), np.asarray(mesh.faces), colours)

    def render_url(self, camera: Camera) -> str:
        camera = _get_display_camera(camera)
        self._rasteriser.draw(camera, self._near, self._has_support)
        return encode_image_url(shade_to_host(self._rasteriser.image, camera, "mesh", BACKGROUND_COLOUR))


@dataclass(frozen=True, eq=False)
class RegionFigure:
    region: WeakRegion
    camera: Camera
    circle: tuple[float, float, float]
    """The region's x, y and radius in the pixels of `camera`."""
    image_urls: dict[str, str]


def draw_region(support_renderer: SupportRenderer, region: WeakRegion) -> RegionFigure:
    view = region.observers[0].view
    camera = _get_display_camera(view.camera)
    (x, y), depth = camera.project(region.centre)
    urls = {
        "Photograph": encode_image_url(rotate_upright(view.load().rgb, view.camera), _IMAGE_SIDE),
        "Mesh": support_renderer.render_url(view.camera),
    }
    return RegionFigure(region, camera, (x, y, region.radius * camera.fx / depth), urls)


def select_distinct_cameras(cameras: Sequence[Camera], count: int) -> list[int]:
    """The indices of up to `count` cameras, by farthest-point sampling of their optical axes and positions."""
    positions = np.array([camera.position for camera in cameras])
    positions -= positions.mean(axis=0)
    features = np.c_[[camera.rotation[2] for camera in cameras], positions / (2 * np.abs(positions).max() or 1)]
    indices = [0]
    while len(indices) < min(count, len(cameras)):
        indices.append(int(np.linalg.norm(features[:, None] - features[indices], axis=2).min(axis=1).argmax()))
    return list(dict.fromkeys(indices))


def draw_plan(renderer: Renderer, scene: Scene, subject: Subject, cameras: Sequence[Camera], up: np.ndarray) -> Plan:
    """Leaves out everything above the highest camera, such as a ceiling. It replaces the Gaussians of `renderer`."""
    axes = compute_level_axes(up)
    positions = np.array([camera.position for camera in cameras]) @ axes.T
    points = np.r_[positions, np.percentile(subject.points @ axes.T, (2, 98), axis=0)]
    low, high = points.min(axis=0), points.max(axis=0)
    extents = (high - low)[:2] + 0.15 * (high - low).max()
    side = extents.max()
    width, height = (round(_IMAGE_SIDE * max(extent / side, 0.5)) for extent in extents)
    centre = (low + high) / 2 @ axes
    field_of_view = np.degrees(2 * np.arctan(height / _IMAGE_SIDE / 2 / _PLAN_DISTANCE))
    camera = Camera.look_at(centre + _PLAN_DISTANCE * side * up, centre, axes[1], width, height, field_of_view)
    gaussians = scene.gaussians
    is_shown = gaussians.means @ up + scene.offset @ up < positions[:, 2].max()
    renderer.update(gaussians[is_shown & (compute_max_scales(gaussians) < _MAX_PLAN_SCALE * side)])
    return Plan(camera, encode_image_url(render_image(renderer, camera, background=BACKGROUND_COLOUR)))


def _get_display_camera(camera: Camera) -> Camera:
    return camera.to_upright().downscaled(max(1, camera.width / _IMAGE_SIDE, camera.height / _IMAGE_SIDE))
