"""`ddgs-mesh`, and the reuse of stage results."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from click.testing import CliRunner

from taichi_ddgs.capture import demo
from taichi_ddgs.cli import convert, mesh, train
from taichi_ddgs.evaluate.geometry_files import load_mesh
from taichi_ddgs.formats import load_scene, save_scene
from taichi_ddgs.mesh import depth_maps
from taichi_ddgs.pipeline import meshing
from taichi_ddgs.pipeline.edits import Edits, Level, Scale, load_edits, save_edits
from taichi_ddgs.pipeline.run import Run, write_json
from tests.mesh.checks import assert_manifold, assert_solid


def run_command(*arguments, main=mesh.main):
    return CliRunner().invoke(main, [*map(str, arguments), "--device", "cpu"], catch_exceptions=False)


@pytest.fixture(scope="module")
def trained_run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    demo.write_demo_capture(directory / "capture", views=8, width=96, height=72)
    result = run_command(
        directory / "capture", "--out", directory / "run", "--steps", 60, "--no-texture", main=train.main
    )
    assert result.exit_code == 0, result.output
    return directory / "run"


@pytest.fixture
def run(trained_run_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Run(shutil.copytree(trained_run_directory, tmp_path / "run"))


def read_files(run):
    return {path.relative_to(run.directory).as_posix(): path.read_bytes() for path in run.directory.rglob("*.*")}


@pytest.fixture
def list_executed_stages(run, monkeypatch):
    """Returns a function that runs `ddgs-mesh` with its arguments, and lists the stages that were computed."""
    stages = []

    def record_calls(stage, function):
        return lambda *args, **options: stages.append(stage) or function(*args, **options)

    def run_and_list_stages(*arguments):
        stages.clear()
        result = run_command(run.directory, *arguments)
        assert result.exit_code == 0, result.output
        return list(stages)

    monkeypatch.setattr(meshing, "render_depth_maps", record_calls("depth", meshing.render_depth_maps))
    monkeypatch.setattr(depth_maps, "fuse", record_calls("fusion", depth_maps.fuse))
    return run_and_list_stages


def test_another_format_or_face_count_reuses_the_fused_mesh(list_executed_stages):
    assert list_executed_stages("--format", "obj") == []
    assert list_executed_stages("--faces", 300, "--format", "glb", "--texture-size", 64) == []


def test_another_voxel_or_crop_reuses_the_depth_maps(run, list_executed_stages):
    assert list_executed_stages("--voxel", 5) == ["fusion"]
    assert list_executed_stages("--voxel", 5, "--crop", -999, -999, -999, 5, 999, 999) == ["fusion"]
    assert len(list(run.stage_directory.glob("fusion-*"))) == 1


def test_changed_scene_invalidates_the_results_and_keeps_user_files(run, list_executed_stages):
    user_file = run.stage_directory / "depth-notes.npz"
    user_file.touch()
    scene = load_scene(run.scene_path)
    scene.gaussians.means[:, 2] += 0.5
    save_scene(scene, run.scene_path)
    assert list_executed_stages() == ["depth", "fusion"] and user_file.exists()


def test_changed_mask_option_invalidates_the_results(run, list_executed_stages):
    settings = run.read_settings()
    settings["capture"]["masks"] = "ignore"
    write_json(run.settings_path, settings)
    assert list_executed_stages() == ["depth", "fusion"]


@pytest.mark.parametrize("is_truncated", [False, True])
def test_damaged_results_are_recomputed(run, list_executed_stages, is_truncated):
    for path in run.stage_directory.iterdir():
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 0xFF
        path.write_bytes(data[: len(data) // 2] if is_truncated else data)
    assert list_executed_stages() == ["depth", "fusion"]
    assert trimesh.load_mesh(run.directory / "mesh-2.ply").area == pytest.approx(
        trimesh.load_mesh(run.mesh_path).area, rel=1e-3
    )


def test_user_file_named_stages_is_kept(run, list_executed_stages):
    shutil.rmtree(run.stage_directory)
    run.stage_directory.write_text("notes")
    assert list_executed_stages("--voxel", 5) == ["depth", "fusion"]
    assert run.stage_directory.read_text() == "notes"


def test_default_output_equals_the_training_mesh_and_is_numbered(run):
    before = read_files(run)
    assert "mesh-2.ply" in run_command(run.directory).output
    after = read_files(run)
    second, first = trimesh.load_mesh(run.directory / "mesh-2.ply"), trimesh.load_mesh(run.mesh_path)
    assert second.area == pytest.approx(first.area, rel=1e-3)
    assert after.pop("mesh-2.ply") and after == before


def test_face_count_crop_and_texture_in_every_format(run):
    crop = "--crop", -999, -999, -999, 5, 999, 999
    options = "--format", "GLB", "--format", "stl", "--out", "a.obj", "--out", "a.ply", "--texture-size", 128
    assert run_command(run.scene_path, "--faces", 600, *crop, *options).exit_code == 0
    for path in ("a.obj", "a.ply", run.directory / "mesh.stl"):
        actual = trimesh.load_mesh(path)
        assert 400 < len(actual.faces) <= 620
        assert_manifold(actual.vertices, actual.faces)
        assert actual.bounds[0, 0] < -30 and actual.bounds[1, 0] < 6
        assert np.median(demo.surface_distance(actual.vertices)) < 2
    assert trimesh.load_mesh("a.ply").visual.vertex_colors[:, :3].std(axis=0).min() > 10
    textured = trimesh.load_mesh(run.textured_mesh_path)
    assert len(textured.faces) <= 620 and textured.visual.material.baseColorTexture.size == (128, 128)


@pytest.mark.parametrize("refine", [False, True])
def test_overwrite_uses_the_stored_config_and_updates_the_metrics(run, refine, monkeypatch):
    settings, refine_arguments, render_depth_maps = run.read_settings(), [], meshing.render_depth_maps
    settings["recipe"]["refine_depth_maps"] = refine
    write_json(run.settings_path, settings)
    shutil.rmtree(run.stage_directory)
    monkeypatch.setattr(
        meshing,
        "render_depth_maps",
        lambda *args, **options: (
            refine_arguments.append(options["stereo"] is not None) or render_depth_maps(*args, **options)
        ),
    )
    before = json.loads(run.metrics_path.read_bytes())
    assert run_command(run.directory, "--voxel", 5, "--overwrite").exit_code == 0
    after = json.loads(run.metrics_path.read_bytes())
    assert refine_arguments == [refine]
    assert after == before | {"voxel": 5, "mesh_faces": len(trimesh.load_mesh(run.mesh_path).faces)}
    assert after["mesh_faces"] < before["mesh_faces"] / 2


def test_extract_mesh_returns_a_textured_mesh(cpu, run):
    actual = meshing.extract_mesh(
        load_scene(run.scene_path), run.load_capture(), faces=300, texture_size=64, polish=False
    )
    assert len(actual.faces) <= 320 and actual.visual.material.baseColorTexture.size == (64, 64)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--voxel 0", "positive"),
        ("--voxel nan", "positive"),
        ("--faces 3", "at least 4"),
        ("--faces 2000000 --format glb", "at most"),
        ("--texture-size 10 --format glb", "from 64"),
        ("--texture-size 512", "only GLB"),
        ("--crop 0 0 0 1 -1 1", "two corners"),
        ("--web --format stl", "only GLB"),
        ("--height nan", "positive"),
        ("--height 1 --unit mm", "choose one"),
        ("--distance 000.png 000.png 1", "two different"),
        ("--distance 000.png 001.png 0", "positive"),
        ("--distance 000.png 1,2 1", "neither a point"),
        ("--distance 0,0,900 0,0,950 1", "lie on the scene"),
        ("--out a.fbx", "must end in"),
        ("--out nowhere/a.ply", "no directory"),
        ("--out run/mesh.ply", "--overwrite"),
        ("--out run/../run/scene.ply --overwrite", "splat scene"),
        ("--out {capture}/a.ply", "inside the capture"),
    ],
)
def test_invalid_options_are_rejected_before_loading_the_capture(run, arguments, expected_message, monkeypatch):
    monkeypatch.delattr(Run, "load_capture")
    before = read_files(run)
    result = run_command(run.directory, *(word.format(capture=run.read_source().path) for word in arguments.split()))
    assert result.exit_code != 0 and expected_message in result.output
    assert read_files(run) == before


def test_mesh_of_an_unfinished_run_has_a_distinct_name(run):
    run.metrics_path.unlink()
    run.mesh_path.unlink()
    assert run_command(run.directory, "--voxel", 5).exit_code == 0
    assert [path.name for path in run.directory.glob("*mesh*")] == ["unfinished-mesh.ply"]


def test_directories_without_a_scene_are_rejected(run):
    assert "not a run directory" in run_command(run.directory.parent).output
    run.scene_path.unlink()
    assert "--resume" in run_command(run.directory).output


def test_existing_material_file_is_not_replaced(run):
    Path("a.obj.mtl").write_text("mine")
    assert "a.obj.mtl exists" in run_command(run.directory, "--texture", "--out", "a.obj").output
    assert Path("a.obj.mtl").read_text() == "mine" and not Path("a.obj").exists()


def test_mesh_and_splats_honour_the_edits(run):
    scene = load_scene(run.scene_path)
    is_in_sphere = np.linalg.norm(scene.gaussians.means - (30, 17, 27), axis=1) < 26
    level = Level.from_arrays(np.array([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]]), (0, 0, -10))
    edits = Edits(level, Scale(0.001)).with_crop([[-1, -0.02, -1], [1, 1, 1]]).with_deleted(scene, is_in_sphere)
    save_edits(run.directory, edits)
    assert run_command(run.directory, "--out", "a.ply", "--voxel", 5).exit_code == 0
    assert run_command(run.directory, "splats.ply", main=convert.main).exit_code == 0
    for points in (trimesh.load_mesh("a.ply").vertices, load_scene("splats.ply").gaussians.means):
        assert -0.0201 < points[:, 1].min() < -0.015 and 0.045 < np.quantile(points[:, 2], 0.99) < 0.06
    sphere_distances = np.linalg.norm(load_mesh(Path("a.ply")).vertices - (30, 17, 30), axis=1)
    assert sphere_distances.min() > 20 > np.linalg.norm(load_mesh(run.mesh_path).vertices - (30, 17, 30), axis=1).min()
    assert run_command(run.directory, "all.ply", "--no-edits", main=convert.main).exit_code == 0
    assert np.array_equal(load_scene("all.ply").gaussians.means, scene.gaussians.means)


def test_known_distance_is_accepted_in_either_frame(run):
    for start, end in [("-60,0,0", "60,0,0")] * 2 + [("-0.12,0,0", "0.12,0,0")]:
        arguments = run.directory, "a.splat", "--overwrite", "--distance", start, end, 0.24
        assert run_command(*arguments, main=convert.main).exit_code == 0
        assert load_edits(run.directory).scale.metres_per_unit == pytest.approx(0.002)


def test_replacing_the_mesh_refreshes_the_report(run):
    original_report = run.report_path.read_bytes()
    assert run_command(run.directory, "--faces", 500).exit_code == 0
    assert run.report_path.read_bytes() == original_report
    assert run_command(run.directory, "--faces", 500, "--overwrite").exit_code == 0
    assert f"{len(load_mesh(run.mesh_path).faces):,}" in run.report_path.read_text(encoding="utf-8")
    assert run.report_path.read_bytes() != original_report


def run_guide(name, run):
    """Runs the guide's commands on `run`, with small textures. Its training command is only parsed."""
    text = (Path(__file__).parents[2] / "docs" / "guides" / name).read_text(encoding="utf-8")
    text = re.sub(r"--distance \S+,\S+ \S+", "--distance -52.5,0,0 52.5,0,0", text)
    Path("photos").mkdir()
    for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines():
        command, *arguments = shlex.split(re.sub(r"runs/\w+", "run", line), comments=True)
        if command == "ddgs-train":
            train.main.make_context(command, arguments)
            continue
        arguments += ["--texture-size", 128, "--faces", 1000] if {"--web", "--texture"} & set(arguments) else []
        result = run_command(*arguments, main={"ddgs-mesh": mesh.main, "ddgs-convert": convert.main}[command])
        assert result.exit_code == 0, result.output


