"""Drives the editing tools through a scripted window, and checks what the run stores."""

import os
from dataclasses import replace

import numpy as np
import pytest
from filelock import FileLock
from scipy.spatial.transform import Rotation

from taichi_ddgs.capture.model import Photo
from taichi_ddgs.formats import load_scene
from taichi_ddgs.formats.transform import transform_scene
from taichi_ddgs.geometry.similarity import Similarity
from taichi_ddgs.host.locking import LOCK_NAME
from taichi_ddgs.pipeline.edits import Edits, Scale, load_edits, save_edits
from taichi_ddgs.render.palette import COLOUR_2D, COLOUR_3D, ERROR_RAMP
from taichi_ddgs.viewer import event_loop
from taichi_ddgs.viewer.comparison import MAX_ERROR, compute_error_map
from taichi_ddgs.viewer.device_scene import DeviceScene
from taichi_ddgs.viewer.overlay_canvas import SECONDARY_COLOUR
from taichi_ddgs.viewer.panel import PANEL_WIDTH, Panel
from taichi_ddgs.viewer.panel_rows import build_panel_rows
from taichi_ddgs.viewer.render_options import RenderOptions
from taichi_ddgs.viewer.scene_source import SceneSource, open_source
from tests.viewer.scene_fixtures import (
    BALL_CENTRE,
    BALL_COUNT,
    BALL_RADIUS,
    PLATE_CENTRE,
    PLATE_COUNT,
    count_pixels,
    make_plate_and_ball_scene,
)
from tests.viewer.scripted_window import ScriptedWindow, press_keys

pytestmark = pytest.mark.usefixtures("cpu")
MEANS = make_plate_and_ball_scene().gaussians.means
IS_PLATE = np.arange(len(MEANS)) < PLATE_COUNT
PLATE_POINTS = PLATE_CENTRE + np.array([(-15, -15, 0), (15, -15, 0), (0, 15, 0)])


def open_viewer(source):
    window = ScriptedWindow()
    window.size = PANEL_WIDTH + 240, 180
    viewer = event_loop.Viewer(window, DeviceScene(source), RenderOptions())
    viewer.tick()
    return viewer


@pytest.fixture
def viewer(editable_run):
    return open_viewer(open_source(editable_run.directory))


def read_viewport(viewer):
    return viewer.window.frame.T[::-1].copy()[:, PANEL_WIDTH:, None].view(np.uint8)[..., :3]


def project_to_window(viewer, points):
    return viewer.state.camera.project(points)[0] + viewer._get_viewports()[0][:2]


def drag(viewer, *cursors, keys=("LMB",)):
    viewer.window.pending_events = [(key, True) for key in keys]
    for viewer.window.cursor in cursors:
        viewer.tick()
    viewer.window.pending_events = [(key, False) for key in keys]
    viewer.tick()


def click_button(viewer, name):
    for index, row in enumerate(build_panel_rows(viewer.editor)):
        if name in (names := getattr(row, "names", ())):
            return drag(viewer, Panel.get_control_point(index, (names.index(name) + 0.5) / len(names)))
    raise AssertionError(f"the panel has no button {name}")


def drag_box_around(viewer, points, *modifiers):
    cursors = project_to_window(viewer, points)
    drag(viewer, cursors.min(axis=0) - 1, cursors.max(axis=0) + 1, keys=(*modifiers, "LMB"))


def delete_plate(viewer):
    viewer.editor.set_tab("select")
    drag_box_around(viewer, MEANS[IS_PLATE])
    press_keys(viewer, "BackSpace")


def test_deletion_is_saved_apart_from_the_scene_and_can_be_undone(viewer, editable_run):
    run, scene_bytes, initial_orbit = editable_run, editable_run.scene_path.read_bytes(), viewer.state.orbit
    delete_plate(viewer)
    assert viewer.state.orbit is initial_orbit and not count_pixels(read_viewport(viewer), "red")
    assert np.array_equal(load_edits(run).get_deleted_mask(load_scene(run.scene_path)), IS_PLATE)
    assert open_viewer(open_source(run.directory)).state.device_scene.dimension_counts == (0, BALL_COUNT)
    press_keys(viewer, "z")
    assert load_edits(run) == Edits() and count_pixels(read_viewport(viewer), "red") > 300
    press_keys(viewer, "y", "y")
    assert load_edits(run).deletion.count == PLATE_COUNT and "nothing to redo" in viewer._message
    assert run.scene_path.read_bytes() == scene_bytes


def test_modifiers_combine_selections_and_hidden_gaussians_are_excluded(viewer):
    device_scene = viewer.state.device_scene
    press_keys(viewer, "v")
    drag_box_around(viewer, MEANS[IS_PLATE])
    assert not count_pixels(read_viewport(viewer), "red")
    assert count_pixels(device_scene.render_image(viewer.state.camera, RenderOptions()), "red") > 300
    drag_box_around(viewer, MEANS[~IS_PLATE], "Shift")
    assert device_scene.selection.all()
    drag_box_around(viewer, MEANS[IS_PLATE], "Control")
    assert np.array_equal(device_scene.selection, ~IS_PLATE)
    press_keys(viewer, "Escape", "o", "i")
    assert viewer.is_open and np.array_equal(device_scene.selection, IS_PLATE)


