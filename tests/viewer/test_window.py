"""End-to-end tests: sends X11 events to the viewer's window and asserts on its pixels."""

import json

import numpy as np
import pytest
from PIL import Image

from taichi_ddgs.device import hardware
from taichi_ddgs.formats import load_scene
from taichi_ddgs.pipeline.edits import Edits, load_edits
from taichi_ddgs.render.palette import SELECTION_COLOUR
from taichi_ddgs.viewer.panel import PANEL_WIDTH, Panel
from tests.conftest import skip_or_fail
from tests.viewer.desktop import TIMEOUT_SECONDS
from tests.viewer.scene_fixtures import BALL_COUNT, compute_centroid, count_pixels

VIEWER_CODE = "from taichi_ddgs.cli.view import main; main()"
VIEWPORT_SIZE = 480, 560
ARGUMENTS = "--size", f"{PANEL_WIDTH + VIEWPORT_SIZE[0]}x{VIEWPORT_SIZE[1]}", "--device", "cpu"
CENTRE = np.array([PANEL_WIDTH + VIEWPORT_SIZE[0] / 2, VIEWPORT_SIZE[1] / 2])


def sample_scene_region(image):
    """Subsamples `image` by 2, with the panel, the messages and the legend masked out."""
    region = image.copy()
    region[:, :PANEL_WIDTH] = region[:50] = region[-80:] = 0
    return region[::2, ::2]


def measure_area(image, hue):
    return 4 * count_pixels(sample_scene_region(image), hue)


def locate_centroid(image, hue):
    return 2 * compute_centroid(sample_scene_region(image), hue)


def require_vulkan():
    if hardware.find_device("vulkan") is None:
        skip_or_fail("ti.ui needs Vulkan")


