import numpy as np
import pytest
import trimesh

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.evaluate.dtu import score_dtu, trim_by_masks
from tests.evaluate.cases import TABLE_HEIGHT, WORLD_FROM_SPHERE, make_grid_mesh, write_dtu, write_dtu_capture


def make_square(height, x=(0, 10), step=5):
    return make_grid_mesh(x, (0, 10), TABLE_HEIGHT + height, step)


@pytest.fixture
def dtu(tmp_path):
    return write_dtu(tmp_path)


@pytest.mark.parametrize("step", [10, 0.1])
def test_offset_square_scores_its_offset_at_any_resolution(dtu, step):
    expected = {"accuracy": 2, "completeness": 2, "chamfer": 2}
    assert score_dtu(make_square(2, step=step), dtu, 7) == pytest.approx(expected, abs=0.01)


def test_accuracy_excludes_unobserved_and_distant_samples(dtu):
    unobserved, far, huge = (
        make_square(2, x=(15, 25)),
        make_square(25),
        make_grid_mesh((500, 9500), (0, 9000), TABLE_HEIGHT, 9000),
    )
    assert score_dtu(make_square(2) + unobserved + far + huge, dtu, 7)["accuracy"] == pytest.approx(2, abs=0.01)
    assert score_dtu(make_square(2) + make_square(6), dtu, 7)["accuracy"] == pytest.approx(4, abs=0.1)


def test_missing_half_raises_completeness_distance(dtu):
    scores = score_dtu(make_square(2, x=(0, 5)), dtu, 7)
    distances = np.hypot(2, (np.linspace(0, 10, 101) - 5).clip(0))
    assert (scores["accuracy"], scores["completeness"]) == pytest.approx((2, distances.mean()), abs=0.05)


@pytest.mark.parametrize("frame", [np.eye(4), np.linalg.inv(WORLD_FROM_SPHERE)])
def test_trimming_dilates_masks_and_keeps_vertices_outside_the_image(tmp_path, frame):
    mesh = (make_square(0, step=0.25) + make_square(0, x=(100, 110))).apply_transform(frame)
    kept = trim_by_masks(mesh, write_dtu_capture(tmp_path))
    assert kept.area == pytest.approx(65 + 100)
    assert kept.vertices[:, 2] == pytest.approx(TABLE_HEIGHT)


def test_invalid_inputs_are_rejected(dtu):
    capture, halved = write_dtu_capture(dtu / "a"), write_dtu_capture(dtu / "b", (200, 150))
    for message, arguments in {
        "ObsMask8_10.mat": (make_square(0), dtu, 8),
        "DTU's frame and millimetres": (trimesh.creation.box(), dtu, 7),
        "cameras.npz": (make_square(0), dtu, 7, dtu),
        "outside the masks": (make_square(0, x=(10, 20)), dtu, 7, capture),
        "not the size": (make_square(0), dtu, 7, halved),
        "square metres": (make_grid_mesh((0, 9000), (0, 9000), TABLE_HEIGHT, 9000), dtu, 7),
    }.items():
        with pytest.raises(DdgsError, match=message):
            score_dtu(*arguments)
    (capture / "mask/000.png").unlink()
    with pytest.raises(DdgsError, match="2 cameras but 1 masks"):
        score_dtu(make_square(0), dtu, 7, capture)
    for damaged in (b"", b"<html>" * 50, (dtu / "ObsMask/Plane7.mat").read_bytes()[:150]):
        (dtu / "ObsMask/Plane7.mat").write_bytes(damaged)
        with pytest.raises(DdgsError, match=r"Plane7\.mat"):
            score_dtu(make_square(0), dtu, 7)
