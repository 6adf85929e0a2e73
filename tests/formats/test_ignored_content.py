"""Whatever a file declares and the loaded scene lacks must be named in the report."""

import json
import struct

import numpy as np
import pytest
from numpy.lib.recfunctions import append_fields
from plyfile import PlyData, PlyElement

from taichi_ddgs.formats import load_scene
from tests.formats import file_builders
from tests.formats.scene_fixtures import SUFFIXES, make_random_scene, make_trained_scene, write_file, write_scene_file


def collect_report(path):
    report_lines = []
    load_scene(path, report=report_lines.append)
    return report_lines


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_own_files_report_nothing(tmp_path, suffix):
    scene = make_trained_scene()
    scene.offset[:] = 0
    assert collect_report(write_scene_file(scene, tmp_path / f"a.{suffix}")) == []


@pytest.mark.parametrize("suffix", ["ply", "compressed.ply"])
def test_ply_properties_and_elements(tmp_path, suffix):
    elements = {
        element.name: element.data
        for element in PlyData.read(write_scene_file(make_random_scene(), tmp_path / f"a.{suffix}"))
    }
    elements["vertex"] = append_fields(
        elements["vertex"], ["label", "motion_0"], np.ones((2, 300), "f4"), usemask=False
    )
    elements |= {"intrinsic": np.ones(1, "f4,f4"), "empty": np.ones(0, "f4,f4")}
    PlyData([PlyElement.describe(rows, name) for name, rows in elements.items()]).write(tmp_path / "b.ply")
    assert collect_report(tmp_path / "b.ply") == [
        "Ignored PLY vertex properties: 'label', 'motion_0'.",
        "Ignored PLY elements: 'intrinsic'.",
    ]


def test_ply_normals_are_reported_only_if_nonzero(tmp_path):
    for scene, expected in [
        (make_random_scene(), []),
        (make_trained_scene(), ["Ignored PLY vertex properties: 'nx', 'ny', 'nz'."]),
    ]:
        PlyData(PlyData.read(write_scene_file(scene, tmp_path / "a.ply"), mmap=False).elements).write(
            tmp_path / "b.ply"
        )
        assert collect_report(tmp_path / "b.ply") == expected


def test_point_cloud_properties(tmp_path):
    points = np.zeros(3, [(name, "f4") for name in ("x", "y", "z", "red", "green", "blue", "scalar_intensity")])
    PlyData([PlyElement.describe(points, "vertex")]).write(tmp_path / "a.ply")
    assert collect_report(tmp_path / "a.ply")[1:] == ["Ignored PLY vertex properties: 'scalar_intensity'."]


def test_spz_extensions(tmp_path):
    records = struct.pack("<II4x", 0x4E530001, 4) + struct.pack("<II", 0x12340001, 0)
    path = write_file(
        tmp_path / "a.spz", file_builders.pack_spz_zstandard(*file_builders.make_spz_parts(4, flags=3), records)
    )
    (extension_line,) = collect_report(path)
    assert extension_line == "Ignored SPZ extensions: 'SPZ_NIANTIC_georeference', '0x12340001'."


def test_sog_entries_with_control_characters_escaped(tmp_path):
    meta, images = file_builders.make_sog_parts()
    files = file_builders.encode_sog_files(meta | {"model": "antialiased", "motion\n": {}}, images)
    (entry_line,) = collect_report(write_file(tmp_path / "a.sog", file_builders.pack_zip(files)))
    assert entry_line == r"Ignored SOG entries: 'motion\n'."


def test_gltf_attributes_and_properties(tmp_path):
    gaussians = make_random_scene().gaussians
    document = file_builders.make_gltf_document(
        file_builders.make_gltf_attributes(gaussians) | {"NORMAL": gaussians.means}
    )
    extensions = document["meshes"][0]["primitives"][0]["extensions"]
    extensions[file_builders.GLTF_EXTENSION] |= {"projection": "perspective", "sortingMethod": "zDepth"}
    extensions["EXT_mesh_features"] = {}
    assert collect_report(write_file(tmp_path / "a.gltf", json.dumps(document).encode())) == [
        "Ignored glTF attributes: 'NORMAL'.",
        "Ignored KHR_gaussian_splatting properties: 'sortingMethod=zDepth'.",
        "Ignored glTF extensions: 'EXT_mesh_features'.",
    ]
