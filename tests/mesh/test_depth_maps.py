import io
from dataclasses import replace

import numpy as np
import pytest

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.mesh import depth_maps
from taichi_ddgs.mesh.depth_maps import DepthMaps, render_depth_maps
from taichi_ddgs.mesh.sampling import MEASURED
from tests.mesh.scenes import make_wall_scene
from tests.scenes import WALL_NORMAL, compute_wall_depth, make_exact_stereo, make_wall_capture

CAPTURE = make_wall_capture()
FOOTPRINT = 1 / CAPTURE.views[0].camera.fx


def compute_median_error(depth_map):
    """In pixel footprints."""
    return np.median(abs(depth_map.depth - compute_wall_depth(depth_map.camera))) / FOOTPRINT


def test_stored_maps_keep_their_views_across_partitions_and_subsampling(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(depth_maps, "MAX_VIEW_COUNT", 4)
    monkeypatch.setattr(depth_maps, "partition_views", lambda cameras: [[1, 3], [0, 2]])
    capture = replace(CAPTURE, views=[replace(CAPTURE.views[0], held_out=True), *CAPTURE.views[1:]])
    render_depth_maps(make_wall_scene(), capture, tmp_path / "depth.npz")
    with DepthMaps(tmp_path / "depth.npz", capture.training_views) as maps:
        actual_positions = [depth_map.camera.position for depth_map in maps]
        np.testing.assert_array_equal(actual_positions, [capture.views[k].camera.position for k in (2, 5, 1, 4)])
        assert max(map(compute_median_error, maps)) < 0.01 and compute_median_error(maps[-1]) < 0.01
        np.testing.assert_allclose(maps[0].confidence, 0.97, atol=0.02)
        assert maps[0].support is None and maps.describe_omissions() == []


@pytest.mark.parametrize(("offset", "is_matched"), [(0.7, True), (15, False)])
def test_refinement_corrects_small_offsets_and_stores_the_support(cpu, offset, is_matched):
    file = io.BytesIO()
    render_depth_maps(make_wall_scene(offset * FOOTPRINT), CAPTURE, file, stereo=make_exact_stereo(CAPTURE.views))
    with DepthMaps(file, CAPTURE.views) as maps:
        assert (compute_median_error(maps[0]) < 0.15) == is_matched
        assert (maps[-1].support == MEASURED).mean() == pytest.approx(float(is_matched), abs=0.02)
        assert len(maps.describe_omissions()) == (not is_matched)


def test_confidence_is_low_where_separate_layers_blend(cpu):
    layers = make_wall_scene().gaussians[[0, 0]]
    layers.means[0], layers.opacity_logits[0] = 0.3 * WALL_NORMAL, 0
    file = io.BytesIO()
    render_depth_maps(Scene(layers), CAPTURE, file)
    with DepthMaps(file, CAPTURE.views) as maps:
        np.testing.assert_allclose(maps[0].confidence, 0.1, atol=0.01)


def test_masks_take_precedence_over_support_and_their_omissions_are_reported(cpu):
    def add_mask(view):
        return replace(view, load=lambda: replace(view.load(), subject=np.indices((56, 72))[1] < 54))

    capture, file = replace(CAPTURE, views=list(map(add_mask, CAPTURE.views))), io.BytesIO()
    render_depth_maps(make_wall_scene(15 * FOOTPRINT), capture, file, stereo=make_exact_stereo(capture.views))
    with DepthMaps(file, CAPTURE.views) as maps, pytest.raises(DdgsError, match="the mesh is empty"):
        maps.fuse_mesh()
    with DepthMaps(file, capture.views) as maps:
        assert maps.fuse_mesh().area > 0.5 * 56 * 54 * FOOTPRINT**2
        (omission,) = maps.describe_omissions()
    assert "25% of the pixels, which lie outside the subject masks" in omission


@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda data: data[:5000] + bytes(8) + data[5008:]])
def test_damaged_file_is_reported_by_name(cpu, tmp_path, damage):
    path = tmp_path / "depth.npz"
    render_depth_maps(make_wall_scene(), CAPTURE, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DdgsError, match=r"depth\.npz is damaged"), DepthMaps(path, CAPTURE.views) as maps:
        list(maps)
