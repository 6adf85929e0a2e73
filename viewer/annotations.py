"""Draws lines over the scene: the crop box, camera frusta, a selection's outline and picked points."""

from collections.abc import Sequence

import numpy as np
from PIL import ImageDraw

from taichi_ddgs.camera import Camera
from taichi_ddgs.geometry.normalisation import project_into_image
from taichi_ddgs.render.palette import COLOUR_2D, COLOUR_3D, SELECTION_COLOUR, Rgb

from .compositor import Rect
from .editor import Editor
from .overlay import draw_label
from .overlay_canvas import PANEL_COLOUR, SECONDARY_COLOUR, OverlayCanvas

_FRUSTUM_DEPTH = 0.05
"""In median distances from the cameras to the subject. Higher shows directions better, but frusta overlap."""
_FRUSTUM_EDGES = [(0, 1), (0, 2), (0, 3), (0, 4), (1, 2), (2, 3), (3, 4), (4, 1)]


def draw_annotations(canvas: OverlayCanvas, viewport: Rect, editor: Editor) -> None:
    state, camera = editor.state, editor.state.camera
    if state.shows_frusta and state.source.views:
        views = state.source.views
        positions = np.array([view.camera.position for view in views])
        depth = _FRUSTUM_DEPTH * np.median(np.linalg.norm(positions - state.source.subject.centre, axis=1))
        is_distant = np.linalg.norm(positions - camera.position, axis=1) > 3 * depth  # a nearer one fills the view
        is_held_out = np.array([view.held_out for view in views])
        edges = _compute_frustum_edges([view.camera for view in views], depth)
        for mask, colour in ((~is_held_out, COLOUR_3D), (is_held_out, COLOUR_2D)):
            _draw_segments(canvas, viewport, camera, edges[mask & is_distant].reshape(-1, 2, 3), colour)
    if editor.edits.crop:
        _draw_segments(canvas, viewport, camera, state.device_scene.crop_box.compute_edges(), SECONDARY_COLOUR)
    if editor.region is not None:
        outline = editor.region.compute_outline().clip(0, np.subtract(viewport[2:], 1)) + viewport[:2]
        ImageDraw.Draw(canvas.image).line(
            np.vstack([outline, outline[0]]).ravel().tolist(), SELECTION_COLOUR, 2 * canvas.pixel_ratio
        )


def draw_picked_points(canvas: OverlayCanvas, viewport: Rect, editor: Editor) -> None:
    if not editor.points:
        return
    points, camera = np.array(editor.points), editor.state.camera
    _draw_segments(canvas, viewport, camera, np.stack([points[:-1], points[1:]], axis=1), SELECTION_COLOUR, 2)
    is_in_image, pixels, _ = project_into_image(camera, np.vstack([points, points.mean(axis=0)]))
    *positions, (label_x, label_y) = (pixels + viewport[:2]) / canvas.pixel_ratio
    for x, y in np.array(positions)[is_in_image[:-1]]:
        canvas.draw_box(x - 5, y - 5, 10, 10, PANEL_COLOUR, 5)
        canvas.draw_box(x - 3, y - 3, 6, 6, SELECTION_COLOUR, 3)
    if editor.tab == "measure" and len(points) == 2 and is_in_image[-1]:
        draw_label(
            canvas, label_x, label_y - 24, editor.format_length(float(np.linalg.norm(points[1] - points[0]))), 0.5
        )


def _compute_frustum_edges(cameras: Sequence[Camera], depth: float) -> np.ndarray:
    """Shaped (camera, edge, end point, coordinate)."""
    corners = np.array([(0, 0), (0, 0), (1, 0), (1, 1), (0, 1)])
    vertices = [camera.unproject(corners * (camera.width, camera.height), [0] + [depth] * 4) for camera in cameras]
    return np.array(vertices)[:, _FRUSTUM_EDGES]


def _draw_segments(
    canvas: OverlayCanvas, viewport: Rect, camera: Camera, segments: np.ndarray, colour: Rgb, width: int = 1
) -> None:
    """Draws (n, 2, 3) world `segments`, clipped to the view frustum."""
    ends = (segments - camera.position) @ (camera.intrinsics @ camera.rotation).T
    for plane in ([1, 0, 0], [0, 1, 0], [-1, 0, camera.width - 1], [0, -1, camera.height - 1]):
        ends = ends[(ends @ plane).max(axis=1) > 0]
        distances = ends @ plane
        rows, outside = np.nonzero(distances < 0)
        inside_distances, inside_ends = distances[rows, 1 - outside], ends[rows, 1 - outside]
        fractions = inside_distances / (inside_distances - distances[rows, outside])
        ends[rows, outside] = inside_ends + fractions[:, None] * (ends[rows, outside] - inside_ends)
    ends = ends[(ends[..., 2] > 0).all(axis=1)]
    # Rounding in a very long segment can leave an end outside the frustum.
    pixels = (ends[..., :2] / ends[..., 2:]).clip(0, (camera.width - 1, camera.height - 1)) + viewport[:2]
    drawing = ImageDraw.Draw(canvas.image)
    for line in pixels.reshape(-1, 4).tolist():
        drawing.line(line, colour, width * canvas.pixel_ratio)
