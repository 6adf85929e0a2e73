"""The DTU benchmark's Chamfer distance, in millimetres, from its `Points` and `ObsMask` directories."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError
from scipy.ndimage import distance_transform_edt
from trimesh import Trimesh, transform_points

from taichi_ddgs.capture.decoding.masks import read_mask
from taichi_ddgs.capture.discovery.files import list_visible_files
from taichi_ddgs.capture.readers.idr import CAMERA_FILES
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.distances import compute_nearest_distances
from taichi_ddgs.evaluate.downsampling import downsample_by_radius
from taichi_ddgs.evaluate.geometry_files import load_points
from taichi_ddgs.evaluate.surfaces import compute_chamfer_scores
from taichi_ddgs.host.parsing import wrap_parse_errors
from taichi_ddgs.host.threads import map_in_parallel

# The lengths of the DTUeval-python protocol, in millimetres.
SAMPLE_SPACING = 0.2
MAX_DISTANCE = 20.0
BOX_MARGINS = (-60.0, 120.0)
MASK_MARGIN = 24 / 1600
"""The mask dilation radius, as a fraction of the image width."""
MAX_SAMPLE_COUNT = 50_000_000
"""Two square metres of surface at `SAMPLE_SPACING`. It bounds memory."""


def score_dtu(mesh: Trimesh, folder: Path, scan: int, capture: Path | None = None) -> dict[str, float]:
    """Accuracy, completeness and Chamfer distance of a mesh in DTU's frame.

    `folder` contains `Points` and `ObsMask`. If `capture`, the scan's capture directory, is given, its masks trim
    `mesh` first, and `mesh` may be in its normalised frame instead.
    """
    observation_mask, box, voxel_size, table_plane = _read_observation_volume(folder / "ObsMask", scan)
    reference = load_points(folder / "Points" / "stl" / f"stl{scan:03}_total.ply")
    if capture is not None:
        mesh = trim_by_masks(mesh, capture)
    low, high = box + np.array(BOX_MARGINS)[:, None]
    corners = mesh.triangles
    overlaps_box = ((corners.max(axis=1) >= low) & (corners.min(axis=1) < high)).all(axis=1)
    samples = np.concatenate([mesh.vertices, _sample_triangle_lattices(corners[overlaps_box])])
    samples = samples[((samples >= low) & (samples < high)).all(axis=1)]
    samples = downsample_by_radius(np.random.default_rng(0).permutation(samples), SAMPLE_SPACING)

    voxel_coordinates = np.round((samples - box[0]) / voxel_size).astype(np.int64)
    is_observed = ((voxel_coordinates >= 0) & (voxel_coordinates < observation_mask.shape)).all(axis=1)
    is_observed[is_observed] = observation_mask[tuple(voxel_coordinates[is_observed].T)]
    accuracy_distances = compute_nearest_distances(samples[is_observed], reference, MAX_DISTANCE)
    above_table = reference[reference @ table_plane[:3] + table_plane[3] > 0]
    completeness_distances = compute_nearest_distances(above_table, samples, MAX_DISTANCE)
    accuracy_distances = accuracy_distances[accuracy_distances < MAX_DISTANCE]
    completeness_distances = completeness_distances[completeness_distances < MAX_DISTANCE]
    if not len(accuracy_distances) or not len(completeness_distances):
        raise DdgsError(
            f"no part of the mesh is within {MAX_DISTANCE:g} mm of scan {scan}: "
            "check the scan's number, and that the mesh is in DTU's frame and millimetres"
        )
    return compute_chamfer_scores(accuracy_distances, completeness_distances)


def trim_by_masks(mesh: Trimesh, capture: Path) -> Trimesh:
    """The mesh in millimetres, without the vertices that any view sees outside its dilated mask."""
    masks = list_visible_files(capture / "mask")
    projections, world_from_sphere = _read_cameras(capture)
    if len(masks) != len(projections):
        raise DdgsError(f"{capture} has {len(projections)} cameras but {len(masks)} masks in mask/")
    vertices = np.asarray(mesh.vertices)
    if np.median(np.linalg.norm(vertices, axis=1)) < 10:  # in millimetres, every scan is hundreds from the origin
        vertices = transform_points(vertices, world_from_sphere)
    is_kept = np.ones(len(vertices), bool)
    views = zip(projections, masks, strict=True)
    for is_outside in map_in_parallel(lambda view: _find_vertices_outside_mask(vertices, *view), views):
        is_kept &= ~is_outside
    faces = mesh.faces[is_kept[mesh.faces].all(axis=1)]
    if not len(faces):
        raise DdgsError(
            f"all of the mesh lies outside the masks in {capture}: it is another scan's, or in another frame"
        )
    return Trimesh(vertices[is_kept], (is_kept.cumsum() - 1)[faces], process=False)


def _find_vertices_outside_mask(vertices: np.ndarray, projection: np.ndarray, path: Path) -> np.ndarray:
    mask = np.asarray(read_mask(path, "subject")) > 0
    size = np.array(mask.shape[::-1])
    optical_axis = projection[2, :3]
    principal_point = projection[:2, :3] @ optical_axis / (optical_axis @ optical_axis)
    # The cameras store no image size, but their principal point is near the image centre.
    if np.abs(principal_point / size - 0.5).max() > 0.15:
        raise DdgsError(f"{path} is {size[0]}x{size[1]}, which is not the size that its camera describes")
    dilated_mask = distance_transform_edt(~mask) <= MASK_MARGIN * size[0]
    projected = vertices @ projection[:, :3].T + projection[:, 3]
    with np.errstate(all="ignore"):
        pixels = projected[:, :2] / projected[:, 2:]
    is_outside = ((pixels > 0) & (pixels < size - 1)).all(axis=1)
    columns, rows = pixels[is_outside].round().astype(np.int64).T
    is_outside[is_outside] = ~dilated_mask[rows, columns]
    return is_outside


def _sample_triangle_lattices(triangles: np.ndarray) -> np.ndarray:
    """A lattice along two edges of each triangle, with a point for about every `SAMPLE_SPACING` squared of its area."""
    edges = triangles[:, 1:] - triangles[:, :1]
    lengths = np.linalg.norm(edges, axis=2)
    doubled_areas = np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1)
    if doubled_areas.sum() / 2 > MAX_SAMPLE_COUNT * SAMPLE_SPACING**2:
        raise DdgsError(
            f"the mesh has {doubled_areas.sum() / 2e6:.1f} square metres near the scan, and the limit is 2: "
            "trim it, or give the capture with its masks"
        )
    sines = doubled_areas / np.maximum(lengths.prod(axis=1), np.finfo(np.float64).tiny)
    step_counts = np.floor(lengths * np.sqrt(sines)[:, None] / SAMPLE_SPACING).astype(np.int64)
    sample_counts = step_counts.prod(axis=1)
    triangle_indices = np.repeat(np.arange(len(sample_counts)), sample_counts)
    lattice_indices = np.arange(len(triangle_indices)) - (sample_counts.cumsum() - sample_counts)[triangle_indices]
    lattice_coordinates = np.stack(np.divmod(lattice_indices, step_counts[triangle_indices, 1]), axis=1)
    weights = (lattice_coordinates + 0.5) / step_counts[triangle_indices]
    is_inside = weights.sum(axis=1) < 1
    triangle_indices = triangle_indices[is_inside]
    return triangles[triangle_indices, 0] + np.einsum("ne,nex->nx", weights[is_inside], edges[triangle_indices])


def _read_observation_volume(directory: Path, scan: int) -> tuple[np.ndarray, np.ndarray, float, np.ndarray]:
    """The mask of observed voxels, its bounding box, the voxel size and the table's plane."""
    parse_errors = (MatReadError, NotImplementedError, zlib.error)
    with wrap_parse_errors(path := directory / f"ObsMask{scan}_10.mat", *parse_errors), path.open("rb") as file:
        volume = loadmat(file)
        observation_mask = np.atleast_3d(volume["ObsMask"]).astype(bool)
        box, voxel_size = volume["BB"].astype(np.float64).reshape(2, 3), float(volume["Res"].item())
    with wrap_parse_errors(path := directory / f"Plane{scan}.mat", *parse_errors), path.open("rb") as file:
        return observation_mask, box, voxel_size, loadmat(file)["P"].astype(np.float64).reshape(4)


def _read_cameras(capture: Path) -> tuple[list[np.ndarray], np.ndarray]:
    """Each view's 3×4 projection from millimetres, and the matrix from the unit sphere to millimetres."""
    path = next((capture / name for name in CAMERA_FILES if (capture / name).is_file()), None)
    if path is None:
        raise DdgsError(f"{capture} has no {' or '.join(CAMERA_FILES)} to transform the mesh to DTU's frame")
    with wrap_parse_errors(path, zipfile.BadZipFile, zlib.error), np.load(path, allow_pickle=False) as file:
        count = sum(name.removeprefix("world_mat_").isdigit() for name in file)
        projections = [file[f"world_mat_{index}"][:3].reshape(3, 4) for index in range(count)]
        return projections, file["scale_mat_0"].reshape(4, 4)
