import numpy as np
import pytest
from numpy.lib.recfunctions import append_fields, repack_fields
from plyfile import PlyData, PlyElement

from taichi_ddgs.formats import load_scene
from tests.formats import reference_decoders
from tests.formats.scene_fixtures import (
    assert_identical,
    assert_load_fails,
    get_rotations,
    make_random_scene,
    make_trained_scene,
    write_file,
    write_scene_file,
)

FACES = np.array([([0, 1, 2],), ([1, 2, 3],)], [("vertex_indices", "i4", 3)])


def make_vertices(scene, directory):
    return np.array(PlyData.read(write_scene_file(scene, directory / "original.ply"))["vertex"].data)


def write_ply_file(directory, elements, **options):
    PlyData([PlyElement.describe(rows, name) for name, rows in elements.items()], **options).write(
        directory / "other.ply"
    )
    return directory / "other.ply"


def drop_properties(vertices, *names):
    return repack_fields(vertices[[name for name in vertices.dtype.names if name not in names]])


@pytest.mark.parametrize("degree", range(4))
def test_round_trip_is_bit_exact(tmp_path, degree):
    scene = make_trained_scene(20_000, degree, seed=degree)
    gaussians = scene.gaussians
    gaussians.log_scales[3::8, 1] = -60  # very thin, yet 3D
    gaussians.log_scales[0], gaussians.log_scales[1, :2] = -np.inf, -np.inf
    gaussians.opacity_logits[:2] = np.inf, -np.inf
    write_scene_file(scene, tmp_path / "scene.ply")
    loaded = load_scene(tmp_path)
    assert_identical(loaded.gaussians, gaussians)
    assert (loaded.projection, loaded.filter_variance) == ("exact", 0.1)
    assert (loaded.offset.tolist(), loaded.up.tolist()) == (scene.offset.tolist(), scene.up.tolist())
    assert loaded.camera.to_json() == scene.camera.to_json()


def test_unset_settings_stay_unset(tmp_path):
    scene = make_random_scene()
    scene.up = None
    loaded = load_scene(write_scene_file(scene, tmp_path / "a.ply"))
    assert (loaded.up, loaded.camera, loaded.projection) == (None, None, "affine")


def test_written_file_has_inria_layout_and_finite_scales(tmp_path):
    scene = make_trained_scene()
    data = PlyData.read(write_scene_file(scene, tmp_path / "a.ply"))
    counted = {"f_dc": 3, "f_rest": 45, "opacity": 0, "scale": 3, "rot": 4}
    names = [name for stem, count in counted.items() for name in [f"{stem}_{i}" for i in range(count)] or [stem]]
    assert data["vertex"].data.dtype == np.dtype([(name, "<f4") for name in ["x", "y", "z", "nx", "ny", "nz", *names]])
    assert "Vertical axis: z" in data.comments
    flat, decoded = scene.gaussians.is_flat, reference_decoders.decode_ply(tmp_path / "a.ply")
    assert_identical(decoded[~flat], scene.gaussians[~flat])
    shortest, middle, _ = np.sort(decoded.log_scales[flat]).T
    np.testing.assert_allclose(np.exp(shortest - middle), 1e-3, rtol=1e-4)
    normals = np.stack([data["vertex"][name] for name in ("nx", "ny", "nz")], axis=1)
    np.testing.assert_allclose(
        normals, get_rotations(decoded).apply(np.isinf(scene.gaussians.log_scales) * 1.0), atol=1e-6
    )


@pytest.mark.parametrize("degree", [0, 2])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("options", [{}, {"text": True}, {"byte_order": ">"}], ids=["little", "ascii", "big"])
@pytest.mark.parametrize("before", [{}, {"camera": np.ones(2, "f4,u1")}, {"face": FACES}], ids=["", "rows", "lists"])
def test_properties_are_read_by_name_and_declared_type(tmp_path, degree, dtype, options, before):
    scene = make_random_scene(20, degree)
    vertices = drop_properties(make_vertices(scene, tmp_path), "nx", "ny", "nz")
    names = np.random.default_rng(0).permutation(vertices.dtype.names).tolist()
    other = np.zeros(20, [(name, dtype) for name in names] + [("label", "u1")] * bool(degree))
    other[names] = vertices[names]
    loaded = load_scene(write_ply_file(tmp_path, before | {"vertex": other, "after": FACES}, **options))
    assert_identical(loaded.gaussians, scene.gaussians)
    assert (loaded.projection, loaded.filter_variance, loaded.up.tolist()) == ("affine", 0.3, [0, -1, 0])


