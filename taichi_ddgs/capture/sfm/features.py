"""Filling COLMAP's database with cameras, images and SIFT features."""

from collections.abc import Callable

import cv2
import numpy as np
import pycolmap
from PIL import ExifTags, Image

from taichi_ddgs.host.threads import map_in_parallel

_MAX_FEATURE_COUNT = 4096
"""Per image. More gives more points, and matching time grows with its square."""
_MAX_CANDIDATE_COUNT = 4 * _MAX_FEATURE_COUNT
"""The strongest features, from which those are chosen. More keeps fainter ones, and each costs a descriptor."""
_MIN_CONTRAST = 0.02
"""COLMAP's threshold. OpenCV's 0.04 leaves plain surfaces with no features."""
_MAX_THREAD_COUNT = 8
"""Each thread holds a scale space of up to 0.6 GB."""
_CROPPED_SENSOR_WIDTH = 35.3
"""In millimetres, in 35 mm terms: midway between the widths of a 4:3 and a 3:2 sensor."""


def import_images(database: pycolmap.Database, camera_groups: list[list[str]]) -> list[pycolmap.Image]:
    """Adds one camera for each group of file names. Returns the images in name order."""
    camera_ids: dict[str, int] = {}
    for group in camera_groups:
        camera_ids |= dict.fromkeys(group, database.write_camera(infer_camera(group[0])))
    images = [pycolmap.Image(name=name, camera_id=camera_ids[name]) for name in sorted(camera_ids)]
    for image in images:
        image.image_id = database.write_image(image)
    return images


def infer_camera(path: str) -> pycolmap.Camera:
    """COLMAP relates the 35 mm equivalent to the image's diagonal, but a 16:9 crop of the sensor keeps the tag."""
    camera = pycolmap.infer_camera_from_image(path)
    short_side, long_side = sorted((camera.width, camera.height))
    with Image.open(path) as image:
        equivalent = image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.FocalLengthIn35mmFilm)
    if equivalent and long_side > 1.6 * short_side:
        camera.focal_length = equivalent / _CROPPED_SENSOR_WIDTH * long_side
    return camera


def extract_features(
    database: pycolmap.Database, images: list[pycolmap.Image], report_count: Callable[[int], None]
) -> None:
    cv2.setNumThreads(1)
    results = map_in_parallel(detect_features, [image.name for image in images], _MAX_THREAD_COUNT)
    for index, (image, (positions, descriptors)) in enumerate(zip(images, results, strict=True)):
        database.write_keypoints(image.image_id, positions)
        database.write_descriptors(
            image.image_id, pycolmap.FeatureDescriptors(pycolmap.FeatureExtractorType.SIFT, descriptors)
        )
        report_count(index + 1)


def detect_features(path: str) -> tuple[np.ndarray, np.ndarray]:
    """Positions and RootSIFT descriptors in COLMAP's conventions. OpenCV finds them several times as fast."""
    with Image.open(path) as image:
        grey = np.asarray(image.convert("L"))
    sift = cv2.SIFT.create(_MAX_CANDIDATE_COUNT, contrastThreshold=_MIN_CONTRAST, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(grey, None)
    if not keypoints:
        return np.zeros((0, 2), np.float32), np.zeros((0, 128), np.uint8)
    # The largest features are the likeliest to be found again: up to five times as many match as of the strongest.
    indices = np.argsort([-keypoint.size for keypoint in keypoints], stable=True)[:_MAX_FEATURE_COUNT]
    descriptors = descriptors[indices]
    roots = np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True).clip(1))
    positions = np.array([keypoints[index].pt for index in indices], np.float32) + 0.5  # OpenCV's first pixel is at 0
    return positions, (512 * roots).round().clip(max=255).astype(np.uint8)
