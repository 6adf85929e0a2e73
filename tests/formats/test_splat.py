import numpy as np
import pytest

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import load_scene
from tests.formats import reference_decoders
from tests.formats.scene_fixtures import (
    assert_close,
    assert_load_fails,
    make_random_scene,
    make_trained_scene,
    write_file,
    write_scene_file,
)


def test_writer_and_reader_match_reference_decoder(tmp_path):
    scene, report_lines = make_random_scene(degree=0), []
    decoded = reference_decoders.decode_splat(write_scene_file(scene, tmp_path / "a.splat", report_lines))
    assert_close(decoded, scene.gaussians, 0, radians=0.02, opacity=0.002, sh=0.007)
    assert_close(load_scene(tmp_path / "a.splat").gaussians, decoded)
    assert not report_lines


def test_round_trip_keeps_flat_axes_and_reports_losses(tmp_path):
    scene, report_lines = make_trained_scene(), []
    scene.offset = np.array([100.0, 0, 0])
    loaded = load_scene(write_scene_file(scene, tmp_path / "a.splat", report_lines)).gaussians
    np.testing.assert_allclose(loaded.log_scales, scene.gaussians.log_scales, atol=1e-6)
    np.testing.assert_allclose(loaded.means, scene.gaussians.means + scene.offset, atol=1e-5)
    assert all(loss in " ".join(report_lines) for loss in ("view-dependent colour", "no projection", "no up direction"))


def test_georeferenced_scene_is_rejected(tmp_path):
    with pytest.raises(DdgsError, match="--recentre"):
        write_scene_file(make_trained_scene(), tmp_path / "a.splat")


@pytest.mark.parametrize(
    "data",
    [bytes(3200), np.random.default_rng(0).bytes(3200), b"<html><body>Not found</body></html>" * 32, bytes(33)],
    ids=["zeros", "noise", "text", "odd size"],
)
def test_non_splat_data_is_rejected(tmp_path, data):
    assert_load_fails(write_file(tmp_path / "a.splat", data), "not a .splat file")
