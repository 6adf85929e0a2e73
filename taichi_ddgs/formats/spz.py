"""Niantic's SPZ: fixed-point attributes in one gzip stream (versions 2 and 3) or a Zstandard stream each (4)."""

import gzip
import struct
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import precision_loss, settings, spz_extensions
from taichi_ddgs.formats.blocks import process_in_blocks
from taichi_ddgs.formats.checks import check_byte_count, check_gaussian_count
from taichi_ddgs.formats.parameters import (
    allocate_gaussians,
    compute_logits,
    compute_max_scales,
    limit_sh_coefficient_count,
    make_log_scales_finite,
    normalise_quaternions,
)
from taichi_ddgs.formats.quantise import (
    SMALLEST_THREE_LIMIT,
    decode_smallest_three,
    encode_smallest_three,
    pack_bits,
    quantise_to_uint8,
    unpack_bits,
)
from taichi_ddgs.formats.report import Report
from taichi_ddgs.formats.transform import compute_upright_rotation, transform_gaussians
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.host.threads import count_threads

MAGIC = b"NGSP"
GZIP_MAGIC = b"\x1f\x8b\x08"
MAX_EXTENSION_BYTES = 2**26

_HEADER = struct.Struct("<4sIIBBBB")
_ANTIALIASED_FLAG = 0x1
_HAS_EXTENSIONS_FLAG = 0x2
_LOW_THREE_BYTES = [0, 1, 2, 4, 5, 6, 8, 9, 10]
"""Selects the 24-bit x, y and z from three little-endian int32."""
_COLOUR_SCALE = 0.15
_MIN_LOG_SCALE, _LOG_SCALE_STEP = -10, 1 / 16
_DEFAULT_FRACTIONAL_BITS = 12
_MAX_FIXED_POINT = 2**23 - 1
_ROTATION_BITS = (2, 1, 9, 1, 9, 1, 9)
"""The index of the largest xyzw component, then a sign and a magnitude for each of the others."""


class _Header(NamedTuple):
    magic: bytes
    version: int
    gaussian_count: int
    sh_degree: int
    fractional_bits: int
    flags: int
    stream_count: int

    @classmethod
    def parse_bytes(cls, data: bytes, file_size: int) -> Self:
        if not data.startswith(MAGIC):
            raise DdgsError("the file is gzip data, but not SPZ")
        check_byte_count(_HEADER.size, len(data))
        header = cls(*_HEADER.unpack_from(data))
        if header.version not in (2, 3, 4):
            raise DdgsError(f"the file is SPZ version {header.version}, and versions 2 to 4 are supported")
        if header.sh_degree > 4:
            raise DdgsError(f"the file declares spherical harmonics of degree {header.sh_degree}")
        check_gaussian_count(header.gaussian_count, file_size)
        return header

    @property
    def stream_sizes(self) -> list[int]:
        """The bytes of positions, opacities, colours, scales, rotations and, if any, higher harmonics."""
        widths = [9, 1, 3, 3, 3 if self.version == 2 else 4, 3 * ((self.sh_degree + 1) ** 2 - 1)]
        return [self.gaussian_count * width for width in widths if width]


def read_scene(path: Path, report: Report) -> Scene:
    with path.open("rb") as file:
        is_zstandard = file.read(len(MAGIC)) == MAGIC
    header, streams, extension_data = (_decompress_zstandard if is_zstandard else _decompress_gzip)(path)
    gaussians = _decode_gaussians(header, streams, report)
    extension_data = extension_data if header.flags & _HAS_EXTENSIONS_FLAG else b""
    scene = spz_extensions.build_scene(gaussians, extension_data, report)
    scene.antialiased = bool(header.flags & _ANTIALIASED_FLAG) and scene.projection != "2dgs"
    return scene


