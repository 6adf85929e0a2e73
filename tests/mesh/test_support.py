"""Which pixels of a rendered depth map are evidence of surface, and what the mesh then keeps."""

import io
import re
from dataclasses import replace

import numpy as np
import pytest
from plyfile import PlyData

from taichi_ddgs.capture import Photo
from taichi_ddgs.mesh import save_mesh
from taichi_ddgs.mesh.depth_maps import DepthMaps, render_depth_maps
from taichi_ddgs.mesh.sampling import INTERPOLATED, MEASURED, UNSUPPORTED
from taichi_ddgs.mesh.support import compute_support
from taichi_ddgs.stereo.refine import MATCH_STRIDE
from taichi_ddgs.train.views import TrainingViews
from tests.mesh.scenes import make_wall_scene
from tests.scenes import compute_wall_depth, make_exact_stereo, make_view, make_wall_capture

CAPTURE = make_wall_capture()
COLOURS = {"white": (255, 255, 255), "blue": (90, 140, 230), "black": (4, 4, 4)}
HOLE, HOLE_INTERIOR = np.s_[16:40, 20:50], np.s_[20:36, 24:46]


def compute_first_view_support(edit_maps, upsampling=1, information=0.0, offset=0.0):
    """`edit_maps` alters the exact rendered depth and `StereoMap` in place."""
    stereo = make_exact_stereo(CAPTURE.views[:1])
    depth = compute_wall_depth(stereo.maps[0].camera.resized(72 * upsampling, 56 * upsampling))
    edit_maps(depth, stereo.maps[0])
    matches = (np.full(depth.shape, value)[::MATCH_STRIDE, ::MATCH_STRIDE] for value in (offset, information))
    return compute_support(depth, *matches, stereo.maps[0], stereo.tolerance)


def remove_stereo_depth(stereo_map, region):
    stereo_map.depth[region], stereo_map.is_measured[region] = 0, False


@pytest.mark.parametrize("upsampling", [1, 2])
def test_support_is_that_of_stereo_where_the_depths_agree(upsampling):
    def edit_maps(depth, stereo_map):
        stereo_map.is_measured[:, 24:48] = False
        stereo_map.depth[:, 48:] *= 1.5

    support = compute_first_view_support(edit_maps, upsampling)
    assert support.shape == (56 * upsampling, 72 * upsampling)
    for columns, expected in ((np.s_[:24], MEASURED), (np.s_[26:48], INTERPOLATED), (np.s_[48:], UNSUPPORTED)):
        assert (support[::upsampling, ::upsampling][:, columns] == expected).all()


@pytest.mark.parametrize(("depth_factor", "expected"), [(1, INTERPOLATED), (2, UNSUPPORTED)])
def test_enclosed_hole_is_supported_unless_a_depth_step_surrounds_it(depth_factor, expected):
    def edit_maps(depth, stereo_map):
        remove_stereo_depth(stereo_map, HOLE)
        depth[HOLE] *= depth_factor

    assert (compute_first_view_support(edit_maps)[HOLE_INTERIOR] == expected).all()


@pytest.mark.parametrize(
    ("information", "offset", "expected"), [(100, 0.1, MEASURED), (100, 3, UNSUPPORTED), (0.1, 0.1, UNSUPPORTED)]
)
def test_open_hole_needs_a_certain_match_near_the_rendered_depth(information, offset, expected):
    support = compute_first_view_support(lambda _, view: remove_stereo_depth(view, np.s_[:30]), 1, information, offset)
    assert (support[:26] == expected).all()


def mesh_painted_wall(is_painted, colour):
    """Runs stereo on the wall with `colour` where `is_painted(points)`, and meshes a scene that draws the wall."""

    def paint_view(view):
        points = view.camera.unproject(view.camera.pixel_centres(), compute_wall_depth(view.camera))
        return make_view(view.camera, Photo(np.where(is_painted(points)[..., None], np.uint8(colour), view.load().rgb)))

    capture, file = replace(CAPTURE, views=list(map(paint_view, CAPTURE.views))), io.BytesIO()
    render_depth_maps(make_wall_scene(), capture, file, stereo=TrainingViews(capture).estimate_stereo(10_000))
    with DepthMaps(file, capture.views) as maps:
        return maps.fuse_mesh(), maps.describe_omissions()


@pytest.mark.parametrize("colour", COLOURS.values(), ids=COLOURS)
def test_plain_wall_with_a_textured_border_is_kept_as_interpolated(cpu, tmp_path, colour):
    mesh, _ = mesh_painted_wall(lambda points: np.abs(points[..., :2]).max(axis=-1) < 0.1, colour)
    is_inner_face = np.abs(mesh.triangles_center[:, :2]).max(axis=1) < 0.1
    assert (mesh.area_faces * np.abs(mesh.face_normals[:, 2]))[is_inner_face].sum() == pytest.approx(0.04, rel=0.05)
    save_mesh(mesh, tmp_path / "mesh.ply")
    support, radii = PlyData.read(tmp_path / "mesh.ply")["vertex"]["support"], np.abs(mesh.vertices[:, :2]).max(axis=1)
    assert support[radii < 0.025].max() < 0.05 and np.median(support[abs(radii - 0.13) < 0.01]) > 0.95


@pytest.mark.parametrize("colour", COLOURS.values(), ids=COLOURS)
def test_sky_is_omitted_and_reported_although_gaussians_draw_it(cpu, colour):
    mesh, (omission,) = mesh_painted_wall(lambda points: points[..., 1] < 0, colour)
    assert -0.05 < mesh.bounds[0, 1] < 0.01 and mesh.bounds[1, 1] > 0.15
    assert re.search(r"\b[45]\d% of the pixels, which have no measurable depth", omission)
