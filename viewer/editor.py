"""The editing tools: selection and deletion, levelling, the crop box, and measurement. They need no window."""

from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import save_scene
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.framing import Subject
from taichi_ddgs.geometry.up_direction import find_ground_plane
from taichi_ddgs.pipeline.edits import Edits, Level, Scale

from .edit_history import EditHistory
from .image_files import find_unused_path
from .selection import SelectionRegion, Shape
from .state import ViewerState

Tab = Literal["view", "select", "crop", "measure"]
METRES_PER_UNIT = {"mm": 0.001, "cm": 0.01, "m": 1.0, "in": 0.0254}
_CROP_MARGIN = 0.03
"""In subject radii. Higher keeps more of the subject's edge in the initial crop box, and more background."""
_MIN_TRIANGLE_ASPECT = 0.02
"""The height of three levelling points' triangle over its longest side. Lower accepts less accurate planes."""
_MAX_DISTANCE_TEXT_LENGTH = 12


class Editor:
    def __init__(self, state: ViewerState) -> None:
        self.state, self._device_scene = state, state.device_scene
        self.history = EditHistory(state.source.edits, state.source.run)
        self.tab: Tab = "view"
        self.shape: Shape = "box"
        self.selects_occluded = True
        self.region: SelectionRegion | None = None
        """The region that is being dragged."""
        self.points: tuple[np.ndarray, ...] = ()
        """The surface points picked for a measurement or a level, in world coordinates."""
        self.is_picking_level = False
        self.distance_text, self.distance_unit = "", "m"
        self._last_cropped_edits: Edits | None = None

    @property
    def edits(self) -> Edits:
        return self.history.current

    @property
    def tabs(self) -> list[Tab]:
        """During training the Gaussians change, so they cannot be selected."""
        return [tab for tab in get_args(Tab) if tab != "select" or self.state.is_paused is None]

    @property
    def is_picking(self) -> bool:
        return self.tab == "measure" or self.is_picking_level

    def set_tab(self, tab: Tab) -> None:
        if tab != self.tab:
            self.cancel_tool()
            self.tab = tab
        if tab == "select" and self.state.options.mode not in ("colour", "points"):
            self.state.update_options(mode="colour")  # the other modes do not show the selection

    def cancel_tool(self) -> bool:
        """Discards the selection and the picked points, and returns whether there were any."""
        was_active = bool(self._device_scene.selected_count or self.points or self.is_picking_level)
        self.points, self.region, self.is_picking_level, self.distance_text = (), None, False, ""
        self.clear_selection()
        return was_active

    def apply_edits(self, edits: Edits) -> None:
        """Displays `edits`. They become a step of the history when it is committed, at the end of the input."""
        self.history.current = edits
        self.sync_scene()

    def sync_scene(self) -> None:
        """Makes the scene and the camera follow the history's current edits."""
        previous_edits = self.state.source.edits
        if self.edits != previous_edits:
            self._device_scene.set_edits(self.edits)
            if self.edits.level != previous_edits.level:
                self.state.source.up_override = None
                self.state.set_up_direction(self.state.source.up)

    def export_scene(self) -> None:
        """Saves the edited scene as a new file in the working directory."""
        if self.edits == Edits():
            return
        if not self._get_kept_mask().any():
            raise DdgsError("the edited scene is empty")
        state = self.state
        scene = self.edits.apply_to_scene(replace(self._device_scene.scene, up=state.orbit.up, camera=state.camera))
        path = find_unused_path(state.source.name, "crop" if self.edits.crop else "edited", ".ply")
        save_scene(scene, path)
        if self.history.run is None:
            self.history.mark_saved()
        state.message = f"Saved {len(scene.gaussians):,} Gaussians as {path}"

    def begin_region(self, pixel: np.ndarray) -> None:
        centre = self.state.pick_surface_point(pixel) if self.shape == "sphere" else None
        self.region = SelectionRegion(self.shape, self.state.camera, pixel[None], centre)

    def finish_region(self, operation: Literal["replace", "add", "subtract"]) -> None:
        region, self.region, device_scene = self.region, None, self._device_scene
        if region is None:
            return
        surface_depths = None
        if not self.selects_occluded and region.shape != "sphere":
            surface_depths = device_scene.render_frame(region.camera, self.state.options).median_depth
        is_inside, is_selected = region.find_gaussians(device_scene.scene, surface_depths), device_scene.selection
        masks = {"replace": is_inside, "add": is_selected | is_inside, "subtract": is_selected & ~is_inside}
        self._select_visible(masks[operation])

    def select_floaters(self) -> None:
        # Imported here because it loads scipy.sparse, which would delay opening every file.
        from taichi_ddgs.geometry.floaters import find_floaters

        is_floater = ~self._device_scene.is_deleted
        is_floater[is_floater] = find_floaters(self._filter_scene(is_floater).gaussians)
        self._select_visible(is_floater)
        count = self._device_scene.selected_count
        self.state.message = f"Selected {count:,} floaters: Delete removes them" if count else "There are no floaters"

    def invert_selection(self) -> None:
        self._select_visible(~self._device_scene.selection)

    def clear_selection(self) -> None:
        if self._device_scene.selected_count:
            self._device_scene.set_selection(np.zeros_like(self._device_scene.selection))

    def delete_selection(self) -> None:
        device_scene = self._device_scene
        self._select_visible(device_scene.selection)  # the options may have hidden some since they were selected
        if not (count := device_scene.selected_count):
            raise DdgsError("nothing is selected")
        self.apply_edits(self.edits.with_deleted(device_scene.scene, device_scene.is_deleted | device_scene.selection))
        self.clear_selection()
        self.state.message = f"Deleted {count:,} Gaussians: Z undoes it"

    def pick_point(self, pixel: np.ndarray) -> None:
        """Adds the surface under `pixel` to `points`. A third point sets the level, or starts a new measurement."""
        point = self.state.pick_surface_point(pixel)
        points = (*self.points, point)
        if len(points) == 3 and self.is_picking_level:
            self._level_to_points(*points)
        else:
            self.points = points if len(points) < 3 else (point,)

    def begin_level_picking(self) -> None:
        self.points, self.is_picking_level = (), True
        self.state.message = "Click three points, far apart, on a level surface"

    def level_to_ground(self) -> None:
        """The origin becomes the point of the ground below the pivot."""
        is_kept, orbit = self._get_kept_mask(), self.state.orbit
        ground = find_ground_plane(Subject.from_scene(self._filter_scene(is_kept)), orbit.up) if is_kept.any() else None
        if ground is None:
            raise DdgsError("found no ground plane: level from three points instead")
        origin = orbit.pivot - ground.compute_signed_distances(orbit.pivot) * ground.normal
        self.set_level(Level.from_up(ground.normal, origin))

    def set_level(self, level: Level | None) -> None:
        previous_up = self.state.orbit.up
        self.cancel_tool()
        self.apply_edits(self.edits.with_level(level))
        if level is not None:
            degrees = np.degrees(np.arccos(np.clip(previous_up @ level.rotation[2], -1, 1)))
            self.state.message = f"Levelled: the up direction moved by {degrees:.1f}°"

    def set_cropping(self, is_enabled: bool) -> None:
        """The box initially bounds the subject, and is retained while cropping is disabled."""
        edits, subject = self.edits, self.state.source.subject
        if is_enabled == (edits.crop is not None):
            return
        if not is_enabled:
            self._last_cropped_edits, box = edits, None
        elif self._last_cropped_edits is not None:
            box = np.array(self._last_cropped_edits.with_level(edits.level).with_scale(edits.scale).crop)
        else:
            points = edits.transform.transform_points(subject.points)
            margin = _CROP_MARGIN * subject.radius * edits.transform.scale
            box = np.array([points.min(axis=0) - margin, points.max(axis=0) + margin])
        self.apply_edits(edits.with_crop(box))
        if is_enabled:
            self.set_tab("crop")

    def type_distance(self, character: str) -> None:
        """Edits `distance_text`, and applies it on Enter. A comma is a decimal point."""
        text = self.distance_text
        if character == "\r":
            self.apply_distance()
        elif character == "\b":
            self.distance_text = text[:-1]
        elif len(self.points) == 2 and (character in "0123456789" or (character in ".," and "." not in text)):
            self.distance_text = (text + character.replace(",", "."))[:_MAX_DISTANCE_TEXT_LENGTH]

    def apply_distance(self) -> None:
        """Sets the scale at which the two picked points are `distance_text` apart."""
        if len(self.points) < 2 or not self.distance_text.strip("."):
            raise DdgsError("click two points, and then type their real distance")
        metres = float(self.distance_text) * METRES_PER_UNIT[self.distance_unit]
        self.apply_edits(self.edits.with_scale(Scale.from_distance(self.points[0], self.points[1], metres)))
        self.distance_text, self.state.message = "", "The scale is set: exports are now in metres"

    def format_length(self, world_length: float) -> str:
        if self.edits.scale is None:
            return f"{world_length:.5g} units"
        metres = world_length * self.edits.scale.metres_per_unit
        return f"{metres / METRES_PER_UNIT[self.distance_unit]:.5g} {self.distance_unit}"

    def _level_to_points(self, first: np.ndarray, second: np.ndarray, third: np.ndarray) -> None:
        """The origin is `first`, +X points at `second`, and +Z is on the camera's side of the plane."""
        sides = np.array([second - first, third - first, third - second])
        up = np.cross(sides[0], sides[1])
        if np.linalg.norm(up) <= _MIN_TRIANGLE_ASPECT * np.square(sides).sum(axis=1).max():
            self.points = ()
            raise DdgsError("the three points are nearly on one line: click three others")
        up *= 1 if up @ (self.state.camera.position - first) > 0 else -1
        axes = np.array([sides[0], np.cross(up, sides[0]), up])
        self.set_level(Level.from_arrays(axes / np.linalg.norm(axes, axis=1, keepdims=True), first))

    def _select_visible(self, mask: np.ndarray) -> None:
        self._device_scene.set_selection(mask & self._device_scene.find_visible_gaussians(self.state.options))

    def _get_kept_mask(self) -> np.ndarray:
        scene = self._device_scene.scene
        return ~self._device_scene.is_deleted & self.edits.is_inside_crop(scene.gaussians.means + scene.offset)

    def _filter_scene(self, mask: np.ndarray) -> Scene:
        """The masked Gaussians, without the view-dependent colours, which are most of their memory."""
        scene = self._device_scene.scene
        return replace(scene, gaussians=replace(scene.gaussians, sh=scene.gaussians.sh[:, :1])[mask])