def make_working_directory(tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("window") / "work"
    working_directory.mkdir()
    return working_directory


@pytest.fixture(scope="module")
def viewer_session(desktop, run, tmp_path_factory):
    """The viewer's process, and its first full-detail image, which must equal the screenshot that P saves."""
    require_vulkan()
    with desktop.launch(
        VIEWER_CODE, [run.directory, *ARGUMENTS], "toy - ddgs-view", make_working_directory(tmp_path_factory)
    ) as viewer:
        viewer.move_cursor(*CENTRE)
        viewer.wait_for_image(lambda image: measure_area(image, "red") > 1000)
        viewer.xdotool("key", "p")
        screenshot_path = viewer.working_directory / "toy-screenshot-1.png"
        viewer.wait_until(screenshot_path.exists)
        expected = np.asarray(Image.open(screenshot_path))
        yield viewer, viewer.wait_for_image(lambda image: np.array_equal(image[50:, PANEL_WIDTH:], expected[50:]))


@pytest.fixture
def initial_image(viewer_session):
    return viewer_session[1]


@pytest.fixture
def window(viewer_session, initial_image):
    """Each test ends with R, after which the window must return to `initial_image`."""
    viewer = viewer_session[0]
    viewer.move_cursor(*CENTRE)
    yield viewer
    viewer.move_cursor(*CENTRE)
    viewer.xdotool("key", "r")
    viewer.wait_for_image(lambda image: np.array_equal(sample_scene_region(image), sample_scene_region(initial_image)))


def test_run_opens_at_first_camera(initial_image):
    assert (
        PANEL_WIDTH < locate_centroid(initial_image, "red")[0] < CENTRE[0] < locate_centroid(initial_image, "green")[0]
    )
    panel_header = initial_image[:100, :PANEL_WIDTH]
    assert count_pixels(panel_header, "orange") / count_pixels(panel_header, "sky_blue") == pytest.approx(
        2 / 3, abs=0.1
    )


def test_t_toggles_the_2d_and_3d_colours_with_a_legend(window, initial_image):
    window.xdotool("key", "t")
    dimension_image = window.wait_for_image(
        lambda image: measure_area(image, "orange") > 1000 and measure_area(image, "sky_blue") > 1000
    )
    assert locate_centroid(dimension_image, "orange") == pytest.approx(locate_centroid(initial_image, "red"), abs=6)
    assert locate_centroid(dimension_image, "sky_blue") == pytest.approx(locate_centroid(initial_image, "green"), abs=6)
    assert min(count_pixels(dimension_image[-80:, PANEL_WIDTH:], hue) for hue in ("orange", "sky_blue")) > 100
    window.xdotool("key", "t")


def test_o_cycles_2d_and_3d_filters(window):
    for visible_hue, hidden_hue in (("red", "green"), ("green", "red")):
        window.xdotool("key", "o")
        window.wait_for_image(
            lambda image, visible_hue=visible_hue, hidden_hue=hidden_hue: (
                measure_area(image, visible_hue) > 1000 and not measure_area(image, hidden_hue)
            )
        )
    window.xdotool("key", "o")


def test_left_drag_orbits(window):
    step = np.array([200, 0])
    window.drag(
        1,
        CENTRE - step,
        CENTRE + step,
        lambda image: locate_centroid(image, "green")[0] < locate_centroid(image, "red")[0] - 60,
    )


def test_right_drag_pans(window, initial_image):
    start = locate_centroid(initial_image, "green")
    window.drag(
        3,
        CENTRE,
        CENTRE + np.array([0, 70]),
        lambda image: abs(abs(locate_centroid(image, "green") - start) - (0, 70)).max() < 9,
    )


def test_middle_drag_dollies(window, initial_image):
    start = measure_area(initial_image, "green")
    window.drag(
        2,
        CENTRE,
        CENTRE + np.array([0, 80]),
        lambda image: measure_area(image, "green") > 1.6 * start or 0 < measure_area(image, "green") < start / 1.6,
    )


def test_wheel_dollies(window, initial_image):
    start = measure_area(initial_image, "green")
    window.xdotool("click", "--repeat", 4, "--delay", 1, 5)
    window.wait_for_image(lambda image: 0 < measure_area(image, "green") < 0.5 * start)
    window.xdotool("click", "--repeat", 4, "--delay", 1, 4)
    window.wait_for_image(lambda image: measure_area(image, "green") == pytest.approx(start, rel=0.01))


def test_s_moves_camera_backward(window, initial_image):
    window.hold_key("s", lambda image: 0 < measure_area(image, "green") < 0.6 * measure_area(initial_image, "green"))


def test_f_focuses_on_the_point_under_the_cursor(window, initial_image):
    window.move_cursor(*locate_centroid(initial_image, "green"))
    window.xdotool("key", "f")
    window.wait_for_image(lambda image: abs(locate_centroid(image, "green") - CENTRE).max() < 8)


def test_panel_captures_clicks_and_drags(window, initial_image):
    background_row, scale_row = 6, 5
    window.move_cursor(*Panel.get_control_point(background_row, 0.9))
    window.xdotool("click", 1)
    window.wait_for_image(lambda image: (image[100, -5] == 255).all())
    window.xdotool("key", "b")
    window.wait_for_image(lambda image: not image[100, -5].any())
    window.move_cursor(*Panel.get_control_point(scale_row, 0.1))
    window.xdotool("click", 1)
    scaled_image = window.wait_for_image(
        lambda image: 0 < measure_area(image, "green") < 0.5 * measure_area(initial_image, "green")
    )
    assert locate_centroid(scaled_image, "green") == pytest.approx(locate_centroid(initial_image, "green"), abs=8)
    unit_scale_fraction = np.log(1 / 0.05) / np.log(2 / 0.05) + 0.004
    window.drag(
        1,
        Panel.get_control_point(scale_row, 0.1),
        Panel.get_control_point(scale_row, unit_scale_fraction),
        lambda image: measure_area(image, "green") > 0.9 * measure_area(initial_image, "green"),
    )
    window.move_cursor(*Panel.get_control_point(scale_row, unit_scale_fraction))
    window.wait_for_image(
        lambda image: np.array_equal(sample_scene_region(image), sample_scene_region(initial_image)),
        lambda: window.xdotool("click", 1),
    )


def test_m_cycles_to_mesh_mode(window, initial_image):
    window.xdotool("key", *"mmmmm")
    mesh_image = window.wait_for_image(lambda image: measure_area(image, "grey") > 5000)
    assert locate_centroid(mesh_image, "grey") == pytest.approx(locate_centroid(initial_image, "green"), abs=8)
    window.xdotool("key", "m")


def test_arrow_keys_cycle_views_with_photographs(window, run):
    capture = run.load_capture()
    for key, index in (("Right", 0), ("Left", 5)):
        window.xdotool("key", key)
        photograph = capture.views[index].load().rgb

        def is_photograph_shown(image, photograph=photograph):
            photograph_region = Image.fromarray(image[286:548, PANEL_WIDTH + 65 : PANEL_WIDTH + 414]).resize(
                (96, 72), Image.Resampling.BOX
            )
            return np.abs(np.asarray(photograph_region, float) - photograph)[14:].mean() < 4

        image = window.wait_for_image(is_photograph_shown)
        assert count_pixels(image[:280, PANEL_WIDTH:], "green") > 1000


def test_crop_is_applied_and_exported(window, run):
    window.xdotool("key", "c")
    window.wait_for_image(lambda image: image[50:, PANEL_WIDTH:, 2].any())
    window.move_cursor(*Panel.get_control_point(3, 0.497))
    window.xdotool("click", 1)
    window.wait_for_image(lambda image: measure_area(image, "green") > 1000 and not measure_area(image, "red"))
    window.xdotool("key", "Return")
    window.wait_until((window.working_directory / "toy-crop-1.ply").exists)
    saved_gaussians = load_scene(window.working_directory / "toy-crop-1.ply").gaussians
    assert len(saved_gaussians) == BALL_COUNT and not saved_gaussians.is_flat.any()
    window.xdotool("key", "c", "v", "v")
    window.wait_until(lambda: load_edits(run) == Edits())


def test_typed_distance_and_delete_key_are_saved_in_the_run(window, initial_image, run):
    window.xdotool("key", "v", "i")
    window.wait_for_image(lambda image: not measure_area(image, "green"))
    window.xdotool("key", "Delete")
    window.wait_until(lambda: load_edits(run).deletion)
    window.xdotool("key", "z", "v", "v")
    for hue in ("red", "green"):
        x, y = locate_centroid(initial_image, hue).round().astype(int)
        window.move_cursor(x, y)
        window.xdotool("click", 1)
        window.wait_for_image(lambda image, x=x, y=y: tuple(image[y, x]) == SELECTION_COLOUR)
    window.xdotool("key", "1", "period", "9", "BackSpace", "5", "Return")
    scale = window.wait_until(lambda: load_edits(run).scale)
    assert scale.metres_per_unit * np.linalg.norm(np.subtract(*scale.endpoints)) == pytest.approx(1.5)
    window.xdotool("key", "z", "v")
    window.wait_until(lambda: load_edits(run) == Edits())


def test_k_saves_keyframes(window, run):
    window.xdotool("key", "k", "k")
    path = window.working_directory / "toy-path-1.json"
    window.wait_until(lambda: path.exists() and len(json.loads(path.read_bytes())) == 2)
    pose = json.loads(path.read_bytes())[0]["camera_from_world"]
    assert np.allclose(pose, run.read_views()[0].camera.camera_from_world, atol=1e-6)


def test_viewport_follows_window_resize_and_panel_visibility(window, initial_image):
    offset = locate_centroid(initial_image, "green") - CENTRE
    window.xdotool("windowsize", window.id, PANEL_WIDTH + VIEWPORT_SIZE[0], VIEWPORT_SIZE[1] + 200)
    window.wait_for_image(lambda image: abs(locate_centroid(image, "green") - CENTRE - (0, 100) - offset).max() < 3)
    window.xdotool("windowsize", window.id, PANEL_WIDTH + VIEWPORT_SIZE[0], VIEWPORT_SIZE[1])
    window.xdotool("key", "Tab")
    window.wait_for_image(
        lambda image: not image[:100, :PANEL_WIDTH].any() and count_pixels(image[:, :PANEL_WIDTH], "red") > 1000
    )
    window.xdotool("key", "Tab")


@pytest.mark.parametrize("has_vulkan", [True, False])
def test_file_opens_with_or_without_vulkan_and_escape_exits_cleanly(desktop, run, tmp_path_factory, has_vulkan):
    working_directory = make_working_directory(tmp_path_factory)
    (path := working_directory.parent / "standalone.ply").write_bytes(run.scene_path.read_bytes())
    if has_vulkan:
        require_vulkan()
    drivers = (
        {}
        if has_vulkan
        else dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], str(working_directory / "none.json"))
    )
    with desktop.launch(VIEWER_CODE, [path, *ARGUMENTS], "standalone.ply", working_directory, **drivers) as window:
        window.move_cursor(*CENTRE)
        initial_image = window.wait_for_image(
            lambda image: measure_area(image, "red") > 1000 and measure_area(image, "green") > 1000
        )
        assert locate_centroid(initial_image, "red")[0] < locate_centroid(initial_image, "green")[0]
        assert count_pixels(initial_image[:100, :PANEL_WIDTH], "orange") > 100
        if not has_vulkan:
            window.xdotool("key", "o")
            window.wait_for_image(lambda image: measure_area(image, "red") > 1000 and not measure_area(image, "green"))
            window.xdotool("click", "--repeat", 4, "--delay", 1, 5)
            window.wait_for_image(lambda image: 0 < measure_area(image, "red") < measure_area(initial_image, "red") / 2)
            start = locate_centroid(initial_image, "red")[1]
            window.drag(
                3, CENTRE, CENTRE + np.array([0, 70]), lambda image: abs(locate_centroid(image, "red")[1] - start) > 40
            )
        window.xdotool("key", "Escape")
        assert window.process.wait(TIMEOUT_SECONDS) == 0
    assert not list(working_directory.iterdir())
