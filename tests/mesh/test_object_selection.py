import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.geometry.similarity import Similarity
from taichi_ddgs.mesh import object_selection
from taichi_ddgs.mesh.extract import Surface

VOXEL = 0.05
WORLD = Similarity(Rotation.from_rotvec([1, 2, 0.5]).as_matrix(), np.array([1e4, -2e4, 30]), 250.0)
"""From the frame in which the table is z = 0 to the capture's."""


@pytest.fixture(autouse=True)
def use_small_grid(monkeypatch):
    monkeypatch.setattr(object_selection, "_GRID_SIZE", 96)
    monkeypatch.setattr(object_selection, "_RANSAC_POINT_COUNT", 1000)
    monkeypatch.setattr(object_selection, "_RANSAC_TRIAL_COUNT", 40)


def make_box(low, high, edge_length=0.12):
    """Without its underside."""
    box = trimesh.creation.box(bounds=[low, high])
    vertices, faces = trimesh.remesh.subdivide_to_size(
        box.vertices, box.faces[box.face_normals[:, 2] > -1], edge_length
    )
    return trimesh.Trimesh(vertices, faces)


def select_in_world(parts, target_height=0.5):
    """Returns the selection, and the bounds of the selected faces in the table's frame."""
    mesh = trimesh.util.concatenate(parts)
    vertices = mesh.vertices + np.random.default_rng(0).normal(0, 0.003, mesh.vertices.shape)
    mesh = trimesh.Trimesh(WORLD.transform_points(vertices), mesh.faces, process=False)
    cameras = [
        Camera.look_at((4 * np.sin(angle), -4 * np.cos(angle), 2.5), (0, 0, target_height), (0, 0, 1), 80, 60, 35)
        for angle in np.arange(12) * np.pi / 6
    ]
    tilted_up = WORLD.rotation @ np.array([0.28, 0, 0.96])
    selection = object_selection.select_object(
        Surface.from_trimesh(mesh), [*map(WORLD.transform_camera, cameras)], tilted_up, VOXEL * WORLD.scale
    )
    selected = vertices[mesh.faces[selection.is_selected]].reshape(-1, 3)
    return selection, np.array([selected.min(axis=0), selected.max(axis=0)])


BOX_BOUNDS = np.array([[-0.5, -0.3, 0], [0.5, 0.3, 1]])


def test_flat_topped_object_is_separated_from_table_floor_and_neighbour():
    table, floor = make_box((-2.5, -2.5, -0.2), (2.5, 2.5, 0)), make_box((-6, -6, -2.1), (6, 6, -2), 0.4)
    selection, bounds = select_in_world([make_box(*BOX_BOUNDS), table, floor, make_box((1.7, 1, 0), (2.1, 1.4, 0.5))])
    np.testing.assert_allclose(bounds, BOX_BOUNDS, atol=0.08)
    np.testing.assert_allclose(selection.transform.rotation @ WORLD.rotation, np.eye(3), atol=0.05)
    np.testing.assert_allclose(selection.transform.rotation[2] @ WORLD.rotation, (0, 0, 1), atol=0.002)
    np.testing.assert_allclose(WORLD.invert().transform_points(selection.transform.origin), 0, atol=0.08)
    points = [(0, 0, 0.6), (0.51, 0, 0.5), (0.7, 0, 0), (1.9, 1.2, 0.5), (0, 0, 1.6)]
    assert selection.contains_points(WORLD.transform_points(points)).tolist() == [True, True, False, False, False]


def test_narrow_pedestal_that_leaves_the_frame_is_removed():
    _, bounds = select_in_world([make_box(*BOX_BOUNDS), make_box((-0.9, -0.9, -2.5), (0.9, 0.9, 0))])
    np.testing.assert_allclose(bounds, BOX_BOUNDS, atol=0.08)


def test_plinth_that_the_photographs_frame_is_kept():
    plinth, table = make_box((-0.8, -0.8, -0.25), (0.8, 0.8, 0)), make_box((-3, -3, -0.4), (3, 3, -0.25))
    _, bounds = select_in_world([make_box(*BOX_BOUNDS), plinth, table], target_height=0.2)
    np.testing.assert_allclose(bounds, [[-0.8, -0.8, -0.25], [0.8, 0.8, 1]], atol=0.08)


def test_object_without_a_table_is_kept_whole():
    selection, _ = select_in_world([make_box(*BOX_BOUNDS)])
    assert selection.is_selected.all()


@pytest.mark.parametrize("degrees", [-30, 20])
def test_rectangular_footprint_sets_the_heading(degrees):
    box = make_box(*BOX_BOUNDS).apply_transform(trimesh.transformations.rotation_matrix(np.radians(degrees), (0, 0, 1)))
    selection, _ = select_in_world([box, make_box((-3, -3, -0.2), (3, 3, 0))])
    extents = np.ptp(selection.compute_bounds(), axis=0) - 2 * selection.margin
    np.testing.assert_allclose(extents[:2] / WORLD.scale, (1, 0.6), atol=0.03)


def test_round_object_faces_the_first_camera():
    sphere = trimesh.creation.icosphere(4, 0.5).apply_translation((0, 0, 0.5))
    selection, _ = select_in_world([sphere, make_box((-3, -3, -0.2), (3, 3, 0))])
    np.testing.assert_allclose(selection.transform.rotation @ WORLD.rotation, np.eye(3), atol=0.03)


def test_widest_plane_levels_an_object_whose_support_was_not_measured():
    stray_patch = make_box((-1.9, -0.6, -0.85), (-0.9, 0.6, -0.8), 0.05)
    stray_patch.apply_transform(trimesh.transformations.rotation_matrix(0.2, (1, 0, 0)))
    selection, bounds = select_in_world([make_box(*BOX_BOUNDS), stray_patch, make_box((-3, -3, -1.6), (3, 3, -1.5))])
    np.testing.assert_allclose(bounds, BOX_BOUNDS, atol=0.02)
    np.testing.assert_allclose(selection.transform.rotation[2] @ WORLD.rotation, (0, 0, 1), atol=0.002)


def test_mesh_that_no_camera_faces_is_rejected():
    with pytest.raises(DdgsError, match="no camera faces"):
        select_in_world([make_box((0, 0, 50), (1, 1, 51))])
