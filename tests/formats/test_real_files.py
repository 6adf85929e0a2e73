import numpy as np
import pytest

from taichi_ddgs.formats import load_scene
from tests.formats.scene_fixtures import compute_covariances, reorder_to_match


@pytest.mark.parametrize(
    ("name", "count", "degree"),
    [
        ("chair.splat", 37_843, 0),
        ("guitar.compressed.ply", 90_854, 0),
        ("inria_sh3.ply", 9_080, 3),
        ("khr_splats.glb", 15, 3),
        ("minimal_v3.spz", 4, 0),
        ("minimal_v4.spz", 4, 0),
        ("playbot", 500_000, 2),
        ("well_v2_sh3.spz", 37_253, 3),
    ],
)
def test_samples_load_with_expected_counts(real_data, name, count, degree):
    scene = load_scene(real_data / "splats" / name)
    assert (len(scene.gaussians), scene.gaussians.sh_degree, scene.projection) == (count, degree, "affine")


def test_sog_and_compressed_ply_of_one_scene_agree(real_data):
    sog, ply = (load_scene(real_data / "splats" / name) for name in ("angel.sog", "angel.compressed.ply"))
    assert (len(sog.gaussians), sog.up.tolist()) == (len(ply.gaussians), ply.up.tolist())
    a, b = sog.gaussians, reorder_to_match(ply.gaussians, sog.gaussians)
    shape_errors = np.linalg.norm(compute_covariances(a) - compute_covariances(b), axis=(1, 2)) / np.exp(
        2 * a.log_scales.max(axis=1)
    )
    assert np.percentile(np.abs(a.means - b.means), 99) < 1e-3
    assert np.percentile(np.abs(a.colours - b.colours), 99) < 0.01
    assert np.percentile(np.abs(a.opacities - b.opacities), 99) < 0.01
    assert np.percentile(shape_errors, 99) < 0.1
