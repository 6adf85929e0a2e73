import base64
import hashlib
import json
import re
import time
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.images import psnr
from taichi_ddgs.formats import load_scene
from taichi_ddgs.formats.transform import rotate_and_scale_scene
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.pages import scene_page
from taichi_ddgs.pages.scene_page import IMPORT_MAP, save_scene_page
from taichi_ddgs.render.palette import COLOUR_2D, COLOUR_3D
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.render.shading import render_image
from tests.pages.browser import Tab, read_package_file
from tests.scenes import make_asymmetric_camera, make_random_gaussians

pytestmark = pytest.mark.usefixtures("cpu")

SIZE = 320, 240
UP = np.array([0.0, 0.0, 1.0])
MARKUP_NAME = """<img src=x onerror="document.title='x'"></title></script>{{ 7 * 7 }} & café"""


def make_scene(eye=(1.2, -2.6, 1.0), **settings):
    return Scene(make_random_gaussians(0, 150), up=UP, camera=make_asymmetric_camera(eye, *SIZE), **settings)


def render_expected_image(scene, camera=None):
    return render_image(Renderer(scene), camera or scene.camera) / 255


def wait_for_score(tab, compute_score, min_score):
    """Sorting is asynchronous, so the first frames after an input may differ."""
    deadline = time.monotonic() + 30
    while (score := compute_score(tab.capture_image())) < min_score:
        assert time.monotonic() < deadline, f"the page scores {score:.2f}, expected at least {min_score}"


def wait_for_image(tab, expected):
    wait_for_score(tab, lambda image: psnr(image, expected), 35)


def read_page_content(path):
    """The embedded scene and the initial camera."""
    text = path.read_text(encoding="utf-8")
    spz_path = path.with_suffix(".spz")
    spz_path.write_bytes(base64.b64decode(re.search(r"application/octet-stream;base64,([^<]+)", text)[1]))
    settings = json.loads(re.search(r'id="settings"[^>]*>([^<]+)', text)[1])
    return load_scene(spz_path), Camera.from_json(settings["camera"])


def test_the_page_matches_our_renderer_and_responds_to_mouse_and_touch(browser, tmp_path):
    scene, path = make_scene(), tmp_path / "scene.html"
    save_scene_page(scene, path, title=MARKUP_NAME)
    initial_image = render_expected_image(scene)

    # A drag by half the viewport's height is half a revolution about the up axis, which also removes the roll.
    pivot_depth = np.linalg.norm(read_page_content(path)[1].position) / np.exp(scene_page._MEDIAN_LOG_SCALE)
    pivot_depth *= np.median(np.exp(scene.gaussians.log_scales.max(axis=1)))
    pivot = scene.camera.position + pivot_depth * scene.camera.rotation[2]
    opposite_eye = pivot + (scene.camera.position - pivot) * (-1, -1, 1)
    opposite_pose = Camera.look_at(opposite_eye, pivot, UP, *SIZE).camera_from_world
    opposite_image = render_expected_image(scene, replace(scene.camera, camera_from_world=opposite_pose))
    assert psnr(initial_image, opposite_image) < 20

    with Tab(browser, path, SIZE, read_package_file, has_touch=True) as tab:
        page = tab.page
        assert tab.wait_for_state() == "ready"
        assert psnr(tab.capture_image(), initial_image) > 35
        assert page.title() == page.text_content("h1") == MARKUP_NAME

        page.click("#dimension")
        frame = Renderer(scene).render(scene.camera)
        hues = np.multiply.outer(frame.flat, COLOUR_2D) + np.multiply.outer(frame.alpha - frame.flat, COLOUR_3D)
        wait_for_score(tab, lambda image: np.corrcoef([(x @ (1, 0, -1)).ravel() for x in (image, hues)])[0, 1], 0.97)
        assert re.findall(r"\d+ \dD", page.inner_text("#legend")) == ["75 2D", "75 3D"]
        page.click("#dimension")

        page.mouse.move(100, 100)
        page.mouse.down()
        page.mouse.move(100 + SIZE[1] / 2, 100)
        page.mouse.up()
        wait_for_image(tab, opposite_image)
        page.click("#reset")
        wait_for_image(tab, initial_image)

        session = page.context.new_cdp_session(page)
        for event, x_values in (("touchStart", [100]), ("touchMove", [100 + SIZE[1] / 2]), ("touchEnd", [])):
            points = [{"x": x, "y": 100} for x in x_values]
            session.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": points})
        wait_for_image(tab, opposite_image)

        assert tab.errors == []
        assert sorted(tab.requested_urls) == sorted(IMPORT_MAP["integrity"])


