"""Damaged camera files give a capture or a DdgsError, and take little memory."""

import io
import json
import re
import struct
import tracemalloc
import zipfile
from functools import partial

import numpy as np
import pytest

from taichi_ddgs.capture import load_capture
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

write_distorted_colmap = partial(scenes.write_colmap, cameras=scenes.make_lens("OPENCV", [0.1, 0, 0.01, 0]))
FILES = [
    *[(write_distorted_colmap, f"sparse/0/{name}.bin") for name in ("cameras", "images", "points3D")],
    *[
        (partial(write_distorted_colmap, text=True), f"sparse/0/{name}.txt")
        for name in ("cameras", "images", "points3D")
    ],
    (scenes.write_idr, "cameras_sphere.npz"),
    (scenes.write_llff, "poses_bounds.npy"),
    (scenes.write_transforms, "transforms.json"),
    (scenes.write_colmap, "images/000.png"),
    (partial(scenes.write_colmap, names=["a.jpg", "b.jpg", "c.jpg"]), "images/a.jpg"),
]
SPLICES = [
    b"\xff" * 8,
    bytes(8),
    struct.pack("<d", np.inf),
    struct.pack("<d", 1e308),
    b"nan",
    b"1e999",
    b"-",
    b" ",
    b"\n",
]


def corrupt_bytes(content, rng):
    start = rng.integers(min(len(content), rng.choice([130, 10**6])))
    splice = rng.bytes(rng.integers(1, 4)) if rng.random() < 0.5 else SPLICES[rng.integers(len(SPLICES))]
    rest = [content[start + len(splice) :], content[start:], b""][rng.choice(3, p=[0.7, 0.2, 0.1])]
    return content[:start] + splice + rest


def load_or_reject(root):
    """The capture, whose invariants must hold, or the error message, which must name its cause."""
    try:
        capture = load_capture(root)
        photos = [view.load() for view in capture.views]
    except DdgsError as error:
        assert re.search(rf"{re.escape(str(root))}|\.png|lens|overlap|one spot|poses", str(error))
        return str(error)
    assert len(capture.views) >= 3
    assert np.isfinite(capture.points).all() and capture.points.shape == capture.point_colours.shape
    for view, photo in zip(capture.views, photos, strict=True):
        camera = view.camera
        assert np.isfinite(camera.intrinsics @ camera.camera_from_world[:3]).all() and min(camera.fx, camera.fy) > 0
        np.testing.assert_allclose(camera.rotation @ camera.rotation.T, np.eye(3), atol=1e-6)
        assert np.linalg.det(camera.rotation) > 0
        assert photo.rgb.shape == (camera.height, camera.width, 3)
    return capture


def assert_rejected_with_little_memory(root, message):
    tracemalloc.start()
    try:
        with pytest.raises(DdgsError, match=message):
            load_capture(root)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("write", "name"), FILES, ids=[name for _, name in FILES])
def test_damaged_bytes(tmp_path, write, name):
    path, rng = write(tmp_path) / name, np.random.default_rng(0)
    content, clean = path.read_bytes(), load_capture(tmp_path)
    rejection_count = 0
    for _ in range(60):
        path.write_bytes(corrupt_bytes(content, rng))
        result = load_or_reject(tmp_path)
        if isinstance(result, str):
            rejection_count += 1
        elif "points3D" in name:
            assert result.fingerprint == clean.fingerprint
        elif name.startswith("images/"):
            for view, clean_view in zip(result.views[1:], clean.views[1:], strict=True):
                np.testing.assert_array_equal(view.load().rgb, clean_view.load().rgb)
        else:
            np.testing.assert_array_equal(result.points, clean.points)
    assert rejection_count >= 6


