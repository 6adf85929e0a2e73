"""The stages from a scene to a mesh: depth, fusion, object, solid and texture, for the commands and the library."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import trimesh
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from taichi_ddgs.capture import Capture
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import load_scene
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.normalisation import estimate_up_direction
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.mesh import save_mesh, texture
from taichi_ddgs.mesh.clean import resample_surface
from taichi_ddgs.mesh.decimate import decimate
from taichi_ddgs.mesh.deletion import MaskedDepthMaps
from taichi_ddgs.mesh.depth_maps import DepthMaps, render_depth_maps
from taichi_ddgs.mesh.extract import Surface
from taichi_ddgs.mesh.limits import DEFAULT_FACES, DEFAULT_TEXTURE_SIZE, check_options
from taichi_ddgs.mesh.object_selection import ObjectSelection, select_object
from taichi_ddgs.mesh.repair import repair_mesh
from taichi_ddgs.mesh.solid import build_solid, simplify_solid
from taichi_ddgs.pipeline.edits import Edits, Level, Scale
from taichi_ddgs.pipeline.run import Run
from taichi_ddgs.pipeline.stage_store import StageStore, describe_training_views, open_stage_store, open_temporary_store
from taichi_ddgs.pipeline.stereo_stage import find_stereo_evidence
from taichi_ddgs.train.config import TrainingConfig, apply_overrides


@dataclass(frozen=True, eq=False)
class MeshOptions:
    refine_depth_maps: bool = True
    voxel: float | None = None
    crop: np.ndarray | None = None
    """A box's lowest and highest corner. Like `voxel`, it is in the capture's frame."""
    faces: int | None = None
    texture_size: int = DEFAULT_TEXTURE_SIZE
    """For textured meshes, as is `normal_map`."""
    normal_map: bool = False
    edits: Edits = field(default_factory=Edits)
    object_only: bool = False
    watertight: bool = False
    """It implies `object_only`."""


class MeshStages(ExitStack):
    """Runs each stage when its result is first needed and is not in `store`. Leaving the context closes their files.

    Meshes are in the capture's frame until `build_mesh`.
    """

    def __init__(
        self, scene: Scene, capture: Capture, options: MeshOptions, store: StageStore, progress: Progress
    ) -> None:
        super().__init__()
        self.scene, self.capture, self._options = scene, capture, options
        self._store, self._progress = store, progress
        render_inputs = (
            scene.projection,
            scene.sort_order,
            scene.filter_variance,
            scene.offset,
            options.refine_depth_maps,
            *(["antialiased"] if scene.antialiased else []),
        )
        self._depth_inputs = *vars(scene.gaussians).values(), *render_inputs, *describe_training_views(capture)

    @cached_property
    def depth_maps(self) -> DepthMaps:
        def write_maps(path: Path) -> None:
            stereo = None
            if self._options.refine_depth_maps:
                stereo = find_stereo_evidence(self.scene, self.capture, self._store, self._progress)
            render_depth_maps(self.scene, self.capture, path, stereo=stereo, progress=self._progress)

        def open_maps(path: Path) -> DepthMaps:
            views, edits = self.capture.training_views, self._options.edits
            if edits.deletion is None:
                return DepthMaps(path, views)
            return MaskedDepthMaps(path, views, self.scene, edits.get_deleted_mask(self.scene))

        self._options.edits.get_deleted_mask(self.scene)  # the store would take its error for a damaged file
        return self.enter_context(self._store.get_result("depth", self._depth_inputs, write_maps, open_maps))

    def _fuse_surface(self, stage: str, voxel: float | None, box: np.ndarray | None) -> tuple[Surface, float]:
        """The surface in both `box` and the crop box of the edits, and its voxel size."""
        edits = self._options.edits
        if edits.crop is not None:
            box = _intersect_boxes(edits.transform.invert().transform_box(edits.crop), box)

        def write_mesh(path: Path) -> None:
            mesh = self.depth_maps.fuse_mesh(voxel, box, self._progress)
            np.savez(path, voxel=mesh.metadata["voxel"], **vars(Surface.from_trimesh(mesh)))

        def read_mesh(path: Path) -> tuple[Surface, float]:
            with np.load(path) as arrays:
                return Surface(**{column.name: arrays[column.name] for column in fields(Surface)}), float(
                    arrays["voxel"]
                )

        inputs = *self._depth_inputs, voxel, box, *([edits.deletion] if edits.deletion else [])
        surface, voxel_size = self._store.get_result(stage, inputs, write_mesh, read_mesh)
        if edits.crop is not None:
            surface = _select_vertices(surface, edits.is_inside_crop(surface.vertices))
        return surface, voxel_size

    @cached_property
    def _object_and_voxel(self) -> tuple[ObjectSelection, float]:
        """It is found at the default voxel size, because the surroundings may not fit in memory at a finer one."""
        surface, voxel = self._fuse_surface("fusion", None, self._options.crop)
        cameras, level = [view.camera for view in self.capture.training_views], self._options.edits.level
        self._progress("Finding the object", 0, 1)
        up = np.array(level.rotation[2]) if level else estimate_up_direction(cameras)
        selection = select_object(surface, cameras, up, voxel)
        self._progress("Finding the object", 1, 1)
        return selection, voxel

    @property
    def _is_object(self) -> bool:
        return self._options.object_only or self._options.watertight

    @cached_property
    def _surface_and_voxel(self) -> tuple[Surface, float]:
        """At full resolution."""
        options = self._options
        if not self._is_object:
            return self._fuse_surface("fusion", options.voxel, options.crop)
        selection, voxel = self._object_and_voxel
        level, surface = selection.transform, selection.surface.select_faces(selection.is_selected)
        if options.voxel is not None:
            box = _intersect_boxes(level.invert().transform_box(selection.compute_bounds()), options.crop)
            surface, voxel = self._fuse_surface("object", options.voxel, box)
            surface = _select_vertices(surface, selection.contains_points(surface.vertices))
        if options.watertight:
            vertices, faces = build_solid(
                level.transform_points(surface.vertices), surface.faces, voxel, self._progress
            )
            surface = _transfer_attributes(surface, level.invert().transform_points(vertices), faces)
        return surface, voxel

    def get_output_frame(self, vertices: np.ndarray | None = None) -> Edits:
        """An object stands on the origin, with the lowest of `vertices` at zero height."""
        edits = self._options.edits
        if not self._is_object:
            return edits
        level = self._object_and_voxel[0].transform
        height = 0 if vertices is None else level.transform_points(vertices)[:, 2].min()
        return Edits(Level.from_arrays(level.rotation, level.origin + height * level.rotation[2]), edits.scale)

    def measure_object_height(self) -> float:
        """In the capture's units."""
        selection = self._object_and_voxel[0]
        return float(np.ptp(selection.compute_bounds()[:, 2]) - 2 * selection.margin)

    def set_scale(self, scale: Scale) -> None:
        """Results so far stay valid, since they are in the capture's frame."""
        self._options = replace(self._options, edits=self._options.edits.with_scale(scale))

    def select_gaussians(self) -> Scene:
        """Those that the edits keep and, with `object_only`, that belong to the object."""
        scene = self._options.edits.filter_scene(self.scene)
        if not self._is_object:
            return scene
        is_object = self._object_and_voxel[0].contains_points(scene.gaussians.means + scene.offset)
        return replace(scene, gaussians=scene.gaussians[is_object])

    def build_mesh(self, *, textured: bool) -> trimesh.Trimesh:
        """In the edited frame. Its `metadata["voxel"]` is in the capture's units, as the option is."""
        options, (surface, voxel) = self._options, self._surface_and_voxel
        if textured:
            mesh = texture(
                surface.to_trimesh(),
                self.depth_maps,
                faces=options.faces or DEFAULT_FACES,
                size=options.texture_size,
                normal_map=options.normal_map,
                progress=self._progress,
            )
        else:
            mesh = self._reduce_surface(surface, voxel).to_trimesh()
        mesh.metadata |= {"voxel": voxel, "omissions": self.depth_maps.describe_omissions()}
        mesh = self.get_output_frame(mesh.vertices).transform_mesh(mesh)
        if textured:
            return mesh
        # Last, because which faces float32 flattens depends on the frame.
        repaired = repair_mesh(np.asarray(mesh.vertices), np.asarray(mesh.faces))
        return resample_surface(Surface.from_trimesh(mesh), *repaired).to_trimesh(mesh.metadata)

    def _reduce_surface(self, surface: Surface, voxel: float) -> Surface:
        face_count = self._options.faces or len(surface.faces)
        if face_count >= len(surface.faces) and not self._options.watertight:
            return surface
        self._progress("Decimating", 0, 1)
        if self._options.watertight:
            level = self._object_and_voxel[0].transform
            vertices, faces = simplify_solid(level.transform_points(surface.vertices), surface.faces, voxel, face_count)
            vertices = level.invert().transform_points(vertices)
        else:
            levels = decimate(surface.to_trimesh(), face_count)
            offsets = np.cumsum([0, *(len(part.vertices) for part in levels)])
            vertices = np.concatenate([part.vertices for part in levels])
            faces = np.concatenate([part.faces + offset for part, offset in zip(levels, offsets, strict=False)])
        self._progress("Decimating", 1, 1)
        return _transfer_attributes(surface, vertices, faces)


