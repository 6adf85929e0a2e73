import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.formats.settings import build_default_scene
from taichi_ddgs.gaussians import Gaussians
from taichi_ddgs.geometry.up_direction import find_ground_plane
from taichi_ddgs.pipeline.run import RunView
from taichi_ddgs.viewer.camera_paths import make_turntable
from taichi_ddgs.viewer.scene_source import SceneSource, fit_camera_to_size, open_source
from tests.scenes import make_asymmetric_camera

Y_DOWN = np.array([0.0, -1, 0])


def make_source(points, size=0.01, brightness=0.5):
    count = len(points)
    colours = np.broadcast_to(np.reshape(brightness, (-1, 1)), (count, 3))
    gaussians = Gaussians.from_values(points, np.full((count, 3), size), np.ones((count, 4)), [0.8] * count, colours)
    return SceneSource("test", build_default_scene(gaussians))


def sample_sphere(count, seed=0):
    points = np.random.default_rng(seed).normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


@pytest.mark.parametrize("size", [(640, 480), (300, 900)])
@pytest.mark.parametrize(("scene_scale", "outlier_count"), [(1, 0), (1e-6, 200), (1e6, 200), (1, 2000)])
def test_subject_fills_initial_view_despite_floaters_or_background(scene_scale, outlier_count, size):
    subject = scene_scale * (sample_sphere(5000) + 30)
    outliers = scene_scale * sample_sphere(outlier_count, 1) * np.geomspace(100, 1e4, outlier_count)[:, None]
    pixels, depths = (
        make_source(np.r_[subject, outliers], scene_scale / 100).compute_initial_camera(*size).project(subject)
    )
    assert (depths > 0).all() and (pixels > 0).all() and (pixels < size).all()
    assert (np.ptp(pixels, axis=0) / size).max() > 0.7


@pytest.mark.parametrize("points", [[(1, 2, 3)], [(1, 2, 3)] * 2000, [(0, 0, 0), (0, 1, 0)]])
def test_degenerate_scene_is_in_view(points):
    pixels, depths = make_source(np.array(points, float)).compute_initial_camera(64, 48).project(np.array(points))
    assert (depths > 0).all() and (pixels > 0).all() and (pixels < (64, 48)).all()


@pytest.mark.parametrize("degrees", [0, 3, 20, 45])
def test_tilted_ground_is_levelled(degrees):
    ground = np.random.default_rng(0).uniform(-2, 2, (3000, 3)) * (1, 0.005, 1)
    tilt = Rotation.from_euler("yx", [30, degrees], degrees=True)
    up = make_source(tilt.apply(np.r_[ground, 0.6 * (sample_sphere(3000) + Y_DOWN)])).up
    assert up == pytest.approx(tilt.apply(Y_DOWN) if degrees > 5 else Y_DOWN, abs=0.01)


@pytest.mark.parametrize(
    ("light", "up"), [((0, 0, 1), (0, 0, 1)), ((0, -0.5, 0.85), Y_DOWN), ((1, 0, 0), Y_DOWN), ((0, 0, 0), Y_DOWN)]
)
def test_z_is_up_only_if_lit_from_z_and_not_from_minus_y(light, up):
    points = sample_sphere(5000)
    assert make_source(points, brightness=0.5 + 0.4 * points @ light).up == pytest.approx(up)


def test_ground_plane_is_found_under_a_denser_object_and_not_in_a_sphere():
    ground = np.random.default_rng(0).uniform(-2, 2, (400, 3)) * (1, 0.001, 1)
    tilt = Rotation.from_euler("yx", [30, 20], degrees=True)
    sizes = np.repeat([[0.1], [0.01]], [400, 5000], axis=0)
    source = make_source(tilt.apply(np.r_[ground, sample_sphere(5000) + Y_DOWN]) + 7, sizes)
    plane = find_ground_plane(source.subject, Y_DOWN)
    assert plane.normal == pytest.approx(tilt.apply(Y_DOWN), abs=1e-3)
    assert plane.compute_signed_distances(np.full(3, 7)) == pytest.approx(0, abs=1e-3)
    assert find_ground_plane(make_source(sample_sphere(5000)).subject, Y_DOWN) is None


def test_stored_up_direction_is_kept():
    source = make_source(sample_sphere(5000), brightness=0.5 + 0.4 * sample_sphere(5000)[:, 2])
    source.scene.up = np.array([2.0, 0, 0])
    assert source.up == pytest.approx((1, 0, 0))
    assert source.compute_initial_camera(64, 48).rotation[1] @ source.up < -0.9


@pytest.mark.parametrize("size", [(200, 100), (100, 200)])
def test_fitted_camera_tightly_contains_original_view(size):
    camera = make_asymmetric_camera()
    corners = camera.unproject(np.array([[0, 0], [camera.width, camera.height]]), 1.0)
    pixel_min, pixel_max = fit_camera_to_size(camera, *size).project(corners)[0]
    assert pixel_min.min() == pytest.approx(0, abs=1e-9) and pixel_min + pixel_max == pytest.approx(size)


def make_run_source(points, eyes, targets):
    source = make_source(points)
    cameras = [Camera.look_at(eye, target, Y_DOWN, 64, 48) for eye, target in zip(eyes, targets, strict=True)]
    source.views, source.up_override = [RunView("view", camera, False) for camera in cameras], Y_DOWN
    return source


RING = np.array([(np.sin(angle), 0, np.cos(angle)) for angle in np.arange(24) * np.pi / 12])


def test_turntable_keeps_an_off_centre_subject_in_view_before_a_denser_background():
    targets = np.random.default_rng(0).normal(0, 0.1, (24, 3))
    targets[0], targets[5] = (1.4, 0, 0), (9, 0, 9)
    points = np.r_[0.5 * sample_sphere(500), 20 * sample_sphere(20_000, 1)]
    source = make_run_source(points, 4 * RING + Y_DOWN, targets)
    pixels, depths = zip(*(camera.project(np.zeros(3)) for camera in make_turntable(source, 8, (64, 48))), strict=True)
    assert np.ptp(pixels, axis=0).max() < 3 and np.ptp(depths) < 0.2


@pytest.mark.parametrize("layout", ["parallel", "outward"])
def test_pivot_is_on_the_scene_if_cameras_do_not_converge(layout):
    directions = RING if layout == "outward" else np.tile((0, 0, 1), (24, 1))
    source = make_run_source(10 * sample_sphere(5000), RING, RING + directions)
    camera = source.compute_initial_camera(64, 48)
    assert source.compute_pivot(camera) == pytest.approx((0, 0, 10), abs=0.5)


def test_real_files_open_upright_and_in_view(real_data):
    expected_ups = {"chair.splat": (0, 0, 1), "khr_splats.glb": (0, 1, 0), "well_v2_sh3.spz": (0.17, -0.81, -0.57)}
    for path in (real_data / "splats").iterdir():
        source = open_source(path)
        pixels, depths = source.compute_initial_camera(640, 480).project(source.scene.gaussians.means)
        assert source.up == pytest.approx(expected_ups.get(path.name, Y_DOWN), abs=0.05), path
        assert ((depths > 0) & (pixels > 0).all(axis=1) & (pixels < (640, 480)).all(axis=1)).mean() > 0.9, path
