"""Compares each of the viewer's kernels with a NumPy reference, on every back end."""

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import correlate1d, map_coordinates
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.device.buffers import DeviceArray
from taichi_ddgs.device.language import ti
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.oriented_box import OrientedBox
from taichi_ddgs.geometry.similarity import Similarity
from taichi_ddgs.render.palette import COLOUR_2D, COLOUR_3D, DEPTH_RAMP, SELECTION_COLOUR
from taichi_ddgs.render.renderer import Frame, Renderer
from taichi_ddgs.render.shading import shade_to_host
from taichi_ddgs.render.triangles import TriangleRasteriser
from taichi_ddgs.viewer.compositor import Compositor, Rect
from taichi_ddgs.viewer.gaussian_edits import GaussianEdit, GaussianEditor
from taichi_ddgs.viewer.render_options import RenderOptions
from tests.scenes import make_asymmetric_camera, make_random_gaussians

BOX_ROTATION = Rotation.from_rotvec((0.3, -0.5, 0.8)).as_matrix()


def upload_image(array):
    result = DeviceArray(ti.f32, array.shape)
    result.from_numpy(array)
    return result


@pytest.mark.parametrize("mode", ["colour", "dimension", "depth", "normal", "mesh"])
def test_shading_matches_reference(device, mode):
    rng = np.random.default_rng(0)
    frame, background = Frame(np.zeros((11, 64, 64), np.float32)), (10, 200, 30)
    alpha = rng.uniform(-0.2, 1, (64, 64, 1)).clip(0)
    colour, normal = rng.uniform(0, 1, (64, 64, 3)), rng.normal(size=(64, 64, 3))
    normal /= np.linalg.norm(normal, axis=-1, keepdims=True)
    depth, flat = rng.uniform(2, 9, (64, 64)), rng.uniform(0, 1, (64, 64, 1))
    frame.colour, frame.normal, frame.alpha = alpha * colour, 0.7 * alpha * normal, alpha[..., 0]
    frame.flat, frame.median_depth = (alpha * flat)[..., 0], depth * (frame.alpha > 0.5)
    mean_depth = np.where(frame.alpha > 0.5, rng.uniform(97, 99, (64, 64)), depth)
    frame.weighted_depth, relative_deviation = frame.alpha * mean_depth, rng.uniform(0, 0.02, (64, 64))
    frame.distortion = (relative_deviation * frame.weighted_depth) ** 2

    cosine = (normal @ (-0.36, -0.48, -0.8))[..., None]
    brightness = 0.86 + 0.18 * np.sqrt(colour @ (0.3, 0.59, 0.11))[..., None]
    hue = flat * COLOUR_2D + (1 - flat) * COLOUR_3D
    inverse_depth = (frame.alpha > 0.5) / mean_depth
    outline = sum(correlate1d(inverse_depth, [1, 0, -2, 0, 1], axis).clip(0) for axis in (0, 1)) * mean_depth
    outline /= 0.03 + 2 * relative_deviation
    outline = np.pad((outline * (frame.alpha > 0.5)).clip(0, 1)[2:-2, 2:-2], 2)[..., None]
    assert ((outline > 0.1) & (outline < 0.9)).sum() > 30
    dimension = hue * (0.7 + 0.38 * cosine) * brightness + (255 - hue) * 0.2 * cosine.clip(0) ** 6
    stops = np.linspace(*np.log(np.percentile(depth[frame.alpha > 0.1], [1, 98])), len(DEPTH_RAMP))
    expected = {
        "colour": 255 * colour,
        "dimension": dimension * (1 - 0.55 * outline),
        "depth": np.dstack([np.interp(np.log(depth), stops, levels) for levels in np.transpose(DEPTH_RAMP)]),
        "normal": 255 * (normal * (1, -1, -1) + 1) / 2,
        "mesh": 255 * colour * (0.3 + 0.7 * cosine.clip(0)),
    }[mode]
    image = upload_image(np.pad(frame.channels, ((0, 0), (0, 3), (0, 5)), constant_values=7))
    actual = shade_to_host(image, Camera(64, 64, 1, 1, 0, 0), mode, background)
    assert np.abs(actual - (alpha * expected + (1 - alpha) * background).clip(0, 255)).max() < 0.6


