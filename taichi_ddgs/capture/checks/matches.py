"""Feature matches between a small sample of views, and their error under given cameras."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from PIL import Image

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.descriptor_matching import match_descriptors
from taichi_ddgs.capture.model import Photo
from taichi_ddgs.capture.pycolmap_import import import_pycolmap
from taichi_ddgs.host.threads import map_in_parallel

MATCHING_LONG_SIDE = 480
"""In pixels. More finds more matches, at a cost in time that grows with its square."""

_MIN_LONG_SIDE = 96
"""In pixels. Smaller images have too few features to be worth importing pycolmap."""
_ANCHOR_COUNT = 4
"""Each adds 3 views to the sample. More gives more evidence, and matching time grows with its square."""
_MAX_FEATURE_COUNT = 1000
"""Per view. More finds more matches, and matching time grows with its square."""
_MIN_INLIER_COUNT = 16
"""Random matches reach about 12 inliers, because a fundamental matrix fits any 7."""
_MAX_PAIR_COUNT = 16
"""Pairs that are verified by RANSAC. More makes the quantiles steadier, and adds weakly matched pairs."""
_INLIER_THRESHOLD_PIXELS = 1.5
"""Epipolar distance. A larger one keeps noisier features, and more false matches."""


@dataclass(frozen=True, eq=False)
class MatchedPair:
    """Matches that fit one fundamental matrix, which was estimated without the poses."""

    indices: tuple[int, int]
    pixels: np.ndarray
    """(2, match_count, 2) positions in the two views"""


def match_sample(cameras: Sequence[Camera], load_photo: Callable[[int], Photo]) -> list[MatchedPair]:
    """The best-matched pairs among at most 12 views. Pixel positions are those of `cameras`."""
    indices = [
        index
        for index in _sample_indices(cameras)
        if max(cameras[index].width, cameras[index].height) >= _MIN_LONG_SIDE
    ]
    if not indices:
        return []
    pycolmap = import_pycolmap()
    log_level, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, int(pycolmap.logging.FATAL)
    try:
        features = dict(zip(indices, map_in_parallel(lambda i: _extract_features(load_photo(i)), indices), strict=True))
    finally:
        pycolmap.logging.minloglevel = log_level
    candidates = [MatchedPair((i, j), _match_features(features[i], features[j])) for i, j in combinations(indices, 2)]
    candidates.sort(key=lambda pair: -pair.pixels.shape[1])
    pairs = [MatchedPair(pair.indices, _select_inliers(pair.pixels)) for pair in candidates[:_MAX_PAIR_COUNT]]
    return [pair for pair in pairs if pair.pixels.shape[1] >= _MIN_INLIER_COUNT]


def measure_error(pair: MatchedPair, get_camera: Callable[[int], Camera], max_correction: float = 0) -> float:
    """The median angle in degrees between a match and the nearest direction that a point before both cameras has.

    The second camera may first rotate by up to `max_correction` degrees about each axis to fit the matches.
    """
    cameras = [get_camera(index) for index in pair.indices]
    first_rays, second_rays = (
        _normalise_vectors(np.c_[(pixels - (camera.cx, camera.cy)) / (camera.fx, camera.fy), np.ones(len(pixels))])
        @ camera.rotation
        for camera, pixels in zip(cameras, pair.pixels, strict=True)
    )
    baseline = cameras[0].position - cameras[1].position
    epipoles = _normalise_vectors(baseline[None]) if baseline.any() else first_rays
    # As its depth grows, a point on the first ray moves along a great-circle arc from the epipole to that ray.
    normals = _normalise_vectors(np.cross(epipoles, first_rays))
    start_tangents, end_tangents = np.cross(normals, epipoles), np.cross(first_rays, normals)

    def compute_angles(rays: np.ndarray) -> np.ndarray:
        is_beside_arc = (np.vecdot(rays, start_tangents) > 0) & (np.vecdot(rays, end_tangents) > 0)
        to_ends = np.arccos(np.maximum(np.vecdot(rays, epipoles), np.vecdot(rays, first_rays)).clip(-1, 1))
        return np.degrees(np.where(is_beside_arc, np.arcsin(np.abs(np.vecdot(rays, normals)).clip(0, 1)), to_ends))

    if not max_correction:
        return float(np.median(compute_angles(second_rays)))
    from scipy.optimize import least_squares
    from scipy.spatial.transform import Rotation

    fit = least_squares(
        lambda rotation: compute_angles(Rotation.from_rotvec(rotation, degrees=True).apply(second_rays)),
        np.zeros(3),
        bounds=(-max_correction, max_correction),
        loss="soft_l1",
        ftol=1e-3,
        max_nfev=20,
    )
    return float(np.median(fit.fun))


def compute_pose_distances(cameras: Sequence[Camera], anchor_index: int) -> np.ndarray:
    """Each camera's distance from the anchor relative to the median, plus that between their viewing directions."""
    positions = np.array([camera.position for camera in cameras])
    directions = np.array([camera.rotation[2] for camera in cameras])
    distances = np.linalg.norm(positions - positions[anchor_index], axis=1)
    return distances / (np.median(distances) or 1) + np.linalg.norm(directions - directions[anchor_index], axis=1)


