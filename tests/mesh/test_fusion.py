import weakref
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.mesh import fuse, tsdf
from tests.mesh.scenes import (
    FOOTPRINT,
    Ellipsoid,
    Floor,
    compute_colour,
    compute_vertex_errors,
    make_depth_map,
    make_depth_maps,
    make_orbit_cameras,
    transform_maps,
)

SPHERE = Ellipsoid()


def test_sphere_is_watertight_accurate_coloured_and_oriented_outwards(device, monkeypatch):
    monkeypatch.setattr(tsdf, "BLOCKS_PER_PAGE", 1000)
    mesh = fuse(make_depth_maps([SPHERE]))
    assert mesh.is_watertight and mesh.is_winding_consistent and mesh.euler_number == 2
    assert mesh.volume == pytest.approx(4 / 3 * np.pi, rel=0.005)
    assert compute_vertex_errors(mesh, [SPHERE]).mean() < 0.03 * FOOTPRINT
    assert abs(mesh.visual.vertex_colors[:, :3] - compute_colour(mesh.vertices)).mean() < 5
    assert FOOTPRINT < mesh.metadata["voxel"] < 1.5 * FOOTPRINT


@pytest.mark.parametrize(("scale", "shift"), [(1e3, 0), (1e-6, 0), (1, 5e9)])
def test_fusion_is_invariant_to_scale_and_translation(cpu, scale, shift):
    mesh = fuse(transform_maps(make_depth_maps([SPHERE]), scale, [shift] * 3))
    assert mesh.vertices.dtype == np.float64 and mesh.is_watertight
    assert abs(SPHERE.compute_distance((mesh.vertices - shift) / scale)).mean() < 0.03 * FOOTPRINT


@pytest.mark.parametrize("noise", [0.5, 3])
def test_noise_and_outliers_average_out_without_bias(cpu, noise):
    rng, maps = np.random.default_rng(0), make_depth_maps([SPHERE], count=30)
    for depth_map in maps:
        outliers = (rng.random(depth_map.depth.shape) < 0.01) * rng.normal(0, 0.3, depth_map.depth.shape)
        wave = np.sin(depth_map.camera.pixel_centres() @ rng.normal(0, 0.15, 2) + rng.uniform(0, 7))
        depth_map.depth[:] += (depth_map.depth > 0) * (noise * FOOTPRINT * wave + outliers)
    mesh = fuse(maps)
    assert compute_vertex_errors(mesh, [SPHERE]).mean() < 0.3 * noise * FOOTPRINT
    assert abs(SPHERE.compute_distance(mesh.vertices).mean()) < 0.1 * noise * FOOTPRINT
    assert mesh.area > 0.97 * 4 * np.pi


def test_thin_and_disconnected_parts_keep_their_size(cpu):
    rod, small_sphere = Ellipsoid(radii=(2 * FOOTPRINT, 2 * FOOTPRINT, 3)), Ellipsoid((0.6, 0, 0), 4 * FOOTPRINT)
    shapes = [rod, small_sphere, Ellipsoid(radii=5, is_hollow=True)]
    mesh = fuse(make_depth_maps(shapes, count=24, heights=(-1, 0, 1)), crop=np.array([[-1, -1, -0.5], [1, 1, 0.5]]))
    assert mesh.body_count == 2
    on_rod = mesh.vertices[mesh.vertices[:, 0] < 0.3]
    assert np.ptp(on_rod[:, 2]) > 0.9
    assert abs(rod.compute_distance(on_rod).mean()) < 0.25 * FOOTPRINT
    assert compute_vertex_errors(mesh, shapes).max() < FOOTPRINT


@pytest.mark.parametrize("mask", [None, "alpha", "subject"])
def test_floater_in_the_free_space_of_most_views_is_removed(cpu, mask):
    shapes = [Ellipsoid(radii=0.5)] + ([] if mask else [Ellipsoid(radii=5, is_hollow=True)])
    maps = make_depth_maps(shapes, mask, count=18)
    maps[:3] = [make_depth_map(depth_map.camera, [*shapes, Ellipsoid((0, 0, 0.85), 0.2)]) for depth_map in maps[:3]]
    mesh = fuse(maps, crop=np.array([[-2] * 3, [2] * 3]))
    assert compute_vertex_errors(mesh, shapes).max() < FOOTPRINT


