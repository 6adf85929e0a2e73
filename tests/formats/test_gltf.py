import base64
import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from taichi_ddgs.formats import load_scene, save_scene
from tests.formats import reference_decoders
from tests.formats.file_builders import GLTF_EXTENSION, make_gltf_attributes, make_gltf_document
from tests.formats.scene_fixtures import (
    assert_close,
    assert_load_fails,
    compute_covariances,
    make_random_scene,
    make_trained_scene,
    write_file,
    write_scene_file,
)


def write_gltf_file(directory, document):
    return write_file(directory / "a.gltf", json.dumps(document).encode())


@pytest.mark.parametrize("degree", range(4))
def test_writer_matches_reference_decoder(tmp_path, degree):
    scene = make_random_scene(degree=degree)
    scene.up = np.array([0.0, 1.0, 0.0])
    document, decoded = reference_decoders.decode_glb(write_scene_file(scene, tmp_path / "a.glb"))
    assert_close(decoded, scene.gaussians, 0)
    np.testing.assert_allclose(np.linalg.norm(decoded.rotations_wxyz, axis=1), 1, atol=1e-6)
    assert (document["extensionsUsed"], document["nodes"]) == ([GLTF_EXTENSION], [{"mesh": 0}])
    assert document["accessors"][0]["max"] == decoded.means.max(axis=0).tolist()


def test_fallback_colours_preserve_every_srgb_level(tmp_path):
    scene, levels = make_random_scene(256, 0), np.arange(256)
    scene.gaussians.sh[:] = (levels[:, None, None] / 255 - 0.5) / reference_decoders.C0
    document = json.loads(write_scene_file(scene, tmp_path / "a.gltf").read_text())
    accessor = document["accessors"][document["meshes"][0]["primitives"][0]["attributes"]["COLOR_0"]]
    assert (accessor["componentType"], accessor["normalized"], accessor["type"]) == (5123, True, "VEC4")
    data = base64.b64decode(document["buffers"][0]["uri"].split(",")[1])
    linear = (
        np.frombuffer(data, "<u2", 4 * 256, document["bufferViews"][accessor["bufferView"]]["byteOffset"])[::4] / 65535
    )
    srgb = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    np.testing.assert_array_equal(np.rint(255 * srgb), levels)


@pytest.mark.parametrize("up", [(0, -1, 0), (0, 0, 1), (0.6, -0.8, 0)])
def test_written_scene_is_y_up_with_offset_as_translation(tmp_path, up):
    scene = make_random_scene()
    scene.up, scene.offset = np.array(up, float), np.array([5e6, 4e5, 30.5])
    document, decoded = reference_decoders.decode_glb(write_scene_file(scene, tmp_path / "a.glb"))
    heights = (decoded.means + np.array(document["nodes"][0]["translation"]))[:, 1]
    np.testing.assert_allclose(heights, (scene.gaussians.means + scene.offset) @ scene.up, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["a.glb", "a.gltf"])
def test_round_trip_restores_the_frame_and_settings(tmp_path, name):
    scene = make_trained_scene()
    loaded = load_scene(write_scene_file(scene, tmp_path / name))
    assert_close(loaded.gaussians, scene.gaussians)
    assert (loaded.projection, loaded.offset.tolist()) == ("exact", scene.offset.tolist())
    assert (loaded.up.tolist(), loaded.camera.to_json()) == (scene.up.tolist(), scene.camera.to_json())


def test_nested_instanced_and_scaled_nodes(tmp_path):
    gaussians = make_trained_scene(40).gaussians
    rotation = Rotation.from_rotvec([0.3, -1.0, 0.5])
    parent, child = np.eye(4), np.diag([1.0, -2, 3, 1])
    parent[:3], child[:3, 3] = np.c_[2 * rotation.as_matrix(), [5e6, 0, 1]], [1, 2, 3]
    nodes = [
        {
            "mesh": 0,
            "children": [1],
            "rotation": rotation.as_quat().tolist(),
            "scale": [2] * 3,
            "translation": [5e6, 0, 1],
        },
        {"mesh": 0, "matrix": child.T.ravel().tolist()},
        {"mesh": 0, "name": "in no scene"},
    ]
    attributes = make_gltf_attributes(gaussians)
    attributes[f"{GLTF_EXTENSION}:SCALE"][-1] = np.nan
    scene, gaussians = load_scene(write_gltf_file(tmp_path, make_gltf_document(attributes, nodes))), gaussians[:-1]
    assert (len(scene.gaussians), scene.up.tolist(), scene.projection) == (78, [0, 1, 0], "affine")
    for part, matrix in [(scene.gaussians[:39], parent), (scene.gaussians[39:], parent @ child)]:
        linear = matrix[:3, :3]
        expected = gaussians.means @ linear.T + matrix[:3, 3]
        np.testing.assert_allclose(part.means + scene.offset, expected, rtol=0, atol=1e-5)
        np.testing.assert_allclose(
            compute_covariances(part), linear @ compute_covariances(gaussians) @ linear.T, atol=1e-6
        )
        np.testing.assert_array_equal(part.is_flat, gaussians.is_flat)


