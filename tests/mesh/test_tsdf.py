import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from taichi_ddgs.host.progress import ignore_progress
from taichi_ddgs.mesh import sampling
from taichi_ddgs.mesh.block_layout import BLOCK_SIZE, pack_keys, plan_block_layout, unpack_keys
from taichi_ddgs.mesh.extract import extract_surface
from taichi_ddgs.mesh.occupancy import estimate_occupancy
from taichi_ddgs.mesh.tsdf import CONFIRMED, FREE_SPACE, MAX_SUPPORT, TRUNCATION, TsdfVolume, VoxelBlocks
from tests.mesh.scenes import FOOTPRINT, Ellipsoid, Floor, make_depth_map, make_depth_maps, make_orbit_cameras


def make_block_grid(*axis_ranges):
    """Block keys, and the positions of their voxels."""
    keys = pack_keys(np.array(list(itertools.product(*axis_ranges))))
    return keys, BLOCK_SIZE * unpack_keys(keys)[:, None, None, None] + np.moveaxis(np.indices((BLOCK_SIZE,) * 3), 0, -1)


def test_upload_writes_depth_slant_colour_and_subject_channels(device):
    depth_map = make_depth_map(make_orbit_cameras(heights=(3,))[0], [Floor(0)], "subject")
    pixels = sampling.upload_depth_map(depth_map, np.ones(3), 0.5)[0].to_numpy()
    np.testing.assert_allclose(pixels[..., sampling.DEPTH], 2 * depth_map.depth, rtol=1e-6)
    np.testing.assert_allclose(
        pixels[2:-2, :, sampling.SLANT], depth_map.camera.position[2] / depth_map.depth[2:-2], rtol=0.005
    )
    np.testing.assert_array_equal(pixels[..., sampling.COLOUR :], depth_map.photo.rgb)
    assert (pixels[..., sampling.SUBJECT] == 1).all()


def test_one_view_of_a_plane_gives_point_to_plane_distances(device):
    keys, voxels = make_block_grid(range(-2, 2), range(-2, 2), range(-2, 2))
    volume, voxel_size = TsdfVolume(keys, 1), 2 * FOOTPRINT
    depth_map = make_depth_map(make_orbit_cameras(heights=(3,))[0], [Floor(0.3 * voxel_size)])
    volume.integrate(*sampling.upload_depth_map(depth_map, np.zeros(3), voxel_size))
    blocks, expected = volume.move_to_host(min_view_count=1), voxels[..., 2] - 0.3
    is_in_band = abs(expected) < TRUNCATION
    np.testing.assert_allclose(blocks.distances[is_in_band], expected[is_in_band], atol=0.005)
    assert (blocks.states[is_in_band] == CONFIRMED).all()
    assert (blocks.states[expected > TRUNCATION] == FREE_SPACE).all()
    assert np.isnan(blocks.distances[expected < -TRUNCATION]).all()


def test_support_is_the_weighted_fraction_of_the_views_that_measured_a_voxel(device):
    """One camera with several confidences, so that the other factors of the weights cancel."""
    (keys, voxels), rng = make_block_grid(*[range(-2, 2)] * 3), np.random.default_rng(0)
    volume, confidences = TsdfVolume(keys, 1), np.array([1, 0.5, 0.2])
    depth_map = make_depth_map(make_orbit_cameras(heights=(9,))[0], [Floor(-0.3 * FOOTPRINT)])
    supports = rng.choice(
        [sampling.UNSUPPORTED, sampling.INTERPOLATED, sampling.MEASURED], (3, 72, 96), p=[0.4, 0.1, 0.5]
    )
    for confidence, support in zip(confidences, supports, strict=True):
        edited_map = replace(depth_map, confidence=confidence * depth_map.confidence, support=support)
        volume.integrate(*sampling.upload_depth_map(edited_map, np.zeros(3), FOOTPRINT))
    blocks, is_on_floor = volume.move_to_host(min_view_count=1), voxels[..., 2] == 0

    def sample_weighted_mean(images):
        pixels = depth_map.camera.project(voxels[is_on_floor] * FOOTPRINT)[0] - 0.5
        return map_coordinates(np.average(images, axis=0, weights=confidences), pixels.T[::-1], order=1)

    expected = MAX_SUPPORT * sample_weighted_mean(supports == sampling.MEASURED)
    np.testing.assert_allclose(blocks.support[is_on_floor], expected, atol=0.501)
    assert (expected > MAX_SUPPORT * 0.75).any()  # sets the sign bit of the packed word
    votes = sample_weighted_mean([replace(depth_map, support=support).compute_subject_votes() for support in supports])
    assert (votes < 0).any()
    np.testing.assert_array_equal(blocks.states[is_on_floor] == CONFIRMED, votes >= 0)