def test_selection_follows_the_upload_order_of_a_large_scene(monkeypatch):
    monkeypatch.setattr("taichi_ddgs.viewer.level_of_detail._MIN_SPLAT_COUNT", 10)
    viewer = open_viewer(SceneSource("toy", replace(make_plate_and_ball_scene(), offset=np.array([4e6, 0, 0]))))
    press_keys(viewer, "v", "o", "i", "BackSpace", "o", "o")
    assert np.array_equal(viewer.state.device_scene.is_deleted, IS_PLATE)
    assert viewer.state.device_scene.dimension_counts == (0, BALL_COUNT)


def test_lasso_sphere_and_surface_selections_match_their_geometry(viewer):
    device_scene, camera = viewer.state.device_scene, viewer.state.camera
    press_keys(viewer, "v")
    click_button(viewer, "Surface")
    drag_box_around(viewer, MEANS[~IS_PLATE])
    cosines = (MEANS[~IS_PLATE] - BALL_CENTRE) @ camera.rotation[2] / BALL_RADIUS
    is_selected = device_scene.selection[~IS_PLATE]
    assert is_selected[cosines < -0.7].mean() > 0.8 and not is_selected[cosines > 0.5].any()
    click_button(viewer, "Through")

    press_keys(viewer, "l")
    drag(viewer, *(np.array([(0, 0), (240, 0), (0, 180)]) + np.array([PANEL_WIDTH, 0])))
    diagonal_offsets = camera.project(MEANS)[0] @ (1 / 240, 1 / 180) - 1
    is_clear = abs(diagonal_offsets) > 0.01
    assert np.array_equal(device_scene.selection[is_clear], diagonal_offsets[is_clear] < 0)

    press_keys(viewer, "l")
    drag(viewer, *project_to_window(viewer, PLATE_CENTRE + np.array([0 * camera.rotation[0], 12 * camera.rotation[0]])))
    distances = np.linalg.norm(MEANS - PLATE_CENTRE, axis=1)
    assert device_scene.selection[distances < 11.8].all() and not device_scene.selection[distances > 12.2].any()


def test_floaters_are_selected_for_deletion():
    scene = make_plate_and_ball_scene()
    scene.gaussians.means[[3, 500, 501]] = (0, 0, 90), (0, 80, 0), (0, 81, 0)
    viewer = open_viewer(SceneSource("toy", scene))
    press_keys(viewer, "v")
    click_button(viewer, "Floaters")
    click_button(viewer, "Delete")
    assert np.flatnonzero(viewer.state.device_scene.is_deleted).tolist() == [3, 500, 501]