@pytest.mark.parametrize(
    "settings",
    [{}, {"projection": "affine", "sort_order": "distance", "filter_variance": 2, "antialiased": True}],
    ids=["exact", "affine"],
)
def test_the_page_matches_our_renderer_inside_the_scene(browser, tmp_path, settings):
    """The reference is the embedded scene: at the near plane, rounding moves the edge of a splat across the image."""
    path = tmp_path / "scene.html"
    save_scene_page(make_scene((0.4, -0.7, 0.3), **settings), path)
    scene, camera = read_page_content(path)
    assert all(getattr(scene, name) == value for name, value in settings.items())
    with Tab(browser, path, SIZE, read_package_file) as tab:
        assert tab.wait_for_state() == "ready"
        assert psnr(tab.capture_image(), render_expected_image(scene, camera)) > 35


@pytest.mark.parametrize("is_offline", [True, False], ids=["offline", "modified renderer"])
def test_the_page_shows_a_still_image_if_the_renderer_cannot_be_loaded(browser, tmp_path, is_offline):
    def read_modified_file(url):
        return read_package_file(url) + (b";window.isModified = true;" if url.endswith("three.core.js") else b"")

    scene, path = make_scene(), tmp_path / "scene.html"
    save_scene_page(scene, path)
    with Tab(browser, path, SIZE, None if is_offline else read_modified_file) as tab:
        assert tab.wait_for_state() == "failed"
        assert "renderer could not be downloaded" in tab.page.inner_text("#status")
        assert psnr(tab.capture_image(), render_expected_image(scene)) > 30
        assert tab.page.evaluate("window.isModified") is None


def test_the_hashes_are_those_of_the_installed_packages():
    for url, integrity in IMPORT_MAP["integrity"].items():
        assert integrity == f"sha384-{base64.b64encode(hashlib.sha384(read_package_file(url)).digest()).decode()}", url


def test_the_page_holds_no_position_heading_or_scale(tmp_path):
    scene = make_scene()
    moved = rotate_and_scale_scene(scene, Rotation.from_rotvec([0.3, -1, 2]).as_matrix(), 1000)
    offset = np.array([4_512_345.0, 612_345.0, 4_412_345.0])
    moved = replace(moved, offset=offset, camera=moved.camera.recentred(-offset))
    for name, variant in (("original", scene), ("moved", moved)):
        save_scene_page(variant, tmp_path / f"{name}.html")
    (expected, expected_camera), (actual, camera) = (
        read_page_content(tmp_path / f"{name}.html") for name in ("original", "moved")
    )
    np.testing.assert_allclose(camera.rotation, expected_camera.rotation, atol=1e-6)
    np.testing.assert_allclose(
        actual.gaussians.means - camera.position, expected.gaussians.means - expected_camera.position, atol=1e-3
    )
    assert not actual.offset.any() and np.abs(actual.gaussians.means).max() < 1
    assert str(tmp_path) not in (tmp_path / "moved.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "camera",
    [
        None,
        replace(Camera.look_at((0, -3, 1), (0, 0, 0), (1, 0, 0), 48, 64), display_rotation=90),
        Camera.look_at((0, 0, 3), (0, 0, 0), (0, 1, 0), 64, 48),
    ],
    ids=["no camera", "rotated photograph", "straight down"],
)
def test_the_initial_camera_is_upright_and_faces_the_pivot(tmp_path, camera):
    save_scene_page(replace(make_scene(), camera=camera), tmp_path / "scene.html")
    scene, camera = read_page_content(tmp_path / "scene.html")
    assert camera.width > camera.height
    assert camera.rotation[0] @ scene.up == pytest.approx(0, abs=1e-9)
    assert camera.rotation[1] @ scene.up < 1e-9
    np.testing.assert_allclose(camera.project(np.zeros(3))[0], (camera.cx, camera.cy), atol=1e-6)


def test_gaussians_outside_the_range_of_the_format_are_reported(tmp_path):
    scene, lines = make_scene(), []
    scene.gaussians.means[0], scene.gaussians.log_scales[1] = 1e9, 20
    save_scene_page(scene, tmp_path / "scene.html", report=lines.append)
    assert len(read_page_content(tmp_path / "scene.html")[0].gaussians) == 148
    assert "Left out 2 Gaussians" in lines[0]


def test_too_many_gaussians_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(scene_page, "MAX_PAGE_GAUSSIANS", 100)
    with pytest.raises(DdgsError, match="1 to 100 Gaussians, and this scene has 150"):
        save_scene_page(make_scene(), tmp_path / "scene.html")
    assert not list(tmp_path.iterdir())


def test_a_title_with_undecodable_bytes_is_written(tmp_path):
    save_scene_page(make_scene(), tmp_path / "scene.html", title="caf\udce9")
    assert "<title>caf?</title>" in (tmp_path / "scene.html").read_text(encoding="utf-8")
