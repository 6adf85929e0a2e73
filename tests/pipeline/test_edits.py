from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.geometry.similarity import Similarity
from taichi_ddgs.pipeline.edits import Edits, Level, Location, Scale, load_edits, save_edits
from taichi_ddgs.pipeline.run import Run

OFFSET = np.array([500_000.0, 4_000_000.0, 30.0])
LEVEL = Level.from_arrays(Rotation.from_rotvec([0.3, -1, 2]).as_matrix(), OFFSET + 0.1)


def make_scene(count=101):
    rng = np.random.default_rng(0)
    means, scales, colours = rng.normal(size=(count, 3)), *rng.uniform(0.01, 0.1, (2, count, 3))
    gaussians = Gaussians.from_values(means, scales, rng.normal(size=(count, 4)), np.full(count, 0.5), colours)
    return Scene(gaussians, offset=OFFSET, camera=Camera.look_at(OFFSET + 9, OFFSET, (0, 0, 1), 64, 48))


def test_edits_round_trip_through_the_run_directory(tmp_path):
    run, scene = Run(tmp_path), make_scene()
    assert load_edits(run) == Edits()
    is_deleted = np.arange(101) % 3 == 0
    edits = Edits(LEVEL, Scale(np.float64(2), "gps", 0.4), Location(52.5, 4.25, 3.0))
    edits = edits.with_crop([[-1, -1, -1], [1, 2, 3]]).with_deleted(scene, is_deleted)
    save_edits(run, edits)
    assert load_edits(run) == edits
    assert np.array_equal(load_edits(run).get_deleted_mask(scene), is_deleted)


def test_edited_scene_projects_as_before_and_has_the_known_distance():
    scene = make_scene()
    points = scene.gaussians.means + scene.offset
    edited = Edits(LEVEL, Scale.from_distance(points[0], points[1], 0.25)).apply_to_scene(scene)
    assert not edited.offset.any() and edited.up.tolist() == [0, 0, 1]
    assert np.linalg.norm(edited.gaussians.means[0] - edited.gaussians.means[1]) == pytest.approx(0.25, rel=1e-5)
    assert np.allclose(edited.camera.project(edited.gaussians.means)[0], scene.camera.project(points)[0], atol=1e-3)


def test_crop_box_keeps_its_content_when_the_frame_changes():
    scene = make_scene()
    points = scene.gaussians.means + scene.offset
    edits = Edits(LEVEL).with_crop([[-1, -1, -1], [1, 1, 1]])
    is_inside = edits.is_inside_crop(points)
    assert 0 < len(edits.filter_scene(scene).gaussians) == is_inside.sum() < 101
    assert np.array_equal(edits.with_scale(Scale(7)).is_inside_crop(points), is_inside)
    assert edits.with_level(Level.from_up((0, 1, 0), OFFSET)).is_inside_crop(points)[is_inside].all()


def test_deletion_is_refused_for_another_scene():
    scene = make_scene()
    edits = Edits().with_deleted(scene, np.arange(101) < 5)
    with pytest.raises(DdgsError, match="has changed since 5"):
        edits.filter_scene(replace(scene, gaussians=scene.gaussians[::-1]))


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"version": 2}', '{"scale": {"metres_per_unit": 0}}', '{"crop": [[0, 0, 0], [1, 1, 0]]}'],
)
def test_invalid_edits_file_is_named_in_the_error(tmp_path, text):
    Run(tmp_path).edits_path.write_text(text)
    with pytest.raises(DdgsError, match=r"cannot read .*edits\.json"):
        load_edits(Run(tmp_path))


def test_similarity_composes_and_inverts():
    first, second = (Similarity(Rotation.random(rng=seed).as_matrix(), np.arange(3.0) - seed, seed) for seed in (2, 5))
    points = np.random.default_rng(0).normal(size=(5, 3))
    expected = second.transform_points(first.transform_points(points))
    assert np.allclose((second @ first).transform_points(points), expected)
    assert np.allclose(Similarity.from_matrix((second @ first).matrix).invert().transform_points(expected), points)
