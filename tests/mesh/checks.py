"""Mesh checks that identify vertices by their float32 position, as an importer does."""

import numpy as np
import trimesh


def weld_mesh(vertices, faces):
    positions, indices = np.unique(np.asarray(vertices, np.float32), axis=0, return_inverse=True)
    return trimesh.Trimesh(positions, indices.ravel()[faces], process=False)


def assert_manifold(vertices, faces):
    mesh = weld_mesh(vertices, faces)
    assert len(np.unique(mesh.edges, axis=0)) == len(mesh.edges)  # so at most two faces, of consistent winding
    assert mesh.area_faces.min() > 0


def assert_solid(vertices, faces):
    assert_manifold(vertices, faces)
    mesh = weld_mesh(vertices, faces)
    assert mesh.is_volume and mesh.body_count == 1
