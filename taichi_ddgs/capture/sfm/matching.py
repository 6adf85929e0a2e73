"""Matching the features in COLMAP's database, and verifying the matches by two-view geometry."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pycolmap

from taichi_ddgs.capture.descriptor_matching import match_descriptors
from taichi_ddgs.host.threads import map_in_parallel

_MAX_RANSAC_TRIAL_COUNT = 1000
"""Enough for 45% inliers. COLMAP's 10,000 reaches 35%, and is spent on homographies of scenes that are not planar."""


@dataclass(frozen=True, eq=False)
class _ImageFeatures:
    camera: pycolmap.Camera
    positions: np.ndarray
    descriptors: np.ndarray


def read_descriptors(database: pycolmap.Database, image: pycolmap.Image) -> np.ndarray:
    return np.reshape(database.read_descriptors(image.image_id).data, (-1, 128))


def match_pairs(
    database: pycolmap.Database,
    pairs: list[tuple[pycolmap.Image, pycolmap.Image]],
    report_count: Callable[[int], None],
) -> None:
    """Replaces the two-view geometries in `database`. Raw matches that it already holds are reused."""
    # A turntable's backdrop and a watermark stay at the same pixel, whatever the poses. COLMAP's own test for
    # watermarks would also reject a drone's photographs that overlap only at their borders.
    options = pycolmap.TwoViewGeometryOptions(filter_stationary_matches=True, detect_watermark=False)
    options.ransac.random_seed, options.ransac.max_num_trials = 0, _MAX_RANSAC_TRIAL_COUNT

    def read_job(pair: tuple[pycolmap.Image, pycolmap.Image]) -> tuple[list[_ImageFeatures], np.ndarray | None]:
        features = [
            _ImageFeatures(
                database.read_camera(image.camera_id),
                database.read_keypoints(image.image_id)[:, :2],
                read_descriptors(database, image),
            )
            for image in pair
        ]
        image_ids = [image.image_id for image in pair]
        return features, database.read_matches(*image_ids) if database.exists_matches(*image_ids) else None

    def match_pair(job: tuple[list[_ImageFeatures], np.ndarray | None]) -> tuple[np.ndarray, pycolmap.TwoViewGeometry]:
        (first, second), matches = job
        if matches is None:
            matches = match_descriptors(first.descriptors, second.descriptors)
        if len(matches) < options.min_num_inliers:
            return matches, pycolmap.TwoViewGeometry()
        return matches, pycolmap.estimate_two_view_geometry(
            first.camera, first.positions, second.camera, second.positions, matches, options
        )

    database.clear_two_view_geometries()
    results = map_in_parallel(match_pair, map(read_job, pairs))  # only this thread uses the database
    for index, ((first, second), (matches, geometry)) in enumerate(zip(pairs, results, strict=True)):
        if not database.exists_matches(first.image_id, second.image_id):
            database.write_matches(first.image_id, second.image_id, matches)
        if len(geometry.inlier_matches) >= options.min_num_inliers:
            database.write_two_view_geometry(first.image_id, second.image_id, geometry)
        report_count(index + 1)