def test_quantised_attributes_in_a_separate_buffer(tmp_path):
    gaussians = make_random_scene(degree=1).gaussians
    gaussians.rotations_wxyz /= np.linalg.norm(gaussians.rotations_wxyz, axis=1, keepdims=True)
    attributes = make_gltf_attributes(gaussians)
    for name, dtype in [("ROTATION", np.int8), ("OPACITY", np.uint8), ("SCALE", np.uint16)]:
        attributes[f"{GLTF_EXTENSION}:{name}"] = np.rint(
            attributes[f"{GLTF_EXTENSION}:{name}"] * np.iinfo(dtype).max
        ).astype(dtype)
    document = make_gltf_document(attributes)
    write_file(tmp_path / "my data.bin", base64.b64decode(document["buffers"][0]["uri"].split(",")[1]))
    document["buffers"][0]["uri"] = "my%20data.bin"
    assert_close(load_scene(write_gltf_file(tmp_path, document)).gaussians, gaussians, 0, 0.002, 0.02, 0.002, 0)


def test_draft_attribute_layouts(tmp_path):
    gaussians = make_random_scene(degree=0).gaussians
    logarithmic = make_gltf_attributes(gaussians) | {f"{GLTF_EXTENSION}:SCALE": gaussians.log_scales}
    underscored = {
        "POSITION": gaussians.means,
        "COLOR_0": np.c_[gaussians.colours, gaussians.opacities],
        "_SCALE": np.exp(gaussians.log_scales),
        "_ROTATION": logarithmic[f"{GLTF_EXTENSION}:ROTATION"],
    }
    for attributes in (logarithmic, underscored):
        assert_close(load_scene(write_gltf_file(tmp_path, make_gltf_document(attributes))).gaussians, gaussians)


@pytest.mark.parametrize("suffix", [".ply", ".glb", ".spz"])
def test_foreign_file_sorts_by_distance_and_keeps_that_order(tmp_path, suffix):
    scene = load_scene(
        write_gltf_file(tmp_path, make_gltf_document(make_gltf_attributes(make_random_scene(1, 1).gaussians)))
    )
    save_scene(scene, tmp_path / f"copy{suffix}")
    assert scene.sort_order == load_scene(tmp_path / f"copy{suffix}").sort_order == "distance"


def test_linear_colour_is_converted_to_srgb(tmp_path):
    gaussians = make_random_scene(1, 1).gaussians
    gaussians.sh[0, 0] = (np.array([0.002, 0.21404, 1]) - 0.5) / reference_decoders.C0
    document = make_gltf_document(make_gltf_attributes(gaussians), colour_space="lin_rec709_display")
    loaded = load_scene(write_gltf_file(tmp_path, document)).gaussians
    np.testing.assert_allclose(loaded.colours, [[0.02584, 0.5, 1]], atol=1e-4)
    np.testing.assert_allclose(loaded.sh[0, 1] / gaussians.sh[0, 1], [12.92, 1.0804, 0.4396], rtol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}]}, "such as a mesh"),
        ({"nodes": [{"mesh": 0, "children": [0]}]}, "do not form a tree"),
        ({"nodes": [{"mesh": 0, "scale": [np.inf, 1, 1]}]}, "not finite"),
        ({"extensionsRequired": ["EXT_meshopt_compression"]}, "EXT_meshopt_compression"),
        ({"buffers": [{"uri": "../elsewhere.bin"}]}, "outside its directory"),
        ({"accessors": [{"bufferView": 0, "componentType": 5126, "type": "VEC3", "count": 10**9}]}, "truncated"),
        ({"nodes": [{"children": list(range(1, 5001))}] + [{"mesh": 0}] * 5000}, "Gaussians in only"),
    ],
)
def test_invalid_document_is_rejected(tmp_path, change, message):
    document = make_gltf_document(make_gltf_attributes(make_random_scene(degree=0).gaussians))
    assert_load_fails(write_gltf_file(tmp_path, document | change), message)
