"""Recovering known depths from maps that were encoded in each model, against a noisy reference with outliers."""

import numpy as np
import pytest

from taichi_ddgs.stereo.depth_alignment import fit_depth_alignments, sample_depth_pairs

ENCODINGS = {
    "shared scale": lambda depth, a, b: 1000 * depth,
    "scale": lambda depth, a, b: a * depth,
    "affine": lambda depth, a, b: a * (depth - 3 * b),
    "affine disparity": lambda depth, a, b: a * (1 / depth - 0.3 * b),
    "affine inverse": lambda depth, a, b: a / (1 / depth + b),
}


def make_depth(index, height=48, width=64):
    """A slanted wall from 2 to 5 units away, with a box in front of it."""
    y, x = (np.mgrid[:height, :width] + 0.5) / np.reshape((height, width), (2, 1, 1)) - 0.5
    wall = 1 / (0.35 + 0.2 * (np.cos(index) * x + np.sin(index) * y))
    return np.where((abs(x) < 0.125) & (abs(y - 0.125) < 0.25), 1.7, wall)


def make_reference(index, rng, outlier_fraction=0.3):
    depth = make_depth(index, 96, 128) * rng.normal(1, 0.003, (96, 128))
    depth *= np.where(rng.random(depth.shape) < outlier_fraction, rng.uniform(1, 3, depth.shape), 1)
    return depth * (rng.random(depth.shape) < 0.05)


def encode_maps(model, rng, count=6):
    noisy_depths = [make_depth(index) * rng.normal(1, 0.01, (48, 64)) for index in range(count)]
    return [ENCODINGS[model](depth, rng.uniform(1, 50), rng.uniform(0.25, 0.5)) for depth in noisy_depths]


@pytest.mark.parametrize("unit", [1e-3, 1e4])
@pytest.mark.parametrize("model", ENCODINGS)
def test_model_is_identified_and_depths_are_recovered(model, unit):
    rng = np.random.default_rng(0)
    maps = encode_maps(model, rng)
    for depth_map in maps:
        depth_map[:5] = 0
    samples = [sample_depth_pairs(depth_map, unit * make_reference(i, rng)) for i, depth_map in enumerate(maps)]
    for index, (depth_map, alignment) in enumerate(zip(maps, fit_depth_alignments(samples), strict=True)):
        assert alignment.model == model and 0.009 < alignment.relative_error < 0.025
        ratios = alignment.apply(depth_map) / (unit * make_depth(index))
        assert not ratios[:5].any()
        assert abs(ratios[5:].mean() - 1) < 0.003 and ratios[5:].std() < 0.012


@pytest.mark.parametrize("model", ["shared scale", "affine disparity"])
def test_view_without_a_reference_is_used_only_with_a_shared_scale(model):
    rng = np.random.default_rng(1)
    maps = encode_maps(model, rng)
    references = [make_reference(index, rng) * (index > 0) for index in range(len(maps))]
    maps[1] = maps[4]  # of another view
    first, second, *others = fit_depth_alignments(list(map(sample_depth_pairs, maps, references)))
    assert second is None and all(others)
    if model == "shared scale":
        assert first.slope == pytest.approx(1e-3, rel=0.003)
    else:
        assert first is None


@pytest.mark.parametrize(
    "corrupt", [np.ones_like, lambda values: values[::-1, ::-1], np.zeros_like, np.random.default_rng(0).permuted]
)
def test_unrelated_maps_are_not_used(corrupt):
    rng = np.random.default_rng(2)
    maps = encode_maps("shared scale", rng)
    samples = [sample_depth_pairs(corrupt(depth_map), make_reference(i, rng)) for i, depth_map in enumerate(maps)]
    assert fit_depth_alignments(samples) == [None] * len(maps)


def test_relative_map_is_not_extrapolated_from_a_reference_of_one_depth():
    rng = np.random.default_rng(3)
    maps = encode_maps("affine disparity", rng)
    references = [make_reference(index, rng, 0) for index in range(len(maps))]
    references[0] *= references[0] < 1.75  # the box alone
    first, *others = fit_depth_alignments(list(map(sample_depth_pairs, maps, references)))
    assert first is None and all(others)
