import numpy as np
import pytest
from click.testing import CliRunner

from taichi_ddgs.cli.convert import main
from taichi_ddgs.formats import load_scene, splat
from tests.formats.scene_fixtures import (
    SUFFIXES,
    assert_identical,
    make_random_scene,
    make_trained_scene,
    write_file,
    write_scene_file,
)


def run_convert(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def test_run_directory_converts_losslessly(tmp_path):
    original = write_scene_file(make_trained_scene(), tmp_path / "scene.ply")
    assert run_convert(tmp_path, tmp_path / "copy.ply")[0] == 0
    assert (tmp_path / "copy.ply").read_bytes() == original.read_bytes()


def test_crop_and_min_opacity_filter_gaussians(tmp_path):
    scene = make_random_scene()
    input_path, output_path = write_scene_file(scene, tmp_path / "a.ply"), tmp_path / "b.ply"
    exit_code, output = run_convert(input_path, output_path, "--crop", -1, -1, -1, 0, 1, 1, "--min-opacity", 0.5)
    expected = scene.gaussians[(scene.gaussians.means[:, 0] < 0) & (scene.gaussians.opacity_logits > 0)]
    assert (exit_code, f"Wrote {len(expected)} of 300" in output) == (0, True)
    assert_identical(load_scene(output_path).gaussians, expected)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_recentred_georeferenced_scene_converts_to_every_format(tmp_path, suffix):
    scene = make_trained_scene()
    input_path, output_path = write_scene_file(scene, tmp_path / "in.ply"), tmp_path / f"out.{suffix}"
    exit_code, output = run_convert(input_path, output_path, "--recentre", "--upright", "--scale", 2)
    assert (exit_code, "new origin was at" in output, "no up direction" in output) == (0, True, False)
    loaded = load_scene(output_path)
    heights = (scene.gaussians.means - np.median(scene.gaussians.means, axis=0)) @ scene.up / np.linalg.norm(scene.up)
    np.testing.assert_allclose(
        np.sort(-(loaded.gaussians.means + loaded.offset)[:, 1]), np.sort(2 * heights), atol=0.003
    )


def test_output_needs_overwrite_and_input_is_never_replaced(tmp_path):
    input_path, output_path = (
        write_scene_file(make_random_scene(), tmp_path / "scene.ply"),
        write_file(tmp_path / "b.spz", b"earlier"),
    )
    assert ("--overwrite" in run_convert(input_path, output_path)[1], output_path.read_bytes()) == (True, b"earlier")
    assert "is the input" in run_convert(tmp_path, input_path, "--overwrite", "--min-opacity", 0.5)[1]
    assert run_convert(input_path, output_path, "--overwrite")[0] == 0
    assert len(load_scene(output_path).gaussians) == 300


def test_output_created_during_conversion_is_kept(tmp_path, monkeypatch):
    input_path, output_path = write_scene_file(make_random_scene(), tmp_path / "a.ply"), tmp_path / "b.splat"
    monkeypatch.setattr(splat, "quantise_to_uint8", lambda values: (output_path.write_bytes(b"other"), values)[1])
    exit_code, output = run_convert(input_path, output_path)
    assert (exit_code, "b-2.splat" in output, output_path.read_bytes()) == (1, True, b"other")


def test_failed_overwrite_keeps_the_old_output(tmp_path):
    input_path, output_path = (
        write_scene_file(make_trained_scene(), tmp_path / "a.ply"),
        write_file(tmp_path / "b.spz", b"earlier"),
    )
    exit_code, output = run_convert(input_path, output_path, "--overwrite")
    assert (exit_code, "--recentre" in output, output_path.read_bytes()) == (1, True, b"earlier")


@pytest.mark.parametrize(("name", "expected_exit_code"), [("b.GLB", 0), ("b.gltf", 0), ("b.obj", 1), ("b.stl", 1)])
def test_mesh_suffixes_mention_ddgs_mesh(tmp_path, name, expected_exit_code):
    exit_code, output = run_convert(write_scene_file(make_random_scene(), tmp_path / "a.ply"), tmp_path / name)
    assert (exit_code, "ddgs-mesh" in output) == (expected_exit_code, True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("b.obj", [], "must end with one of"),
        ("missing/b.ply", [], "cannot write"),
        ("b.ply", ["--crop", 5, 5, 5, 6, 6, 6], "none of the 300"),
        ("b.ply", ["--scale", "nan"], "NaN"),
        ("b.ply", ["--min-opacity", 50], "range"),
    ],
)
def test_invalid_arguments_fail_without_output(tmp_path, name, options, message):
    input_path = write_scene_file(make_random_scene(), tmp_path / "a.ply")
    exit_code, output = run_convert(input_path, tmp_path / name, *options)
    assert (exit_code > 0, message in output, list(tmp_path.iterdir())) == (True, True, [input_path])
