import numpy as np
import pytest
from trimesh import transform_points

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.alignment import fit_similarity
from taichi_ddgs.evaluate.tanks import score_tanks
from tests.evaluate.cases import TAU, make_similarity, write_tanks

CAPTURE_FROM_SCAN = make_similarity(3, 17.0)


def score_in_capture_frame(points, camera_positions, directory, omitted_numbers=()):
    camera_positions = enumerate(transform_points(camera_positions, CAPTURE_FROM_SCAN), 1)
    positions = {f"{number:06}.jpg": position for number, position in camera_positions if number not in omitted_numbers}
    return score_tanks(transform_points(points, CAPTURE_FROM_SCAN), positions, directory)


@pytest.mark.parametrize("seed", range(4))
def test_similarity_is_recovered_from_general_and_coplanar_points(seed):
    points, matrix = np.random.default_rng(seed).normal(size=(6, 3)) * [1, 1, seed % 2], make_similarity(seed, 0.3)
    np.testing.assert_allclose(fit_similarity(points, transform_points(points, matrix)), matrix, atol=1e-9)


def test_alignment_tolerates_biased_outlier_and_missing_cameras(tmp_path):
    cube, camera_positions = write_tanks(tmp_path)
    camera_positions = 1.03 * camera_positions + [2 * TAU, -TAU, TAU]
    camera_positions[4] += 30
    assert score_in_capture_frame(cube, camera_positions, tmp_path, omitted_numbers=[1, 7]) == {
        "precision": 1,
        "recall": 1,
        "f1": 1,
        "threshold": TAU,
    }


def test_outliers_lower_precision_only_inside_the_crop_volume(tmp_path):
    cube, camera_positions = write_tanks(tmp_path)
    inside, beside, below = np.add(cube[:500], [3.4, 0, 0]), np.add(cube, [3, 0, 3]), np.add(cube, [0, -2, 0])
    scores = score_in_capture_frame(np.r_[cube, inside, beside, below], camera_positions, tmp_path)
    assert (scores["precision"], scores["recall"]) == pytest.approx((0.75, 1), abs=0.02)


def test_missing_points_lower_recall(tmp_path):
    cube, camera_positions = write_tanks(tmp_path)
    half = cube[cube[:, 0] < 0]
    scores = score_in_capture_frame(half, camera_positions, tmp_path)
    assert (scores["precision"], scores["recall"], scores["f1"]) == pytest.approx((1, 0.5, 2 / 3), abs=0.03)


def test_invalid_inputs_are_rejected(tmp_path):
    cube, camera_positions = write_tanks(tmp_path)
    for message, arguments in {
        "one scene's": (cube, camera_positions, tmp_path / "elsewhere"),
        "another scene": (cube, camera_positions[::-1], tmp_path),
        "only 0 of 12": (cube, np.zeros_like(camera_positions), tmp_path),
        "cannot pair 24": (cube, np.r_[camera_positions, camera_positions], tmp_path),
        "crop volume": (cube + 50, camera_positions, tmp_path),
    }.items():
        with pytest.raises(DdgsError, match=message):
            score_in_capture_frame(*arguments)
    for name in ("Church_trans.txt", "Church_COLMAP_SfM.log", "Church.json"):
        (tmp_path / name).write_text("1 2 3")
        with pytest.raises(DdgsError, match=name):
            score_in_capture_frame(cube, camera_positions, tmp_path)
