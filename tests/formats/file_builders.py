"""Builders for small files in the variants that only other programs write."""

import base64
import gzip
import io
import json
import struct
import zipfile

import numpy as np
import zstandard
from PIL import Image

GLTF_EXTENSION = "KHR_gaussian_splatting"


def make_spz_parts(version, degree=1, count=40, flags=0):
    """A header without its last byte, and streams of random bytes."""
    rng = np.random.default_rng(version)
    widths = [9, 1, 3, 3, 3 if version == 2 else 4, 3 * ((degree + 1) ** 2 - 1)]
    header = struct.pack("<4sIIBBB", b"NGSP", version, count, degree, 14, flags)
    return header, [rng.bytes(count * width) for width in widths if width]


def pack_spz_gzip(header, streams, extensions=b""):
    return gzip.compress(header + b"\0" + b"".join(streams) + extensions, 1)


def pack_spz_zstandard(header, streams, extensions=b"", sizes=None):
    packed = [zstandard.compress(stream) for stream in streams]
    pairs = zip(packed, sizes or map(len, streams), strict=True)
    table = b"".join(struct.pack("<QQ", len(stored), size) for stored, size in pairs)
    return header + struct.pack("<BI12x", len(streams), 32 + len(extensions)) + extensions + table + b"".join(packed)


def make_sog_parts(version=2, bands=2, count=45):
    """`meta.json`, and random images as arrays."""
    rng = np.random.default_rng(version)
    names = ["means_l", "means_u", "scales", "quats", "sh0", "shN_labels"]
    images = {f"{name}.webp": rng.integers(0, 256, (6, 8, 4), np.uint8) for name in names}
    images["quats.webp"][..., :3] = rng.integers(40, 215, (6, 8, 3))
    images["quats.webp"][..., 3] |= 252
    images["shN_labels.webp"][..., 1:3] &= np.array([1, 0], np.uint8)

    def make_quantisation_entry(low, high, channels):
        if version > 1:
            return {"codebook": np.sort(rng.uniform(low, high, 256)).tolist()}
        return {"mins": (low + rng.random(channels)).tolist(), "maxs": (high + rng.random(channels)).tolist()}

    meta = {"version": version, "count": count} if version > 1 else {}
    meta["means"] = {"shape": [count, 3], "mins": [-1, -2, 0.5], "maxs": [1, 0.1, 2]}
    meta["means"]["files"] = ["means_l.webp", "means_u.webp"]
    meta["scales"] = make_quantisation_entry(-7, -2, 3) | {"files": ["scales.webp"]}
    meta["quats"] = {"files": ["quats.webp"]}
    meta["sh0"] = make_quantisation_entry(-2, 2, 4) | {"files": ["sh0.webp"]}
    if bands:
        images["shN_centroids.webp"] = rng.integers(0, 256, (8, 64 * ((bands + 1) ** 2 - 1), 4), np.uint8)
        meta["shN"] = make_quantisation_entry(-2, 1, ()) | {"count": 512, "bands": bands}
        meta["shN"]["files"] = ["shN_centroids.webp", "shN_labels.webp"]
    return meta, images


def encode_sog_files(meta, images):
    files = {"meta.json": json.dumps(meta).encode()}
    for name, pixels in images.items():
        encoded = io.BytesIO()
        Image.fromarray(pixels).save(encoded, "WEBP", lossless=True, exact=True, method=0, quality=0)
        files[name] = encoded.getvalue()
    return files


def pack_zip(files, method=zipfile.ZIP_STORED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return data.getvalue()


def make_gltf_attributes(gaussians):
    extension_attributes = {
        "ROTATION": np.roll(gaussians.rotations_wxyz, -1, axis=1),
        "SCALE": np.exp(gaussians.log_scales),
        "OPACITY": gaussians.opacities[:, None],
    }
    for degree in range(gaussians.sh_degree + 1):
        extension_attributes |= {
            f"SH_DEGREE_{degree}_COEF_{k}": gaussians.sh[:, degree**2 + k] for k in range(2 * degree + 1)
        }
    return {"POSITION": gaussians.means} | {
        f"{GLTF_EXTENSION}:{name}": values for name, values in extension_attributes.items()
    }


def make_gltf_document(attributes, nodes=({"mesh": 0},), colour_space="srgb_rec709_display"):
    """One primitive whose attributes are interleaved in an embedded buffer. Integers are normalised."""
    codes = {"int8": 5120, "uint8": 5121, "int16": 5122, "uint16": 5123, "float32": 5126}
    accessors, columns = [], []
    for values in attributes.values():
        accessor = {"bufferView": 0, "byteOffset": sum(column.shape[1] for column in columns), "count": len(values)}
        accessor |= {"componentType": codes[values.dtype.name], "normalized": values.dtype.kind != "f"}
        accessors.append(accessor | {"type": {1: "SCALAR", 3: "VEC3", 4: "VEC4"}[values.shape[1]]})
        raw = np.ascontiguousarray(values).view(np.uint8)
        columns.append(np.pad(raw, [(0, 0), (0, -raw.shape[1] % 4)]))
    table = np.hstack(columns)
    primitive = {"mode": 0, "attributes": {name: index for index, name in enumerate(attributes)}}
    primitive["extensions"] = {GLTF_EXTENSION: {"kernel": "ellipse", "colorSpace": colour_space}}
    uri = "data:application/octet-stream;base64," + base64.b64encode(bytes(8) + table.tobytes()).decode()
    return {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": list(nodes),
        "meshes": [{"primitives": [primitive]}],
        "accessors": accessors,
        "bufferViews": [{"buffer": 0, "byteOffset": 8, "byteLength": table.size, "byteStride": table.shape[1]}],
        "buffers": [{"byteLength": 8 + table.size, "uri": uri}],
    }
