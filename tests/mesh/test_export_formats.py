"""The formats for other programs, each read back by that format's own library."""

import json
import zipfile

import lib3mf
import numpy as np
import pytest
import trimesh
from pxr import Usd, UsdGeom, UsdShade, UsdValidation

from taichi_ddgs.evaluate.geometry_files import load_mesh
from taichi_ddgs.formats.gltf_container import GltfFile
from taichi_ddgs.mesh import save_mesh, texture
from taichi_ddgs.pipeline.edits import Edits, Level, Location, Scale
from tests.mesh.scenes import Ellipsoid, make_depth_maps
from tests.mesh.test_save import VALIDATOR_SCRIPT, make_ellipsoid
from tests.node_tools import find_node_package, run_node

EASTING = 654_321.0
EDITS = Edits(Level.from_up((1, 0, 0), (EASTING,) * 3), Scale(0.05), Location(48.8582, 2.2945, 35.0))


@pytest.fixture(scope="module")
def textured_sphere():
    """So few faces that only the normal map can make it shade as a sphere."""
    from taichi_ddgs.device import runtime

    runtime.start("cpu")
    return texture(trimesh.creation.icosphere(5), make_depth_maps([Ellipsoid()]), faces=24, size=128, normal_map=True)


def test_normal_map_restores_the_source_normals_as_gltf_specifies(tmp_path, textured_sphere):
    save_mesh(textured_sphere, tmp_path / "mesh.glb", up=(1, 2, 3), jpeg=True)
    file = GltfFile(tmp_path / "mesh.glb")
    assert [image["mimeType"] for image in file.json["images"]] == ["image/jpeg"] * 2
    accessors = file.json["meshes"][0]["primitives"][0]["attributes"]
    attributes = {name: file.read_accessor(accessors[name]) for name in ("POSITION", "NORMAL", "TANGENT")}
    visual = trimesh.load_mesh(tmp_path / "mesh.glb", process=False).visual
    attributes["TEXCOORD_0"] = visual.uv * (1, -1) + (0, 1)  # as stored: trimesh flips v
    faces = np.repeat(textured_sphere.faces, 20, axis=0)
    weights = np.random.default_rng(0).dirichlet([1, 1, 1], len(faces))[..., None]
    positions, normals, tangents, uv = (
        (attributes[name][faces] * weights).sum(axis=1) for name in ("POSITION", "NORMAL", "TANGENT", "TEXCOORD_0")
    )
    image = np.asarray(visual.material.normalTexture)
    x, y, z = (image[tuple((uv[:, ::-1] * 128).astype(int).T)] / 127.5 - 1).T[..., None]
    normals, unit_tangents, expected = map(trimesh.util.unitize, (normals, tangents[:, :3], positions))
    actual = trimesh.util.unitize(
        x * unit_tangents + y * np.cross(normals, unit_tangents) * tangents[:, 3:] + z * normals
    )
    mapped_error, plain_error = (np.linalg.norm(values - expected, axis=1).mean() for values in (actual, normals))
    assert mapped_error < 0.04 and mapped_error < plain_error / 2
    # glTF's green axis points up the image, towards lower v.
    triangles, triangle_uv = (attributes[name][faces] for name in ("POSITION", "TEXCOORD_0"))
    derivatives = np.linalg.solve(triangle_uv[:, 1:] - triangle_uv[:, :1], triangles[:, 1:] - triangles[:, :1])
    assert (np.vecdot(derivatives[:, 0], unit_tangents) > 0).all()
    assert (np.vecdot(derivatives[:, 1], np.cross(normals, unit_tangents) * tangents[:, 3:]) < 0).all()


def test_jpeg_glb_passes_gltf_validator(tmp_path, textured_sphere):
    find_node_package("gltf-validator")
    save_mesh(textured_sphere, tmp_path / "mesh.glb", jpeg=True)
    assert json.loads(run_node("-e", VALIDATOR_SCRIPT, tmp_path / "mesh.glb")) == []


@pytest.mark.parametrize("name", ["mesh.obj", "my vase #2 é.obj"])
def test_obj_refers_to_its_material_and_texture(tmp_path, textured_sphere, name):
    save_mesh(textured_sphere, tmp_path / name)
    assert len(list(tmp_path.iterdir())) == 3
    loaded = trimesh.load_mesh(tmp_path / name, process=False)
    np.testing.assert_allclose(loaded.triangles, textured_sphere.triangles, atol=1e-6)
    np.testing.assert_allclose(
        loaded.visual.uv[loaded.faces], textured_sphere.visual.uv[textured_sphere.faces], atol=1e-6
    )
    np.testing.assert_array_equal(loaded.visual.material.image, textured_sphere.visual.material.baseColorTexture)


