"""Decoders that follow each specification one value at a time, and share no code with the package."""

import gzip
import json
import math
import struct

import numpy as np
import zstandard
from plyfile import PlyData

from taichi_ddgs.gaussians import Gaussians

C0 = 0.5 / math.sqrt(math.pi)


def compute_logit(p):
    return -math.inf if p <= 0 else math.inf if p >= 1 else math.log(p / (1 - p))


def insert_largest_component(index, smallest_three):
    return [*smallest_three[:index], math.sqrt(max(0, 1 - sum(v * v for v in smallest_three))), *smallest_three[index:]]


def stack_rows(rows):
    return Gaussians(*map(np.array, zip(*rows, strict=True)))


def decode_ply(path):
    rows = []
    for v in PlyData.read(path)["vertex"].data:
        n = sum(name.startswith("f_rest") for name in v.dtype.names) // 3
        sh = [[v[f"f_dc_{c}"] for c in range(3)]] + [[v[f"f_rest_{c * n + k}"] for c in range(3)] for k in range(n)]
        scale, rotation = [v[f"scale_{i}"] for i in range(3)], [v[f"rot_{i}"] for i in range(4)]
        rows.append(([v["x"], v["y"], v["z"]], scale, rotation, v["opacity"], sh))
    return stack_rows(rows)