def test_surface_seen_by_one_of_many_views_is_removed(cpu):
    maps = make_depth_maps([SPHERE])
    maps.append(make_depth_map(Camera.look_at((9, 0, 0), (12, 0, 0), (0, 0, 1), 96, 72), [Ellipsoid((13, 0, 0))]))
    assert compute_vertex_errors(fuse(maps), [SPHERE]).max() < FOOTPRINT
    assert compute_vertex_errors(fuse(maps[-1:]), [Ellipsoid((13, 0, 0))]).max() < FOOTPRINT


def test_depth_is_weighted_by_confidence(cpu):
    low_confidence_maps = [
        replace(depth_map, confidence=0.05 * depth_map.confidence)
        for depth_map in make_depth_maps([Ellipsoid(radii=1 + FOOTPRINT)])
    ]
    assert (
        compute_vertex_errors(fuse(make_depth_maps([SPHERE]) + low_confidence_maps), [SPHERE]).mean() < 0.1 * FOOTPRINT
    )


@pytest.mark.parametrize("mask", ["subject", "valid", "alpha"])
def test_masks_remove_the_background(cpu, mask):
    mesh = fuse(make_depth_maps([SPHERE, Floor(-0.6)], mask, heights=(0.5, 3)))
    assert compute_vertex_errors(mesh, [SPHERE]).max() < 3 * FOOTPRINT
    assert mesh.area > 0.95 * 2 * np.pi * 1.6


def test_unmasked_views_do_not_restore_masked_background(cpu):
    shapes, heights = [SPHERE, Floor(-0.6)], (2.5, 3)
    maps = make_depth_maps(shapes, "subject", heights=heights) + make_depth_maps(shapes, heights=heights, count=5)
    mesh = fuse(maps, crop=np.array([[-1.5] * 3, [1.5] * 3]))
    assert compute_vertex_errors(mesh, [SPHERE]).max() < 3 * FOOTPRINT


def test_invalid_depth_and_confidence_are_ignored(cpu):
    maps = make_depth_maps([SPHERE])
    for depth_map, invalid in zip(maps, [np.nan, np.inf, -1, 1e30], strict=False):
        depth_map.depth[30:34, 40:44] = invalid
    maps[5].confidence[30:34, 40:44] = np.nan
    mesh = fuse(maps)
    assert mesh.is_watertight and compute_vertex_errors(mesh, [SPHERE]).max() < FOOTPRINT


def test_room_is_oriented_inwards(cpu):
    room = Ellipsoid(radii=(3, 3, 2), is_hollow=True)
    mesh = fuse(make_depth_maps([room], count=36, heights=(-6, 0, 6), distance=0.5, size=(64, 64), fov=90))
    assert mesh.is_watertight
    assert mesh.volume == pytest.approx(-4 / 3 * np.pi * 18, rel=0.01)


def test_distant_background_is_coarse_and_subject_is_fine(cpu):
    shapes = [SPHERE, Floor(), Ellipsoid(radii=300, is_hollow=True)]
    maps = make_depth_maps(shapes, count=24, heights=(2.5,), fov=100, size=(128, 112))
    mesh, pixel = fuse(maps), 3.2 / maps[0].camera.fy
    distances = np.linalg.norm(mesh.vertices, axis=1)
    assert mesh.metadata["voxel"] < 1.5 * pixel
    assert np.median(compute_vertex_errors(mesh, shapes)[distances < 3]) < 0.05 * pixel
    assert (compute_vertex_errors(mesh, shapes) < pixel * np.maximum(distances, 3)).all()
    assert (distances > 290).sum() > 1000
    # Across the border between levels, the floor has no gap and little overlap.
    ring_areas = mesh.area_faces[abs(np.linalg.norm(mesh.triangles_center, axis=1) - 11) < 6]
    assert ring_areas.max() > 10 * ring_areas.min()
    assert 0.99 < ring_areas.sum() / (np.pi * (17**2 - 5**2)) < 1.15


def test_small_budget_coarsens_the_background_first(cpu):
    maps = make_depth_maps([SPHERE, Floor()], count=12, heights=(2.5,), fov=70)
    unlimited, limited = fuse(maps), fuse(maps, memory=24 << 20)
    assert len(limited.faces) < 0.6 * len(unlimited.faces) and limited.area > 0.8 * unlimited.area
    assert limited.metadata["voxel"] < 1.2 * unlimited.metadata["voxel"]


