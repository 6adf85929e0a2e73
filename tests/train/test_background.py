"""What a finished scene draws beyond the trained Gaussians."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from taichi_ddgs.camera import Camera
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.images.cache import CLEAR
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.stereo.data_types import MIN_DEPTH_TOLERANCE, StereoResult
from taichi_ddgs.stereo.hole_filling import BACKGROUND_DEPTH_FACTOR
from taichi_ddgs.stereo.plane_extension import extend_plain_plane
from taichi_ddgs.train.models.background import fit_background
from tests.stereo.scenes import compute_plane_depth, compute_plane_points, compute_square_mask, make_floor_maps

GAINS = np.linspace(0.8, 1.2, 6)[:, None].repeat(3, axis=1)


def make_sky_stereo(colour):
    """Photographs, with `GAINS`, of nothing but `colour`."""
    maps = make_floor_maps(lambda points: False, width=48)
    for view, gains in zip(maps, GAINS, strict=True):
        view.colours[..., :3] = (gains * colour).round()
    return StereoResult(maps, MIN_DEPTH_TOLERANCE)


def render_translucent_grey(camera):
    shape = camera.height, camera.width
    return SimpleNamespace(colour=np.full((*shape, 3), 0.05), alpha=np.full(shape, 0.25), median_depth=np.zeros(shape))


@pytest.mark.parametrize("colour", [(90, 140, 200), (200, 60, 40)])
def test_background_supplies_the_colour_that_renders_lack_also_beside_the_photographs(cpu, colour):
    gaussians = fit_background(make_sky_stereo(colour), GAINS, render_translucent_grey, 4000)
    assert len(gaussians) <= 4000 and np.linalg.norm(gaussians.means, axis=1).min() > BACKGROUND_DEPTH_FACTOR
    renderer = Renderer(Scene(gaussians), differentiable=True)
    for target in ((0, 0, 0), (1, 0, 0)):
        frame = renderer.render(Camera.look_at((0, 0, 1), target, (0, 1, 0), 32, 32, 20), "colour")
        np.testing.assert_allclose(0.05 + 0.75 * frame.colour, np.full((32, 32, 3), colour) / 255, atol=0.03)
    assert not renderer.render(Camera.look_at((0, 0, 1), (0, 0, 2), (0, 1, 0), 32, 32, 20), "colour").alpha.any()


def test_black_or_transparent_background_gets_no_gaussians(cpu):
    assert not fit_background(make_sky_stereo((0, 0, 0)), GAINS, render_translucent_grey, 4000)
    stereo = make_sky_stereo((90, 140, 200))
    stereo.maps[3].colours[0, 0, 3] = CLEAR
    assert not fit_background(stereo, GAINS, render_translucent_grey, 4000)


def test_plain_plane_is_extended_until_a_view_sees_through_it(cpu):
    maps = make_floor_maps(lambda points: compute_square_mask(points, 0.2), width=96)
    for view in maps:  # beyond x = 0.3, the views see a measured floor at z = -0.5
        is_beyond_edge = compute_plane_points(view.camera)[..., 0] > 0.3
        view.depth[is_beyond_edge], view.is_measured = (
            compute_plane_depth(view.camera, -0.5)[is_beyond_edge],
            is_beyond_edge,
        )
    stereo = StereoResult(maps, MIN_DEPTH_TOLERANCE)
    plane, is_observed = extend_plain_plane(stereo)
    np.testing.assert_allclose(plane.points[:, 2], 0, atol=1e-4)
    np.testing.assert_allclose(plane.colours, 200 / 255)
    assert not compute_square_mask(plane.points, 0.19).any() and plane.points[is_observed, 0].max() < 0.32
    assert is_observed[compute_square_mask(plane.points, 0.29)].all() and plane.points[~is_observed, 0].min() < -0.6
    measured_maps = [replace(view, is_measured=view.depth > 0) for view in maps]
    assert not len(extend_plain_plane(replace(stereo, maps=measured_maps))[0])
