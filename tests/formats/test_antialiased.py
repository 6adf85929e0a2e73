"""The antialiased flag is read from other programs' files, kept in ours, and applied by the renderer."""

from dataclasses import replace

import pytest
from plyfile import PlyData

from taichi_ddgs.formats import load_scene, save_scene
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.render.renderer import Renderer
from tests.formats import file_builders
from tests.formats.scene_fixtures import SUFFIXES, make_random_scene, write_file, write_scene_file
from tests.reference import splatting
from tests.render.test_forward import assert_frame_matches
from tests.scenes import make_asymmetric_camera, make_random_gaussians


@pytest.mark.parametrize(
    ("comment", "expected"),
    [("SplatRenderMode: mip", True), ("postshot.anti_aliasing=1", True), ("SplatRenderMode: default", False)],
)
def test_ply_comment(tmp_path, comment, expected):
    elements = PlyData.read(write_scene_file(make_random_scene(), tmp_path / "a.ply")).elements
    PlyData(elements, comments=[comment]).write(tmp_path / "b.ply")
    assert load_scene(tmp_path / "b.ply").antialiased is expected


@pytest.mark.parametrize("flags", [0, 1])
def test_spz_flag(tmp_path, flags):
    data = file_builders.pack_spz_zstandard(*file_builders.make_spz_parts(4, flags=flags), b"")
    assert load_scene(write_file(tmp_path / "a.spz", data)).antialiased is bool(flags)


@pytest.mark.parametrize("entry", [{"model": "antialiased"}, {"antialias": True}])
def test_sog_entry(tmp_path, entry):
    meta, images = file_builders.make_sog_parts()
    data = file_builders.pack_zip(file_builders.encode_sog_files(meta | entry, images))
    assert load_scene(write_file(tmp_path / "a.sog", data)).antialiased


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_flag_is_stored_or_its_loss_is_reported(tmp_path, suffix):
    path, report_lines = tmp_path / f"a.{suffix}", []
    save_scene(replace(make_random_scene(), antialiased=True), path, report=report_lines.append)
    assert load_scene(path).antialiased == (suffix != "splat")
    assert any("antialiased" in line for line in report_lines) == (suffix == "splat")


def test_the_renderer_applies_the_flag(cpu):
    gaussians, camera = make_random_gaussians(0), make_asymmetric_camera()
    renderer = Renderer(Scene(gaussians, "affine", 2.0, antialiased=True))
    options = {"projection": "affine", "variance": 2.0, "near": renderer.settings.near, "antialiased": True}
    assert_frame_matches(renderer.render(camera, "colour"), splatting.render(gaussians, camera, **options)[0])
