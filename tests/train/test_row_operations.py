"""Adam, the switch, pruning and densification, against the same operations in NumPy."""

from math import log

import numpy as np
import pytest

from taichi_ddgs.camera import Camera
from taichi_ddgs.device.buffers import allocate_zeros, upload_array
from taichi_ddgs.device.language import ti
from taichi_ddgs.render import layout, tiles
from taichi_ddgs.render.gaussian_buffers import read_rows, write_rows
from taichi_ddgs.train.optimiser import MOMENTS, compute_bias_correction, update_parameters
from taichi_ddgs.train.strategy.densification_scores import SCORES
from taichi_ddgs.train.strategy.dimension_switch import convert_gaussians_to_2d, count_2d_gaussians, decay_min_log_scale
from taichi_ddgs.train.strategy.row_operations import (
    compute_typical_scale,
    densify_gaussians,
    prune_gaussians,
    reset_opacity,
    sort_gaussians_spatially,
)
from tests.scenes import make_asymmetric_camera, make_random_gaussians
from tests.train.fixtures import backpropagate_frame, make_model


def take_adam_step(model, rates, opacity_penalty=0.0, is_sparse=True):
    """Returns whether the step counted."""
    completed_steps, tables = allocate_zeros(ti.i32, 1), (model.buffers, model.attributes[MOMENTS])
    update_parameters(*tables, rates, opacity_penalty, int(is_sparse), model.rasteriser.binning_status, completed_steps)
    return completed_steps[0] == 1


@pytest.mark.parametrize("is_sparse", [True, False])
def test_adam_matches_numpy_and_skips_gradients_that_are_not_finite(device, is_sparse):
    gaussians = make_random_gaussians(0, 200, 1)
    model = make_model(gaussians)
    buffers, rates = model.buffers, np.array([1e-3, 2e-3, 0.03, 3e-3, 4e-3, 5e-3, 6e-3, 7e-3])
    mean, mean_square = np.zeros((2, 200, buffers.parameter_count))
    for step in range(3):
        camera = make_asymmetric_camera(eye=(0.5 - 0.5 * step, -1.2, 0.4))
        backpropagate_frame(model, camera)
        before, gradient = read_rows(buffers.parameters, 200), np.empty((200, buffers.parameter_count), np.float32)
        buffers.read_gradients(gradient)
        is_touched = buffers.has_gradient.to_numpy()[:200] > 0
        assert 20 < is_touched.sum() < 200
        is_updated, corrupt_index = is_touched | (not is_sparse), np.flatnonzero(is_touched)[step]
        gradient[corrupt_index, step], is_updated[corrupt_index] = np.nan, False
        write_rows(buffers.gradients, gradient[:, : layout.GRADIENT_WIDTH])
        assert take_adam_step(model, rates * compute_bias_correction(step), 0.01, is_sparse)

        gradient, opacity = gradient.astype(float), 1 / (1 + np.exp(-before[:, 10]))
        gradient[:, 10] += 0.01 * opacity * (1 - opacity) * is_touched
        mean[is_updated] += 0.1 * (gradient - mean)[is_updated]
        mean_square[is_updated] += 0.001 * (gradient**2 - mean_square)[is_updated]
        row_rates = np.tile(np.repeat(rates[[0, 3, 4, 5, 6, 7]], [3, 3, 4, 1, 3, 9]), (200, 1))
        row_rates[:, :3] += rates[1] * (np.abs(camera.project(before[:, :3])[1]) * is_touched)[:, None]
        row_rates[:, :3] = np.maximum(row_rates[:, :3], rates[2] * np.exp(np.median(before[:, 3:6], axis=1))[:, None])
        direction = mean / (1 - 0.9 ** (step + 1)) / (np.sqrt(mean_square / (1 - 0.999 ** (step + 1))) + 1e-15)
        expected = before - row_rates * direction * is_updated[:, None]
        np.testing.assert_allclose(read_rows(buffers.parameters, 200), expected, atol=2e-5)
        assert not read_rows(buffers.gradients, 200).any()
    np.testing.assert_array_equal(buffers.download(200).is_flat, gaussians.is_flat)


def test_dense_adam_changes_nothing_after_an_overflow(device):
    model = make_model(make_random_gaussians(0, 200, 1))
    write_rows(model.attributes[MOMENTS], np.ones((200, 2 * model.buffers.parameter_count)))
    model.rasteriser.binning_status[tiles.REQUIRED_CAPACITY] = 1
    before = model.get_state()
    model.buffers.has_gradient.fill(0)
    model.buffers.count[None] = 200
    assert not take_adam_step(model, [0.01] * 8, is_sparse=False)
    np.testing.assert_equal(model.get_state(), before)


@pytest.mark.parametrize("ratio", [5, 10, 30])
def test_switch_follows_the_published_rule(device, ratio):
    gaussians = make_random_gaussians(ratio, 500, 1, scales=(1e-4, 1))
    model, ordered = make_model(gaussians), np.sort(gaussians.log_scales, axis=1)
    is_flat = ordered[:, 0] <= ordered[:, 1] - log(ratio)
    assert count_2d_gaussians(model) == 250 < is_flat.sum() < 500
    assert convert_gaussians_to_2d(model.buffers, 500, log(ratio)) == is_flat.sum()
    expected = np.where(is_flat[:, None] & (gaussians.log_scales == ordered[:, :1]), -np.inf, gaussians.log_scales)
    np.testing.assert_array_equal(model.buffers.download(500).log_scales, expected)


