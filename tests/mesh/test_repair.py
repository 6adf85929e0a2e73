import numpy as np
import pytest
import trimesh
from scipy.ndimage import gaussian_filter
from skimage.measure import marching_cubes

from taichi_ddgs.mesh.decimate import decimate
from taichi_ddgs.mesh.repair import repair_mesh
from tests.mesh.checks import assert_manifold, weld_mesh


def test_clean_mesh_is_unchanged():
    sphere = trimesh.creation.icosphere(2)
    vertices, faces, source_indices = repair_mesh(sphere.vertices, sphere.faces)
    assert np.array_equal(vertices, sphere.vertices) and np.array_equal(faces, sphere.faces)
    assert np.array_equal(source_indices, np.arange(len(vertices)))


@pytest.mark.parametrize("seed", range(20))
def test_random_faces_on_a_lattice_become_manifold(seed):
    rng = np.random.default_rng(seed)
    vertices = rng.integers(4, size=(15, 3)).astype(float)
    repaired = repair_mesh(vertices, rng.integers(15, size=(60, 3)))
    assert_manifold(repaired.vertices, repaired.faces)
    assert len(repaired.faces) > 25
    assert np.median(np.linalg.norm(repaired.vertices - vertices[repaired.source_indices], axis=1)) < 0.2


def test_collinear_face_is_widened_and_leaves_no_hole():
    sphere = trimesh.creation.icosphere(2)
    vertices, (a, b, c) = np.array(sphere.vertices), sphere.faces[0]
    vertices[a] = (vertices[b] + vertices[c]) / 2
    repaired = repair_mesh(vertices, sphere.faces)
    assert weld_mesh(*repaired[:2]).is_volume and weld_mesh(*repaired[:2]).nondegenerate_faces(1e-6).all()


@pytest.mark.parametrize("is_closed", [False, True])
def test_decimated_thin_parts_are_manifold(is_closed):
    field = gaussian_filter(np.random.default_rng(0).normal(size=(24, 24, 24)), 1.2) + 0.05
    vertices, faces = marching_cubes(np.pad(field, 1, constant_values=1) if is_closed else field, 0)[:2]
    (level,) = decimate(trimesh.Trimesh(vertices, faces, process=False), len(faces) // 10)
    assert_manifold(level.vertices, level.faces)
    assert weld_mesh(level.vertices, level.faces).is_watertight == is_closed