def test_compositing_matches_reference(device):
    rng = np.random.default_rng(1)
    channels, viewport = rng.uniform(0, 1, (4, 9, 13)).astype(np.float32), Rect(7, 3, 30, 290)
    channels[3] = 1
    overlay = rng.integers(256, size=(300, 41, 4), dtype=np.uint8)
    overlay[..., 3] = 255
    overlay[3:293, 7:37, 3] = rng.choice([0, 0, 90, 255], (290, 30))
    compositor, frame = Compositor(), np.zeros((41, 300), np.uint32)
    compositor.set_scene(upload_image(channels), Camera(13, 9, 1, 1, 0, 0), RenderOptions())
    compositor.set_overlay(Image.fromarray(overlay))
    compositor.composite(frame, viewport)

    y, x = np.mgrid[:300, :41] + 0.5
    sample_coordinates = [(y - 3) * 9 / 290 - 0.5, (x - 7) * 13 / 30 - 0.5]
    scaled_scene = np.dstack(
        [map_coordinates(255 * plane, sample_coordinates, order=1, mode="nearest") for plane in channels[:3]]
    )
    overlay_alpha = overlay[..., 3:] / 255
    actual = frame.T[::-1].copy()[..., None].view(np.uint8)
    assert np.abs(actual[..., :3] - (overlay_alpha * overlay[..., :3] + (1 - overlay_alpha) * scaled_scene)).max() < 4
    assert (actual[..., 3] == 255).all()


def test_gaussian_edits_match_reference_and_do_not_accumulate(device):
    gaussians, offset = make_random_gaussians(2, 500, 1, (0.002, 0.3), (-4, 4)), np.array([5e6, 0, 0])
    renderer = Renderer(Scene(gaussians))
    buffers = renderer.rasteriser.buffers
    editor = GaussianEditor(buffers, gaussians, offset)
    assert editor.dimension_counts == (250, 250)
    box = (-1, -4, -0.6), (1.2, 0.8, 4)
    is_selected, is_deleted = np.arange(500) % 3 == 0, np.arange(500) % 7 == 0
    editor.set_masks(is_selected, is_deleted)
    edits = [
        GaussianEdit("2d"),
        GaussianEdit("3d", 3.0, crop=OrientedBox.from_aligned_box(box, Similarity(BOX_ROTATION, offset, 2.0))),
        GaussianEdit(show_selection=True),
        GaussianEdit("both", 4.0, True, 0.5),
        GaussianEdit(as_points=True),
        GaussianEdit(),
    ]
    for edit in edits:
        editor.apply(edit)
        actual, scales = buffers.download(500), np.exp(gaussians.log_scales)
        smallest, median, _ = np.sort(scales).T
        flat = smallest <= median / (edit.scale_ratio or np.inf)
        box_means = 2 * gaussians.means @ BOX_ROTATION.T
        is_inside = (((box_means >= box[0]) & (box_means <= box[1])).all(axis=1) | (edit.crop is None)) & ~is_deleted
        is_visible = is_inside & {"both": True, "2d": flat, "3d": ~flat}[edit.dimensions]
        assert editor.dimension_counts == ((flat & is_inside).sum(), (~flat & is_inside).sum())
        assert np.array_equal(editor.read_visibility(), is_visible)
        is_tinted = is_selected & ~is_deleted & edit.show_selection
        tint = 0.7 * is_tinted[:, None] * (np.divide(SELECTION_COLOUR, 255) - gaussians.colours)
        assert actual.colours == pytest.approx(gaussians.colours + tint, abs=1e-5)
        opacities = np.maximum(gaussians.opacities, is_tinted / (1 + np.e)) * is_visible
        if edit.flatten:
            assert 250 < flat.sum() < 500
            scales[flat, scales[flat].argmin(axis=1)] = 0
        if edit.as_points:
            assert np.exp(actual.log_scales).max() < 1e-20
            assert actual.opacities == pytest.approx(1.0 * (opacities > 0.05), abs=0.01)
        else:
            assert np.exp(actual.log_scales) == pytest.approx(scales * edit.splat_scale, rel=1e-5)
            assert actual.opacities == pytest.approx(opacities, abs=1e-6)
            assert (actual.is_flat == (scales == 0).any(axis=1)).all()