def _intersect_boxes(box: np.ndarray, other: np.ndarray | None) -> np.ndarray:
    box = box if other is None else np.array([np.maximum(box[0], other[0]), np.minimum(box[1], other[1])])
    if not (box[0] < box[1]).all():
        raise DdgsError("the crop box does not overlap the one in the run's edits: change it, or pass --no-edits")
    return box


def _select_vertices(surface: Surface, is_kept: np.ndarray) -> Surface:
    surface = surface.select_faces(is_kept[surface.faces].all(axis=1))
    if not len(surface.faces):
        raise DdgsError("the mesh is empty: there is no surface inside the crop box")
    return surface


def _transfer_attributes(source: Surface, vertices: np.ndarray, faces: np.ndarray) -> Surface:
    """Each of `vertices` takes the colour and the other attributes of the nearest vertex of `source`."""
    tree = KDTree(source.vertices, balanced_tree=False, compact_nodes=False)
    return resample_surface(source, vertices, faces, tree.query(vertices, eps=0.5, workers=-1)[1])


@contextmanager
def open_run_stages(run: Run, options: MeshOptions, progress: Progress) -> Iterator[MeshStages]:
    """The stages of a run's scene, with its stored results and its `refine_depth_maps` setting."""
    if not run.scene_path.exists():
        raise DdgsError(f"{run.directory} has no {run.scene_path.name} yet: finish it with ddgs-train --resume")
    config = apply_overrides(TrainingConfig(), run.read_settings().get("recipe", {}))
    options = replace(options, refine_depth_maps=config.pipeline.refine_depth_maps)
    with (
        open_stage_store(run.stage_directory, run.read_source().masks) as store,
        MeshStages(load_scene(run.scene_path), run.load_capture(progress), options, store, progress) as stages,
    ):
        yield stages


