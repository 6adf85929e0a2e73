from dataclasses import replace

import numpy as np
import pycolmap
import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD
from PIL.TiffImagePlugin import IFDRational

from taichi_ddgs.capture import Capture, View
from taichi_ddgs.capture.decoding.loader import PhotoLoader
from taichi_ddgs.capture.gps import GpsFix, read_gps_fix
from taichi_ddgs.capture.lenses import Lens
from taichi_ddgs.capture.posed import PosedImage
from taichi_ddgs.pipeline.edits import Edits, Scale, load_edits, save_edits
from taichi_ddgs.pipeline.georeferencing import compute_gps_edits, store_gps_edits
from taichi_ddgs.pipeline.run import Run
from tests.geometry.test_gps_fit import CAPTURE_FROM_ENU, add_noise, make_drone_grid, make_walk

# South of the equator and below sea level; the flight crosses the antimeridian.
ORIGIN = (-16.8, 179.9998, -60.0)


def make_gps_tags(latitude, longitude, altitude):
    def split_degrees(value):
        return tuple(float(part) for part in (abs(value) // 1, abs(value) * 60 % 60 // 1, abs(value) * 3600 % 60))

    return {
        GPS.GPSLatitudeRef: "NS"[int(latitude < 0)],
        GPS.GPSLatitude: split_degrees(latitude),
        GPS.GPSLongitudeRef: "EW"[int(longitude < 0)],
        GPS.GPSLongitude: split_degrees(longitude),
        GPS.GPSAltitudeRef: bytes([int(altitude < 0)]),
        GPS.GPSAltitude: abs(float(altitude)),
    }


def write_photo(path, tags, **options):
    exif = Image.Exif()
    exif.get_ifd(IFD.GPSInfo).update({tag: value for tag, value in tags.items() if value is not None})
    Image.new("RGB", (64, 48)).save(path, exif=exif.tobytes(), **options)
    return path


def make_capture(directory, cameras, positions, has_barometer=False, extra_tags=None):
    views = []
    for index, coordinates in enumerate(pycolmap.GPSTransform().enu_to_ellipsoid(positions, *ORIGIN)):
        xmp = f'<rdf:Description drone-dji:RelativeAltitude="{cameras[index].position[2]:+.2f}"/>' * has_barometer
        path = write_photo(
            directory / f"{index:02}.jpg", make_gps_tags(*coordinates) | (extra_tags or {}), xmp=xmp.encode()
        )
        camera = CAPTURE_FROM_ENU.transform_camera(cameras[index])
        posed_image = PosedImage(path, Lens(64, 48, camera.fx, camera.fy, 32, 24), camera.camera_from_world)
        views.append(View(path.name, camera, PhotoLoader.from_posed_image(posed_image, None, 64, None, None)))
    return Capture("site", views, CAPTURE_FROM_ENU.transform_points([(0, 0, 0)]), has_estimated_poses=True)


@pytest.mark.parametrize("suffix", ["jpg", "heic", "png", "webp"])
def test_fix_is_read(tmp_path, suffix):
    xmp = b"<drone-dji:RelativeAltitude>-3.50</drone-dji:RelativeAltitude>"
    fix = read_gps_fix(write_photo(tmp_path / f"a.{suffix}", make_gps_tags(-33.25, -70.5125, -12), xmp=xmp))
    assert (fix.latitude, fix.longitude, fix.altitude) == pytest.approx((-33.25, -70.5125, -12))
    assert fix.relative_altitude == -3.5 or suffix == "png"  # Pillow does not write XMP to PNG


@pytest.mark.parametrize(
    "changes",
    [
        make_gps_tags(0, 0, 0),
        {GPS.GPSStatus: "V"},
        {GPS.GPSLatitude: (IFDRational(0, 0),) * 3},
        {GPS.GPSLatitude: (95.0, 0.0, 0.0)},
        {GPS.GPSLatitude: 12.0},
        {GPS.GPSLongitude: None},
        {GPS.GPSLongitudeRef: None},
    ],
)
def test_void_or_malformed_fix_is_ignored(tmp_path, changes):
    assert isinstance(read_gps_fix(write_photo(tmp_path / "a.jpg", make_gps_tags(10, 20, 30))), GpsFix)
    assert read_gps_fix(write_photo(tmp_path / "a.jpg", make_gps_tags(10, 20, 30) | changes)) is None


def test_drone_grid_is_stored_in_metres_level_and_facing_north(tmp_path):
    cameras, run = make_drone_grid(), Run(tmp_path)
    positions = add_noise(cameras, 0.1) + np.outer(np.arange(len(cameras)) - 8.5, (0, 0, 0.6))  # GPS altitude drifts
    positions[:, 2] += np.random.default_rng(0).normal(0, 2, len(cameras))
    capture = make_capture(tmp_path, cameras, positions, has_barometer=True)
    line = store_gps_edits(run, capture)
    edits = load_edits(run)
    assert line.startswith("GPS: 18 of 18 views, residual 0.1") and line.endswith("level and facing north")
    assert "179" not in line and edits.scale.source == "gps"
    actual = edits.transform.transform_points([view.camera.position for view in capture.views])
    np.testing.assert_allclose(actual, [camera.position for camera in cameras], atol=0.3)
    assert (edits.location.latitude, edits.location.longitude) == pytest.approx(ORIGIN[:2], abs=5e-6)
    assert edits.location.altitude == pytest.approx(ORIGIN[2], abs=2)


def test_given_poses_and_existing_edits_are_kept(tmp_path):
    cameras, run = make_drone_grid(), Run(tmp_path)
    capture = make_capture(tmp_path, cameras, add_noise(cameras, 0.1))
    assert store_gps_edits(run, replace(capture, has_estimated_poses=False)) is None
    assert not run.edits_path.exists()
    save_edits(run, Edits(scale=Scale(2.0)))
    assert store_gps_edits(run, capture) is None
    assert load_edits(run) == Edits(scale=Scale(2.0))


def test_only_the_scale_is_stored_without_altitudes(tmp_path):
    cameras = make_walk()
    capture = make_capture(tmp_path, cameras, add_noise(cameras, 1.0), extra_tags={GPS.GPSAltitude: None})
    edits, line = compute_gps_edits(capture)
    assert edits.level is None and edits.location is None and "level and north are undetermined" in line
    assert edits.scale.metres_per_unit == pytest.approx(1 / CAPTURE_FROM_ENU.scale, rel=0.02)


@pytest.mark.parametrize(
    ("count", "noise", "step", "expected_reason"),
    [(4, 0.1, 5.0, "5 are needed"), (20, 4.0, 0.2, "too close together"), (20, 0.0, 0.0, "the same position")],
)
def test_weak_fit_stores_nothing(tmp_path, count, noise, step, expected_reason):
    cameras = make_walk(count=count, step=step)
    assert expected_reason in store_gps_edits(Run(tmp_path), make_capture(tmp_path, cameras, add_noise(cameras, noise)))
    assert not Run(tmp_path).edits_path.exists()
