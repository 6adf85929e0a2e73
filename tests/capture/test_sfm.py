"""The stages of pose estimation, on synthetic features and matches."""

from dataclasses import replace

import numpy as np
import pycolmap
import pytest
from PIL import ExifTags, Image
from scipy.spatial.distance import cdist, pdist

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.descriptor_matching import match_descriptors
from taichi_ddgs.capture.sfm import features, mapping
from taichi_ddgs.capture.sfm.calibration import refine_calibration
from taichi_ddgs.capture.sfm.match_graph import MatchGraph
from taichi_ddgs.capture.sfm.matching import match_pairs
from taichi_ddgs.capture.sfm.runner import DATABASE_FILE

WIDTH, HEIGHT, FOCAL = 800, 600, 700.0


def make_camera(eye, target, up=(0, 0, 1)):
    return replace(Camera.look_at(eye, target, up, WIDTH, HEIGHT), fx=FOCAL, fy=FOCAL)


def observe_points(camera, points, rng):
    """The indices of the visible points, and their noisy pixels."""
    pixels, depths = camera.project(points)
    indices = np.flatnonzero((depths > 0.5) & (depths < 30) & ((pixels > 0) & (pixels < (WIDTH, HEIGHT))).all(axis=1))
    return indices, pixels[indices] + rng.normal(0, 0.3, (len(indices), 2))


def make_lens(focal=FOCAL):
    lens = pycolmap.Camera.create_from_model_name(1, "SIMPLE_RADIAL", focal, WIDTH, HEIGHT)
    lens.has_prior_focal_length = True
    return lens


def make_model(cameras, points, focal=FOCAL):
    model, rng = pycolmap.Reconstruction(), np.random.default_rng(0)
    model.add_camera_with_trivial_rig(make_lens(focal))
    tracks = [pycolmap.Track() for _ in points]
    for image_id, camera in enumerate(cameras, 1):
        indices, pixels = observe_points(camera, points, rng)
        image = pycolmap.Image(name=str(image_id), keypoints=pixels, camera_id=1, image_id=image_id)
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(camera.camera_from_world[:3]))
        for row, index in enumerate(indices):
            tracks[index].add_element(image_id, row)
    for point, track in zip(points, tracks, strict=True):
        if track.length() > 1:
            model.add_point3D(point, track)
    return model


def test_descriptor_matching_agrees_with_a_distance_matrix():
    rng = np.random.default_rng(0)
    first = rng.integers(0, 200, (600, 128))
    second = np.r_[first[rng.integers(600, size=400)] + rng.integers(0, 56, (400, 128)), first[:5], first[:5]]
    distances = np.sqrt(cdist(first, second, "cosine").clip(0))
    expected = [
        [row, column]
        for row, column in enumerate(distances.argmin(axis=1))
        if distances[row, column] + 1e-6 < 0.8 * np.delete(distances[row], column).min()
        and distances[row, column] + 1e-6 < 0.8 * np.delete(distances[:, column], row).min()
    ]
    assert len(expected) > 100
    assert match_descriptors(first.astype(np.uint8), second.astype(np.uint8)).tolist() == expected
    assert match_descriptors(first[:0], second).shape == (0, 2)


def test_largest_features_are_kept_at_colmap_pixel_coordinates(tmp_path, monkeypatch):
    y, x = np.indices((96, 160)) + 0.5
    blobs = 120 * np.exp(-((x - 50.3) ** 2 + (y - 40.8) ** 2) / 32) + 250 * np.exp(
        -((x - 120) ** 2 + (y - 50) ** 2) / 8
    )
    Image.fromarray(blobs.round().astype(np.uint8)).save(tmp_path / "blobs.png")
    monkeypatch.setattr(features, "_MAX_FEATURE_COUNT", 1)
    positions, descriptors = features.detect_features(str(tmp_path / "blobs.png"))
    np.testing.assert_allclose(positions, [[50.3, 40.8]], atol=0.1)
    assert np.linalg.norm(descriptors) == pytest.approx(512, rel=0.02)


@pytest.mark.parametrize("size", [(1600, 900), (900, 1600), (1600, 1200)])
def test_cropped_aspect_ratio_keeps_the_focal_length(tmp_path, size):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 24
    Image.new("RGB", size).save(tmp_path / "a.jpg", exif=exif)
    assert features.infer_camera(str(tmp_path / "a.jpg")).focal_length == pytest.approx(2000 * 24 / 43.27, rel=0.025)


