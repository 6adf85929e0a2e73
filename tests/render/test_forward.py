from dataclasses import replace

import numpy as np
import pytest

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.render import tiles
from taichi_ddgs.render.renderer import Renderer
from tests.reference import splatting
from tests.scenes import make_asymmetric_camera, make_random_gaussians


def make_renderer(gaussians, projection="exact", variance=0.3, **settings):
    """Its buffers always have the same capacity and SH degree, so that kernels compile once."""
    renderer = Renderer(Scene(make_random_gaussians(0, 1), projection, variance), differentiable=True)
    renderer.update(gaussians)
    renderer.settings = replace(renderer.settings, **{"near": 0.01} | settings)
    return renderer


def assert_frame_matches(frame, expected, tolerance=1e-3):
    """A pixel at an alpha or transmittance threshold may round either way, so a few may differ, slightly in colour."""
    error = np.abs(frame.channels - expected[: len(frame.channels)])
    assert (error > tolerance).any(axis=0).mean() < 0.004, error.max(axis=(1, 2))
    assert error[:4].max() < 0.01


def assert_matches_reference(gaussians, camera, projection="exact", variance=0.3, tolerance=1e-3, **settings):
    frame = make_renderer(gaussians, projection, variance, **settings).render(camera)
    expected, _ = splatting.render(gaussians, camera, projection=projection, variance=variance, near=0.01, **settings)
    assert expected[3].max() > 0.1
    assert_frame_matches(frame, expected, tolerance)
    return frame


def make_discs(means, scales, opacities, colours=(0.8, 0.4, 0.2), rotation=(1, 0, 0, 0)):
    count = len(means)
    columns = scales, rotation, colours
    scales, rotations, colours = (np.broadcast_to(column, (count, np.shape(column)[-1])) for column in columns)
    return Gaussians.from_values(np.array(means), scales, rotations, np.broadcast_to(opacities, count), colours)


@pytest.mark.parametrize("seed", range(3))
def test_unfiltered_frame_matches_dual_pluecker_formula(device, seed):
    assert_matches_reference(make_random_gaussians(seed), make_asymmetric_camera(), variance=0.0)


@pytest.mark.parametrize("projection", ["exact", "affine", "2dgs"])
def test_filtered_frame_matches_reference(device, projection):
    assert_matches_reference(make_random_gaussians(3, scales=(0.005, 0.35)), make_asymmetric_camera(), projection)


def test_plane_normals(device):
    assert_matches_reference(make_random_gaussians(4), make_asymmetric_camera(), plane_normals=True)


@pytest.mark.parametrize("projection", ["exact", "affine", "2dgs"])
@pytest.mark.parametrize("seed", range(4))
def test_camera_inside_the_scene(device, seed, projection):
    gaussians = make_random_gaussians(seed, scales=(0.05, 0.9), opacity_logits=(-4, -1))
    assert_matches_reference(gaussians, make_asymmetric_camera(eye=(0.3, -0.4, 0.2)), projection)


def test_outputs_and_sh_degree_limit_the_frame(device):
    gaussians, camera = make_random_gaussians(5), make_asymmetric_camera()
    expected, _ = splatting.render(replace(gaussians, sh=gaussians.sh[:, :4]), camera, variance=0.3)
    for outputs, channels in (("colour", 4), ("geometry", 10)):
        frame = make_renderer(gaussians, sh_degree=1).render(camera, outputs)
        assert len(frame.channels) == channels
        assert_frame_matches(frame, expected)


@pytest.mark.parametrize("z", [2, 0.3, 1e-5, 0, -1e-5, -0.3, -2])
def test_disc_is_rendered_as_its_centre_crosses_the_camera_plane(device, z):
    floor = make_discs([(0.2, 1, z)], (4, 0, 4), 0.95)
    camera = Camera(48, 40, 30, 30, 24, 20)
    frame = make_renderer(floor).render(camera)
    expected, _ = splatting.render(floor, camera, near=0.01)
    assert expected[3, -1].min() > 0.5
    assert not frame.alpha[:20].any()
    np.testing.assert_allclose(frame.alpha[26:], expected[3, 26:], atol=0.01)
    np.testing.assert_allclose(frame.mean_depth[26:], 30 / (np.mgrid[26:40, :48][0] - 19.5), rtol=0.01)


def test_centres_behind_the_camera_are_sorted_by_depth(device):
    discs = make_discs([(0, 1, -0.5), (0, 1, -2), (0, 1, -1)], (4, 0, 4), 0.9, np.eye(3))
    camera = Camera(48, 40, 30, 30, 24, 20)
    expected, _ = splatting.render(discs, camera, near=0.01)
    np.testing.assert_allclose(make_renderer(discs).render(camera).channels[:3, 26:], expected[:3, 26:], atol=0.01)


@pytest.mark.parametrize(("sort_order", "expected_channel"), [("depth", 0), ("distance", 1)])
def test_sort_order_decides_which_disc_is_in_front(device, sort_order, expected_channel):
    """The red disc has the smaller depth, and the green one the smaller distance."""
    discs = make_discs([(0.9, 0.4, 2), (0, 0, 2.1)], (3, 3, 0), 0.99, np.eye(3)[:2])
    colour = make_renderer(discs, sort_order=sort_order).render(Camera(48, 40, 30, 25, 20, 22)).colour
    assert colour[22, 26, expected_channel] > 0.9


