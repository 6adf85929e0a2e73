import json
import shutil
import signal

import av
import numpy as np
import pytest
import trimesh
from click.testing import CliRunner
from PIL import Image

from taichi_ddgs.camera import Camera
from taichi_ddgs.cli import render as render_command
from taichi_ddgs.cli import view as view_command
from taichi_ddgs.formats import load_scene, save_scene
from taichi_ddgs.formats.settings import build_default_scene
from taichi_ddgs.mesh import save_mesh
from taichi_ddgs.pipeline.edits import Deletion, Edits, Level, Scale, save_edits
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.render.shading import render_image
from taichi_ddgs.viewer import camera_paths, video_export
from tests.viewer.scene_fixtures import (
    BALL_CENTRE,
    BALL_RADIUS,
    PLATE_CENTRE,
    PLATE_COUNT,
    compute_centroid,
    count_pixels,
    make_plate_and_ball_scene,
)

pytestmark = pytest.mark.usefixtures("cpu")


def run_command(command, *arguments, expected_error=None):
    result = CliRunner().invoke(command.main, list(map(str, arguments)), catch_exceptions=False)
    assert bool(result.exit_code) == bool(expected_error), result.output
    assert (expected_error or "") in result.output


def read_image(path):
    return np.asarray(Image.open(path))


@pytest.fixture
def screenshot(tmp_path):
    def take_screenshot(source, *options):
        run_command(
            view_command, source, "--screenshot", tmp_path / "shot.png", "--size", "192x144", "--overwrite", *options
        )
        return read_image(tmp_path / "shot.png")

    return take_screenshot


@pytest.mark.parametrize("mode", ["colour", "dimension", "depth", "normal"])
def test_screenshot_of_run_matches_first_view(run, screenshot, mode):
    expected = render_image(Renderer(load_scene(run.scene_path)), run.read_views()[0].camera.resized(192, 144), mode)
    assert expected.any() and np.abs(screenshot(run.directory, "--mode", mode) - expected.astype(int)).max() <= 1


def test_render_options_change_screenshot(run, screenshot):
    default_image = screenshot(run.scene_path)
    assert count_pixels(default_image, "red") > 300 and count_pixels(default_image, "green") > 1000
    for options, hidden_hue, visible_hue in (
        (["--show", "2d"], "green", "red"),
        (["--show", "3d"], "red", "green"),
        (["--crop", 99, 99, 99, 0, -99, -99], "red", "green"),
        (["--mode", "mesh", "--mesh-colours"], "green", "blue"),
    ):
        image = screenshot(run.directory, *options)
        assert not count_pixels(image, hidden_hue) and count_pixels(image, visible_hue) > 300
    assert (screenshot(run.directory, "--background", "#102030")[0, 0] == (16, 32, 48)).all()
    assert count_pixels(screenshot(run.directory, "--splat-scale", 0.1), "green") < 0.8 * count_pixels(
        default_image, "green"
    )
    assert count_pixels(screenshot(run.directory, "--show", "2d", "--ratio", 4), "green") > 500
    for options in (["--sh-degree", 0], ["--projection", "affine"]):
        assert 0 < np.abs(screenshot(run.directory, *options) - default_image.astype(int)).mean() < 2


def test_edits_are_rendered_unless_disabled(editable_run, screenshot, tmp_path):
    run, scene = editable_run, load_scene(editable_run.scene_path)
    run_command(render_command, run.directory, tmp_path / "plain", "--views", "test", "--mode", "depth")
    edits = Edits(Level.from_up((1, 0, 0), BALL_CENTRE), Scale(0.01), crop=((-9, -9, -9), (9, 9, 0)))
    save_edits(run, edits.with_deleted(scene, scene.gaussians.is_flat))
    assert not count_pixels(screenshot(run.directory), "red")
    for hue, options in (("green", []), ("grey", ["--mode", "mesh"])):
        whole_count = count_pixels(screenshot(run.directory, "--no-edits", *options), hue)
        assert 0.4 < count_pixels(screenshot(run.directory, *options), hue) / whole_count < 0.8
    save_edits(run, Edits(scale=Scale(0.01)))
    run_command(render_command, run.directory, tmp_path / "scaled", "--views", "test", "--mode", "depth")
    plain_depths, scaled_depths = (np.load(tmp_path / name / "depth/000.npy") for name in ("plain", "scaled"))
    assert plain_depths.any() and scaled_depths == pytest.approx(0.01 * plain_depths)
    save_edits(run, Edits(deletion=Deletion("another scene", 1, b"")))
    run_command(render_command, run.directory, tmp_path / "stale", expected_error="scene has changed")