@pytest.mark.parametrize("min_global_image_count", [0, 150])
def test_forward_motion_is_posed(tmp_path, monkeypatch, min_global_image_count):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mapping, "_MIN_GLOBAL_IMAGE_COUNT", min_global_image_count)
    rng = np.random.default_rng(0)
    cameras = [make_camera((0, 1.5 * index, 1.6), (0, 100, 1.6)) for index in range(8)]
    points = np.c_[rng.choice([-4, 4], 300), rng.uniform(5, 35, 300), rng.uniform(0, 5, 300)]
    descriptors = rng.integers(0, 256, (len(points), 128), np.uint8)
    with pycolmap.Database.open(DATABASE_FILE) as database:
        database.write_camera(make_lens())
        images = [pycolmap.Image(name=f"{index}.jpg", camera_id=1, image_id=index + 1) for index in range(len(cameras))]
        for image, camera in zip(images, cameras, strict=True):
            indices, pixels = observe_points(camera, points, rng)
            database.write_image(image, use_image_id=True)
            database.write_keypoints(image.image_id, pixels.astype(np.float32))
            database.write_descriptors(
                image.image_id, pycolmap.FeatureDescriptors(pycolmap.FeatureExtractorType.SIFT, descriptors[indices])
            )
        match_pairs(database, [(a, b) for index, b in enumerate(images) for a in images[:index]], lambda count: None)
        assert max(MatchGraph.from_database(database).component_sizes) == len(cameras)
    model = mapping.map_images(len(cameras), lambda count: None)
    actual = pdist([model.image(image.image_id).projection_center() for image in images])
    expected = pdist([camera.position for camera in cameras])
    np.testing.assert_allclose(actual / actual.mean(), expected / expected.mean(), rtol=0.02)


def make_orbit():
    rng = np.random.default_rng(0)
    eyes = [(4 * np.cos(angle), 4 * np.sin(angle), rng.uniform(0, 3)) for angle in np.linspace(0, 3, 8)]
    cameras = [make_camera(eye, rng.normal(0, 0.3, 3), (*rng.normal(0, 0.2, 2), 1)) for eye in eyes]
    return cameras, rng.uniform(-1.5, 1.5, (200, 3))


def test_unconstrained_focal_length_returns_to_the_prior():
    """Cameras that all look straight down see the same if depths and the focal length grow by one factor."""
    cameras = [make_camera((x, y, 10), (x, y, 0), (0, 1, 0)) for x in range(0, 9, 3) for y in range(0, 9, 3)]
    points = np.random.default_rng(0).uniform((-3, -3, -1), (9, 9, 1), (300, 3))
    model = make_model(cameras, points, focal=1.2 * FOCAL)
    lens = refine_calibration(model, {1: FOCAL}).camera(1)
    assert lens.focal_length == pytest.approx(FOCAL, rel=0.02)


def test_constrained_intrinsics_override_the_priors():
    cameras, points = make_orbit()
    model = make_model([replace(camera, cx=412.0, cy=291.0) for camera in cameras], points)
    lens = refine_calibration(model, {1: 1.3 * FOCAL}).camera(1)
    np.testing.assert_allclose(lens.params[:3], (FOCAL, 412, 291), atol=2.5)


def test_image_without_points_loses_its_pose():
    cameras, points = make_orbit()
    model = make_model([*cameras, make_camera((9, 0, 0), (20, 0, 0))], points)
    mapping.remove_unsupported_images(model)
    assert sorted(model.images) == list(range(1, len(cameras) + 1))


def test_each_unposed_image_gets_its_reason():
    labels = {"posed": 0, "weak": 0, "alone": 1, "dark": 2, "far 1": 3, "far 2": 3}
    graph = MatchGraph(dict.fromkeys(labels, 2000) | {"dark": 7}, labels, [2, 1, 1, 2])
    reasons = graph.explain_unposed({"posed"})
    expected = {"weak": "too few matches", "alone": "matches no other", "dark": "features (7)", "far 1": "group of 2"}
    assert reasons.keys() == labels.keys() - {"posed"}
    assert all(phrase in reasons[name] for name, phrase in expected.items())