def test_web_shop_guide(run):
    run_guide("web-shop.md", run)
    model = trimesh.load_mesh("vase.glb")
    assert model.bounds[:, 1] == pytest.approx((0, 0.12), abs=0.006)
    assert model.visual.material.normalTexture and b"image/jpeg" in Path("vase.glb").read_bytes()
    assert Path("vase.usdz").exists()
    assert trimesh.load_mesh("vase.obj").bounds[:, 2] == pytest.approx((0, 0.12), abs=0.006)
    assert np.quantile(load_scene("vase.spz").gaussians.means[:, 2], 0.995) == pytest.approx(0.12, abs=0.012)


def test_3d_print_guide(run):
    run_guide("3d-print.md", run)
    solid = trimesh.load_mesh("figure.stl")
    assert_solid(solid.vertices, solid.faces)
    assert solid.bounds[:, 2] == pytest.approx((0, 80), abs=2) and Path("figure.3mf").exists()
    assert run_command(run.directory, "--watertight", "--faces", 500).exit_code == 0
    reduced = trimesh.load_mesh(run.directory / "mesh.stl")
    assert_solid(reduced.vertices, reduced.faces)
    assert reduced.area_faces[reduced.triangles[..., 2].max(axis=1) < 1e-3].sum() > 0.2 * reduced.area
    assert 400 < len(reduced.faces) <= 620 and reduced.volume == pytest.approx(solid.volume, rel=0.05)


def test_facade_guide(run):
    run_guide("facade.md", run)
    expected_extents = 0.05 * load_mesh(run.mesh_path).extents
    assert trimesh.load_mesh("facade.ply").extents == pytest.approx(expected_extents, rel=1e-3)
    assert trimesh.load_mesh("facade.obj").extents == pytest.approx(expected_extents, rel=0.05)
