"""Benchmark directories in the official layouts, with analytically known scores."""

import json

import numpy as np
import trimesh
from PIL import Image
from scipy.io import savemat
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera

TABLE_HEIGHT = 600.0
"""The height of the DTU case's surface"""
WORLD_FROM_SPHERE = np.array([[200, 0, 0, 5], [0, 200, 0, -3], [0, 0, 200, 620], [0, 0, 0, 1.0]])
TAU = 0.025


def make_grid_mesh(x, y, z, step):
    """A horizontal rectangle, with a vertex every `step`."""
    xs, ys = (np.linspace(*span, round((span[1] - span[0]) / step) + 1) for span in (x, y))
    index = np.arange(len(xs) * len(ys)).reshape(len(ys), len(xs))
    a, b, c, d = (part.ravel() for part in (index[:-1, :-1], index[:-1, 1:], index[1:, 1:], index[1:, :-1]))
    vertices = np.stack([*np.meshgrid(xs, ys), np.full(index.shape, z)], axis=-1).reshape(-1, 3)
    return trimesh.Trimesh(vertices, np.r_[np.c_[a, b, c], np.c_[a, c, d]], process=False)


def write_points(path, points):
    path.parent.mkdir(parents=True, exist_ok=True)
    trimesh.PointCloud(points).export(path)
    return path


def write_dtu(directory):
    """Scan 7: a 10 mm square, observed where x < 11, with more of the scan under the table's plane."""
    square, below_table = (
        make_grid_mesh((0, 10), (0, 10), TABLE_HEIGHT, 0.1),
        make_grid_mesh((0, 10), (0, 10), TABLE_HEIGHT - 8, 0.5),
    )
    write_points(directory / "Points/stl/stl007_total.ply", np.r_[square.vertices, below_table.vertices])
    observed = np.zeros((21, 11, 31), bool)
    observed[:8] = True
    box = np.array([[-4, -4, TABLE_HEIGHT - 20], [36, 16, TABLE_HEIGHT + 40]], np.int16)
    (directory / "ObsMask").mkdir()
    savemat(directory / "ObsMask/ObsMask7_10.mat", {"ObsMask": observed, "BB": box, "Res": 2.0})
    savemat(directory / "ObsMask/Plane7.mat", {"P": np.array([[0], [0], [1], [4 - TABLE_HEIGHT]])})
    return directory


def write_dtu_capture(directory, mask_size=(400, 300)):
    """Two views from the origin, at 4 pixels to the mm, so masks dilate by 1.5 mm. The second keeps only x ≤ 5."""
    projection = np.array([[4 * TABLE_HEIGHT, 0, 200, 0], [0, 4 * TABLE_HEIGHT, 150, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    (directory / "mask").mkdir(parents=True)
    for index, last_column in enumerate((399, 220)):
        mask = np.broadcast_to(np.arange(400) <= last_column, (300, 400))
        Image.fromarray(mask).resize(mask_size).convert("RGB").save(directory / f"mask/{index:03}.png")
    matrices = {"world_mat": projection, "world_mat_inv": np.linalg.inv(projection), "scale_mat": WORLD_FROM_SPHERE}
    np.savez(
        directory / "cameras.npz", **{f"{name}_{i}": matrix for name, matrix in matrices.items() for i in range(2)}
    )
    return directory


def make_similarity(seed, scale):
    rng, matrix = np.random.default_rng(seed), np.eye(4)
    matrix[:3] = np.c_[scale * Rotation.random(random_state=rng).as_matrix(), rng.normal(size=3)]
    return matrix


def write_tanks(directory):
    """Points on a unit cube, others outside the crop, and 12 cameras. Returns the cube points and camera centres."""
    cube = trimesh.sample.sample_surface(trimesh.creation.box(), 1500, seed=0)[0]
    write_points(directory / "Church.ply", np.r_[cube, np.add(cube, [0, 3, 0]), np.add(cube, [2, 0, 2])])
    polygon = [[-1, 0, -1], [4, 0, -1], [4, 0, 1], [1, 0, 1], [1, 0, 4], [-1, 0, 4]]
    crop = {"class_name": "SelectionPolygonVolume", "orthogonal_axis": "Y", "axis_min": -1, "axis_max": 2}
    (directory / "Church.json").write_text(json.dumps(crop | {"bounding_polygon": polygon}))
    scan_from_log = make_similarity(1, 0.4)
    np.savetxt(directory / "Church_trans.txt", scan_from_log)
    camera_positions = 5 * trimesh.unitize(np.random.default_rng(2).normal(size=(12, 3)))
    with (directory / "Church_COLMAP_SfM.log").open("w") as file:
        for index, position in enumerate(trimesh.transform_points(camera_positions, np.linalg.inv(scan_from_log))):
            pose = np.linalg.inv(Camera.look_at(position, (0, 0, 0), (0, 0, 1), 8, 8).camera_from_world)
            np.savetxt(file, pose, header=f"{index} {index} 0", comments="")
    return cube, camera_positions
