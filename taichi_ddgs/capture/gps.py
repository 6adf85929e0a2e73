"""The GPS tags of photographs, and local metric coordinates for them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL.ExifTags import GPS, IFD

from taichi_ddgs.capture.decoding.image_formats import read_exif
from taichi_ddgs.capture.decoding.pixels import open_checked_image
from taichi_ddgs.capture.pycolmap_import import import_pycolmap

_RELATIVE_ALTITUDE = re.compile(rb"""drone-dji:RelativeAltitude(?:=["']|>)([-+]?\d{1,5}(?:\.\d+)?)["'<]""")
_MAX_ALTITUDE = 100_000
"""In metres. Some writers store the largest 32-bit integer when they have no altitude."""


@dataclass(frozen=True)
class GpsFix:
    """WGS 84 degrees, and metres. An altitude that the file lacks is NaN."""

    latitude: float
    longitude: float
    altitude: float = math.nan
    relative_altitude: float = math.nan
    """DJI's barometric height above the take-off point"""


def read_gps_fix(path: Path) -> GpsFix | None:
    """None if the photograph has no position, or one that is malformed or marked as void."""
    with open_checked_image(path) as image:
        tags = read_exif(image).get_ifd(IFD.GPSInfo)
        match = _RELATIVE_ALTITUDE.search(image.info.get("xmp") or b"")
    latitude = _parse_degrees(tags.get(GPS.GPSLatitude), tags.get(GPS.GPSLatitudeRef), "NS")
    longitude = _parse_degrees(tags.get(GPS.GPSLongitude), tags.get(GPS.GPSLongitudeRef), "EW")
    is_void = tags.get(GPS.GPSStatus) == "V" or latitude == longitude == 0  # a receiver with no fix writes zeros
    if is_void or not (abs(latitude) <= 90 and abs(longitude) <= 180):
        return None
    altitude = _parse_number(tags.get(GPS.GPSAltitude))
    if tags.get(GPS.GPSAltitudeRef) in (1, b"\x01"):  # below sea level
        altitude = -altitude
    altitude = altitude if abs(altitude) < _MAX_ALTITUDE else math.nan
    return GpsFix(latitude, longitude, altitude, float(match[1]) if match else math.nan)


def _parse_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _parse_degrees(parts: object, reference: object, hemispheres: str) -> float:
    """From degrees, minutes and seconds. `hemispheres` holds the positive and the negative reference."""
    sign = dict(zip(hemispheres, (1, -1), strict=True)).get(str(reference).upper()[:1], math.nan)
    if not (isinstance(parts, tuple) and len(parts) == 3):
        return math.nan
    return sign * sum(_parse_number(part) / 60**index for index, part in enumerate(parts))


class TangentFrame:
    """East, north and up in metres, from the most central of some rows of latitude, longitude and altitude."""

    def __init__(self, coordinates: np.ndarray) -> None:
        pycolmap = import_pycolmap()
        self._transform = pycolmap.GPSTransform(pycolmap.GPSTransformEllipsoid.WGS84)
        positions = np.array(self._transform.ellipsoid_to_ecef(coordinates))
        self._origin = coordinates[np.linalg.norm(positions - np.median(positions, axis=0), axis=1).argmin()]

    def convert_to_metres(self, coordinates: np.ndarray) -> np.ndarray:
        return np.array(self._transform.ellipsoid_to_enu(coordinates, *self._origin))

    def convert_to_coordinates(self, positions: np.ndarray) -> np.ndarray:
        return np.array(self._transform.enu_to_ellipsoid(positions, *self._origin))
