from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from taichi_ddgs.camera import Camera
from taichi_ddgs.gaussians import Gaussians
from taichi_ddgs.render.rasteriser import RenderSettings
from taichi_ddgs.render.renderer import Frame
from tests.reference import splatting
from tests.render.test_forward import make_discs, make_renderer
from tests.scenes import make_asymmetric_camera, make_random_gaussians

DIFFERENCE_STEP = 1e-6


def assert_gradients_match(gaussians, camera, channels, outputs="all", projection="exact", plane_normals=False):
    """Compares gradients with central differences of the float64 reference, along random directions."""
    rng = np.random.default_rng(0)
    options = {"projection": projection, "variance": 0.3, "near": 0.01, "plane_normals": plane_normals}
    expected, decisions = splatting.render(gaussians, camera, **options)
    renderer = make_renderer(gaussians, projection, plane_normals=plane_normals)
    frame = renderer.render(camera, outputs)
    weights = np.zeros_like(expected)
    weights[channels] = rng.normal(size=weights[channels].shape)
    weights *= np.abs(frame.channels - expected[: len(frame.channels)]).max(axis=0) < 3e-4  # skips thresholds
    assert (weights != 0).any(axis=0).mean() > 0.98
    gradients = renderer.backward(Frame(weights[: len(frame.channels)]))

    def compute_loss(name, perturbation):
        values = {key: value.astype(float) for key, value in vars(gaussians).items()}
        values["camera_from_world"] = camera.camera_from_world[:3]
        values[name] = values[name] + perturbation
        perturbed_camera = replace(camera, camera_from_world=values["camera_from_world"])
        return (
            weights * splatting.render(SimpleNamespace(**values), perturbed_camera, decisions=decisions, **options)[0]
        ).sum()

    for name, gradient in (vars(gradients.gaussians) | {"camera_from_world": gradients.camera_from_world}).items():
        assert np.isfinite(gradient).all()
        for _ in range(2):
            direction = rng.normal(size=gradient.shape)
            if name == "camera_from_world":  # a rigid motion
                direction[:, :3] = np.cross(rng.normal(size=3), camera.rotation, axisb=0, axisc=0)
            difference = (
                compute_loss(name, DIFFERENCE_STEP * direction) - compute_loss(name, -DIFFERENCE_STEP * direction)
            ) / (2 * DIFFERENCE_STEP)
            tolerance = 2e-3 * float(np.linalg.norm(gradient)) + 1e-4
            assert (gradient * direction).sum() == pytest.approx(difference, abs=tolerance), name
    return gradients


def make_small_camera(**kwargs):
    return make_asymmetric_camera(width=27, height=21, **kwargs)


@pytest.mark.parametrize(
    "channels",
    [[0, 1, 2], [3], [4, 5, 6], [7], [8], [9]],
    ids=["colour", "alpha", "normal", "depth", "median", "distortion"],
)
def test_gradients_of_each_output(device, channels):
    gradients = assert_gradients_match(make_random_gaussians(1, 14, scales=(0.1, 0.6)), make_small_camera(), channels)
    assert np.abs(gradients.gaussians.rotations_wxyz).max() > 1e-3


def test_gradients_with_colour_outputs(device):
    assert_gradients_match(make_random_gaussians(2, 14), make_small_camera(), slice(4), outputs="colour")


def test_gradients_with_affine_projection(device):
    assert_gradients_match(
        make_random_gaussians(3, 14, scales=(0.1, 0.6)),
        make_small_camera(eye=(0.8, -1.5, 0.5)),
        slice(10),
        "all",
        "affine",
    )


def test_gradients_with_2dgs_filter(cpu):
    gaussians = make_random_gaussians(8, 20, scales=(0.01, 0.4))
    assert_gradients_match(gaussians, make_small_camera(), slice(10), "all", "2dgs")


def test_plane_normals(device):
    assert_gradients_match(make_random_gaussians(4, 14), make_small_camera(), slice(10), plane_normals=True)


def test_camera_inside_the_scene(device):
    gaussians = make_random_gaussians(5, 14, scales=(0.2, 0.9), opacity_logits=(-3, 0))
    assert_gradients_match(gaussians, make_small_camera(eye=(0.3, -0.4, 0.2)), slice(10))


def test_gradients_with_tile_lists_of_several_batches(device):
    assert_gradients_match(
        make_random_gaussians(6, 80, scales=(0.3, 0.6), opacity_logits=(-3, 0)),
        make_asymmetric_camera(width=9, height=9),
        slice(10),
    )