def _normalise_vectors(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300))


def _sample_indices(cameras: Sequence[Camera]) -> list[int]:
    """Evenly spaced views, each with a neighbour by pose and, in case the poses are wrong, one by name."""
    count = len(cameras)
    if count <= 3 * _ANCHOR_COUNT:
        return list(range(count))
    indices = set()
    for anchor in range(count // (2 * _ANCHOR_COUNT), count, -(-count // _ANCHOR_COUNT)):
        distances = compute_pose_distances(cameras, anchor)
        # Adjacent views of a dense capture differ too little to reveal an error, so the stride grows with the count.
        by_name = (anchor + 1 + count // 100) % count
        distances[[anchor, by_name]] = np.inf
        indices |= {anchor, by_name, int(np.argsort(distances)[count // 50])}
    return sorted(indices)


def _extract_features(photo: Photo) -> tuple[np.ndarray, np.ndarray]:
    """SIFT positions and descriptors, without those that a mask excludes."""
    pycolmap = import_pycolmap()
    grey = np.asarray(Image.fromarray(photo.rgb).convert("L"))
    options = pycolmap.FeatureExtractionOptions(num_threads=1)
    options.sift.max_num_features = _MAX_FEATURE_COUNT
    options.sift.max_num_orientations = 1
    options.sift.peak_threshold /= 3  # keeps features on faintly textured walls
    options.sift.first_octave = -1 if 2 * max(grey.shape) <= 1.1 * MATCHING_LONG_SIDE else 0
    extractor = pycolmap.FeatureExtractor.create(options, pycolmap.Device.cpu)
    keypoints, descriptors = extractor.extract_from_uint8_array(grey)
    positions = np.array([(keypoint.x, keypoint.y) for keypoint in keypoints]).reshape(-1, 2)
    vectors = np.reshape(descriptors.data, (-1, 128))
    if photo.valid is not None:
        columns, rows = positions.astype(int).clip(0, np.subtract(grey.shape[::-1], 1)).T
        positions, vectors = positions[photo.valid[rows, columns]], vectors[photo.valid[rows, columns]]
    return positions, vectors


def _match_features(first: tuple[np.ndarray, np.ndarray], second: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """(2, match_count, 2) positions of mutual nearest neighbours that pass the ratio test."""
    first_indices, second_indices = match_descriptors(first[1], second[1]).T
    pixels = np.stack([first[0][first_indices], second[0][second_indices]])
    # A turntable's backdrop and a watermark stay at the same pixel, whatever the poses.
    return pixels[:, np.linalg.norm(pixels[0] - pixels[1], axis=1) > 2 * _INLIER_THRESHOLD_PIXELS]


def _select_inliers(pixels: np.ndarray) -> np.ndarray:
    """No matches unless at least half of them fit one fundamental matrix."""
    if pixels.shape[1] < _MIN_INLIER_COUNT:
        return pixels[:, :0]
    pycolmap = import_pycolmap()
    options = pycolmap.RANSACOptions(
        max_error=_INLIER_THRESHOLD_PIXELS, min_num_trials=50, max_num_trials=500, random_seed=0
    )
    estimate = pycolmap.estimate_fundamental_matrix(pixels[0], pixels[1], options)
    if estimate is None or 2 * estimate["num_inliers"] < pixels.shape[1]:
        return pixels[:, :0]
    return pixels[:, np.asarray(estimate["inlier_mask"], bool)]
