"""The depth stage: renders and refines a trained scene's depth maps into a file, and reads them back for fusion.

The file is an uncompressed .npz archive. `view_indices` selects from the capture's training views, and `map_N` holds
the depth and confidence of the Nth selected view. Refined maps also have `support_N`.
"""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import trimesh
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

from taichi_ddgs.capture import Capture, View
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.normalisation import estimate_normalisation
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.host.threads import DEPTH_MAP_THREAD_COUNT, map_in_parallel
from taichi_ddgs.images.cache import ImageCache, partition_views
from taichi_ddgs.images.neighbours import compute_depth_grid
from taichi_ddgs.mesh.fusion import fuse
from taichi_ddgs.mesh.sampling import DepthMap
from taichi_ddgs.mesh.support import compute_support, denoise_depth, restore_stereo_depth
from taichi_ddgs.render.confidence import compute_depth_confidence
from taichi_ddgs.render.renderer import Frame, Renderer
from taichi_ddgs.stereo.data_types import StereoResult
from taichi_ddgs.stereo.hole_filling import BACKGROUND_DEPTH_FACTOR
from taichi_ddgs.stereo.refine import MATCH_STRIDE, match_depths

MAX_VIEW_COUNT = 400
"""A larger capture is subsampled evenly. More views average more noise; time and file size grow in proportion."""
_MAX_DISTANCE = 0.8 * BACKGROUND_DEPTH_FACTOR
"""From the nearest camera, in typical depths. Gaussians beyond it are background, which is drawn and never meshed."""
_SURFACE_THICKNESS = 4.0
"""The deviation of a pixel's depths, in pixel footprints, that halves its confidence. Lower gives cleaner silhouettes,
but also distrusts thick or slanted surfaces."""
_MIN_CONFIDENCE = 0.1
"""Relative to alpha. Lower suppresses silhouettes further, and thin parts, which consist of silhouettes."""
_OFFSET_SMOOTHING = 1.5
"""The standard deviation, in pixels, of the filter on the matched offsets. Wider removes more noise, and detail."""
_RENDERED_DEPTH_INFORMATION = 0.3
"""The prior's inverse variance, per squared pixel footprint. Higher resists weak matches, and corrects less."""
_MIN_REPORTED_FRACTION = 0.005
"""Of the pixels. Outlines alone leave less than this unsupported."""


def render_depth_maps(
    scene: Scene,
    capture: Capture,
    file: Path | IO[bytes],
    *,
    stereo: StereoResult | None = None,
    progress: Progress = ignore_progress,
) -> None:
    """Writes the median depth and confidence of the training views to `file`, for `DepthMaps`.

    With `stereo`, each depth moves towards the best photometric match, in proportion to the match's certainty, and its
    support is written too.
    """
    training_views = capture.training_views
    view_indices = np.unique(np.linspace(0, len(training_views) - 1, MAX_VIEW_COUNT).round().astype(int))
    views = [training_views[index] for index in view_indices]
    normalisation = estimate_normalisation([view.camera for view in views], capture.points)
    cameras = [normalisation.normalise_camera(view.camera) for view in views]
    partitions, renderer = (
        partition_views(cameras),
        Renderer(_remove_background(scene, views, normalisation.scene_scale)),
    )
    noise_ratio = 1.0 if stereo is None else stereo.noise_ratio
    renderer.settings = replace(renderer.settings, plane_normals=True)

    def render_views() -> Iterator[tuple[int, Frame, tuple[np.ndarray, np.ndarray] | None]]:
        for indices in partitions:
            images = None  # frees the previous partition before the next is allocated
            if stereo is not None:
                grids = [compute_depth_grid(stereo.maps[view_indices[k]].depth, 1.0) for k in indices]
                depths = np.array(grids) * (stereo.scene_scale / normalisation.scene_scale)
                images = ImageCache([views[k] for k in indices], [cameras[k] for k in indices], depths)
            for cache_index, index in enumerate(indices):
                frame, matches = renderer.render(views[index].camera, "geometry"), None
                if images is not None:
                    matches = match_depths(images, cache_index, renderer.rasteriser.image, normalisation.scene_scale)
                yield index, frame, matches

    def postprocess_view(index: int, frame: Frame, matches: tuple[np.ndarray, np.ndarray] | None) -> dict[str, Any]:
        focal_length, arrays = views[index].camera.fx, {}
        depth, confidence = frame.median_depth, _compute_confidence(frame, focal_length)
        if stereo is not None and matches is not None:
            stereo_map = stereo.maps[view_indices[index]]
            arrays["support"] = compute_support(depth / stereo.scene_scale, *matches, stereo_map, stereo.tolerance)
            depth = depth * (1 + _smooth_offsets(*matches, confidence, noise_ratio) / focal_length)
        arrays["map"] = np.array([depth, confidence], np.float32)
        if stereo is not None:
            restore_stereo_depth(arrays["map"], arrays["support"], stereo_map, stereo.tolerance, stereo.scene_scale)
            scale = focal_length / stereo_map.camera.fx
            denoise_depth(arrays["map"][0], arrays["support"], stereo.tolerance, scale, focal_length)
        return arrays

    with zipfile.ZipFile(file, "w") as archive:
        results = map_in_parallel(lambda rendered: postprocess_view(*rendered), render_views(), DEPTH_MAP_THREAD_COUNT)
        for index, arrays in enumerate(results):
            for name, array in arrays.items():
                _write_array(archive, f"{name}_{index}", array)
            progress("Rendering depth", index + 1, len(views))
        _write_array(archive, "noise_ratio", np.array(noise_ratio))
        if stereo is not None and stereo.accepts_single_view:
            _write_array(archive, "accepts_single_view", np.array(True))
        # Written last, so that an interrupted file cannot be opened.
        _write_array(archive, "view_indices", view_indices[np.concatenate(partitions)])


