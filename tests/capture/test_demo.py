import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from taichi_ddgs.capture import load_capture, load_photos
from taichi_ddgs.capture.demo import surface_distance, surface_points, write_demo_capture
from taichi_ddgs.capture.demo_solids import trace_rays


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    write_demo_capture(directory, views=8, width=128, height=96)
    return load_capture(directory)


def test_surface_distance_at_known_points():
    above_sphere, torus_hole, over_corner, is_under_box = (30, 17, 47), (-3, -24, 12), (65, 56, 0), (-29, 19, -1)
    np.testing.assert_allclose(
        surface_distance([above_sphere, torus_hole, over_corner, is_under_box]), [3, np.hypot(17, 4) - 8, 5, 9]
    )


def test_surface_points_are_uniform_and_exclude_the_underside():
    points = surface_points(4000)
    assert len(points) == 4000
    assert surface_distance(points).max() < 1e-3
    assert (points[:, 2] < -9.99).mean() < 0.002
    on_box_top = (np.abs(points[:, 2] - 42) < 1e-6).sum() / (36 * 30)
    on_upper_sphere = ((points[:, 0] > 5) & (points[:, 2] > 22)).sum() / (2 * np.pi * 22**2)
    assert on_box_top == pytest.approx(on_upper_sphere, rel=0.25)


def test_ray_intersections_match_surface_and_mask(capture):
    assert len(capture.points) > 300 and np.median(surface_distance(capture.points)) < 0.3
    for view, photo in zip(capture.views, load_photos(capture.views), strict=True):
        eye = view.camera.position[:, None]
        rays = view.camera.unproject(view.camera.pixel_centres().reshape(-1, 2), 1).T - eye
        rays /= np.linalg.norm(rays, axis=0)
        distances = trace_rays(eye, rays)
        hit = np.isfinite(distances)
        assert surface_distance((eye + distances[hit] * rays[:, hit]).T).max() < 0.005
        assert (hit == photo.subject.ravel()).mean() > 0.99
        assert not photo.rgb[[0, -1]].any() and not photo.rgb[:, [0, -1]].any()


def test_views_are_photo_consistent_only_on_the_surface(capture):
    def compute_colour_error(points):
        colours = []
        for view in capture.views[:2]:
            pixels, _ = view.camera.project(points)
            colours.append(map_coordinates(view.load().rgb.mean(axis=2), pixels.T[::-1] - 0.5, order=1))
        return np.median(np.abs(colours[0] - colours[1]))

    points = surface_points(1000, views=8, min_views=8)
    assert compute_colour_error(points) < 0.5 * compute_colour_error(np.add(points, (0, 0, 5)))
