import re
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from scipy.ndimage import gaussian_filter

from taichi_ddgs.capture import Capture, Photo
from taichi_ddgs.capture.demo import demo_cameras
from taichi_ddgs.evaluate.images import psnr
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.geometry.framing import Subject
from taichi_ddgs.host.progress import ignore_progress
from taichi_ddgs.pages.photo_scores import render_pixel_grid, rotate_upright, score_photographs, subsample_image
from taichi_ddgs.pages.report_figures import draw_plan
from taichi_ddgs.pages.report_page import save_report_page
from taichi_ddgs.pages.weak_regions import find_weak_regions
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.render.shading import render_image
from tests.pages.browser import Tab
from tests.scenes import make_asymmetric_camera, make_random_gaussians, make_view

pytestmark = pytest.mark.usefixtures("cpu")

RADIUS = 50
UP = np.array([0.0, 0.0, 1.0])
WEAK_DIRECTION = np.array([0.8, 0.0, 0.6])
MARKUP_NAME = """<img src=x onerror="alert(1)"></title>{{ 7 * 7 }} & café.jpg"""


@pytest.fixture
def mesh():
    """A sphere with an interpolated cap of 5% of its area."""
    mesh = trimesh.creation.icosphere(4, RADIUS)
    mesh.vertex_attributes["support"] = (mesh.vertices @ WEAK_DIRECTION < 0.9 * RADIUS).astype(np.float32)
    return mesh


@pytest.fixture
def scene(mesh):
    count = len(mesh.vertices)
    colours = np.random.default_rng(0).uniform(0, 0.7, (count, 3))
    rotations = np.tile([1, 0, 0, 0], (count, 1))
    return Scene(
        Gaussians.from_values(mesh.vertices, np.full((count, 3), 2), rotations, [0.95] * count, colours), up=UP
    )


def make_views(scene):
    """Renders with noise, from a circle above the scene."""
    renderer, rng, views = Renderer(scene), np.random.default_rng(0), []
    for index, camera in enumerate(demo_cameras(24, 96, 72)):
        rgb = (render_image(renderer, camera) + rng.normal(0, 1, (72, 96, 3))).clip(0, 255).astype(np.uint8)
        views.append(make_view(camera, Photo(rgb), f"{index:02}.jpg"))
    return views


def replace_photo(view, rgb, name, **layers):
    return make_view(view.camera, Photo(rgb.clip(0, 255).astype(np.uint8), **layers), name)


def test_the_report_names_each_defect_and_needs_no_network(browser, scene, mesh, tmp_path):
    views = make_views(scene)
    views[3] = replace_photo(views[3], gaussian_filter(views[3].load().rgb, (2, 2, 0)), "blurred.jpg")
    views[7] = replace_photo(views[7], 1.4 * views[7].load().rgb, "bright.jpg")
    views[9] = replace_photo(views[9], np.roll(views[9].load().rgb, 6, axis=1), MARKUP_NAME)
    views[11] = replace_photo(views[11], np.zeros((72, 96, 3)), "masked.jpg", valid=np.zeros((72, 96), bool))
    views[12] = replace(views[12], held_out=True)
    capture = Capture(MARKUP_NAME, views, unposed={MARKUP_NAME: "It has <few> features."})
    history = [{"step": step, "loss_normal": 1 / step, "gaussians_2d": step, "test_psnr": 30} for step in (10, 20)]
    metrics = {"train_psnr": 31.26, "omissions": ["Left out: the <sky>."]}
    path = tmp_path / "report.html"
    save_report_page(scene, capture, path, mesh=mesh, metrics=metrics, history=history)

    with Tab(browser, path) as tab:
        page = tab.page
        advice = page.locator("ol li").all_inner_texts()
        for start, phrase in [
            ("1 of 25 photographs could not be posed", "overlap"),
            ("No photograph sees the underside", "from below"),
            ("Region A", "add texture"),
            ("blurred.jpg", "less sharp"),
            ("bright.jpg", "same exposure"),
            (MARKUP_NAME, "pose is wrong"),
        ]:
            assert [item for item in advice if item.startswith(start) and phrase in item], (start, advice)
        assert page.inner_text("h1") == MARKUP_NAME
        assert page.locator("table th, table td").all_inner_texts() == [MARKUP_NAME, "It has <few> features."]
        assert "Left out: the <sky>." in page.inner_text("ul")
        assert "31.3 dB" in page.inner_text("dl")

        captions = [text.split("\n") for text in page.locator(".thumbnails figcaption").all_inner_texts()]
        assert [name for name, _ in captions] == [view.name for view in views]
        assert [index for index, (_, score) in enumerate(captions) if score.endswith(", low")] == [3, 7, 9]
        assert captions[11][1] == "masked" and captions[12][1].endswith("held out")
        expected_psnr = psnr(Renderer(scene).render(views[0].camera).colour, views[0].load().rgb / 255)
        assert captions[0][1] == f"{expected_psnr:.1f} dB"
        assert page.locator("#plan a title").all_text_contents()[9].startswith(MARKUP_NAME)
        assert page.locator(".plot polyline").count() == 3

        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
        anchors = {anchor.get_attribute("href") for anchor in page.locator("a").all()}
        assert anchors <= {f"#{name}" for name in re.findall(r' id="([^"]+)"', path.read_text(encoding="utf-8"))}
        assert page.locator("script").count() == 0
        assert tab.requested_urls == tab.errors == []