def test_depth_discontinuities_are_not_interpolated(device):
    shapes, (keys, voxels) = [Ellipsoid(radii=0.3), Floor(-0.6)], make_block_grid(*[range(-5, 5)] * 3)
    volume = TsdfVolume(keys, 1)
    depth_map = make_depth_map(make_orbit_cameras(heights=(9,))[0], shapes)
    volume.integrate(*sampling.upload_depth_map(depth_map, np.zeros(3), FOOTPRINT))
    on_surface = voxels[abs(volume.move_to_host(min_view_count=1).distances) < 0.5] * FOOTPRINT
    assert len(on_surface) > 1000
    assert np.min([abs(shape.compute_distance(on_surface)) for shape in shapes], axis=0).max() < 1.5 * FOOTPRINT


def test_chunks_of_a_random_field_weld_without_cracks():
    keys, voxels = make_block_grid(*[range(-3, 3)] * 3)
    distances = np.random.default_rng(0).normal(size=voxels.shape[:-1]).astype(np.float32)
    distances[(abs(voxels) > 9).any(axis=-1)] = 1
    colours, states = np.zeros(voxels.shape, np.uint8), np.full(distances.shape, CONFIRMED)
    faces = extract_surface(
        VoxelBlocks(keys, distances, colours, states, 0 * states, TRUNCATION), ignore_progress
    ).faces
    assert len(faces) > 10_000
    edges = np.c_[faces.ravel(), np.roll(faces, 1, axis=1).ravel()]
    assert set(map(tuple, edges)) == set(map(tuple, edges[:, ::-1]))


def test_occupancy_and_layout_respect_budgets_and_cover_the_samples():
    depth_maps = make_depth_maps([Ellipsoid(), Ellipsoid(radii=40, is_hollow=True)], count=6)
    occupancy = estimate_occupancy(depth_maps, None, 1500, ignore_progress)
    layout = plan_block_layout(occupancy, None, 600, require_two_views=False)
    assert len(occupancy.cells) <= 3000 and sum(map(len, layout.levels.values())) <= 600
    for depth_map in depth_maps:
        points = depth_map.camera.unproject(depth_map.camera.pixel_centres(), depth_map.depth).reshape(-1, 3)
        coverage_masks = [
            np.isin(pack_keys(((points - layout.origin) // (BLOCK_SIZE * scale * layout.voxel_size)).astype(int)), keys)
            for scale, keys in layout.levels.items()
        ]
        assert np.any(coverage_masks, axis=0).mean() > 0.99


def test_close_frontal_view_outweighs_a_distant_oblique_one(cpu):
    keys, voxels = make_block_grid(*[range(-1, 1)] * 3)
    volume = TsdfVolume(keys, 1)
    for height, distance, floor_height in ((30, 3, 0), (2, 5, 0.5 * FOOTPRINT)):
        depth_map = make_depth_map(make_orbit_cameras(heights=(height,), distance=distance)[0], [Floor(floor_height)])
        volume.integrate(*sampling.upload_depth_map(depth_map, np.zeros(3), FOOTPRINT))
    assert abs(volume.move_to_host(min_view_count=1).distances[voxels[..., 2] == 0]).max() < 0.1


def test_truncation_band_widens_with_depth_noise(cpu):
    keys, voxels = make_block_grid(*[range(-2, 2)] * 3)
    volume = TsdfVolume(keys, 1, depth_noise=4)
    depth_map = make_depth_map(make_orbit_cameras(heights=(30,))[0], [Floor(0)])
    volume.integrate(*sampling.upload_depth_map(depth_map, np.zeros(3), FOOTPRINT))
    np.testing.assert_allclose(volume.move_to_host(min_view_count=1).distances[voxels[..., 2] == -4], -4, atol=0.01)


@pytest.mark.parametrize(("inner_distance", "has_faces"), [(-0.5, True), (-2.0, False)])
def test_jump_from_far_inside_to_free_space_is_not_a_surface(inner_distance, has_faces):
    keys, voxels = make_block_grid([0], [0], [0])
    is_inner = voxels[..., 2] < 2
    distances, states = np.where(is_inner, inner_distance, 1), np.where(is_inner, CONFIRMED, FREE_SPACE)
    blocks = VoxelBlocks(keys, distances, np.zeros(voxels.shape, np.uint8), states, 0 * states, TRUNCATION)
    assert (len(extract_surface(blocks, ignore_progress).faces) > 0) == has_faces
