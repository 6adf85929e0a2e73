import json

import numpy as np
import pytest
import trimesh

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.gltf_container import GltfFile
from taichi_ddgs.mesh import save_mesh, texture
from tests.mesh.scenes import Ellipsoid, make_depth_maps
from tests.node_tools import find_node_package, run_node

VALIDATOR_SCRIPT = """
require("gltf-validator").validateBytes(new Uint8Array(require("fs").readFileSync(process.argv[1])))
    .then(report => console.log(JSON.stringify(report.issues.messages)))
"""


def make_ellipsoid(scale=1.0, translation=0.0):
    sphere = trimesh.creation.icosphere(2)
    colours = np.random.default_rng(0).integers(256, size=(len(sphere.vertices), 3), dtype=np.uint8)
    return trimesh.Trimesh(
        sphere.vertices * (1, 1, 2) * scale + translation, sphere.faces, vertex_colors=colours, process=False
    )


def load_with_trimesh(path):
    return trimesh.load(path, force="mesh", process=False)


def read_capture_from_model(path):
    data = path.read_bytes()
    tree = json.loads(data[20 : 20 + int.from_bytes(data[12:16], "little")])
    return np.r_[tree["asset"]["extras"]["capture_from_model"], [[0, 0, 0, 1]]]


@pytest.mark.parametrize("file_type", ["ply", "OBJ", "stl", "glb"])
@pytest.mark.parametrize(("scale", "translation"), [(1, 0), (1e-7, 0), (1, 5_000_000.123), (100, -5e9)])
def test_round_trip_keeps_triangles(tmp_path, file_type, scale, translation):
    mesh, path = make_ellipsoid(scale, translation), tmp_path / f"mesh.{file_type}"
    save_mesh(mesh, path, up=(1, 2, 3))
    loaded = load_with_trimesh(path)
    if file_type == "stl":
        loaded.vertices += np.array(path.read_bytes()[:80].split()[1:], float)
    elif file_type == "glb":
        loaded.apply_transform(read_capture_from_model(path))
    else:
        np.testing.assert_array_equal(loaded.visual.vertex_colors, mesh.visual.vertex_colors)
    np.testing.assert_allclose(loaded.triangles, mesh.triangles, rtol=0, atol=1e-6 * scale)
    assert list(tmp_path.iterdir()) == [path]


def test_ply_uses_float64_only_far_from_origin(tmp_path):
    for translation, file_type in [(10, b"float"), (1e6, b"double")]:
        save_mesh(make_ellipsoid(translation=translation), tmp_path / "mesh.ply")
        assert b"property " + file_type + b" x" in (tmp_path / "mesh.ply").read_bytes()


@pytest.mark.parametrize("up", [(0, 0, 1), (0, -1, 0), (0, 5, 0), (1, 2, 3)])
def test_glb_is_y_up_and_keeps_handedness(tmp_path, up):
    mesh = make_ellipsoid()
    save_mesh(mesh, tmp_path / "mesh.glb", up=up)
    loaded = load_with_trimesh(tmp_path / "mesh.glb")
    np.testing.assert_allclose(loaded.vertices[:, 1], mesh.vertices @ up / np.linalg.norm(up), atol=1e-6)
    assert loaded.volume == pytest.approx(mesh.volume)


@pytest.fixture
def textured_mesh(cpu):
    return texture(trimesh.creation.icosphere(3), make_depth_maps([Ellipsoid()]), faces=500, size=128)


def test_glb_stores_texture_and_ply_stores_vertex_colours(tmp_path, textured_mesh):
    colours = textured_mesh.visual.to_color().vertex_colors
    for name in ("mesh.glb", "mesh.ply"):
        save_mesh(textured_mesh, tmp_path / name)
    np.testing.assert_array_equal(load_with_trimesh(tmp_path / "mesh.ply").visual.vertex_colors, colours)
    visual = load_with_trimesh(tmp_path / "mesh.glb").visual
    np.testing.assert_allclose(visual.uv, textured_mesh.visual.uv, atol=1e-6)
    np.testing.assert_array_equal(visual.material.baseColorTexture, textured_mesh.visual.material.baseColorTexture)


def test_glb_vertex_colours_preserve_every_srgb_level(tmp_path):
    mesh = trimesh.creation.icosphere(3)
    levels = np.arange(3 * len(mesh.vertices)).reshape(-1, 3) % 256
    mesh.visual.vertex_colors = levels.astype(np.uint8)
    save_mesh(mesh, tmp_path / "mesh.glb")
    file = GltfFile(tmp_path / "mesh.glb")
    linear = file.read_accessor(file.json["meshes"][0]["primitives"][0]["attributes"]["COLOR_0"])
    srgb = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    np.testing.assert_array_equal(np.rint(255 * srgb), levels)


def test_glb_passes_gltf_validator(tmp_path, textured_mesh):
    find_node_package("gltf-validator")
    for mesh in (textured_mesh, make_ellipsoid(translation=5e6)):
        save_mesh(mesh, tmp_path / "mesh.glb", up=(0, 0, 1))
        assert json.loads(run_node("-e", VALIDATOR_SCRIPT, tmp_path / "mesh.glb")) == []


@pytest.mark.parametrize(
    ("mesh", "name", "up", "message"),
    [
        (make_ellipsoid(), "mesh.fbx", None, r"\.ply, \.obj"),
        (make_ellipsoid(), "missing/mesh.ply", None, "cannot write"),
        (make_ellipsoid(), "mesh.glb", (0, 0, 0), "direction"),
        (trimesh.Trimesh(), "mesh.ply", None, "empty"),
    ],
)
def test_failed_save_leaves_no_file(tmp_path, mesh, name, up, message):
    with pytest.raises(DdgsError, match=message):
        save_mesh(mesh, tmp_path / name, up=up)
    assert not list(tmp_path.iterdir())