@pytest.mark.parametrize("eye", [(1.2, -2.6, 1.0), (0.2, -0.3, 0.1)], ids=["outside", "inside"])
@pytest.mark.parametrize("is_cropped_and_textured", [False, True])
def test_triangle_rasteriser_matches_ray_casting(device, eye, is_cropped_and_textured):
    rng = np.random.default_rng(3)
    vertices, colours = rng.uniform(-1, 1, (90, 3)), rng.integers(256, size=(90, 3))
    faces, camera, near = np.arange(90).reshape(30, 3), make_asymmetric_camera(eye), 0.05
    origin_offset = np.array([4e6, 0, 0])
    texture, half_sides = rng.integers(256, size=(5, 3, 4), dtype=np.uint8), np.array([0.5, 0.9, 0.7])
    box = OrientedBox.from_aligned_box([-half_sides, half_sides], Similarity(BOX_ROTATION, origin_offset))
    appearance = (colours[:, :2] / 255, texture) if is_cropped_and_textured else (colours,)
    mesh_rasteriser = TriangleRasteriser(vertices + origin_offset, np.r_[faces, [(0, 0, 1)]], *appearance)
    mesh_rasteriser.draw(camera.recentred(-origin_offset), near, True, box if is_cropped_and_textured else None)
    frame = Frame(mesh_rasteriser.image.to_numpy())

    rays = camera.unproject(camera.pixel_centres(), 1.0) - camera.position
    depth, colour, normal = np.full(rays.shape[:2], np.inf), np.zeros(rays.shape), np.zeros(rays.shape)
    for face in faces:
        weights = np.linalg.solve((vertices[face] - camera.position).T, rays[..., None])[..., 0]
        z = 1 / weights.sum(axis=-1)
        is_hit = (weights * z[..., None] >= -1e-5).all(axis=-1) & (z > near) & (z < depth)
        if is_cropped_and_textured:
            is_hit &= (abs((camera.position + rays * z[..., None]) @ BOX_ROTATION.T) <= half_sides).all(axis=-1)
        a, b, c = vertices[face]
        facing_normal = np.cross(b - a, c - a) * np.sign(np.cross(b - a, c - a) @ (camera.position - a))
        depth[is_hit], colour[is_hit] = z[is_hit], (weights * z[..., None])[is_hit] @ colours[face] / 255
        normal[is_hit] = camera.rotation @ facing_normal / np.linalg.norm(facing_normal)
    is_hit = np.isfinite(depth)
    if is_cropped_and_textured:
        texels = [5 * (1 - colour[..., 1]) - 0.5, 3 * colour[..., 0] - 0.5]
        channels = [map_coordinates(texture[..., c] / 255, texels, order=1, mode="nearest") for c in range(3)]
        colour = np.dstack(channels) * is_hit[..., None]
    assert is_hit.mean() > 0.2
    assert (frame.alpha == is_hit).all()
    assert frame.median_depth == pytest.approx(np.where(is_hit, depth, 0), abs=1e-4)
    assert frame.colour == pytest.approx(colour, abs=1e-3)
    assert frame.normal == pytest.approx(normal, abs=1e-3)
