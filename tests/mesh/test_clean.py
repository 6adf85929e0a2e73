import numpy as np
import trimesh

from taichi_ddgs.mesh.clean import find_boundary_vertices, remove_overlap, remove_small_components
from taichi_ddgs.mesh.extract import Surface


def test_boundary_vertices_are_those_on_edges_with_one_face():
    sphere = trimesh.creation.icosphere(3)
    sphere.update_faces(np.random.default_rng(0).random(len(sphere.faces)) < 0.9)
    edges, face_counts = np.unique(sphere.edges_sorted, axis=0, return_counts=True)
    actual = np.flatnonzero(find_boundary_vertices(sphere.faces, len(sphere.vertices)))
    np.testing.assert_array_equal(actual, np.unique(edges[face_counts == 1]))


def test_tiny_and_small_open_components_are_removed_but_small_closed_ones_are_kept():
    large, small, tiny, strip = (Surface.from_trimesh(trimesh.creation.icosphere(level)) for level in (7, 2, 0, 4))
    strip = strip.select_faces(abs(strip.vertices[strip.faces, 2].mean(axis=1)) < 0.1)
    assert len(strip.faces) > len(small.faces)
    actual = remove_small_components(Surface.concatenate([tiny, large, strip, small]))
    np.testing.assert_array_equal(actual.vertices, np.r_[large.vertices, small.vertices])


def test_overlap_removal_leaves_no_gap_at_the_boundary_of_the_fine_level():
    coarse, fine = (Surface.from_trimesh(trimesh.creation.icosphere(level)) for level in (3, 5))
    fine = fine.select_faces((fine.vertices[fine.faces, 2] > 0).all(axis=1))
    actual = remove_overlap(coarse, fine, max_distance=0.5)
    boundary_heights = actual.vertices[find_boundary_vertices(actual.faces, len(actual.vertices)), 2]
    assert boundary_heights.min() >= 0 and boundary_heights.max() < 0.2