def test_bom_crlf_and_non_ascii_comments_are_accepted(tmp_path):
    scene = make_random_scene(5)
    text = write_ply_file(tmp_path, {"vertex": make_vertices(scene, tmp_path)}, text=True).read_text()
    edited = text.replace("element", "comment Zürich 東京\nelement").replace("\n", "\r\n").rstrip()
    assert_identical(load_scene(write_file(tmp_path / "a.ply", edited.encode("utf-8-sig"))).gaussians, scene.gaussians)


@pytest.mark.parametrize("prefix", ["scalar_", "scal_", "scalar_scal_"])
def test_cloudcompare_prefixes_are_removed(tmp_path, prefix):
    scene, report_lines = make_random_scene(), []
    vertices = make_vertices(scene, tmp_path)
    vertices.dtype.names = [*vertices.dtype.names[:6], *(prefix + name for name in vertices.dtype.names[6:])]
    vertices = append_fields(vertices, "red", np.zeros(300, "u1"), usemask=False)
    assert_identical(
        load_scene(write_ply_file(tmp_path, {"vertex": vertices}), report=report_lines.append).gaussians,
        scene.gaussians,
    )
    assert report_lines == ["Ignored PLY vertex properties: 'red'."]


def test_unprefixed_property_takes_precedence(tmp_path):
    scene, report_lines = make_random_scene(), []
    vertices = append_fields(make_vertices(scene, tmp_path), "scalar_opacity", np.zeros(300, "f4"), usemask=False)
    assert_identical(
        load_scene(write_ply_file(tmp_path, {"vertex": vertices}), report=report_lines.append).gaussians,
        scene.gaussians,
    )
    assert report_lines == ["Ignored PLY vertex properties: 'scalar_opacity'."]


@pytest.mark.parametrize("name", ["filter_3D", "scalar_filter_3D"])
@pytest.mark.parametrize("scale_count", [2, 3])
def test_mip_splatting_filter_is_applied(tmp_path, name, scale_count):
    scene, report_lines = make_random_scene(), []
    scene.gaussians.opacity_logits[:4] = np.inf, -np.inf, np.inf, -np.inf
    filter_scales = np.random.default_rng(0).uniform(0, 0.05, 300).astype("f4")
    filter_scales[:2] = 0
    vertices = drop_properties(make_vertices(scene, tmp_path), *["scale_2"][: 3 - scale_count])
    vertices = append_fields(vertices, name, filter_scales, usemask=False)
    actual = load_scene(write_ply_file(tmp_path, {"vertex": vertices}), report=report_lines.append).gaussians
    variances = np.exp(2 * scene.gaussians.log_scales[:, :scale_count].astype(float))
    filtered_variances = variances + filter_scales[:, None] ** 2
    expected_opacities = scene.gaussians.opacities * np.sqrt(variances.prod(axis=1) / filtered_variances.prod(axis=1))
    np.testing.assert_allclose(np.exp(2 * actual.log_scales[:, :scale_count]), filtered_variances, rtol=1e-5)
    np.testing.assert_allclose(actual.opacities, expected_opacities, atol=1e-6)
    assert (actual.is_flat == (scale_count == 2)).all()
    assert not report_lines


def test_two_scales_load_as_2dgs(tmp_path):
    scene = make_random_scene()
    loaded = load_scene(
        write_ply_file(tmp_path, {"vertex": drop_properties(make_vertices(scene, tmp_path), "scale_2")})
    )
    scene.gaussians.log_scales[:, 2] = -np.inf
    assert_identical(loaded.gaussians, scene.gaussians)
    assert loaded.projection == "2dgs"


def test_third_party_comments_set_up_and_projection(tmp_path):
    vertices = make_vertices(make_random_scene(), tmp_path)
    loaded = load_scene(
        write_ply_file(tmp_path, {"vertex": vertices}, comments=["Vertical Axis: z", "SplatRenderMode: 2dgs"])
    )
    assert (loaded.up.tolist(), loaded.projection, loaded.gaussians.is_flat.all()) == ([0, 0, 1], "2dgs", True)


