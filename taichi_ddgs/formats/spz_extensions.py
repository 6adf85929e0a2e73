"""SPZ's extension records, which define the frame of its data.

The core format declares no axes, and its readers differ. splat-transform takes -Y as up and skips all extensions.
Niantic's library takes +Y as up unless the coordinate-system extension says otherwise, although its `ply_to_spz` tool
stores PLY's -Y-up coordinates unchanged. Data with -Y up that is declared as right-down-front is upright in both.
"""

import json
import struct
from dataclasses import replace

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import settings
from taichi_ddgs.formats.checks import check_byte_count
from taichi_ddgs.formats.report import Report, report_ignored
from taichi_ddgs.formats.transform import compute_upright_rotation, transform_gaussians
from taichi_ddgs.gaussians import Gaussians, Scene

MAX_RECORD_COUNT = 1024

_RECORD_HEADER = struct.Struct("<II")
"""Type and payload length in bytes."""
_COORDINATE_SYSTEM_TYPE = 0xADBE0003
_SETTINGS_TYPE = 0xDD650001
"""Our vendor record: the JSON of `settings.encode_json`, in the scene's original frame."""
_TYPE_NAMES = {
    0xADBE0002: "SPZ_ADOBE_safe_orbit_camera",
    _COORDINATE_SYSTEM_TYPE: "SPZ_ADOBE_coordinate_system",
    0xADBE0005: "SPZ_ADOBE_environment_map",
    0x4E530001: "SPZ_NIANTIC_georeference",
    0x4E530002: "SPZ_NIANTIC_custom_attribute",
}
_RIGHT_DOWN_FRONT = 6


def encode_extensions(scene: Scene) -> bytes:
    """The records for a file whose positions are `scene`'s world positions, rotated so that -Y is up."""
    payloads = {
        _COORDINATE_SYSTEM_TYPE: struct.pack("<I", _RIGHT_DOWN_FRONT),
        _SETTINGS_TYPE: json.dumps(settings.encode_json(replace(scene, offset=np.zeros(3)))).encode(),
    }
    return b"".join(_RECORD_HEADER.pack(type_id, len(payload)) + payload for type_id, payload in payloads.items())


def build_scene(gaussians: Gaussians, extension_data: bytes, report: Report) -> Scene:
    """The scene that the stored `gaussians` and the records in `extension_data` describe."""
    payloads = _parse_records(extension_data)
    system = int.from_bytes(payloads.get(_COORDINATE_SYSTEM_TYPE, b"")[:4], "little") or _RIGHT_DOWN_FRONT
    if system <= 16:
        payloads.pop(_COORDINATE_SYSTEM_TYPE, None)
    else:
        system = _RIGHT_DOWN_FRONT
    if system == _RIGHT_DOWN_FRONT and _SETTINGS_TYPE in payloads:
        scene = settings.build_scene_from_json(gaussians, json.loads(payloads.pop(_SETTINGS_TYPE)))
        scene.gaussians = transform_gaussians(gaussians, compute_upright_rotation(scene, settings.PLY_UP).T)
    else:
        scene = _apply_coordinate_system(gaussians, system, report)
    report_ignored(report, "SPZ extensions", [_TYPE_NAMES.get(type_id, f"{type_id:#010x}") for type_id in payloads])
    return scene


def _parse_records(data: bytes) -> dict[int, bytes]:
    """Payloads by record type."""
    payloads: dict[int, bytes] = {}
    offset = 0
    for _ in range(MAX_RECORD_COUNT + 1):
        if offset + _RECORD_HEADER.size > len(data):
            return payloads
        type_id, length = _RECORD_HEADER.unpack_from(data, offset)
        offset += _RECORD_HEADER.size + length
        check_byte_count(offset, len(data))
        payloads[type_id] = data[offset - length : offset]
    raise DdgsError(f"the file has more than {MAX_RECORD_COUNT:,} SPZ extension records")


def _apply_coordinate_system(gaussians: Gaussians, system: int, report: Report) -> Scene:
    """`system` runs from 1 (left-down-back) to 16 (right-back-up)."""
    x_is_right, vertical_is_up, last_axis_is_flipped, z_is_vertical = ((system - 1) >> bit & 1 for bit in range(4))
    if (x_is_right + vertical_is_up + last_axis_is_flipped) % 2:
        gaussians = transform_gaussians(gaussians, np.diag([-1.0, 1.0, 1.0]))
        report("Negated X: the file declares a left-handed coordinate system.")
    sign = 1.0 if vertical_is_up else -1.0
    return settings.build_default_scene(gaussians, (0.0, 0.0, sign) if z_is_vertical else (0.0, sign, 0.0))
