"""The Tanks and Temples benchmark's F1 score, from a training scene's directory of official files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from skimage.measure import points_in_poly
from trimesh import Trimesh, transform_points

from taichi_ddgs.capture.discovery.files import parse_file_number
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.alignment import find_similarity_inliers, fit_similarity, refine_by_icp
from taichi_ddgs.evaluate.distances import compute_nearest_distances
from taichi_ddgs.evaluate.downsampling import downsample_by_voxel
from taichi_ddgs.evaluate.geometry_files import load_points
from taichi_ddgs.evaluate.surfaces import compute_f1_scores
from taichi_ddgs.host.parsing import wrap_parse_errors

THRESHOLDS = {
    "Barn": 0.01,
    "Caterpillar": 0.005,
    "Church": 0.025,
    "Courthouse": 0.025,
    "Ignatius": 0.003,
    "Meetingroom": 0.01,
    "Truck": 0.005,
}
"""τ, in metres."""
MAX_CAMERA_DISTANCE = 0.2
"""The RANSAC inlier threshold of the official toolbox, in metres."""
_MAX_ICP_TARGET_COUNT = 4_000_000


@dataclass(frozen=True)
class CropVolume:
    """Open3D's `SelectionPolygonVolume`: a polygon extruded along one axis."""

    polygon: np.ndarray
    axis: int
    low: float
    high: float

    @classmethod
    def read_json(cls, path: Path) -> "CropVolume":
        with wrap_parse_errors(path, AttributeError):
            data = json.loads(path.read_bytes())
            axis = {"X": 0, "Y": 1, "Z": 2}[data["orthogonal_axis"].upper()]
            polygon = np.delete(np.array(data["bounding_polygon"], np.float64).reshape(-1, 3), axis, axis=1)
            return cls(polygon, axis, float(data["axis_min"]), float(data["axis_max"]))

    def crop_points(self, points: np.ndarray) -> np.ndarray:
        points = points[(points[:, self.axis] >= self.low) & (points[:, self.axis] <= self.high)]
        points = points[points_in_poly(np.delete(points, self.axis, axis=1), self.polygon)]
        if not len(points):
            raise DdgsError("nothing lies in the scene's crop volume: the mesh and the cameras must share one frame")
        return points


def score_tanks(
    mesh: Trimesh | np.ndarray, camera_positions_by_name: Mapping[str, np.ndarray], folder: Path
) -> dict[str, float]:
    """Precision, recall and F1 of a mesh or point cloud, against the scene whose official files are in `folder`.

    `camera_positions_by_name` maps each image name to its camera centre, in the frame of `mesh`.
    """
    scene_name = _find_scene_name(folder)
    threshold, crop_volume = THRESHOLDS[scene_name], CropVolume.read_json(folder / f"{scene_name}.json")
    scan_from_capture = _align_cameras(camera_positions_by_name, _read_official_positions(folder, scene_name))
    reference = crop_volume.crop_points(load_points(folder / f"{scene_name}.ply"))
    points = np.r_[mesh.vertices, mesh.triangles_center] if isinstance(mesh, Trimesh) else mesh

    def transform_and_crop() -> np.ndarray:
        return crop_volume.crop_points(transform_points(points, scan_from_capture))

    # The official toolbox's three ICP passes, from coarse to fine.
    fine_reference = downsample_by_voxel(reference, threshold / 2)
    for voxel_size, target, max_distance in [
        (threshold, downsample_by_voxel(reference, threshold), 80 * threshold),
        (threshold / 2, fine_reference, 20 * threshold),
    ]:
        source = downsample_by_voxel(transform_and_crop(), voxel_size)
        scan_from_capture = refine_by_icp(source, target, max_distance) @ scan_from_capture
    target = reference[:: max(1, round(len(reference) / _MAX_ICP_TARGET_COUNT))]
    scan_from_capture = refine_by_icp(transform_and_crop(), target, 2 * threshold) @ scan_from_capture

    predicted_points = downsample_by_voxel(transform_and_crop(), threshold / 2)
    accuracy_distances = compute_nearest_distances(predicted_points, fine_reference, threshold)
    completeness_distances = compute_nearest_distances(fine_reference, predicted_points, threshold)
    return compute_f1_scores(accuracy_distances, completeness_distances, threshold)


def _find_scene_name(directory: Path) -> str:
    scene_names = [scene_name for scene_name in THRESHOLDS if (directory / f"{scene_name}_trans.txt").is_file()]
    if len(scene_names) != 1:
        raise DdgsError(
            f"{directory} must contain one scene's SCENE.ply, SCENE.json, SCENE_trans.txt and SCENE_COLMAP_SfM.log, "
            f"where SCENE is one of {', '.join(THRESHOLDS)}"
        )
    return scene_names[0]


def _read_official_positions(directory: Path, scene_name: str) -> np.ndarray:
    """The cameras in the scan's frame. A `.log` has three integers and a camera-to-world matrix for each."""
    with wrap_parse_errors(path := directory / f"{scene_name}_COLMAP_SfM.log"):
        entries = np.array(path.read_text("utf-8-sig").split(), np.float64).reshape(-1, 3 + 16)
    with wrap_parse_errors(path := directory / f"{scene_name}_trans.txt"):
        scan_from_log = np.loadtxt(path, encoding="utf-8-sig").reshape(4, 4)
    positions = transform_points(entries[:, 3:].reshape(-1, 4, 4)[:, :3, 3], scan_from_log)
    if not np.isfinite(positions).all():
        raise DdgsError(f"the cameras or the transform in {directory} are not finite")
    return positions


def _align_cameras(positions: Mapping[str, np.ndarray], official_positions: np.ndarray) -> np.ndarray:
    """Pairs cameras in name order or, if some are missing, by the number in their names, which counts from 1."""
    names = sorted(positions, key=lambda name: (parse_file_number(Path(name)) or 0, name))
    capture_positions = np.array([positions[name] for name in names])
    if len(names) != len(official_positions):
        official_indices = np.array([parse_file_number(Path(name)) or 0 for name in names], np.int64) - 1
        if (
            len(set(official_indices)) < max(len(official_indices), 3)
            or official_indices.min() < 0
            or official_indices.max() >= len(official_positions)
        ):
            raise DdgsError(
                f"cannot pair {len(names)} cameras with the scene's {len(official_positions)}: "
                "use the benchmark's images, with their original names"
            )
        official_positions = official_positions[official_indices]
    inlier_mask = find_similarity_inliers(capture_positions, official_positions, MAX_CAMERA_DISTANCE)
    if inlier_mask.sum() < max(3, len(inlier_mask) / 4):
        raise DdgsError(
            f"only {inlier_mask.sum()} of {len(inlier_mask)} cameras fit the official ones: is this another scene?"
        )
    return fit_similarity(capture_positions[inlier_mask], official_positions[inlier_mask])