@pytest.mark.parametrize(("write", "name"), FILES, ids=[name for _, name in FILES])
def test_truncated_file_is_rejected_by_name_or_yields_only_correct_data(tmp_path, write, name):
    path = write(tmp_path) / name
    content, clean = path.read_bytes(), load_capture(tmp_path)
    clean_cameras = {view.name: view.camera.to_json() for view in clean.views}
    clean_rgb = clean.views[0].load().rgb
    for length in np.linspace(1, len(content) - 20, 12).astype(int):
        path.write_bytes(content[:length])
        result = load_or_reject(tmp_path)
        if isinstance(result, str):
            assert path.name in result or "usable views" in result
        else:
            # A file that ends at a line, in the last point's track or in a PNG's trailer has complete records.
            assert path.suffix in (".txt", ".png") or path.name == "points3D.bin"
            np.testing.assert_array_equal(result.views[0].load().rgb, clean_rgb)
            assert all(view.camera.to_json() == clean_cameras[view.name] for view in result.views)
            assert all(point in clean.points.tolist() for point in result.points.tolist())


@pytest.mark.parametrize(
    "value",
    [None, True, "", "x\0", -1, 1e308, 10**400, float("nan"), [], [[1]], {"a": 1}],
    ids=lambda value: repr(value)[:9],
)
def test_invalid_json_value_is_rejected_or_never_misread(tmp_path, value):
    path = scenes.write_transforms(tmp_path) / "transforms.json"
    valid_document = json.loads(path.read_text())
    first, *others = valid_document["frames"]

    def load_document(document):
        path.write_text(json.dumps(document))
        return load_or_reject(tmp_path)

    invalid_documents = [value, valid_document | {"frames": value}, valid_document | {"frames": [value, *others]}]
    invalid_documents.append(valid_document | {"frames": [first | {"transform_matrix": value}, *others]})
    for document in invalid_documents:
        assert isinstance(load_document(document), str), document
    keys = ["w", "fl_x", "cx", "k1", "camera_model", "distortion_params", "ply_file_path", "test_filenames"]
    documents = {key: valid_document | {key: value} for key in keys}
    documents |= {
        key: valid_document | {"frames": [first | {key: value}, *others]} for key in ("file_path", "mask_path")
    }
    for key, document in documents.items():
        result = load_document(document)
        # null selects the default, and -1 is a valid principal point or coefficient: those change the camera.
        if (
            isinstance(result, str)
            or (value is None and key in ("w", "fl_x", "cx"))
            or (value == -1 and key in ("cx", "k1"))
        ):
            continue
        scenes.assert_consistent(result, 3 if key == "file_path" else 4)


@pytest.mark.parametrize("count", [10**9, 2**64 - 1])
@pytest.mark.parametrize(
    ("name", "offset"), [("cameras", 0), ("images", 0), ("images", 8 + 64 + 8), ("points3D", 0), ("points3D", 8 + 43)]
)
def test_oversized_colmap_counts_are_rejected(tmp_path, name, offset, count):
    with (scenes.write_colmap(tmp_path) / f"sparse/0/{name}.bin").open("rb+") as file:
        file.seek(offset)
        file.write(struct.pack("<Q", count))
    assert_rejected_with_little_memory(tmp_path, f"{name}.bin")


def make_npy_bytes(shape, dtype="<f8", data=bytes(128)):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"shape": shape, "descr": dtype, "fortran_order": False})
    return file.getvalue() + data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: make_npy_bytes((10**9, 17)), "declares"),
        (lambda: make_npy_bytes((4, 4), "|O"), "not numbers"),
        (lambda: make_npy_bytes((4, 4), data=bytes(30 * 10**6)), "limit"),
    ],
    ids=["declared shape", "pickle", "oversized"],
)
def test_invalid_npy_headers_are_rejected(tmp_path, content, message):
    (tmp_path / "poses_bounds.npy").write_bytes(content())
    assert_rejected_with_little_memory(tmp_path, message)
    with zipfile.ZipFile(tmp_path / "cameras.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("world_mat_0.npy", content())
    assert_rejected_with_little_memory(tmp_path, rf"cameras\.npz.*{message}")


def test_deeply_nested_json(tmp_path):
    (tmp_path / "transforms.json").write_text("[" * 200_000)
    assert_rejected_with_little_memory(tmp_path, r"transforms\.json")