def test_large_edge_on_disc_renders_as_a_line(device):
    camera = Camera(48, 40, 30, 30, 24, 20)
    for height in np.linspace(0, 0.05, 11):
        alpha = make_renderer(make_discs([(0, height, 2)], (0.4, 0, 0.4), 0.99)).render(camera).alpha
        assert alpha.max() > 0.3
        assert not alpha[:16].any() and not alpha[25:].any()


def test_filter_preserves_depth_slope_of_small_disc(device):
    camera = Camera(17, 17, 500, 500, 8.5, 8.5)
    disc = make_discs([(0, 0, 5)], (0.01, 0.01, 0), 0.9, rotation=(np.cos(np.pi / 8), 0, np.sin(np.pi / 8), 0))
    depth = make_renderer(disc).render(camera).mean_depth
    assert np.degrees(np.arctan2(depth[8, 7] - depth[8, 9], 2 * 5 / 500)) == pytest.approx(45, abs=1)


@pytest.mark.parametrize("count", [513, 1025, 1500, 9000])
def test_tile_list_longer_than_a_sort_chunk_is_sorted(device, count):
    """Only the nearest splats show, so a sorting error changes the colour. Many depths are equal."""
    rng = np.random.default_rng(count)
    means = np.c_[rng.uniform(-0.02, 0.02, (count, 2)), 2 + rng.integers(0, count // 4, count) / 1024]
    gaussians = make_discs(means, (0.5, 0.5, 0), 0.1, rng.uniform(size=(count, 3)))
    camera = Camera(6, 6, 40, 40, 3, 3)
    nearest = gaussians[np.argsort(gaussians.means[:, 2], kind="stable")[:120]]
    assert_frame_matches(make_renderer(gaussians).render(camera), splatting.render(nearest, camera, variance=0.3)[0])


def test_multi_pass_frame_equals_single_pass_frame(device):
    gaussians = make_random_gaussians(6, 8000, scales=(1, 2), opacity_logits=(-5.3, -5))
    camera = make_asymmetric_camera(width=90, height=70)
    single_pass, multi_pass = make_renderer(gaussians), make_renderer(gaussians[:0])
    multi_pass.update(gaussians)
    multi_pass.rasteriser.max_intersection_count = 1
    frame = single_pass.render(camera)
    assert single_pass.rasteriser.count_intersections() > 2**16
    assert frame.alpha.min() > 0.8
    np.testing.assert_array_equal(multi_pass.render(camera).channels, frame.channels)
    assert len(multi_pass.rasteriser._tile_ranges) > 1
    np.testing.assert_allclose(
        multi_pass.backward(frame).gaussians.sh, single_pass.backward(frame).gaussians.sh, atol=1e-3
    )


def test_binning_lists_few_uncovered_tiles(device):
    needle = make_discs([(0, 0, 4)], (0.6, 0.01, 0), 0.9, rotation=(np.cos(np.pi / 8), 0, 0, np.sin(np.pi / 8)))
    renderer = make_renderer(needle)
    alpha = renderer.render(Camera(128, 128, 150, 150, 64, 64)).alpha
    width, height = tiles.get_tile_size()
    covered_tile_count = alpha.reshape(-1, height, 128 // width, width).any(axis=(1, 3)).sum()
    assert covered_tile_count <= renderer.rasteriser.count_intersections() <= covered_tile_count + 2


def test_non_finite_gaussians_are_skipped(device):
    gaussians, camera = make_random_gaussians(7), make_asymmetric_camera()
    gaussians.means[0], gaussians.log_scales[1], gaussians.rotations_wxyz[2, 0] = np.nan, np.nan, np.inf
    gaussians.means[3], gaussians.opacity_logits[4:6] = np.inf, (-np.inf, np.inf)
    assert_frame_matches(
        make_renderer(gaussians).render(camera), splatting.render(gaussians[4:], camera, variance=0.3)[0]
    )


def test_empty_scene_renders_zeros(device):
    assert not make_renderer(make_random_gaussians(0, 0)).render(make_asymmetric_camera()).channels.any()


@pytest.mark.parametrize("length_scale", [1e-4, 1e4])
def test_frame_is_invariant_to_scene_scale_and_offset(device, length_scale):
    gaussians, camera = make_random_gaussians(8), make_asymmetric_camera()
    offset = np.array([5e6, -3e6, 100]) * length_scale
    scaled = replace(
        gaussians, means=gaussians.means * length_scale, log_scales=gaussians.log_scales + np.log(length_scale)
    )
    frame = Renderer(Scene(scaled, offset=offset), differentiable=True).render(
        camera.recentred(-offset / length_scale, 1 / length_scale)
    )
    frame.channels[7:10] /= np.array([length_scale, length_scale, length_scale**2])[:, None, None]
    assert_frame_matches(frame, splatting.render(gaussians, camera, variance=0.3)[0])


def test_upload_and_download_round_trip(device):
    gaussians = make_random_gaussians(9)
    downloaded = make_renderer(gaussians).rasteriser.buffers.download(len(gaussians))
    for name, values in vars(gaussians).items():
        np.testing.assert_array_equal(getattr(downloaded, name), values)


def test_image_over_max_pixels_is_rejected(cpu):
    with pytest.raises(DdgsError, match="limit"):
        make_renderer(make_random_gaussians(0)).render(Camera(10**5, 10**5, 1, 1, 0, 0))
