import numpy as np

from taichi_ddgs.formats import filter_scene
from tests.formats.scene_fixtures import assert_identical, make_trained_scene


def test_box_is_in_world_coordinates_and_settings_are_kept():
    scene = make_trained_scene()
    x, _, z = scene.gaussians.means.T
    corners = scene.offset + np.array([[0.1, np.inf, -5], [0.6, -np.inf, 0]])
    part = filter_scene(scene, box=corners, min_opacity=0.5)
    expected = (x > 0.1) & (x < 0.6) & (z < 0) & (scene.gaussians.opacity_logits > 0)
    assert expected.any()
    assert_identical(part.gaussians, scene.gaussians[expected])
    assert (part.camera, part.filter_variance, len(scene.gaussians)) == (scene.camera, 0.1, 300)


def test_default_filter_keeps_transparent_gaussians():
    scene = make_trained_scene()
    scene.gaussians.opacity_logits[0] = -np.inf
    assert_identical(filter_scene(scene).gaussians, scene.gaussians)