def test_a_clean_capture_gets_only_the_advice_on_its_underside(scene, mesh, tmp_path):
    mesh.vertex_attributes["support"][:] = 1
    advice = save_report_page(scene, Capture("clean", make_views(scene)), tmp_path / "report.html", mesh=mesh)
    assert [item.finding for item in advice if "apart" not in item.finding] == [
        "No photograph sees the underside: the lowest is at an elevation of 22°."
    ]


def test_a_weak_region_is_located_and_shown_from_a_camera_that_faces_it(scene, mesh):
    scores = score_photographs(Renderer(scene), make_views(scene), ignore_progress)
    measured_fraction, regions = find_weak_regions(mesh, scores)
    assert measured_fraction == pytest.approx(0.95, abs=0.01)
    assert regions and all(region.centre @ WEAK_DIRECTION > 0.88 * RADIUS for region in regions)
    normal = regions[0].centre / RADIUS
    cosines = [-score.view.camera.rotation[2] @ normal for score in regions[0].observers]
    assert cosines[0] > 0.9 and min(cosines) > 0.2 and 4 < len(cosines) < len(scores)


def test_a_region_that_no_photograph_sees_is_not_reported(scene, mesh):
    mesh.vertex_attributes["support"] = (mesh.vertices[:, 2] > -0.95 * RADIUS).astype(np.float32)
    assert find_weak_regions(mesh, score_photographs(Renderer(scene), make_views(scene), ignore_progress))[1] == []


def test_the_plan_is_seen_from_above_and_contains_every_camera(scene):
    cameras = demo_cameras()
    plan = draw_plan(Renderer(scene), scene, Subject.from_scene(scene), cameras, UP)
    np.testing.assert_allclose(plan.camera.rotation[2], -UP, atol=1e-9)
    centre = np.array(plan.project_point(np.zeros(3)))
    for camera in cameras:
        position, axis = np.array(plan.project_point(camera.position)), np.array(plan.project_axis(camera))
        assert ((position > 0) & (position < (plan.camera.width, plan.camera.height))).all()
        assert axis @ (centre - position) > 0.99 * np.linalg.norm(axis) * np.linalg.norm(centre - position)


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
@pytest.mark.parametrize("projection", ["exact", "2dgs"])
def test_the_pixel_grid_equals_the_same_pixels_of_a_full_render(stride, projection):
    renderer, camera = Renderer(Scene(make_random_gaussians(0), projection)), make_asymmetric_camera()
    grid = render_pixel_grid(renderer, camera, stride)[1].colour
    np.testing.assert_allclose(grid, subsample_image(renderer.render(camera).colour, stride), atol=0.01)


@pytest.mark.parametrize("display_rotation", [0, 90, 180, 270])
def test_images_are_rotated_as_their_cameras_are(scene, display_rotation):
    renderer, camera = Renderer(scene), replace(demo_cameras(24, 48, 36)[0], display_rotation=display_rotation)
    rotated = rotate_upright(renderer.render(camera).colour, camera)
    np.testing.assert_allclose(rotated, renderer.render(camera.to_upright()).colour, atol=0.01)