def test_normals_mark_flat_axes_only_in_own_files(tmp_path):
    scene = make_trained_scene()
    vertices = make_vertices(scene, tmp_path)
    vertices["nz"] = 1
    assert not load_scene(write_ply_file(tmp_path, {"vertex": vertices})).gaussians.is_flat.any()
    edited = write_ply_file(tmp_path, {"vertex": vertices}, comments=PlyData.read(tmp_path / "original.ply").comments)
    assert_identical(load_scene(edited).gaussians, scene.gaussians)


def test_nans_are_dropped_and_counted_and_legal_infinities_kept(tmp_path):
    vertices, report_lines = make_vertices(make_random_scene(10), tmp_path), []
    for row, (name, value) in enumerate([("x", np.nan), ("f_rest_44", np.inf), ("scale_0", np.inf), ("rot_1", np.nan)]):
        vertices[name][row] = value
    vertices["scale_1"][4], vertices["opacity"][5:7] = -np.inf, (np.inf, -np.inf)
    vertices[["rot_0", "rot_1", "rot_2", "rot_3"]][7] = (0, 0, 0, 0)
    loaded = load_scene(write_ply_file(tmp_path, {"vertex": vertices}), report=report_lines.append).gaussians
    assert report_lines == ["Dropped 4 of 10 Gaussians for NaN or infinite values."]
    assert (loaded.is_flat[0], *loaded.opacities[1:3], *loaded.rotations_wxyz[3]) == (True, 1, 0, 1, 0, 0, 0)


def test_georeferenced_doubles_keep_their_precision(tmp_path):
    vertices = make_vertices(make_random_scene(), tmp_path)
    doubles = vertices.astype([(name, "f8") for name in vertices.dtype.names])
    doubles["y"] += 5e6
    loaded = load_scene(write_ply_file(tmp_path, {"vertex": doubles}))
    np.testing.assert_allclose((loaded.gaussians.means + loaded.offset)[:, 1], doubles["y"], rtol=0, atol=1e-6)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_point_cloud_loads_as_small_gaussians(tmp_path, dtype, white):
    points = np.zeros(400, [(name, "f4") for name in "xyz"] + [(name, dtype) for name in ("red", "green", "blue")])
    points["x"], points["y"] = np.mgrid[:20, :20].reshape(2, -1) * 3
    points["green"], report_lines = white, []
    loaded = load_scene(
        write_ply_file(tmp_path, {"vertex": points, "face": FACES[:0]}), report=report_lines.append
    ).gaussians
    assert "point cloud" in report_lines[0]
    np.testing.assert_allclose(np.exp(loaded.log_scales), 1.5, rtol=1e-6)
    np.testing.assert_allclose(loaded.colours, np.tile([0, 1, 0], (400, 1)), atol=1e-6)


def test_mesh_is_rejected(tmp_path):
    vertices = np.zeros(4, [(name, "f4") for name in "xyz"])
    assert_load_fails(write_ply_file(tmp_path, {"vertex": vertices, "face": FACES}), "a mesh (4 vertices, 2 faces)")


@pytest.mark.parametrize("name", ["opacity", "rot_3", "scale_1", "f_dc_0", "f_rest_7", "z"])
def test_missing_property_is_named(tmp_path, name):
    assert_load_fails(
        write_ply_file(tmp_path, {"vertex": drop_properties(make_vertices(make_random_scene(), tmp_path), name)}), name
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"ddgs version 1", b"ddgs version 7", "DDGS format version 7"),
        (b'"affine"', b'"fisheye"', "projection is not valid"),
        (b"variance 0.3", b"variance NaN", "filter variance is not valid"),
        (b"vertex 300", b"vertex 30000000", "truncated"),
        (b"vertex 300", b"vertex 99999999999999999999", "the limit is 33,554,432"),
        (b"vertex 300", b"vertex -3", "not a whole number"),
        (b"vertex 300", b"vertex 0", "no Gaussians"),
        (b"element vertex", b"element junk 9999999999\nproperty list uchar int a\nelement vertex", "truncated"),
        (b"end_header", b"", "no complete PLY header"),
    ],
)
def test_invalid_header_is_rejected(tmp_path, old, new, message):
    data = write_scene_file(make_random_scene(), tmp_path / "a.ply").read_bytes()
    assert_load_fails(write_file(tmp_path / "a.ply", data.replace(old, new)), message)