@pytest.mark.parametrize("is_textured", [False, True])
def test_usdz_passes_usd_validators_and_is_y_up(tmp_path, textured_sphere, is_textured):
    mesh, path = textured_sphere if is_textured else make_ellipsoid(), tmp_path / "é.usdz"
    save_mesh(mesh, path, up=(0, 0, 1), jpeg=True)
    stage = Usd.Stage.Open(str(path))
    validators = UsdValidation.ValidationRegistry().GetOrLoadAllValidators()
    assert [error.GetMessage() for error in UsdValidation.ValidationContext(validators).Validate(stage)] == []
    assert (UsdGeom.GetStageUpAxis(stage), UsdGeom.GetStageMetersPerUnit(stage)) == ("Y", 1)
    prim = UsdGeom.Mesh.Get(stage, "/Model/Mesh")
    np.testing.assert_allclose(np.array(prim.GetPointsAttr().Get())[:, 1], mesh.vertices[:, 2], atol=1e-6)
    assert bool(UsdShade.MaterialBindingAPI(prim).ComputeBoundMaterial()[0]) == is_textured
    assert zipfile.ZipFile(path).namelist()[1:] == ["colour.jpg", "normal.jpg"] * is_textured


def test_3mf_is_a_solid_in_millimetres_for_lib3mf(tmp_path):
    mesh = EDITS.transform_mesh(make_ellipsoid(translation=EASTING))
    save_mesh(mesh, tmp_path / "mesh.3mf", location=True)
    model = lib3mf.get_wrapper().CreateModel()
    reader = model.QueryReader("3mf")
    reader.SetStrictModeActive(True)
    reader.ReadFromFile(str(tmp_path / "mesh.3mf"))
    objects, box = model.GetMeshObjects(), model.GetOutbox()
    assert reader.GetWarningCount() == 0 and model.GetUnit() == lib3mf.ModelUnit.MilliMeter
    assert objects.MoveNext() and objects.GetCurrentMeshObject().IsManifoldAndOriented()
    np.testing.assert_allclose([box.MinCoordinate, box.MaxCoordinate], [(0, 0, 0), 1000 * mesh.extents], atol=1e-3)


@pytest.mark.parametrize(("suffix", "height"), [("ply", 0.1), ("obj", 0.1), ("glb", 0.1), ("stl", 100)])
def test_scaled_mesh_is_in_metres_except_as_stl(tmp_path, suffix, height):
    save_mesh(EDITS.transform_mesh(make_ellipsoid(translation=EASTING)), tmp_path / f"mesh.{suffix}", up=(1, 0, 0))
    extents = trimesh.load_mesh(tmp_path / f"mesh.{suffix}").extents
    assert extents[1 if suffix == "glb" else 2] == pytest.approx(height) and extents.max() == pytest.approx(2 * height)


def read_as_text(path):
    if path.suffix == ".usdz":
        stage = Usd.Stage.Open(str(path))  # it owns its layer, so it must outlive the call
        return stage.GetRootLayer().ExportToString()
    data = zipfile.ZipFile(path).read("3D/3dmodel.model") if path.suffix == ".3mf" else path.read_bytes()
    return data.decode("latin-1")


@pytest.mark.parametrize("suffix", ["glb", "obj", "usdz", "3mf"])
def test_location_is_recorded_only_on_request(tmp_path, suffix):
    mesh = EDITS.transform_mesh(make_ellipsoid(translation=EASTING))
    for location in (False, True):
        save_mesh(mesh, tmp_path / f"{location}.{suffix}", location=location)
        text = read_as_text(tmp_path / f"{location}.{suffix}")
        assert ("48.8582" in text) == ("capture_from_model" in text) == location


def test_ply_records_its_frame_and_vertex_attributes(tmp_path):
    mesh = make_ellipsoid(translation=EASTING)
    mesh.vertex_attributes["support"] = np.linspace(0, 1, len(mesh.vertices), dtype=np.float32)
    save_mesh(EDITS.transform_mesh(mesh), tmp_path / "mesh.ply")
    np.testing.assert_allclose(load_mesh(tmp_path / "mesh.ply").vertices, mesh.vertices, rtol=0, atol=1e-6)
    rows = trimesh.load(tmp_path / "mesh.ply", process=False).metadata["_ply_raw"]["vertex"]["data"]
    np.testing.assert_array_equal(rows["support"], mesh.vertex_attributes["support"])
    assert "48.8582" not in read_as_text(tmp_path / "mesh.ply")
