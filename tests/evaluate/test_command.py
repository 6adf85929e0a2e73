import json
import subprocess
import sys

import numpy as np
import pytest
import trimesh
from click.testing import CliRunner
from PIL import Image

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.sfm import runner
from taichi_ddgs.cli.evaluate import main
from taichi_ddgs.evaluate.images import psnr
from taichi_ddgs.formats import save_scene
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.pipeline.run import CaptureSource, Run, write_json
from taichi_ddgs.render.renderer import Renderer
from tests.capture.scenes import NAMES, make_colmap_model, make_lens, write_idr, write_model, write_photos
from tests.evaluate.cases import TABLE_HEIGHT, make_grid_mesh, write_dtu, write_dtu_capture, write_points, write_tanks
from tests.scenes import make_random_gaussians


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def read_scores(*arguments):
    result = run_command(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def run_failing_command(*arguments):
    result = run_command(*arguments)
    assert result.exit_code != 0
    return result.output


def make_run(tmp_path, holdout=0):
    run, source = Run(tmp_path / "run"), CaptureSource(str(write_idr(tmp_path / "capture")), holdout=holdout)
    run.directory.mkdir()
    run.write_description(source, source.load(run.directory), {})
    save_scene(Scene(make_random_gaussians(0)), run.scene_path)
    return run


def test_run_and_its_splat_file_are_scored_on_held_out_views(tmp_path, cpu):
    run, renderer = make_run(tmp_path, holdout=3), Renderer(Scene(make_random_gaussians(0)))
    views = run.load_capture().test_views
    expected = np.mean([psnr(renderer.render(v.camera, "colour").colour.clip(0, 1), v.load().rgb / 255) for v in views])
    actual = read_scores(run.directory)
    assert (actual["psnr"], actual["split"], actual["views"]) == (pytest.approx(expected, abs=1e-4), "test", 2)
    assert read_scores(run.scene_path, tmp_path / "capture", "--holdout", 3) == actual
    assert read_scores(run.directory, tmp_path / "capture", "--downscale", 2)["width"] == 32
    assert read_scores(run.directory, "--views", "all")["views"] == 4
    assert f"PSNR          {expected:.2f} dB" in run_command(run.directory).stdout


def test_training_views_are_labelled_in_the_title(tmp_path, cpu):
    run = make_run(tmp_path)
    assert "4 training views (none held out)" in run_command(run.directory).stdout
    assert "no view is held out" in run_failing_command(run.directory, "--views", "test")


def test_splat_file_is_not_scored_with_newly_estimated_poses(tmp_path, monkeypatch):
    model = make_colmap_model(NAMES, [make_lens()] * len(NAMES))
    monkeypatch.setattr(runner, "estimate_poses", lambda photos, directory, progress: write_model(directory, model))
    write_photos(tmp_path / "photos")
    assert "another frame" in run_failing_command(make_run(tmp_path).scene_path, tmp_path / "photos")


def test_image_directories_pair_by_name(tmp_path):
    images = {
        "images/a.png": ("RGB", (51, 51, 51)),
        "images/b.png": ("RGBA", (255, 255, 255, 0)),
        "references/0.png": ("L", 99),
        "references/A.bmp": ("L", 0),
        "references/b.png": ("L", 51),
    }
    for name, (mode, colour) in images.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new(mode, (20, 16), colour).save(tmp_path / name)
    image_directory, reference_directory = tmp_path / "images", tmp_path / "references"
    (image_directory / "._a.png").write_text("metadata")
    actual = read_scores(image_directory, reference_directory)
    assert (actual["psnr"], actual["views"]) == (pytest.approx(-20 * np.log10(0.2)), 2)
    assert "no image named like" in run_failing_command(reference_directory, image_directory)
    Image.new("L", (10, 8)).save(reference_directory / "b.png")
    assert "is 20x16 but" in run_failing_command(image_directory, reference_directory)


def test_run_mesh_is_scored_against_a_reference(tmp_path):
    run, reference = make_run(tmp_path), tmp_path / "true.obj"
    make_grid_mesh((0, 1), (0, 1), 0, 1).export(reference)
    assert "ddgs-mesh" in run_failing_command(run.directory, "--reference", reference)
    make_grid_mesh((0, 1), (0, 1), 0.25, 1).export(run.mesh_path)
    visible = write_points(tmp_path / "seen.ply", [[0, 0, 0], [0, 0, -9]])
    actual = read_scores(run.directory, "--reference", reference, "--visible", visible, "--threshold", 0.3, "--cap", 1)
    assert (actual["accuracy"], actual["completeness"], actual["f1"]) == pytest.approx((0.25, 0.625, 2 / 3))


def test_dtu_trims_by_the_runs_capture(tmp_path):
    run, dtu, mesh = make_run(tmp_path), write_dtu(tmp_path / "dtu"), tmp_path / "a.ply"
    capture = write_dtu_capture(tmp_path / "scan7")
    write_json(run.settings_path, run.read_settings() | {"capture": {"path": "../scan7"}})
    for path in (mesh, run.mesh_path):
        make_grid_mesh((0, 10), (0, 10), TABLE_HEIGHT + 2, 0.5).export(path)
    options = ["--dtu", dtu, "--scan", 7]
    untrimmed, trimmed = read_scores(mesh, *options), read_scores(run.directory, *options)
    assert untrimmed["chamfer"] == pytest.approx(2, abs=0.01)
    assert trimmed["completeness"] > 2.2
    assert trimmed == read_scores(mesh, capture, *options)
    assert "not trimmed" in run_command(mesh, *options).stdout


def test_tanks_aligns_by_the_runs_cameras(tmp_path):
    run, (cube, positions) = make_run(tmp_path), write_tanks(tmp_path / "Church")
    cameras = [Camera.look_at(3 * position, (0, 0, 0), (0, 0, 1), 8, 8).to_json() for position in positions]
    write_json(run.cameras_path, [camera | {"name": f"{i}.jpg", "held_out": False} for i, camera in enumerate(cameras)])
    tiny_triangles = 3 * cube[:, None] + 1e-3 * np.eye(3)
    trimesh.Trimesh(**trimesh.triangles.to_kwargs(tiny_triangles), process=False).export(run.mesh_path)
    assert read_scores(run.directory, "--tanks", tmp_path / "Church")["f1"] == 1
    assert "aligns by the cameras" in run_failing_command(
        run.mesh_path.rename(tmp_path / "a.ply"), "--tanks", tmp_path / "Church"
    )


def test_options_that_would_do_nothing_are_rejected(tmp_path):
    assert "not a run directory" in run_failing_command(tmp_path)
    assert "'--holdout' does not go with a run" in run_failing_command(tmp_path, "--holdout", 8)
    assert "'--tanks' does not go with --dtu" in run_failing_command(tmp_path, "--dtu", tmp_path, "--tanks", tmp_path)
    assert "--dtu needs --scan" in run_failing_command(tmp_path, "--dtu", tmp_path)


def test_scoring_does_not_import_taichi():
    modules = ", ".join(f"taichi_ddgs.evaluate.{name}" for name in ("image_directories", "dtu", "tanks"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'taichi' not in sys.modules"], check=True)