def test_forward_facing_capture_meshes_near_and_far_surfaces(cpu):
    shapes = [Ellipsoid((0, 4, 0), 0.7), Ellipsoid((0, 130, 0), 100)]
    cameras = [Camera.look_at((x, 0, z), (x, 1, z), (0, 0, 1), 96, 72) for x in (-0.4, 0, 0.4) for z in (-0.2, 0.2)]
    mesh = fuse([make_depth_map(camera, shapes) for camera in cameras])
    depths = mesh.vertices[:, 1]
    assert (depths < 5).sum() > 300 and (depths > 29).sum() > 300
    assert (compute_vertex_errors(mesh, shapes) < depths / cameras[0].fx).all()


def test_the_memory_budget_coarsens_the_voxel(cpu):
    mesh = fuse(make_depth_maps([SPHERE]), memory=1 << 20)
    assert mesh.metadata["voxel"] > 2 * FOOTPRINT
    assert mesh.is_watertight and compute_vertex_errors(mesh, [SPHERE]).mean() < 0.3 * FOOTPRINT


@pytest.mark.parametrize("voxel_footprints", [0.4, 4])
def test_voxel_size_and_crop_box_are_applied(cpu, voxel_footprints):
    crop = np.array([[0.5, -np.inf, -np.inf], [np.inf] * 3])
    mesh = fuse(make_depth_maps([SPHERE]), voxel=voxel_footprints * FOOTPRINT, crop=crop)
    assert mesh.metadata["voxel"] == voxel_footprints * FOOTPRINT
    assert 0.5 <= mesh.bounds[0, 0] < 0.5 + voxel_footprints * FOOTPRINT
    assert mesh.euler_number == 1
    assert KDTree(mesh.vertices).query([1, 0, 0])[0] < voxel_footprints * FOOTPRINT


def test_maps_are_fetched_twice_and_not_retained(cpu, monkeypatch):
    monkeypatch.setattr("taichi_ddgs.host.threads.count_threads", lambda: 1)
    cameras, live_maps, fetched_indices, progress_events = make_orbit_cameras(), weakref.WeakSet(), [], []

    class LazyMaps:
        def __len__(self):
            return len(cameras)

        def __getitem__(self, index):
            assert len(live_maps) <= 2  # the queue length of `map_in_parallel` with one thread
            fetched_indices.append(index)
            live_maps.add(depth_map := make_depth_map(cameras[index], [SPHERE]))
            return depth_map

    fuse(LazyMaps(), progress=lambda *event: progress_events.append(event))
    assert fetched_indices == 2 * list(range(len(cameras)))
    completed_stages = [stage for stage, done, total in progress_events if done == total]
    assert completed_stages == ["Finding the surface", "Fusing depth", "Extracting the surface"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"voxel": 0}, "positive"),
        ({"voxel": np.nan}, "positive"),
        ({"voxel": 1e-9}, r"too fine.*use 0\.0"),
        ({"voxel": FOOTPRINT, "memory": 1 << 20}, "too fine"),
        ({"voxel": 50}, "no surface wider"),
        ({"memory": 10}, "memory budget"),
        ({"crop": [[1, 0, 0], [0, 1, 1]]}, "two corners"),
        ({"crop": [[5, 5, 5], [6, 6, 6]]}, "crop box holds no surface"),
    ],
)
def test_invalid_options_raise_specific_errors(cpu, options, message):
    with pytest.raises(DdgsError, match=message):
        fuse(make_depth_maps([SPHERE]), **options)


def test_empty_mesh_error_names_the_cause(cpu):
    maps = make_depth_maps([SPHERE], count=4)
    masked_maps = [
        replace(depth_map, photo=replace(depth_map.photo, subject=depth_map.depth < 0)) for depth_map in maps
    ]
    empty_maps = [replace(depth_map, depth=0 * depth_map.depth) for depth_map in maps]
    for invalid, message in [
        ([], "any depth"),
        (empty_maps, "any depth"),
        (masked_maps, "masked out"),
        (maps[:1] + empty_maps, "no two views"),
    ]:
        with pytest.raises(DdgsError, match=message):
            fuse(invalid)


def test_depth_map_rejects_a_size_mismatch():
    depth_map = make_depth_maps([SPHERE], count=1)[0]
    with pytest.raises(ValueError, match="96×72"):
        replace(depth_map, depth=depth_map.depth.T)