def decode_compressed_ply(path):
    data, rows = PlyData.read(path), []

    def lerp(chunk, names, fractions):
        ends = [(float(chunk[f"min_{name}"]), float(chunk[f"max_{name}"])) for name in names]
        return [low + (high - low) * t for (low, high), t in zip(ends, fractions, strict=True)]

    def unpack_vector(word):
        return (word >> 21) / 2047, (word >> 11 & 1023) / 1023, (word & 2047) / 2047

    for i, v in enumerate(data["vertex"].data):
        chunk = data["chunk"].data[i // 256]
        position, rotation, scale, colour = (int(v[f"packed_{n}"]) for n in ("position", "rotation", "scale", "color"))
        smallest_three = [((rotation >> shift & 1023) / 1023 - 0.5) * math.sqrt(2) for shift in (20, 10, 0)]
        *rgb, alpha = (byte / 255 for byte in colour.to_bytes(4, "big"))
        sh = [[(c - 0.5) / C0 for c in lerp(chunk, "rgb", rgb)]]
        if "sh" in data:
            rest = [((byte + 0.5) / 256 - 0.5) * 8 for byte in data["sh"].data[i].tolist()]
            sh += [rest[k :: len(rest) // 3] for k in range(len(rest) // 3)]
        scales = lerp(chunk, ["scale_x", "scale_y", "scale_z"], unpack_vector(scale))
        rows.append(
            (
                lerp(chunk, "xyz", unpack_vector(position)),
                scales,
                insert_largest_component(rotation >> 30, smallest_three),
                compute_logit(alpha),
                sh,
            )
        )
    return stack_rows(rows)


def decode_splat(path):
    return stack_rows(
        (
            v[:3],
            [math.log(s) for s in v[3:6]],
            [(b - 128) / 128 for b in v[10:]],
            compute_logit(v[9] / 255),
            [[(b / 255 - 0.5) / C0 for b in v[6:9]]],
        )
        for v in struct.iter_unpack("<6f8B", path.read_bytes())
    )


def decompress_spz(data):
    """The first 16 bytes of the header, followed by the attribute streams."""
    if not data.startswith(b"NGSP"):
        return gzip.decompress(data)
    version, stream_count, table_offset, reserved = struct.unpack_from("<4xI7xBI12s", data)
    assert (version, reserved) == (4, bytes(12))
    offset, streams = table_offset + 16 * stream_count, []
    for compressed_size, size in struct.iter_unpack("<QQ", data[table_offset:offset]):
        streams.append(zstandard.decompress(data[offset : offset + compressed_size]))
        assert len(streams[-1]) == size
        offset += compressed_size
    assert offset == len(data)
    return data[:16] + b"".join(streams)


def decode_spz(path):
    data = decompress_spz(path.read_bytes())
    magic, version, n, degree, bits = struct.unpack_from("<IIIBB", data)
    assert magic == 0x5053474E
    blocks, start = [], 16
    for width in (9, 1, 3, 3, 3 if version == 2 else 4, 3 * ((degree + 1) ** 2 - 1)):
        blocks.append([data[start + i * width : start + (i + 1) * width] for i in range(n)])
        start += n * width
    assert start == len(data)
    rows = []
    for position, alpha, colour, scale, rotation, rest in zip(*blocks, strict=True):
        if version == 2:
            x, y, z, w = insert_largest_component(3, [b / 127.5 - 1 for b in rotation])
        else:
            word = int.from_bytes(rotation, "little")
            smallest_three = [(-1) ** (word >> s + 9 & 1) * (word >> s & 511) / 511 / math.sqrt(2) for s in (20, 10, 0)]
            x, y, z, w = insert_largest_component(word >> 30, smallest_three)
        mean = [int.from_bytes(position[k : k + 3], "little", signed=True) / 2**bits for k in (0, 3, 6)]
        sh = [[(b / 255 - 0.5) / 0.15 for b in colour]]
        sh += [[(b - 128) / 128 for b in rest[k : k + 3]] for k in range(0, len(rest), 3)]
        rows.append((mean, [b / 16 - 10 for b in scale], [w, x, y, z], compute_logit(alpha[0] / 255), sh))
    return stack_rows(rows)


def decode_glb(path):
    """The JSON, and the Gaussians of the first primitive in its node's frame."""
    data = path.read_bytes()
    magic, version, length, text_length, text_type = struct.unpack_from("<5I", data)
    assert (magic, version, length, text_type, text_length % 4) == (0x46546C67, 2, len(data), 0x4E4F534A, 0)
    assert struct.unpack_from("<2I", data, 20 + text_length) == (length - 28 - text_length, 0x004E4942)
    document, columns = json.loads(data[20 : 20 + text_length]), {}
    for name, index in document["meshes"][0]["primitives"][0]["attributes"].items():
        accessor = document["accessors"][index]
        view = document["bufferViews"][accessor["bufferView"]]
        if accessor["componentType"] == 5126:
            raw = data[28 + text_length + view["byteOffset"] :][: view["byteLength"]]
            layout = {"SCALAR": "<f", "VEC3": "<3f", "VEC4": "<4f"}[accessor["type"]]
            columns[name.removeprefix("KHR_gaussian_splatting:")] = list(struct.iter_unpack(layout, raw))
    sh = [columns[name] for name in sorted(columns) if name.startswith("SH_DEGREE")]
    rows = zip(*(columns[name] for name in ("POSITION", "SCALE", "ROTATION", "OPACITY")), *sh, strict=True)
    return document, stack_rows(
        (mean, [math.log(s) for s in scale], [w, x, y, z], compute_logit(opacity), coefficients)
        for mean, scale, (x, y, z, w), (opacity,), *coefficients in rows
    )


def decode_sog(meta, images):
    """From `meta.json` and each image as a (height, width, 4) array."""

    def get_pixel(name, i):
        return images[name][divmod(i, images[name].shape[1])].tolist()

    def dequantise_byte(part, channel, byte):
        if "codebook" in meta[part]:
            return meta[part]["codebook"][byte]
        low, high = (meta[part][end] if part == "shN" else meta[part][end][channel] for end in ("mins", "maxs"))
        return low + (high - low) * byte / 255

    version, rows = meta.get("version", 1), []
    for i in range(meta["count"] if version > 1 else meta["means"]["shape"][0]):
        mean = []
        for k, (low, high) in enumerate(zip(meta["means"]["mins"], meta["means"]["maxs"], strict=True)):
            n = low + (high - low) * (get_pixel("means_u.webp", i)[k] << 8 | get_pixel("means_l.webp", i)[k]) / 65535
            mean.append(math.copysign(math.exp(abs(n)) - 1, n))
        *smallest_three, tag = get_pixel("quats.webp", i)
        *rgb, alpha = get_pixel("sh0.webp", i)
        if version == 3:
            p = [(b - 128) / 127 for b in smallest_three]
            r = math.hypot(*p)
            rotation = [math.cos(r * math.pi / 2), *(v * math.sin(r * math.pi / 2) / r for v in p)]
        else:
            rotation = insert_largest_component(tag - 252, [(b / 255 - 0.5) * math.sqrt(2) for b in smallest_three])
        opacity = (
            dequantise_byte("sh0", 3, alpha)
            if version == 1
            else compute_logit(alpha / 255 if version == 2 else (alpha / 204) ** 2)
        )
        sh = [[dequantise_byte("sh0", c, b) for c, b in enumerate(rgb)]]
        if "shN" in meta:
            red, green, *_ = get_pixel("shN_labels.webp", i)
            row, slot = divmod(red + 256 * green, 64)
            n = images["shN_centroids.webp"].shape[1] // 64
            entry = images["shN_centroids.webp"][row, slot * n : (slot + 1) * n, :3].tolist()
            sh += [[dequantise_byte("shN", c, b) for c, b in enumerate(texel)] for texel in entry]
        scales = [dequantise_byte("scales", k, b) for k, b in enumerate(get_pixel("scales.webp", i)[:3])]
        rows.append((mean, scales, rotation, opacity, sh))
    return stack_rows(rows)
