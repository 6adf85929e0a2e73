"""A scene uploaded to the device, which can be rendered with any `RenderOptions`, with or without a window."""

from dataclasses import replace
from typing import Any

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.device import runtime
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.oriented_box import OrientedBox
from taichi_ddgs.pipeline.edits import Edits
from taichi_ddgs.render.gaussian_buffers import acquire_buffers, free_buffers
from taichi_ddgs.render.rasteriser import MAX_PIXELS, Outputs, Rasteriser, RenderSettings
from taichi_ddgs.render.renderer import Frame, estimate_near_plane, read_frame
from taichi_ddgs.render.shading import get_outputs_for_mode, shade_to_host
from taichi_ddgs.render.triangles import TriangleRasteriser

from .gaussian_edits import GaussianEdit, GaussianEditor
from .level_of_detail import LevelOfDetail, order_by_importance
from .render_options import RenderOptions
from .scene_source import SceneSource

_POINT_VARIANCE = 0.2
"""Of a point in the points mode, in square pixels. Higher is more visible, but merges neighbours."""
_PICK_WINDOW_SIZE = 15
"""In pixels. Higher makes thin surfaces easier to pick, but accepts points further from the cursor."""


class DeviceScene:
    def __init__(self, source: SceneSource, capacity: int = 0) -> None:
        """`capacity` reserves buffer rows for a scene that will grow, because reallocation recompiles the kernels."""
        runtime.start()
        self.source, self._capacity = source, capacity
        self._rasteriser: Any = None
        self._mesh_rasterisers: dict[bool, TriangleRasteriser] = {}
        self.revision = self.selection_revision = 0
        """Incremented when the Gaussians or the selection change, so that callers can detect a stale frame."""
        self.set_scene(source.scene)
        edits, source.edits = source.edits, Edits()
        self.crop_box = OrientedBox()
        self.set_edits(edits)

    def set_scene(self, scene: Scene) -> None:
        """Uploads `scene`, which replaces the current one. The framing remains that of `source`."""
        gaussians = scene.gaussians
        buffers = self._rasteriser and self._rasteriser.buffers
        if not buffers or len(gaussians) > buffers.capacity or gaussians.sh_degree > buffers.sh_degree:
            buffers = acquire_buffers(self, max(self._capacity, len(gaussians)), gaussians.sh_degree, False)
            if self._rasteriser:
                free_buffers(self._rasteriser.buffers)
            self._rasteriser = Rasteriser(buffers)
        self._order = order_by_importance(scene, self.source.subject)
        buffers.upload(gaussians[self._order])
        self.scene, self.revision = scene, self.revision + 1
        self._editor = GaussianEditor(buffers, gaussians, scene.offset)
        self._near_plane = estimate_near_plane(gaussians.means)
        self.is_deleted = self.selection = np.zeros(len(gaussians), bool)
        self.selected_count = 0

    def set_edits(self, edits: Edits) -> None:
        """Replaces the source's edits. The scene stays in the capture's frame, so only the masks are uploaded."""
        if edits.deletion != self.source.edits.deletion:
            self.is_deleted = edits.get_deleted_mask(self.scene)
            self.revision += 1
            self.set_selection(self.selection & ~self.is_deleted)
        if edits.crop or self.source.edits.crop:
            self.crop_box = OrientedBox.from_aligned_box(edits.crop, edits.transform) if edits.crop else OrientedBox()
        self.source.edits = edits

    def set_selection(self, selection: np.ndarray) -> None:
        """`selection` is a mask of the scene's Gaussians."""
        self.selection, self.selected_count = selection, int(np.count_nonzero(selection))
        self.selection_revision += 1
        self._editor.set_masks(selection[self._order], self.is_deleted[self._order])

    def find_visible_gaussians(self, options: RenderOptions) -> np.ndarray:
        """A mask of the Gaussians that neither the edits nor `options` hide."""
        self._apply_options(options)
        is_visible = np.empty(len(self._order), bool)
        is_visible[self._order] = self._editor.read_visibility()
        return is_visible

    def _apply_options(self, options: RenderOptions, show_selection: bool = False) -> None:
        crop_box = self.crop_box if self.source.edits.crop else None
        self._editor.apply(GaussianEdit.from_options(options, crop_box, show_selection and self.selected_count > 0))

    @property
    def dimension_counts(self) -> tuple[int, int]:
        """The numbers of 2D and 3D Gaussians in the crop box, under the options of the last `draw`."""
        return self._editor.dimension_counts

    def get_mesh_rasteriser(self, options: RenderOptions) -> TriangleRasteriser:
        """Loads the mesh on first use."""
        source, is_textured = self.source, options.mesh_surface == "texture"
        if is_textured not in self._mesh_rasterisers:
            path = source.textured_mesh_path if is_textured else source.mesh_path
            if path is None:
                kind, name = ("textured mesh", "mesh.glb") if is_textured else ("mesh", "mesh.ply")
                raise DdgsError(f"{source.name} has no {kind}: the mesh mode needs a run directory with a {name}")
            self._mesh_rasterisers[is_textured] = TriangleRasteriser.load(path)
        return self._mesh_rasterisers[is_textured]

    def draw(
        self,
        camera: Camera,
        options: RenderOptions,
        level_of_detail: LevelOfDetail | None = None,
        outputs: Outputs | None = None,
        show_selection: bool = False,
    ) -> Any:
        """Returns the device image whose top left region holds the frame's channels."""
        if camera.width * camera.height > MAX_PIXELS:
            raise DdgsError(f"cannot draw {camera.width}×{camera.height} pixels: the limit is {MAX_PIXELS:,}")
        self._apply_options(options, show_selection)
        if options.mode == "mesh":
            mesh_rasteriser = self.get_mesh_rasteriser(options)
            mesh_rasteriser.draw(camera, self._near_plane, options.mesh_surface != "grey", self.crop_box)
            return mesh_rasteriser.image
        scene = self.scene
        projection, draws_points = options.projection or scene.projection, options.mode == "points"
        settings = RenderSettings(
            outputs or get_outputs_for_mode(options.mode),
            "exact" if draws_points and projection == "2dgs" else projection,  # a point's size is the filter's
            _POINT_VARIANCE if draws_points else scene.filter_variance,
            self._near_plane,
            options.sh_degree,
            sort_order=scene.sort_order,
            antialiased=scene.antialiased and not draws_points,
        )
        self._rasteriser.count = (level_of_detail or LevelOfDetail()).get_splat_count(len(scene.gaussians))
        self._rasteriser.draw(camera.recentred(scene.offset), settings)
        return self._rasteriser.image

    def render_image(self, camera: Camera, options: RenderOptions) -> np.ndarray:
        """The shaded image, as (height, width, 3) uint8."""
        return shade_to_host(self.draw(camera, options), camera, options.shading_mode, options.background)

    def render_frame(self, camera: Camera, options: RenderOptions) -> Frame:
        """All channels, unshaded, on the host."""
        self.draw(camera, options, outputs="all")
        rasteriser: Any = self.get_mesh_rasteriser(options) if options.mode == "mesh" else self._rasteriser
        return read_frame(rasteriser)

    def pick_surface_point(self, camera: Camera, options: RenderOptions, pixel: np.ndarray) -> np.ndarray | None:
        """The world position of the surface nearest to `pixel` within `_PICK_WINDOW_SIZE`, or None."""
        x, y = pixel - _PICK_WINDOW_SIZE / 2
        pick_camera = replace(
            camera, width=_PICK_WINDOW_SIZE, height=_PICK_WINDOW_SIZE, cx=camera.cx - x, cy=camera.cy - y
        )
        depths, pixels = self.render_frame(pick_camera, options).median_depth, pick_camera.pixel_centres()
        distances = np.where(depths > 0, np.linalg.norm(pixels - _PICK_WINDOW_SIZE / 2, axis=-1), np.inf)
        nearest_index = np.unravel_index(distances.argmin(), distances.shape)
        return (
            pick_camera.unproject(pixels[nearest_index], depths[nearest_index]) if depths[nearest_index] > 0 else None
        )
