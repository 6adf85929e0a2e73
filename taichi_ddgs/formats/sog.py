"""PlayCanvas's SOG, versions 1 to 3: `meta.json` and lossless images with a pixel per Gaussian, unbundled or zipped."""

import io
import json
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.blocks import process_in_blocks
from taichi_ddgs.formats.checks import MAX_JSON_BYTES, check_gaussian_count, resolve_linked_file
from taichi_ddgs.formats.parameters import allocate_gaussians, compute_logits, limit_sh_coefficient_count
from taichi_ddgs.formats.quantise import SMALLEST_THREE_LIMIT, decode_smallest_three
from taichi_ddgs.formats.report import Report, report_ignored
from taichi_ddgs.formats.settings import build_default_scene, convert_to_2dgs
from taichi_ddgs.gaussians import Gaussians, Scene

METADATA_NAME = "meta.json"

_KNOWN_KEYS = {"version", "asset", "count", "model", "antialias", "means", "scales", "quats", "sh0", "shN"}
_PALETTE_COLUMNS = 64
_MAX_PALETTE_PIXELS = 2**25
_LEVELS = np.arange(256, dtype=np.float32)

MemberReader = Callable[[str, int], bytes]
"""Takes a member name and a maximum byte count, and returns the contents."""


def read_unbundled_scene(metadata_path: Path, report: Report) -> Scene:
    def read_member(name: str, max_byte_count: int) -> bytes:
        with resolve_linked_file(metadata_path.parent, name).open("rb") as file:
            return file.read(max_byte_count)

    return _read_members(read_member, metadata_path.name, report)


def read_bundled_scene(path: Path, report: Report) -> Scene:
    with zipfile.ZipFile(path) as archive:
        metadata_names = [name for name in archive.namelist() if PurePosixPath(name).name == METADATA_NAME]
        if not metadata_names:
            raise DdgsError(f"the file is a zip archive with no {METADATA_NAME}, so not a SOG scene")
        prefix = min(metadata_names, key=len).removesuffix(METADATA_NAME)

        def read_member(name: str, max_byte_count: int) -> bytes:
            if prefix + name not in archive.namelist():
                raise DdgsError(f"the file needs {name!r}, which is not in the archive")
            member = archive.getinfo(prefix + name)
            # zipfile inflates bzip2 and LZMA without a bound on the output size.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise DdgsError(f"member {name!r} is neither stored nor deflated")
            if member.file_size > min(max_byte_count, max(MAX_JSON_BYTES, 100 * path.stat().st_size)):
                raise DdgsError(
                    f"member {name!r} inflates to {member.file_size:,} bytes, which exceeds the limit for this scene"
                )
            with archive.open(member) as file:
                return file.read(member.file_size)

        return _read_members(read_member, METADATA_NAME, report)


def _read_members(read_member: MemberReader, metadata_name: str, report: Report) -> Scene:
    metadata = json.loads(read_member(metadata_name, MAX_JSON_BYTES))
    if not isinstance(metadata, dict) or "means" not in metadata:
        raise DdgsError(f"the file is JSON, but not a SOG scene's {METADATA_NAME}")
    version = metadata.get("version", 1)
    if version not in (1, 2, 3):
        raise DdgsError(f"the file is SOG version {version!r}, and versions 1 to 3 are supported")
    count = int(metadata["means"]["shape"][0] if version == 1 else metadata["count"])
    check_gaussian_count(count)
    names = [
        *metadata["means"]["files"][:2],
        *(metadata[attribute]["files"][0] for attribute in ("scales", "quats", "sh0")),
    ]
    pixel_ranges = [(name, count, 4 * count + 2**16) for name in names]
    if metadata.get("shN"):
        centroids, labels = sorted(metadata["shN"]["files"], key=lambda name: "labels" in name)
        pixel_ranges += [(labels, *pixel_ranges[0][1:]), (centroids, 1, min(_MAX_PALETTE_PIXELS, 100 * count + 2**21))]
    files = [read_member(name, 8 * maximum + 2**16) for name, _, maximum in pixel_ranges]
    check_gaussian_count(count, sum(map(len, files)))
    scene = build_default_scene(
        _decode_gaussians(metadata, version, count, _decode_images(files, pixel_ranges), report)
    )
    if metadata.get("model") == "2dgs":
        convert_to_2dgs(scene)
    elif metadata.get("model") == "antialiased" or metadata.get("antialias"):
        scene.antialiased = True
    report_ignored(report, "SOG entries", [key for key in metadata if key not in _KNOWN_KEYS])
    return scene


