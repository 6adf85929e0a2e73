"""The glTF container, as `.glb` or `.gltf`: its JSON, its accessors and its tree of nodes."""

import base64
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.checks import check_byte_count, resolve_linked_file

MAGIC = b"glTF"
MAX_FILE_BYTES = 2**32 - 1

_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_ACCESSOR_WIDTHS = {"SCALAR": 1, "VEC3": 3, "VEC4": 4}
_ARRAY_BUFFER_TARGET = 34962

Json = dict[str, Any]


class GltfFile:
    """A glTF document whose buffers are opened when they are first needed."""

    def __init__(self, path: Path) -> None:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DdgsError("the file is larger than 4 GiB, the limit for glTF")
        data = _memory_map_file(path)
        self._directory = path.parent
        self._buffers: dict[int, np.ndarray] = {}
        self.stored_byte_count = len(data)
        if data[:4].tobytes() == MAGIC:
            check_byte_count(20, len(data))
            version, length, json_length = struct.unpack_from("<III", data.data, 4)
            if version != 2:
                raise DdgsError(f"the file is glTF version {version}, and only version 2 is supported")
            check_byte_count(max(length, 20 + json_length), len(data))
            data, self._embedded = data[20 : 20 + json_length], data[28 + json_length : length]
        else:
            self._embedded = data[:0]
        self.json: Json = json.loads(data.tobytes())

    def iterate_mesh_instances(self) -> Iterator[tuple[Json, np.ndarray]]:
        """Every mesh of the default scene, with its 4×4 matrix to the world."""
        if not self.json.get("scenes"):
            yield from ((mesh, np.eye(4)) for mesh in self.json.get("meshes", []))
            return
        roots = self.json["scenes"][self.json.get("scene", 0)].get("nodes", [])
        stack, visited = [(index, np.eye(4)) for index in reversed(roots)], set()
        while stack:
            index, world_from_parent = stack.pop()
            if index in visited:
                raise DdgsError(f"the nodes do not form a tree: node {index} is reached twice")
            visited.add(index)
            node = self.json["nodes"][index]
            world_from_node = world_from_parent @ _compute_node_matrix(node)
            if "mesh" in node:
                yield self.json["meshes"][node["mesh"]], world_from_node
            stack += [(child, world_from_node) for child in reversed(node.get("children", []))]

    def read_accessor(self, index: int) -> np.ndarray:
        """An accessor's rows, as a view of the file unless they are normalised integers."""
        accessor = self.json["accessors"][index]
        if "sparse" in accessor or "bufferView" not in accessor:
            raise DdgsError(f"accessor {index} is sparse or compressed, which is not supported")
        view = self.json["bufferViews"][accessor["bufferView"]]
        dtype, width = np.dtype(_COMPONENT_DTYPES[accessor["componentType"]]), _ACCESSOR_WIDTHS[accessor["type"]]
        count, start, row_bytes = accessor["count"], accessor.get("byteOffset", 0), width * dtype.itemsize
        stride = max(view.get("byteStride", 0), row_bytes)
        data = self._get_buffer(view["buffer"])[view.get("byteOffset", 0) :][: view["byteLength"]]
        check_byte_count(start + (count - 1) * stride + row_bytes, len(data))
        rows = np.ndarray((count, width), dtype, data[start:], 0, (stride, dtype.itemsize))
        if accessor.get("normalized") and dtype.kind != "f":
            return np.maximum(rows / np.float32(np.iinfo(dtype).max), -1)
        return rows

    def _get_buffer(self, index: int) -> np.ndarray:
        if index not in self._buffers:
            uri = self.json["buffers"][index].get("uri")
            if uri is None:
                self._buffers[index] = self._embedded
            elif uri.startswith("data:"):
                self._buffers[index] = np.frombuffer(base64.b64decode(uri.partition(",")[2]), np.uint8)
            else:
                self._buffers[index] = _memory_map_file(resolve_linked_file(self._directory, unquote(uri)))
                self.stored_byte_count += len(self._buffers[index])
        return self._buffers[index]


def write_gltf(path: Path, document: Json, arrays: list[np.ndarray]) -> None:
    """Writes one self-contained file whose accessors are `arrays`, in order. The first contains positions."""
    codes = {np.dtype(name): code for code, name in _COMPONENT_DTYPES.items()}
    types = {width: name for name, width in _ACCESSOR_WIDTHS.items()}
    accessors, views, length = [], [], 0
    for index, array in enumerate(arrays):
        layout = {"componentType": codes[array.dtype], "count": len(array), "type": types[array.shape[1]]}
        accessors.append({"bufferView": index} | layout | ({} if array.dtype.kind == "f" else {"normalized": True}))
        views.append({"buffer": 0, "byteOffset": length, "byteLength": array.nbytes, "target": _ARRAY_BUFFER_TARGET})
        length += array.nbytes
    accessors[0] |= {"min": arrays[0].min(axis=0).tolist(), "max": arrays[0].max(axis=0).tolist()}
    is_binary = path.suffix.lower() == ".glb"
    if length * (1 if is_binary else 4 / 3) > MAX_FILE_BYTES - 2**20:
        raise DdgsError("the file would be larger than 4 GiB, the limit for glTF")
    buffer: Json = {"byteLength": length}
    if not is_binary:
        encoded = base64.b64encode(b"".join(array.tobytes() for array in arrays))
        buffer["uri"] = "data:application/octet-stream;base64," + encoded.decode()
    json_bytes = json.dumps(document | {"accessors": accessors, "bufferViews": views, "buffers": [buffer]}).encode()
    if not is_binary:
        path.write_bytes(json_bytes)
        return
    json_bytes += b" " * (-len(json_bytes) % 4)
    with path.open("wb") as file:
        file.write(
            struct.pack("<4sIII4s", MAGIC, 2, 28 + len(json_bytes) + length, len(json_bytes), b"JSON") + json_bytes
        )
        file.write(struct.pack("<I4s", length, b"BIN"))
        for array in arrays:
            file.write(np.ascontiguousarray(array).data)


def _memory_map_file(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r"))


def _compute_node_matrix(node: Json) -> np.ndarray:
    if "matrix" in node:
        return np.array(node["matrix"], np.float64).reshape(4, 4).T
    matrix = np.diag([*map(float, node.get("scale", (1, 1, 1))), 1.0])
    if "rotation" in node:
        from scipy.spatial.transform import Rotation

        matrix[:3, :3] = Rotation.from_quat(node["rotation"]).as_matrix() @ matrix[:3, :3]
    matrix[:3, 3] = node.get("translation", 0)
    return matrix