def test_meshes_in_another_frame_are_drawn_in_place_with_their_texture(editable_run, screenshot):
    run = editable_run
    run_command(
        render_command,
        run.directory,
        run.directory / "out",
        "--mode",
        "mesh",
        "--mesh-texture",
        expected_error="mesh.glb",
    )
    ball = trimesh.load_mesh(run.mesh_path)
    texture = Image.fromarray(np.uint8([[(255, 0, 0)] * 16] * 8 + [[(0, 255, 0)] * 16] * 8))
    uv = 0.5 + ball.vertices[:, 1:] / (2 * BALL_RADIUS)
    ball.visual = trimesh.visual.TextureVisuals(uv, trimesh.visual.material.PBRMaterial(baseColorTexture=texture))
    expected_mask = screenshot(run.directory, "--mode", "mesh").any(axis=-1)
    edits = Edits(Level.from_up((1, 2, 3), BALL_CENTRE), Scale(0.01))
    save_mesh(edits.transform_mesh(trimesh.load_mesh(run.mesh_path)), run.mesh_path)
    save_mesh(edits.transform_mesh(ball), run.textured_mesh_path, up=(0, 0, 1))
    assert np.array_equal(screenshot(run.directory, "--mode", "mesh").any(axis=-1), expected_mask)
    image = screenshot(run.directory, "--mode", "mesh", "--mesh-texture")
    assert np.array_equal(image.any(axis=-1), expected_mask)
    assert compute_centroid(image, "red")[1] < compute_centroid(image, "green")[1] - 10
    assert (image[tuple(compute_centroid(image, "red").astype(int)[::-1])] > (250, -1, -1)).all()


def test_fov_sets_the_focal_length(run, screenshot):
    camera = run.read_views()[0].camera
    pixel, _ = Camera(192, 144, 72, 72, 96, 72, camera.camera_from_world).project(BALL_CENTRE)
    assert compute_centroid(screenshot(run.directory, "--fov", 90), "green") == pytest.approx(pixel, abs=1)


def test_points_mode_draws_gaussian_means(run, screenshot):
    brightness = screenshot(run.directory, "--mode", "points", "--size", "960x720").max(axis=-1)
    x, y = (
        run.read_views()[0]
        .camera.resized(960, 720)
        .project(make_plate_and_ball_scene().gaussians.means)[0]
        .astype(int)
        .T
    )
    assert brightness[y, x].min() > 60 and np.count_nonzero(brightness > 60) < 3 * len(x)


def test_third_party_scene_uses_affine_projection_and_scale_ratio(screenshot, tmp_path):
    gaussians = make_plate_and_ball_scene().gaussians
    gaussians.log_scales[:PLATE_COUNT, 2] = np.log(0.1)
    save_scene(build_default_scene(gaussians), path := tmp_path / "foreign.ply")
    assert np.array_equal(screenshot(path), screenshot(path, "--projection", "affine"))
    assert count_pixels(screenshot(path, "--mode", "dimension"), "orange") > 300
    assert not count_pixels(screenshot(path, "--mode", "dimension", "--ratio", 20), "orange")
    for up, above, below in (("x", "green", "red"), ("-x", "red", "green")):
        image = screenshot(path, "--up", up)
        assert compute_centroid(image, above)[1] < compute_centroid(image, below)[1] - 40


def test_sog_and_compressed_ply_render_same_image(real_data, screenshot):
    sog, ply = (screenshot(real_data / "splats" / name) / 255 for name in ("angel.sog", "angel.compressed.ply"))
    assert sog.mean() > 0.02 and -10 * np.log10(np.mean((sog - ply) ** 2)) > 35