def _decode_images(files: list[bytes], pixel_ranges: list[tuple[str, int, int]]) -> list[np.ndarray]:
    """RGBA arrays, decoded only after every pixel count is checked against `pixel_ranges`."""
    from PIL import Image

    images = []
    for data, (name, minimum, maximum) in zip(files, pixel_ranges, strict=True):
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(io.BytesIO(data), formats=["WEBP", "PNG"])
        except (OSError, Image.DecompressionBombError) as error:
            raise DdgsError(f"member {name!r} is truncated, oversized or not an image") from error
        if not minimum <= image.width * image.height <= maximum:
            raise DdgsError(
                f"member {name!r} is {image.width}×{image.height}, expected {minimum:,} to {maximum:,} pixels"
            )
        images.append(image)
    arrays = {}

    def decode_image(single_index: slice) -> None:
        image = images[single_index.start]
        arrays[single_index.start] = np.asarray(image if image.mode == "RGBA" else image.convert("RGBA"))

    process_in_blocks(decode_image, len(images), 1)
    return [arrays[index] for index in range(len(images))]


def _decode_gaussians(
    metadata: dict[str, Any], version: int, count: int, images: list[np.ndarray], report: Report
) -> Gaussians:
    low_bytes, high_bytes, scales, rotations, colours, *labels = (image.reshape(-1, 4) for image in images[:6])
    palette = _decode_palette(metadata["shN"], images[6], report) if labels else np.zeros((1, 1, 3), np.float32)
    ranges = zip(metadata["means"]["mins"], metadata["means"]["maxs"], strict=True)
    log_positions = np.array([np.linspace(float(minimum), float(maximum), 2**16) for minimum, maximum in ranges])
    positions = (np.sign(log_positions) * np.expm1(np.abs(log_positions))).astype(np.float32)
    log_scales, base_colours = _build_lookup_table(metadata["scales"]), _build_lookup_table(metadata["sh0"])
    if version == 1:
        opacity_logits = base_colours[3]
    else:
        opacity_logits = compute_logits(_LEVELS / 255 if version == 2 else (_LEVELS / 204) ** 2)
    if version == 3 and (clipped_count := np.count_nonzero(colours[:count, 3] > 204)):
        report(f"Clipped {clipped_count:,} opacities above 1.")
    gaussians = allocate_gaussians(count, palette.shape[1])

    def decode_block(rows: slice) -> None:
        if labels:
            entries = labels[0][rows].view("<u4")[:, 0] & (0xFFFFFF if version == 3 else 0xFFFF)
            if entries.max() >= len(palette):
                raise DdgsError(f"SH label {entries.max():,} is beyond the palette of {len(palette):,} entries")
            palette.take(entries, axis=0, out=gaussians.sh[rows], mode="clip")
        for axis in range(3):
            gaussians.means[rows, axis] = positions[axis].take(
                high_bytes[rows, axis] * np.uint16(256) + low_bytes[rows, axis]
            )
            gaussians.log_scales[rows, axis] = log_scales[axis].take(scales[rows, axis])
            gaussians.sh[rows, 0, axis] = base_colours[axis].take(colours[rows, axis])
        gaussians.opacity_logits[rows] = opacity_logits.take(colours[rows, 3])
        gaussians.rotations_wxyz[rows] = _decode_rotations(rotations[rows], version)

    process_in_blocks(decode_block, count, 16384)
    return gaussians


def _build_lookup_table(attribute: dict[str, Any]) -> np.ndarray:
    """The value of each byte, per channel: version 1 gives ranges, and later ones a shared codebook."""
    if "codebook" in attribute:
        values = np.full(256, np.nan, np.float32)
        values[: len(attribute["codebook"])] = np.array(attribute["codebook"], np.float32)
        return np.tile(values, (3, 1))
    minimum, maximum = (np.resize(np.array(attribute[end], np.float32), 4) for end in ("mins", "maxs"))
    return np.linspace(minimum, maximum, 256, axis=1)


def _decode_palette(attribute: dict[str, Any], centroids: np.ndarray, report: Report) -> np.ndarray:
    """Entries shaped like rows of `Gaussians.sh`, with the constant coefficient left at zero."""
    stored_count = centroids.shape[1] // _PALETTE_COLUMNS
    kept_count = limit_sh_coefficient_count(stored_count + 1, report)
    entries = centroids.reshape(len(centroids) * _PALETTE_COLUMNS, stored_count, 4)[:, : kept_count - 1, :3]
    return np.pad(_build_lookup_table(attribute)[0].take(entries), [(0, 0), (1, 0), (0, 0)])


def _decode_rotations(pixels: np.ndarray, version: int) -> np.ndarray:
    values = pixels[:, :3].astype(np.float32)
    if version < 3:
        return decode_smallest_three(pixels[:, 3] & 3, (values * (2 / 255) - 1) * SMALLEST_THREE_LIMIT)
    rotation_vectors = (values - 128) / 127  # in units of π radians
    lengths = np.sqrt(np.einsum("ij,ij->i", rotation_vectors, rotation_vectors))[:, None]
    return np.hstack([np.cos(np.pi / 2 * lengths), rotation_vectors * (np.pi / 2 * np.sinc(lengths / 2))])
