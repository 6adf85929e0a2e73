import numpy as np
import pytest
import trimesh

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.geometry_files import load_geometry, load_mesh
from taichi_ddgs.mesh import save_mesh
from tests.evaluate.cases import write_points

TRIANGLE = "v 0 0 0\nv 1 0 0\nv 0 1 0\n"


@pytest.mark.parametrize("origin", [0, 5e6])
@pytest.mark.parametrize("suffix", ["ply", "obj", "STL", "glb"])
def test_saved_mesh_loads_in_the_capture_frame(tmp_path, suffix, origin):
    mesh = trimesh.creation.icosphere(1).apply_translation([origin, 2 - origin, 0.123])
    save_mesh(mesh, tmp_path / f"a.{suffix}", up=(1, 2, 3))
    np.testing.assert_allclose(load_mesh(tmp_path / f"a.{suffix}").triangles, mesh.triangles, rtol=0, atol=1e-6)


def test_scene_nodes_are_transformed_and_merged(tmp_path):
    scene = trimesh.Scene(trimesh.creation.box())
    scene.add_geometry(trimesh.creation.box(), transform=trimesh.transformations.translation_matrix([5, 0, 0]))
    scene.export(tmp_path / "a.glb")
    mesh = load_mesh(tmp_path / "a.glb")
    assert (mesh.area, mesh.bounds[1, 0]) == (12, 5.5)


def test_bom_crlf_and_nan_vertices_are_accepted(tmp_path):
    obj = "\ufeff" + TRIANGLE + "v 1 1 0\nv nan 0 0\n# é\nmtllib gone.mtl\nf 1 2 4 3\nf 1 2 5\n"
    (tmp_path / "a.obj").write_text(obj, "utf-8", newline="\r\n")
    assert load_mesh(tmp_path / "a.obj").area == 1
    ply = "\ufeff" + trimesh.creation.box().export(file_type="ply", encoding="ascii").decode()
    (tmp_path / "a.ply").write_text(ply, "utf-8", newline="\r\n")
    assert load_mesh(tmp_path / "a.ply").area == 6


def test_file_without_faces_loads_as_points(tmp_path):
    (tmp_path / "a.obj").write_text(TRIANGLE + "v nan 0 0\n")
    points = load_geometry(tmp_path / "a.obj")
    assert points.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0]]
    np.testing.assert_array_equal(load_geometry(write_points(tmp_path / "a.ply", points)), points)
    with pytest.raises(DdgsError, match="no faces"):
        load_mesh(tmp_path / "a.ply")


@pytest.mark.parametrize(("suffix", "options"), [("ply", {}), ("ply", {"encoding": "ascii"}), ("stl", {}), ("glb", {})])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.9])
def test_truncated_file_is_rejected(tmp_path, suffix, options, fraction):
    data = trimesh.creation.icosphere(1).export(file_type=suffix, **options)
    (tmp_path / f"a.{suffix}").write_bytes(data[: int(fraction * len(data))])
    with pytest.raises(DdgsError, match="cannot read"):
        load_geometry(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize(("name", "text"), [("a.obj", TRIANGLE + "f 1 2 9\n"), ("a.obj", "hello"), ("a.txt", TRIANGLE)])
def test_invalid_file_is_rejected(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(DdgsError, match="cannot read"):
        load_geometry(tmp_path / name)