def _remove_background(scene: Scene, views: Sequence[View], typical_depth: float) -> Scene:
    """The little of the background that shows through a surface would dominate the variance of its depth."""
    tree = KDTree([view.camera.position for view in views])
    distances = tree.query(scene.gaussians.means + scene.offset)[0]
    return replace(scene, gaussians=scene.gaussians[distances < _MAX_DISTANCE * typical_depth])


class DepthMaps(Sequence[DepthMap]):
    """The maps that `render_depth_maps` wrote to `file`, each read on access. A context manager that closes the file.

    `views` are the training views of the capture that was rendered; they supply the cameras and photographs.
    """

    def __init__(self, file: Path | IO[bytes], views: Sequence[View]) -> None:
        self._file = file
        try:
            self._archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise self._make_damage_error(error) from error
        try:
            self._views = [views[index] for index in self._read_array("view_indices")]
        except BaseException:
            self._archive.close()
            raise

    def fuse_mesh(
        self, voxel: float | None = None, crop: np.ndarray | None = None, progress: Progress = ignore_progress
    ) -> trimesh.Trimesh:
        return fuse(
            self,
            voxel=voxel,
            crop=crop,
            noise_ratio=float(self._read_array("noise_ratio")),
            require_two_views="accepts_single_view.npy" not in self._archive.NameToInfo,
            progress=progress,
        )

    def describe_omissions(self) -> list[str]:
        """Sentences on what the mesh leaves out."""
        fractions = np.zeros(2)
        samples = range(0, len(self), len(self) // 16 + 1)
        for depth_map in (self[index] for index in samples):
            is_omitted = depth_map.compute_valid_mask() & (depth_map.compute_subject_votes() < 0)
            fractions[int(depth_map.photo.subject is None)] += is_omitted.mean() / len(samples)
        reasons = (
            "lie outside the subject masks",
            "have no measurable depth: sky, far scenery, reflections, or plain surface without a measured border",
        )
        return [
            f"Left out of the mesh: {fraction:.0%} of the pixels, which {reason}."
            for fraction, reason in zip(fractions, reasons, strict=True)
            if fraction > _MIN_REPORTED_FRACTION
        ]

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, index: Any) -> Any:
        view = self._views[index]
        depth, confidence = self._read_array(f"map_{index % len(self)}")
        has_support = "support_0.npy" in self._archive.NameToInfo
        support = self._read_array(f"support_{index % len(self)}") if has_support else None
        return DepthMap(view.camera, depth, confidence, view.load(), support)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()

    def _read_array(self, name: str) -> np.ndarray:
        try:
            with self._archive.open(f"{name}.npy") as member:
                return np.lib.format.read_array(member, allow_pickle=False)
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise self._make_damage_error(error) from error

    def _make_damage_error(self, cause: Exception) -> DdgsError:
        return DdgsError(f"the depth map file {self._file} is damaged ({cause}); delete it to render the maps again")


def _write_array(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array(member, array, allow_pickle=False)


def _compute_confidence(frame: Frame, focal_length: float) -> np.ndarray:
    confidence = compute_depth_confidence(frame.weighted_depth, frame.distortion, _SURFACE_THICKNESS / focal_length)
    return frame.alpha * np.maximum(confidence, _MIN_CONFIDENCE)


def _smooth_offsets(
    offsets: np.ndarray, information: np.ndarray, confidence: np.ndarray, noise_ratio: float
) -> np.ndarray:
    """The weighted local mean of `offsets` at each pixel, with a prior of 0 for where no match is certain."""
    weights, matched_pixels = np.zeros((2, *confidence.shape), np.float32), np.s_[::MATCH_STRIDE, ::MATCH_STRIDE]
    weights[0][matched_pixels] = MATCH_STRIDE**2 * information * confidence[matched_pixels]
    weights[1][matched_pixels] = weights[0][matched_pixels] * offsets
    total_weights, totals = gaussian_filter(weights, noise_ratio * _OFFSET_SMOOTHING, truncate=2.5, axes=(1, 2))
    return totals / (total_weights + noise_ratio**2 * _RENDERED_DEPTH_INFORMATION)