def write_scene(scene: Scene, path: Path, report: Report) -> None:
    """Writes version 4, rotated so that -Y is up. `spz_extensions` explains why, and reverts it on reading."""
    import zstandard

    gaussians, count = scene.gaussians, len(scene.gaussians)
    rotation = compute_upright_rotation(scene, settings.PLY_UP)
    positions = (gaussians.means + scene.offset) @ rotation.T
    fractional_bits = _choose_fractional_bits(positions, _check_scale_range(gaussians))
    fixed_positions = np.rint(positions * 2**fractional_bits).astype("<i4", order="C")
    positions -= fixed_positions / 2**fractional_bits
    precision_loss.check_displacement(gaussians, positions, report)
    flags = _HAS_EXTENSIONS_FLAG | (_ANTIALIASED_FLAG if scene.antialiased else 0)
    header = _Header(MAGIC, 4, count, gaussians.sh_degree, fractional_bits, flags, 0)
    streams = [np.empty((count, size // count), np.uint8) for size in header.stream_sizes]
    is_clipped = np.zeros(count, bool)

    def encode_block(rows: slice) -> None:
        block = transform_gaussians(gaussians[rows], rotation)
        sh_rest = block.sh.reshape(len(block), -1)[:, 3:]
        base_colours = _COLOUR_SCALE * block.sh[:, 0] + 0.5
        is_clipped[rows] = precision_loss.find_clipped_rows(base_colours, -0.005, 1.005)
        is_clipped[rows] |= precision_loss.find_clipped_rows(sh_rest, -1.01, 1.01)
        attributes = [
            fixed_positions[rows].view(np.uint8).reshape(-1, 12).take(_LOW_THREE_BYTES, axis=1),
            quantise_to_uint8(255 * block.opacities[:, None]),
            quantise_to_uint8(255 * base_colours),
            quantise_to_uint8((make_log_scales_finite(block.log_scales) - _MIN_LOG_SCALE) / _LOG_SCALE_STEP),
            _encode_rotations(block.rotations_wxyz),
            quantise_to_uint8(128 * sh_rest + 128),
        ]
        for stream, attribute in zip(streams, attributes, strict=False):  # degree 0 has no sixth stream
            stream[rows] = attribute

    process_in_blocks(encode_block, count, 16384)
    precision_loss.report_flat_axes(gaussians, report)
    precision_loss.report_clipped_colours(is_clipped, report)
    # Quantised attributes have few repeats, so higher levels cost time and save little.
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True, threads=count_threads())
    frames = [compressor.compress(stream.data) for stream in streams]
    extension_data = spz_extensions.encode_extensions(scene)
    with path.open("wb") as file:
        file.write(_HEADER.pack(*header._replace(stream_count=len(streams))))
        file.write(struct.pack("<I12x", 32 + len(extension_data)) + extension_data)
        file.writelines(struct.pack("<QQ", *sizes) for sizes in zip(map(len, frames), header.stream_sizes, strict=True))
        file.writelines(frames)


def _choose_fractional_bits(positions: np.ndarray, median_scale: float) -> int:
    """12 bits by convention; more to keep a step below `median_scale` / 16; fewer if `positions` would overflow."""
    max_bits = np.floor(np.log2(_MAX_FIXED_POINT / np.abs(positions).max()))
    if max_bits < 0:
        raise DdgsError(f"SPZ stores no position beyond ±{_MAX_FIXED_POINT:,}: use ddgs-convert's --recentre or --crop")
    return int(min(max_bits, max(_DEFAULT_FRACTIONAL_BITS, np.ceil(np.log2(16 / median_scale)))))


def _encode_rotations(rotations_wxyz: np.ndarray) -> np.ndarray:
    """Four bytes per quaternion, in the smallest-three encoding of `_ROTATION_BITS`."""
    largest_indices, smallest_three = encode_smallest_three(normalise_quaternions(rotations_wxyz[:, [1, 2, 3, 0]]))
    magnitudes = np.rint(np.abs(smallest_three) * (511 / SMALLEST_THREE_LIMIT)).astype(np.uint32)
    fields = np.c_[largest_indices.astype(np.uint32), magnitudes + np.uint32(512) * (smallest_three < 0)]
    return pack_bits(fields, (2, 10, 10, 10)).astype("<u4").view(np.uint8).reshape(-1, 4)


def _check_scale_range(gaussians: Gaussians) -> float:
    """Rejects scales that SPZ would clip, and returns the median of the Gaussians' maximum scales."""
    scales = compute_max_scales(gaussians)
    median_scale = float(np.median(scales))
    min_scale, max_scale = np.exp(_MIN_LOG_SCALE + _LOG_SCALE_STEP * np.array([0, 255.5]))
    if median_scale < 3 * min_scale or scales.max() > max_scale:
        raise DdgsError(
            f"SPZ stores scales from {min_scale:.2g} to {max_scale:.0f}, and this scene has a median of "
            f"{median_scale:.2g} and a maximum of {scales.max():.2g}: "
            "use another format, or change units with ddgs-convert's --scale"
        )
    return median_scale


def _decompress_gzip(path: Path) -> tuple[_Header, list[bytes], bytes]:
    with gzip.open(path) as file:
        header = _Header.parse_bytes(file.read(_HEADER.size), path.stat().st_size)
        streams = [file.read(size) for size in header.stream_sizes]
        extensions = file.read(MAX_EXTENSION_BYTES)
        if file.read(1):
            raise DdgsError(f"the file inflates to over {MAX_EXTENSION_BYTES:,} bytes more than its header declares")
    return header, streams, extensions


def _decompress_zstandard(path: Path) -> tuple[_Header, list[bytes], bytes]:
    import zstandard

    file_size = path.stat().st_size
    with path.open("rb") as file:
        header = _Header.parse_bytes(file.read(_HEADER.size), file_size)
        table_start = int.from_bytes(file.read(16)[:4], "little")
        check_byte_count(max(table_start, 32) + 16 * header.stream_count, file_size)
        extensions = file.read(max(0, table_start - 32))
        table = list(struct.iter_unpack("<QQ", file.read(16 * header.stream_count)))[: len(header.stream_sizes)]
        if [size for _, size in table] != header.stream_sizes:
            raise DdgsError(f"the stream table does not match the sizes {header.stream_sizes} from the header")
        check_byte_count(file.tell() + sum(compressed_size for compressed_size, _ in table), file_size)
        decompressor = zstandard.ZstdDecompressor()
        try:
            streams = [
                decompressor.stream_reader(file.read(compressed_size)).read(size + 1) for compressed_size, size in table
            ]
        except zstandard.ZstdError as error:
            raise DdgsError(f"the file is damaged ({error})") from error
    return header, streams, extensions


def _decode_gaussians(header: _Header, streams: list[bytes], report: Report) -> Gaussians:
    if [len(stream) for stream in streams] != header.stream_sizes:
        raise DdgsError(
            f"the file is truncated or damaged: stream sizes do not match {header.gaussian_count:,} Gaussians"
        )
    tables = (np.frombuffer(stream, np.uint8).reshape(header.gaussian_count, -1) for stream in streams)
    positions, alphas, colours, scales, rotations, *sh_tables = tables
    coefficient_count = limit_sh_coefficient_count((header.sh_degree + 1) ** 2, report)
    gaussians = allocate_gaussians(header.gaussian_count, coefficient_count)

    def decode_block(rows: slice) -> None:
        low, middle, high = positions[rows].reshape(-1, 3).T
        fixed = high.view(np.int8) * np.float32(65536) + middle * np.float32(256) + low
        gaussians.means[rows] = fixed.reshape(-1, 3) * 0.5**header.fractional_bits
        gaussians.log_scales[rows] = scales[rows] * np.float32(_LOG_SCALE_STEP) + _MIN_LOG_SCALE
        gaussians.rotations_wxyz[rows] = _decode_rotations(rotations[rows])
        gaussians.opacity_logits[rows] = compute_logits(alphas[rows, 0] / np.float32(255))
        gaussians.sh[rows, 0] = (colours[rows] / np.float32(255) - 0.5) / _COLOUR_SCALE
        if sh_tables:
            rest = sh_tables[0][rows, : 3 * (coefficient_count - 1)] / np.float32(128) - 1
            gaussians.sh[rows, 1:] = rest.reshape(len(rest), -1, 3)

    process_in_blocks(decode_block, header.gaussian_count, 16384)
    return gaussians


def _decode_rotations(packed: np.ndarray) -> np.ndarray:
    """Quaternions (wxyz) from version 2's three bytes or the later four."""
    if packed.shape[1] == 3:
        return decode_smallest_three(np.zeros(len(packed), np.uint8), packed / np.float32(127.5) - 1)
    fields = unpack_bits(packed.view("<u4")[:, 0], _ROTATION_BITS).astype(np.float32)
    smallest_three = (1 - 2 * fields[:, 1::2]) * fields[:, 2::2] * (SMALLEST_THREE_LIMIT / 511)
    return decode_smallest_three(fields[:, 0], smallest_three)[:, [3, 0, 1, 2]]