@contextmanager
def _open_library_stages(
    scene: Scene, capture: Capture, options: MeshOptions, polish: bool | None, progress: Progress
) -> Iterator[MeshStages]:
    if (record := scene.training) is not None:
        capture = capture if capture.has_explicit_size else capture.limit_image_size(record.max_image_size)
        capture = capture.with_training_cameras([record.correct_camera(view.camera) for view in capture.training_views])
    if polish is None:
        polish = record is None or record.refine_depth_maps
    options = replace(options, refine_depth_maps=polish)
    with open_temporary_store() as store, MeshStages(scene, capture, options, store, progress) as stages:
        yield stages


def extract_mesh(
    scene: Scene,
    capture: Capture,
    *,
    voxel: float | None = None,
    crop: ArrayLike | None = None,
    faces: int | None = None,
    texture_size: int | None = None,
    normal_map: bool = False,
    object_only: bool = False,
    watertight: bool = False,
    edits: Edits | None = None,
    polish: bool | None = None,
    progress: Progress = ignore_progress,
) -> trimesh.Trimesh:
    """The surface of `scene` as the capture's training views see it, in the capture's frame or that of `edits`.

    `crop` is a box's lowest and highest corner. `faces` reduces the mesh to about that many. It has vertex colours, or
    with `texture_size` a texture from the photographs, and optionally a `normal_map`. `object_only` keeps what the
    cameras circle, standing on the origin with +Z up; `watertight` also closes it into one solid. `polish` moves depths
    to where the photographs match best. A scene from `train_scene` is meshed with the poses, image size and
    `refine_depth_maps` that it was trained with.
    """
    box = None if crop is None else np.asarray(crop, np.float64)
    check_options(voxel, box, faces, texture_size)
    if normal_map and texture_size is None:
        raise DdgsError("normal_map needs a texture_size")
    options = MeshOptions(
        voxel=voxel,
        crop=box,
        faces=faces,
        texture_size=texture_size or DEFAULT_TEXTURE_SIZE,
        normal_map=normal_map,
        edits=edits or Edits(),
        object_only=object_only,
        watertight=watertight,
    )
    with _open_library_stages(scene, capture, options, polish, progress) as stages:
        return stages.build_mesh(textured=texture_size is not None)


def extract_object(
    scene: Scene, capture: Capture, *, edits: Edits | None = None, progress: Progress = ignore_progress
) -> Scene:
    """The Gaussians of what the cameras circle, in the frame of `extract_mesh(..., object_only=True)`."""
    options = MeshOptions(edits=edits or Edits(), object_only=True)
    with _open_library_stages(scene, capture, options, None, progress) as stages:
        return stages.get_output_frame().transform_scene(stages.select_gaussians())


def write_meshes(
    scene: Scene, capture: Capture, paths: Sequence[Path], options: MeshOptions, store: StageStore, progress: Progress
) -> trimesh.Trimesh:
    """Writes each path with the defaults of its format. Returns the first path's mesh."""
    meshes = []
    with MeshStages(scene, capture, options, store, progress) as stages:
        for path in paths:
            meshes.append(stages.build_mesh(textured=is_textured(path)))
            save_mesh(meshes[-1], path, up=scene.up)
    return meshes[0]


def is_textured(path: Path, textured_obj: bool = False) -> bool:
    return path.suffix.lower() in (".glb", ".usdz") or (textured_obj and path.suffix.lower() == ".obj")
