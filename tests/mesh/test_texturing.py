from dataclasses import replace

import numpy as np
import pytest
import trimesh
from scipy.ndimage import map_coordinates

from taichi_ddgs.device.buffers import upload_array
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.mesh import texture, texturing
from taichi_ddgs.mesh.texels import CHART_PADDING, CoveredTexels
from tests.mesh.scenes import Ellipsoid, compute_colour, make_depth_maps, transform_maps


def make_sphere_mesh(radius=1.0, centre=(0, 0, 0), subdivisions=4):
    mesh = trimesh.creation.icosphere(subdivisions, radius).apply_translation(centre)
    mesh.visual.vertex_colors = (10, 200, 30)
    return mesh


def sample_texture_at_vertices(mesh):
    """The texture's colour at every vertex, which includes both sides of every seam."""
    image = np.asarray(mesh.visual.material.baseColorTexture, float)
    u, v = mesh.visual.uv.T * len(image)
    return np.stack(
        [map_coordinates(plane, [len(image) - v - 0.5, u - 0.5], order=1) for plane in np.moveaxis(image, 2, 0)], 1
    )


def test_texture_matches_the_photographs_including_seams(device, monkeypatch):
    monkeypatch.setattr(texturing, "TEXELS_PER_PAGE", 20_000)
    mesh = texture(make_sphere_mesh(), make_depth_maps([Ellipsoid()]), faces=1500, size=256)
    assert 1400 < len(mesh.faces) <= 1500 and mesh.visual.material.baseColorTexture.size == (256, 256)
    assert mesh.volume == pytest.approx(4 / 3 * np.pi, rel=0.02)
    assert ((mesh.vertex_normals * mesh.vertices).sum(axis=1) > 0.98).all()
    colour_errors = abs(sample_texture_at_vertices(mesh) - compute_colour(mesh.vertices))
    assert colour_errors.mean() < 1.5 and colour_errors.max() < 8


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e3, 5e9)])
def test_texturing_is_invariant_to_scale_and_translation(cpu, scale, shift):
    source = make_sphere_mesh()
    source.vertices = scale * source.vertices + shift
    mesh = texture(source, transform_maps(make_depth_maps([Ellipsoid()]), scale, [shift] * 3), faces=1500, size=256)
    assert abs(sample_texture_at_vertices(mesh) - compute_colour((mesh.vertices - shift) / scale)).max() < 8


def test_occluders_are_excluded_and_unobserved_texels_use_vertex_colours(cpu):
    mesh = texture(
        make_sphere_mesh(),
        make_depth_maps([Ellipsoid(), Ellipsoid((0, 0, 1.6), 0.4)], heights=(3, 9)),
        faces=1500,
        size=256,
    )
    height = mesh.vertices[:, 2]
    assert abs(sample_texture_at_vertices(mesh) - compute_colour(mesh.vertices))[height > 0].max() < 12
    np.testing.assert_allclose(sample_texture_at_vertices(mesh)[height < -0.9].mean(axis=0), (10, 200, 30), atol=0.5)


def test_photographs_of_unequal_exposure_blend_smoothly(cpu):
    maps = make_depth_maps([Ellipsoid()])
    for index, depth_map in enumerate(maps):
        maps[index] = fill_photo(depth_map, 100 + 40 * (index % 2))
    mesh = texture(make_sphere_mesh(), maps, size=256)
    assert np.ptp(sample_texture_at_vertices(mesh)[mesh.edges, 0], axis=1).max() < 10


def fill_photo(depth_map, grey_level):
    return replace(depth_map, photo=replace(depth_map.photo, rgb=np.full_like(depth_map.photo.rgb, grey_level)))


@pytest.mark.parametrize(("distance", "confidence"), [(8, 1), (4, 0.01)])
def test_distant_or_low_confidence_views_have_little_weight(cpu, distance, confidence):
    maps = [fill_photo(depth_map, 200) for depth_map in make_depth_maps([Ellipsoid()])]
    for depth_map in make_depth_maps([Ellipsoid()], distance=distance):
        maps.append(replace(fill_photo(depth_map, 0), confidence=confidence * depth_map.confidence))
    mesh = texture(make_sphere_mesh(subdivisions=2), maps, size=64)
    assert np.asarray(mesh.visual.material.baseColorTexture).min() > 190  # gutters included


def test_occluder_colour_does_not_bleed_across_a_depth_discontinuity(cpu):
    depth_map = fill_photo(make_depth_maps([Ellipsoid()], count=1)[0], 200)
    occluded_map = replace(fill_photo(depth_map, 200), depth=depth_map.depth.copy())
    occluded_map.depth[:, :50], occluded_map.photo.rgb[:, :51] = 1, 0  # the occluder's colour overhangs by one pixel
    mesh = texture(make_sphere_mesh(), [depth_map, occluded_map], size=256)
    is_frontal = mesh.vertices @ depth_map.camera.position > 3
    assert sample_texture_at_vertices(mesh)[is_frontal].min() > 170


def test_large_background_does_not_dominate_faces_or_texels(cpu):
    mesh = texture(
        trimesh.util.concatenate(make_sphere_mesh(), make_sphere_mesh(500)),
        make_depth_maps([Ellipsoid()]),
        faces=1500,
        size=256,
    )
    is_subject = np.linalg.norm(mesh.triangles_center, axis=1) < 2
    areas = trimesh.triangles.area(mesh.visual.uv[mesh.faces])
    assert 0.5 < is_subject.mean() < 0.8 and areas[is_subject].sum() > 0.4 * areas.sum()


def test_texels_belong_to_the_nearest_face(device):
    offsets = np.array([[(x, y)] for x in (0, 20, 40) for y in (0, 20, 40)])
    triangles = offsets + np.random.default_rng(0).uniform(0, 16, (9, 3, 2))
    texels = CoveredTexels(triangles, 64)
    centres = np.c_[np.arange(64 * 64) % 64 + 0.5, np.arange(64 * 64) // 64 + 0.5, np.zeros(64 * 64)]
    triangles_3d = np.pad(triangles, [(0, 0), (0, 0), (0, 1)])
    nearest = [trimesh.triangles.closest_point(np.tile(face, (len(centres), 1, 1)), centres) for face in triangles_3d]
    distances = np.linalg.norm(nearest - centres, axis=-1)
    np.testing.assert_array_equal(texels.indices, np.flatnonzero(distances.min(axis=0) < CHART_PADDING))
    np.testing.assert_array_equal(texels.faces, distances.argmin(axis=0)[texels.indices])
    out = upload_array(np.zeros((len(texels.indices), 2), np.float32))
    texels.interpolate_attributes(slice(None), triangles.astype(np.float32), out)
    is_inside = distances.min(axis=0)[texels.indices] < 1e-9
    np.testing.assert_allclose(out.to_numpy()[is_inside], centres[texels.indices[is_inside], :2], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"), [({"size": 8}, "size"), ({"size": 10**6}, "size"), ({"faces": 0}, "faces")]
)
def test_invalid_options_raise_specific_errors(options, message):
    with pytest.raises(DdgsError, match=message):
        texture(make_sphere_mesh(), [], **options)


def test_empty_mesh_is_rejected():
    with pytest.raises(DdgsError, match="empty"):
        texture(trimesh.Trimesh(), [])