def test_missing_display_error_suggests_screenshot(run, monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.delenv("DISPLAY", raising=False)
    run_command(view_command, run.directory, expected_error="--screenshot")
    monkeypatch.setenv("DISPLAY", "not a display")
    run_command(view_command, run.directory, expected_error="cannot be opened")


def test_invalid_arguments_fail_without_writing_files(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(run.scene_path, "standalone.ply")
    (tmp_path / "truncated.ply").write_bytes(run.scene_path.read_bytes()[:5000])
    (tmp_path / "old.png").write_text("existing")
    (tmp_path / "old/colour").mkdir(parents=True)
    (tmp_path / "one_camera.json").write_text(json.dumps([run.read_views()[0].camera.to_json()]))
    (tmp_path / "zero_focal.json").write_text(json.dumps([run.read_views()[0].camera.to_json() | {"fx": 0}] * 2))
    initial_paths = sorted(tmp_path.rglob("*"))
    for command_line, message in {
        "truncated.ply --screenshot a.png": "cannot read truncated.ply",
        "standalone.ply --screenshot old.png": "--overwrite",
        "standalone.ply --screenshot standalone.ply --overwrite": "must end with",
        "standalone.ply --screenshot no/a.png": "no directory",
        "standalone.ply --screenshot a.png --mode mesh": "has no mesh",
        "standalone.ply --screenshot a.png --size 99999x10": "1280x720",
        "standalone.ply --screenshot a.png --ratio nan": "finite",
        "standalone.ply --screenshot a.png --background plaid": "give a name",
    }.items():
        run_command(view_command, *command_line.split(), expected_error=message)
    for command_line, message in {
        "old": "--overwrite",
        "a.png": "--screenshot",
        "out --views test": "needs a run",
        "out --views test --turntable": "choose one",
        "out --path one_camera.json": "two cameras",
        "out --path zero_focal.json": "camera 1",
        "out --path old.png": "not a list of cameras",
        "out/nested --mode mesh": "has no mesh",
    }.items():
        run_command(render_command, "standalone.ply", *command_line.split(), expected_error=message)
    assert sorted(tmp_path.rglob("*")) == initial_paths and (tmp_path / "old.png").read_text() == "existing"


def test_views_are_written_by_name_with_correct_depths_and_normals(run, tmp_path):
    run_command(render_command, run.directory, tmp_path, "--views", "test", "--mode", "depth", "--mode", "normal")
    assert sorted(path.name for path in (tmp_path / "depth").iterdir()) == ["000.npy", "000.png", "003.npy", "003.png"]
    camera = run.read_views()[3].camera
    depths, normals = (np.load(tmp_path / mode / "003.npy") for mode in ("depth", "normal"))
    x, y = camera.project(PLATE_CENTRE)[0].astype(int)
    assert camera.unproject(np.array([x, y]) + 0.5, depths[y, x])[2] == pytest.approx(0, abs=0.1)
    assert normals[y, x] @ camera.rotation == pytest.approx((0, 0, 1), abs=1e-3)
    assert depths[0, 0] == 0 and not normals[0, 0].any()
    run_command(render_command, run.directory, tmp_path, "--views", "train")
    assert sorted(path.stem for path in (tmp_path / "colour").iterdir()) == ["001", "002", "004", "005"]


def test_overwrite_replaces_all_earlier_frames_and_only_those(run, tmp_path, monkeypatch):
    def read_files():
        return {path.name: path.read_bytes() for path in (tmp_path / "depth").iterdir()}

    arguments = render_command, run.directory, tmp_path, "--turntable", "--mode", "depth", "--overwrite"
    run_command(*arguments, "--frames", 4, "--size", "32x24")
    Image.new("L", (4, 4)).save(tmp_path / "depth/00009.png")
    expected, write_frame = read_files(), video_export._write_frame
    with monkeypatch.context() as patch:
        patch.setattr(
            video_export, "_write_frame", lambda *args: write_frame(*args) or signal.raise_signal(signal.SIGTERM)
        )
        run_command(*arguments, "--frames", 2, "--size", "48x32", expected_error="Interrupted")
    assert read_files() == expected
    run_command(*arguments, "--frames", 2, "--size", "48x32")
    assert sorted(read_files()) == ["00000.npy", "00000.png", "00001.npy", "00001.png", "00009.png"]
    assert np.load(tmp_path / "depth/00001.npy").shape == (32, 48)


def test_view_file_names_are_unique_and_inside_output_directory(run, tmp_path):
    run_copy = shutil.copytree(run.directory, tmp_path / "run")
    names = ["../../up.jpg", "left/1.jpg", "right/1.jpg", "a.jpg", "A.png", "v1.2.jpg"]
    views = [view | {"name": name} for view, name in zip(json.loads(run.cameras_path.read_bytes()), names, strict=True)]
    (run_copy / "cameras.json").write_text(json.dumps(views))
    run_command(render_command, run_copy, tmp_path / "out")
    assert [path.parent for path in tmp_path.rglob("*.png")] == [tmp_path / "out/colour"] * 6


def test_turntable_video_orbits_with_modes_side_by_side(run, tmp_path):
    options = "--frames", 4, "--fps", 12, "--size", "191x144", "--mode", "colour", "--mode", "dimension"
    run_command(render_command, run.directory, tmp_path / "turn.mp4", *options)
    with av.open(tmp_path / "turn.mp4") as video:
        assert video.streams.video[0].average_rate == 12
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
    assert [frame.shape for frame in frames] == [(144, 384, 3)] * 4
    assert (
        compute_centroid(frames[0], "red")[0]
        < compute_centroid(frames[0], "green")[0]
        < 192
        < compute_centroid(frames[0], "sky_blue")[0]
    )
    assert compute_centroid(frames[2], "green")[0] < compute_centroid(frames[2], "red")[0]


def test_camera_path_interpolates_keyframes(run, tmp_path):
    keyframes = [view.camera for view in run.read_views()]
    for camera, keyframe in zip(
        camera_paths.interpolate_keyframes(keyframes, 11, (96, 72))[::2], keyframes, strict=True
    ):
        assert camera.camera_from_world == pytest.approx(keyframe.camera_from_world, abs=1e-6)
    run_command(
        render_command,
        run.directory,
        tmp_path,
        "--path",
        run.cameras_path,
        "--frames",
        3,
        "--size",
        "96x72",
        "--mode",
        "mesh",
    )
    pixel, depth = keyframes[-1].project(BALL_CENTRE)
    mesh_image = read_image(tmp_path / "mesh/00002.png")
    assert compute_centroid(mesh_image, "grey") == pytest.approx(pixel, abs=1)
    assert count_pixels(mesh_image, "grey") == pytest.approx(
        np.pi * (keyframes[-1].fx * BALL_RADIUS / depth) ** 2, rel=0.1
    )
