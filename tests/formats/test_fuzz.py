"""A damaged file gives a valid scene or one DdgsError: never another exception, or a warning."""

import copy
import gzip
import json
import os

import numpy as np
import pytest
import zstandard
from plyfile import PlyData

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import load_scene
from tests.formats import file_builders
from tests.formats.scene_fixtures import SUFFIXES, make_random_scene, make_trained_scene, write_file, write_scene_file

pytestmark = pytest.mark.filterwarnings("error")

ROUND_COUNT = int(os.environ.get("DDGS_FUZZ_ROUNDS", 150))
FILE_TYPES = [*SUFFIXES, "ascii.ply", "v3.spz", "sog"]
EDGE_CASE_VALUES = [None, -1, 0, 3, 2**31, 10**30, 1e308, float("nan"), "", "x", [], [[]], {}, True]


def make_sample_file(file_type, directory):
    if file_type == "sog":
        return file_builders.pack_zip(file_builders.encode_sog_files(*file_builders.make_sog_parts(bands=0)))
    if file_type == "v3.spz":
        return file_builders.pack_spz_gzip(*file_builders.make_spz_parts(3))
    path = write_scene_file(
        (make_random_scene if file_type in ("splat", "spz") else make_trained_scene)(12, 1),
        directory / f"sample.{file_type}",
    )
    if file_type == "ascii.ply":
        data = PlyData.read(path, mmap=False)
        data.text = True
        data.write(path)
    return path.read_bytes()


def is_rejected(path):
    """Checks the error message or the loaded scene, whichever `path` results in."""
    try:
        scene = load_scene(path)
    except DdgsError as error:
        assert "\n" not in str(error)
        return True
    gaussians = scene.gaussians
    assert all(np.isfinite(v).all() for v in (gaussians.means, gaussians.sh, gaussians.opacities, scene.offset))
    assert (gaussians.log_scales < np.inf).all()
    assert gaussians.rotations_wxyz.any(axis=1).all()
    return False


def load_rows(path):
    """The set of the Gaussians' parameters, as bytes."""
    gaussians = load_scene(path).gaussians
    table = np.hstack([values.reshape(len(gaussians), -1) for values in vars(gaussians).values()])
    return {row.tobytes() for row in table}


def corrupt_byte(data, offset, rng):
    return data[:offset] + bytes([data[offset] ^ rng.integers(1, 256)]) + data[offset + 1 :]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        start = int(len(data) * rng.random() ** 2)
        patch = [rng.bytes(1), b"\xff" * 4, bytes(4), b"%d" % rng.integers(10), b"\n", b""][rng.integers(6)]
        data[start : start + (len(patch) if rng.random() < 0.8 else 3)] = patch
    return bytes(data)


def mutate_json(document, rng):
    parent = document = copy.deepcopy(document)
    while True:
        key = list(parent if isinstance(parent, dict) else range(len(parent)))[rng.integers(len(parent))]
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.9):
            break
        parent = parent[key]
    parent[key] = EDGE_CASE_VALUES[rng.integers(len(EDGE_CASE_VALUES))]
    if rng.random() < 0.2:
        del parent[key]
    return json.dumps(document).encode()


@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_truncated_file_is_rejected(tmp_path, file_type):
    data = make_sample_file(file_type, tmp_path)
    assert not is_rejected(write_file(tmp_path / f"a.{file_type}", data))
    # A text file cut within its last number, like a .splat cut between rows, is a valid file.
    max_length = data.rindex(b" ") if file_type == "ascii.ply" else len(data) - 1
    for length in np.linspace(0, max_length, 40).astype(int):
        assert is_rejected(write_file(tmp_path / f"a.{file_type}", data[:length])) or (
            file_type == "splat" and length % 32 == 0
        )


@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_mutated_bytes_are_rejected_or_load_validly(tmp_path, file_type):
    data, rng = make_sample_file(file_type, tmp_path), np.random.default_rng(0)
    unpack, pack = (gzip.decompress, gzip.compress) if file_type == "v3.spz" else (bytes, bytes)
    path = tmp_path / f"a.{file_type}"
    outcomes = [is_rejected(write_file(path, pack(mutate_bytes(unpack(data), rng)))) for _ in range(ROUND_COUNT)]
    assert 0 < sum(outcomes) < ROUND_COUNT


@pytest.mark.parametrize("file_type", ["ply", "splat", "glb"])
def test_corrupt_payload_byte_affects_at_most_one_gaussian(tmp_path, file_type):
    data, rng, path = make_sample_file(file_type, tmp_path), np.random.default_rng(0), tmp_path / f"a.{file_type}"
    expected_rows = load_rows(write_file(path, data))
    changed_counts = set()
    for offset in rng.integers(len(data) - 12 * 32, len(data), ROUND_COUNT):  # 12 rows of at least 32 bytes
        actual_rows = load_rows(write_file(path, corrupt_byte(data, offset, rng)))
        assert len(actual_rows) <= len(expected_rows)
        changed_counts.add(len(expected_rows - actual_rows))
    assert max(changed_counts) == 1


@pytest.mark.parametrize("file_type", ["spz", "v3.spz", "sog"])
def test_checksummed_payload_is_rejected_or_loads_unchanged(tmp_path, file_type):
    data, rng, path = make_sample_file(file_type, tmp_path), np.random.default_rng(0), tmp_path / f"a.{file_type}"
    expected_rows = load_rows(write_file(path, data))
    payload_offset = data.index(zstandard.FRAME_HEADER) if file_type == "spz" else 0
    for offset in rng.integers(payload_offset, len(data), ROUND_COUNT):
        write_file(path, corrupt_byte(data, offset, rng))
        assert is_rejected(path) or load_rows(path) == expected_rows


@pytest.mark.parametrize("file_type", ["our gltf", "other gltf", "sog 1", "sog 2"])
def test_mutated_json_is_rejected_or_loads_validly(tmp_path, file_type):
    path, rng = tmp_path / "a.gltf", np.random.default_rng(0)
    if file_type == "our gltf":
        document = json.loads(make_sample_file("gltf", tmp_path))
    elif file_type == "other gltf":
        nodes = [
            {"children": [1], "rotation": [0, 0.6, 0, 0.8], "scale": [1, 2, 3]},
            {"mesh": 0, "translation": [1] * 3},
        ]
        document = file_builders.make_gltf_document(
            file_builders.make_gltf_attributes(make_random_scene(5, 1).gaussians), nodes
        )
    else:
        document, images = file_builders.make_sog_parts(int(file_type[-1]), bands=1)
        for name, data in file_builders.encode_sog_files(document, images).items():
            write_file(tmp_path / name, data)
        path = tmp_path / "meta.json"
    outcomes = [is_rejected(write_file(path, mutate_json(document, rng))) for _ in range(ROUND_COUNT)]
    assert 0 < sum(outcomes) < ROUND_COUNT