def test_clamped_alpha_has_no_gradient(device):
    renderer = make_renderer(make_discs([(0.1, 0, 2)], (4, 4, 0), 0.999))
    frame = renderer.render(Camera(8, 8, 40, 40, 4, 4), "colour")
    np.testing.assert_allclose(frame.alpha, splatting.ALPHA_MAX, atol=1e-6)
    gradients = renderer.backward(frame).gaussians
    assert gradients.sh[0, 0].all()
    assert not gradients.opacity_logits.any() and not gradients.log_scales.any()


def test_backward_is_repeatable_and_flat_axes_have_no_gradient(device):
    gaussians = make_random_gaussians(7)
    renderer = make_renderer(gaussians)
    frame = renderer.render(make_small_camera())
    first, second = renderer.backward(frame).gaussians, renderer.backward(frame).gaussians
    np.testing.assert_allclose(second.means, first.means, rtol=1e-3, atol=1e-3)
    assert not first.log_scales[np.isinf(gaussians.log_scales)].any()
    np.testing.assert_array_equal(renderer.render(make_small_camera()).channels, frame.channels)


def test_cpu_gradients_are_bit_identical_between_runs(cpu):
    """The splats span many tiles and several blocks of the pose's gradient, so threads meet in a different order."""
    renderer = make_renderer(make_random_gaussians(9, 3001, scales=(0.05, 0.5), opacity_logits=(-5, -3)))
    camera = make_asymmetric_camera(width=160, height=120)

    def compute_gradient_bytes():
        gradients = renderer.backward(renderer.render(camera))
        assert gradients.camera_from_world.all()
        return b"".join(
            values.tobytes() for values in (*vars(gradients.gaussians).values(), gradients.camera_from_world)
        )

    assert len({compute_gradient_bytes() for _ in range(8)}) == 1


def test_gradient_of_mean_depth(cpu):
    gaussians, camera = make_random_gaussians(1, 14, scales=(0.1, 0.6)), make_small_camera()
    renderer = make_renderer(gaussians)
    frame, (_, decisions) = renderer.render(camera), splatting.render(gaussians, camera, variance=0.3, near=0.01)
    rng = np.random.default_rng(0)
    weights, direction = rng.normal(size=frame.alpha.shape) * (frame.alpha > 0.1), rng.normal(size=(14, 3))
    gradient = frame.zeros_like()
    gradient.mean_depth = weights / 2
    gradient.mean_depth[:] += weights / 2

    def compute_loss(step):
        moved = SimpleNamespace(**vars(gaussians) | {"means": gaussians.means + step * direction})
        channels = splatting.render(moved, camera, variance=0.3, near=0.01, decisions=decisions)[0]
        return (weights * channels[7] / channels[3].clip(1e-6)).sum()

    expected = (compute_loss(DIFFERENCE_STEP) - compute_loss(-DIFFERENCE_STEP)) / (2 * DIFFERENCE_STEP)
    assert (renderer.backward(gradient).gaussians.means * direction).sum() == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize(("channel_count", "name"), [(10, "depth"), (10, "color"), (10, "flat"), (4, "mean_depth")])
def test_assigning_to_a_missing_channel_raises(channel_count, name):
    with pytest.raises(AttributeError):
        setattr(Frame(np.zeros((channel_count, 2, 2))).zeros_like(), name, 1.0)


def test_min_gradient_transmittance_removes_only_the_gradients_of_occluded_splats(device):
    """Each disc covers the image with an alpha of about 0.1, so the transmittance falls below 0.05 at the 30th."""
    count, camera = 60, Camera(40, 24, 50.0, 50.0, 20.0, 12.0)
    rng = np.random.default_rng(0)
    means = np.c_[np.zeros((count, 2)), 2 + np.arange(count) / count]
    scales, rotations = np.tile((100.0, 100, 0), (count, 1)), np.tile((1.0, 0, 0, 0), (count, 1))
    discs = Gaussians.from_values(means, scales, rotations, np.full(count, 0.1), rng.uniform(0.1, 1, (count, 3)))
    rasteriser, results = make_renderer(discs).rasteriser, []
    for settings in (RenderSettings("colour"), RenderSettings("colour", min_gradient_transmittance=0.05)):
        rasteriser.draw(camera, settings)
        rasteriser.grad_image.fill(1)
        rasteriser.buffers.gradients.fill(0)
        rasteriser.backward()
        results.append((rasteriser.image.to_numpy(), rasteriser.buffers.download_gradients(count).opacity_logits))
    rasteriser.buffers.gradients.fill(0)
    (expected_image, expected_gradients), (image, gradients) = results
    np.testing.assert_array_equal(image, expected_image)
    np.testing.assert_allclose(gradients[:29], expected_gradients[:29], rtol=1e-4, atol=1e-3)
    assert expected_gradients[29:].all() and not gradients[29:].any()