@pytest.mark.parametrize("method", ["Ground", "3 points"])
def test_levelling_a_tilted_scene_aligns_the_camera_the_crop_box_and_the_export(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene, tilt = make_plate_and_ball_scene(), Similarity(Rotation.from_rotvec((0.2, 0.25, 0)).as_matrix())
    scene.gaussians.means[~IS_PLATE] = MEANS[~IS_PLATE] / 3 + (-47, 40, 8)
    scene.gaussians.log_scales[~IS_PLATE] -= 1
    viewer = open_viewer(SceneSource("toy", replace(transform_scene(scene, tilt), up=scene.up)))
    press_keys(viewer, "v", "v")
    click_button(viewer, method)
    if method == "3 points":
        for cursor in project_to_window(viewer, tilt.transform_points(PLATE_POINTS[::-1])):
            drag(viewer, cursor)
    assert viewer.state.orbit.up == pytest.approx(tilt.rotation[:, 2], abs=2e-3)
    assert viewer.state.camera.rotation[0] @ tilt.rotation[:, 2] == pytest.approx(0, abs=2e-3)
    press_keys(viewer, "c")
    drag(viewer, Panel.get_control_point(5, 0.6), Panel.get_control_point(5, 0.51), Panel.get_control_point(5, 0.49))
    press_keys(viewer, "Return")
    exported = load_scene(tmp_path / "toy-crop-1.ply").gaussians
    assert exported.is_flat.sum() == PLATE_COUNT and abs(exported.means[exported.is_flat, 2]).max() < 0.1
    assert len(exported) == sum(viewer.state.device_scene.dimension_counts) < len(MEANS)
    press_keys(viewer, "z", "z", "z")
    assert viewer.editor.edits == Edits() and viewer.state.orbit.up == pytest.approx(scene.up)


def test_collinear_points_and_invalid_distances_change_nothing(viewer, editable_run):
    press_keys(viewer, "v", "v")
    click_button(viewer, "3 points")
    for cursor in project_to_window(viewer, np.linspace(*PLATE_POINTS[:2], 3)):
        drag(viewer, cursor)
    assert "on one line" in viewer._message
    press_keys(viewer, "v")
    for cursor in project_to_window(viewer, PLATE_POINTS[:2]):
        drag(viewer, cursor)
    for viewer.window.pending_text, message in (("x.\r", "type their real distance"), ("0\r", "must be positive")):
        viewer.tick()
        assert message in viewer._message
    assert not editable_run.edits_path.exists()


def test_known_distance_scales_other_measurements(viewer, editable_run):
    press_keys(viewer, "v", "v", "v", "Right")
    viewports = viewer._get_viewports()
    for cursor in project_to_window(viewer, PLATE_POINTS[:2]):
        drag(viewer, cursor + np.subtract(viewports[1][:2], viewports[0][:2]))  # on the photograph
    for name in ("cm", "4", "9", "<", "5", "Set scale"):
        click_button(viewer, name)
    assert load_edits(editable_run).scale.metres_per_unit == pytest.approx(0.45 / 30, rel=2e-3)
    start, end = project_to_window(viewer, PLATE_POINTS[1:])
    drag(viewer, start, start + 1)
    drag(viewer, end)
    rows = {row.label: row for row in build_panel_rows(viewer.editor)}
    assert float(rows["Distance"].text.removesuffix(" cm")) == pytest.approx(1.5 * np.hypot(15, 30), rel=2e-3)


def test_edits_of_another_program_are_kept(viewer, editable_run):
    save_edits(editable_run, Edits(scale=Scale(2.0)))
    delete_plate(viewer)
    assert load_edits(editable_run).scale == Scale(2.0) and load_edits(editable_run).deletion.count == PLATE_COUNT


def test_saving_is_retried_once_the_run_is_unlocked(viewer, editable_run, monkeypatch):
    monkeypatch.setattr(event_loop, "_SAVE_RETRY_SECONDS", 0)
    with FileLock(editable_run.directory / LOCK_NAME):
        delete_plate(viewer)
        assert "in use" in viewer._message and not editable_run.edits_path.exists()
    viewer.tick()
    assert load_edits(editable_run).deletion.count == PLATE_COUNT


def test_edits_are_not_saved_over_a_new_scene_or_an_unreadable_file(viewer, editable_run):
    editable_run.edits_path.write_text("damaged")
    delete_plate(viewer)
    assert "cannot read" in viewer._message and editable_run.edits_path.read_text() == "damaged"
    editable_run.edits_path.unlink()
    os.utime(editable_run.scene_path, (0, 0))
    press_keys(viewer, "c")
    assert "has changed" in viewer._message and not editable_run.edits_path.exists()


def test_closing_with_unsaved_edits_needs_a_second_request(monkeypatch):
    viewer, messages = open_viewer(SceneSource("toy", make_plate_and_ball_scene())), []
    delete_plate(viewer)

    def press_escape():
        messages.append(viewer.state.message)
        return [("Escape", True), ("Escape", False)]

    monkeypatch.setattr(viewer.window, "_read_events", press_escape)
    viewer.run()
    assert len(messages) == 2 and "not saved" in messages[1]


def test_frusta_are_drawn_at_the_cameras_in_the_colour_of_their_split(viewer):
    viewer.state.set_orbit(viewer.state.orbit.dolly(4))
    press_keys(viewer, "g")
    image = read_viewport(viewer)
    for view in viewer.state.source.views:
        x, y = viewer.state.camera.project(view.camera.position)[0].astype(int)
        assert tuple(image[y, x]) == (COLOUR_2D if view.held_out else COLOUR_3D)


def test_error_map_compares_the_edited_scene_with_the_photograph(viewer):
    state = viewer.state
    photo = Photo(state.device_scene.render_image(state.source.views[0].camera, RenderOptions()))
    state.source.load_photograph = lambda _: photo
    press_keys(viewer, "n")
    state.photograph_future.result()
    viewer.tick()
    assert not np.any(viewer._comparison[0]) and viewer._comparison[1].endswith("100.0 dB")
    delete_plate(viewer)
    x, y = state.source.views[0].camera.project(PLATE_CENTRE)[0].astype(int)
    assert viewer._comparison[0].getpixel((x, y)) == ERROR_RAMP[-1]
    masked_photo = Photo(np.full((1, 2, 3), MAX_ERROR // 2, np.uint8), valid=np.array([[True, False]]))
    colours = compute_error_map(np.zeros((1, 2, 3), np.uint8), masked_photo)
    assert np.array_equal(colours[0], [ERROR_RAMP[2], SECONDARY_COLOUR])


def test_fov_slider_keeps_the_pose_and_reset_restores_it(viewer):
    initial_camera = viewer.state.camera
    drag(viewer, Panel.get_control_point([row.label for row in build_panel_rows(viewer.editor)].index("FOV"), 8 / 11))
    assert viewer.state.camera.fy == pytest.approx(180 / 2)
    assert viewer.state.camera.position == pytest.approx(initial_camera.position)
    press_keys(viewer, "r")
    assert viewer.state.camera.fy == initial_camera.fy
