import numpy as np
import pytest

from taichi_ddgs.device.buffers import upload_array
from taichi_ddgs.device.language import Array, ti
from taichi_ddgs.images import cache
from taichi_ddgs.stereo.patch import compute_ncc, create_patch, fit_patch_to_depth, load_reference_patch
from taichi_ddgs.stereo.refine import MATCH_STRIDE, match_depths
from tests.reference import losses
from tests.scenes import WALL_NORMAL, compute_wall_depth, make_image_cache, make_wall_capture


@ti.kernel
def evaluate_planar_ncc(greys: Array, view_pairs: Array, pixels: Array, planes: Array, out: Array):
    for i in range(pixels.shape[0]):
        patch, plane = create_patch(), ti.Vector([planes[i, 0], planes[i, 1], planes[i, 2]])
        load_reference_patch(patch, greys, cache.get_image_region(view_pairs, 0, 0, 0), pixels[i, 0], pixels[i, 1])
        out[i, 0], out[i, 1], _ = compute_ncc(
            patch, greys, view_pairs, ti.Vector([0, 0, 1]), pixels[i, 0], pixels[i, 1], plane, False
        )


def test_ncc_and_derivative_match_reference(device):
    views, rng = make_wall_capture(240, 180).views, np.random.default_rng(0)
    image_cache = make_image_cache(views)
    pair = views[0], views[image_cache.neighbours[0][0]]
    greys = [np.floor(view.load().rgb @ np.array([85, 107, 64]) / 256 + 0.5) for view in pair]
    inverse_depth, pixels = 1 / compute_wall_depth(views[0].camera), rng.integers(50, 130, (40, 2)).astype(np.int32)
    x, y = pixels.T
    planes = np.c_[
        inverse_depth[y, x] + rng.normal(0, 0.02, 40),
        np.gradient(inverse_depth)[1][y, x],
        np.gradient(inverse_depth)[0][y, x],
    ]
    actual = np.zeros((40, 2), np.float32)
    evaluate_planar_ncc(image_cache.greys, image_cache.view_pairs, pixels, planes.astype(np.float32), actual)

    def compute_expected_ncc(q_offset):
        cameras = pair[0].camera, pair[1].camera
        offset_planes = planes + np.array([q_offset, 0, 0])
        return np.array(
            [
                losses.compute_weighted_ncc(*greys, *cameras, *pixel, plane)
                for pixel, plane in zip(pixels, offset_planes, strict=True)
            ]
        )

    np.testing.assert_allclose(actual[:, 0], compute_expected_ncc(0), atol=3e-3)
    derivatives = (compute_expected_ncc(1e-7) - compute_expected_ncc(-1e-7)) / 2e-7
    assert np.percentile(np.abs(actual[:, 1] - derivatives), 90) < 0.02 * np.abs(derivatives).mean()


def make_rendered_image(depth, normal):
    image = np.zeros((10, *depth.shape))
    image[4:7], image[8] = np.reshape(normal, (3, 1, 1)), depth
    return upload_array(image)


@ti.kernel
def evaluate_deformed_ncc(greys: Array, view_pairs: Array, image: Array, pixels: Array, out: Array):
    for i in range(pixels.shape[0]):
        patch, region, x, y = create_patch(), cache.get_image_region(view_pairs, 0, 0, 0), pixels[i, 0], pixels[i, 1]
        plane = fit_patch_to_depth(
            patch, image, 0, 1.0, region, cache.get_intrinsics(view_pairs, 0, 0), ti.Vector([x, y])
        )
        load_reference_patch(patch, greys, region, x, y)
        out[i, 0], out[i, 1], _ = compute_ncc(patch, greys, view_pairs, ti.Vector([0, 0, 1]), x, y, plane, True)


def test_deformed_ncc_and_derivative_match_reference(device):
    views, rng = make_wall_capture(240, 180).views, np.random.default_rng(1)
    image_cache, camera = make_image_cache(views), views[0].camera
    pair = views[0], views[image_cache.neighbours[0][0]]
    greys = [np.floor(view.load().rgb @ np.array([85, 107, 64]) / 256 + 0.5) for view in pair]
    inverse_depth = (
        1 / compute_wall_depth(camera) + rng.uniform(3, 9, (180, 240)) / camera.fx
    )  # away from the NCC maximum
    pixels, actual = rng.integers(50, 130, (40, 2)).astype(np.int32), np.zeros((40, 2), np.float32)
    camera_normal = camera.rotation @ WALL_NORMAL
    evaluate_deformed_ncc(
        image_cache.greys, image_cache.view_pairs, make_rendered_image(1 / inverse_depth, camera_normal), pixels, actual
    )

    def compute_expected_ncc(x, y, q_offset):
        wall_inverse_depth = 1 / compute_wall_depth(camera)
        tangent = wall_inverse_depth * inverse_depth[y, x] / wall_inverse_depth[y, x]
        plane = inverse_depth[y, x] + q_offset, tangent[y, x + 1] - tangent[y, x], tangent[y + 1, x] - tangent[y, x]
        return losses.compute_weighted_ncc(*greys, camera, pair[1].camera, x, y, plane, inverse_depth - tangent)

    np.testing.assert_allclose(actual[:, 0], [compute_expected_ncc(*pixel, 0) for pixel in pixels], atol=5e-3)
    derivatives = (
        np.array([compute_expected_ncc(*pixel, 1e-7) - compute_expected_ncc(*pixel, -1e-7) for pixel in pixels]) / 2e-7
    )
    assert np.percentile(np.abs(actual[:, 1] - derivatives), 90) < 0.05 * np.abs(derivatives).mean()


def test_refinement_preserves_correct_ridges(device):
    """The ridges are narrower than a patch, so a planar patch would match best well below them."""

    def compute_ridge_depth(camera):
        rays = camera.unproject(camera.pixel_centres(), 1.0) - camera.position
        depth = np.ones(rays.shape[:2])
        for _ in range(60):
            x = camera.position[0] + depth * rays[..., 0]
            depth = (depth + (0.007 * np.cos(x * 110) - camera.position[2]) / rays[..., 2]) / 2
        return depth

    views = make_wall_capture(144, 112, compute_depth=compute_ridge_depth).views
    camera, depth = views[0].camera, compute_ridge_depth(views[0].camera)
    image = make_rendered_image(depth, camera.rotation @ [0, 0, -1])
    interior = np.s_[12 // MATCH_STRIDE : -12 // MATCH_STRIDE, 12 // MATCH_STRIDE : -12 // MATCH_STRIDE]
    offsets = match_depths(make_image_cache(views), 0, image, 1.0)[0][interior]
    heights = camera.unproject(camera.pixel_centres(), depth)[::MATCH_STRIDE, ::MATCH_STRIDE, 2][interior]
    assert abs(np.median(offsets[heights < -0.006])) < 0.15 and abs(np.median(offsets[heights > 0.006])) < 0.15


@pytest.mark.parametrize("error", [-2, 0, 0.7])
def test_refinement_corrects_a_depth_offset(device, error):
    views = make_wall_capture().views
    camera = views[0].camera
    image = make_rendered_image(compute_wall_depth(camera) * (1 + error / camera.fx) * 7, camera.rotation @ WALL_NORMAL)
    offsets, information = match_depths(make_image_cache(views), 0, image, 7.0)
    margin = 8 // MATCH_STRIDE
    assert np.median(np.abs(offsets + error)[margin:-margin, margin:-margin]) < 0.1
    assert np.median(information) > 10
