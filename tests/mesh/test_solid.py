import numpy as np
import pytest
import trimesh

from taichi_ddgs.evaluate.distances import distances_to_mesh
from taichi_ddgs.mesh import solid
from taichi_ddgs.mesh.repair import repair_mesh
from tests.mesh.checks import assert_solid


def make_sphere(centre, radius, is_kept=lambda centroids: centroids[:, 2] > 0):
    sphere = trimesh.creation.icosphere(4 if radius > 8 else 3, radius).apply_translation(centre)
    sphere.update_faces(is_kept(sphere.triangles_center))
    sphere.remove_unreferenced_vertices()
    return sphere


def build_checked_solid(surface):
    """With a voxel of 1."""
    vertices, faces = solid.build_solid(np.array(surface.vertices), np.array(surface.faces), 1.0)
    vertices, faces, _ = repair_mesh(*solid.simplify_solid(vertices, faces, 1.0))
    assert_solid(vertices, faces)
    return trimesh.Trimesh(vertices, faces, process=False)


@pytest.mark.parametrize("coarse_cell_count", [10**6, 2000])
def test_dome_with_a_hole_is_closed_with_a_flat_base(monkeypatch, coarse_cell_count):
    monkeypatch.setattr(solid, "_MAX_COARSE_CELL_COUNT", coarse_cell_count)
    dome = make_sphere((0, 0, 0), 15, lambda points: (points[:, 2] > 0.5) & (points @ (0.6, 0, 0.8) < 14))
    mesh = build_checked_solid(dome)
    assert distances_to_mesh(dome.vertices, mesh).max() < 0.5
    assert mesh.volume == pytest.approx(2 / 3 * np.pi * 15**3, rel=0.03) and mesh.euler_number == 2
    is_base = (abs(mesh.triangles[..., 2]) < 0.05).all(axis=1)
    assert mesh.bounds[0, 2] > -0.05 and mesh.area_faces[is_base].sum() == pytest.approx(np.pi * 15**2, rel=0.1)


def test_standing_parts_get_a_plate_and_a_floating_part_gets_a_strut():
    parts = [make_sphere((-14, 0, 3), 7), make_sphere((14, 0, 3), 7), make_sphere((14, 0, 22), 6)]
    surface = trimesh.util.concatenate(parts)
    mesh = build_checked_solid(surface)
    assert np.quantile(distances_to_mesh(surface.vertices, mesh), 0.98) < 0.5
    assert mesh.bounds[0, 2] == pytest.approx(-2, abs=0.1)


def test_small_standing_fragment_does_not_add_a_plate():
    surface = trimesh.util.concatenate([make_sphere((0, 0, 20), 40), make_sphere((48, 0, 3), 4.6)])
    mesh = build_checked_solid(surface)
    assert mesh.bounds[0, 2] == pytest.approx(0, abs=0.01) and mesh.bounds[1, 0] > 52


def test_sheet_that_was_seen_from_one_side_gets_a_thickness():
    sheet = make_sphere((0, 0, 10), 15, lambda points: (points[:, 0] > 11) & (points[:, 2] > 0))
    assert np.quantile(distances_to_mesh(sheet.vertices, build_checked_solid(sheet)), 0.95) < 0.5