def test_scale_decay_spares_curved_surfaces(device):
    gaussians, camera = make_random_gaussians(1, 400, 1, opacity_logits=(-4, -3)), Camera(90, 60, 100, 100, 45, 30)
    gaussians.means[:, 2] += 4
    model = make_model(gaussians)
    backpropagate_frame(model, camera)
    rows, columns = np.mgrid[:60, :90]
    image = np.zeros((10, 60, 90))
    image[layout.MEDIAN_DEPTH] = 1 / (1 + 0.002 * rows + 0.001 * columns + 3e-4 * np.maximum(columns - 45, 0) ** 2)
    decay_min_log_scale(model.buffers, upload_array(image), (0, 90, 60), 0, 100.0, 0.5)
    is_3d = ~gaussians.is_flat
    decay = (gaussians[is_3d].log_scales - model.buffers.download(400)[is_3d].log_scales).sum(axis=1)
    x, y = camera.project(gaussians.means[is_3d])[0].T
    is_inside = (np.abs(y - 30) < 17) & (np.abs(x - 45) < 32)
    assert (is_inside & (x < 33)).any() and (is_inside & (x > 58)).any()
    np.testing.assert_allclose(decay[is_inside & (x < 33)], 0.5, atol=1e-3)
    np.testing.assert_allclose(decay[is_inside & (x > 58)], 0, atol=1e-3)


def add_index_attribute(model):
    """Of the same width as the scores, with which it must not share memory."""
    model.add_attribute("original_indices", 2)
    write_rows(model.attributes["original_indices"], np.repeat(np.arange(model.count)[:, None], 2, axis=1))
    return lambda: model.get_state()["original_indices"][:, 1].astype(int)


@pytest.mark.parametrize("seed", range(3))
def test_pruning_keeps_each_survivor_with_its_attributes(device, seed):
    gaussians = make_random_gaussians(seed, 700, 1, opacity_logits=(-6, 2))
    model = make_model(gaussians)
    read_original_indices = add_index_attribute(model)
    prune_gaussians(model, 0.05, 0.3)
    expected = np.flatnonzero((gaussians.opacities >= 0.05) & (gaussians.log_scales.max(axis=1) <= log(0.3)))
    np.testing.assert_array_equal(np.sort(read_original_indices()), expected)
    np.testing.assert_array_equal(model.buffers.download(model.count).sh, gaussians.sh[read_original_indices()])


@pytest.mark.parametrize(("max_count", "inherit_moments"), [(1000, True), (1200, False), (5000, True)])
def test_densification_takes_the_highest_scores_within_the_limit(device, max_count, inherit_moments):
    gaussians = make_random_gaussians(4, 1000, 1)
    gaussians.rotations_wxyz[:] = 1, 0, 0, 0
    model, scores = make_model(gaussians), np.exp(np.random.default_rng(0).uniform(-2, 3, 1000))
    read_original_indices = add_index_attribute(model)
    write_rows(model.attributes[SCORES], np.c_[3 * scores, np.full(1000, 3)])
    write_rows(model.attributes[MOMENTS], np.ones((1000, 2 * model.buffers.parameter_count)))
    densify_gaussians(model, max_count, 1.0, 0.2, 5, inherit_moments=inherit_moments)
    possible_count = min(max_count, 1000 + (scores >= 1).sum())
    assert possible_count - 15 <= model.count <= possible_count
    indices, actual, state = read_original_indices(), model.buffers.download(model.count), model.get_state()
    assert set(indices[1000:]) == set(np.argsort(-scores)[: model.count - 1000])
    assert not state[SCORES].any()

    is_split = np.isin(indices, indices[1000:]) & (gaussians.log_scales.max(axis=1) > log(0.2))[indices]
    parents, is_new = gaussians[indices], np.arange(model.count) >= 1000
    np.testing.assert_allclose(actual.log_scales, parents.log_scales - log(1.6) * is_split[:, None], atol=1e-5)
    keeps_moments = (~is_new, np.ones_like(is_new)) if inherit_moments else (~is_new & ~is_split,) * 2
    np.testing.assert_array_equal(state[MOMENTS][:, -2:].T, keeps_moments)
    offsets, scales = actual.means - parents.means, np.exp(parents.log_scales)
    is_sampled = is_split[:, None] & (scales > 0)
    assert not offsets[~is_sampled].any()
    if model.count > 1000:
        assert (offsets[is_sampled] / scales[is_sampled]).std() == pytest.approx(1, abs=0.12)
        assert (offsets[is_sampled] / scales[is_sampled]).mean() == pytest.approx(0, abs=0.15)


def test_typical_scale_is_the_geometric_mean_of_the_largest_scales(device):
    gaussians = make_random_gaussians(0, sh_degree=1)
    expected = np.exp(gaussians.log_scales.max(axis=1).mean())
    assert compute_typical_scale(make_model(gaussians)) == pytest.approx(expected, rel=1e-5)


def test_opacity_reset_caps_opacities(device):
    gaussians = make_random_gaussians(5, 100, 1, opacity_logits=(-7, 3))
    model = make_model(gaussians)
    reset_opacity(model, 0.01)
    np.testing.assert_allclose(model.buffers.download(100).opacities, gaussians.opacities.clip(max=0.01), atol=1e-6)


def test_spatial_sort_moves_whole_rows_and_makes_neighbours_consecutive(cpu):
    model = make_model(make_random_gaussians(0, 2000, 1))
    write_rows(model.attributes[SCORES], np.arange(2000).repeat(2).reshape(-1, 2))
    before = model.get_state()
    sort_gaussians_spatially(model)
    after = model.get_state()
    order = after[SCORES][:, 0].astype(int)
    assert sorted(order) == list(range(2000))
    for name, rows in before.items():
        np.testing.assert_array_equal(after[name], rows[order])
    before_gap, after_gap = (np.abs(np.diff(state["parameters"][:, :3], axis=0)).mean() for state in (before, after))
    assert after_gap < before_gap / 5
