import subprocess
import sys

import numpy as np
import pytest

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import load_scene, save_scene
from tests.formats.scene_fixtures import (
    SUFFIXES,
    assert_load_fails,
    make_random_scene,
    reorder_to_match,
    write_file,
    write_scene_file,
)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_multi_block_round_trip_keeps_legal_infinities(tmp_path, suffix):
    scene = make_random_scene(40_000, 1)
    scene.gaussians.opacity_logits[:2] = np.inf, -np.inf
    scene.gaussians.log_scales[2] = -np.inf
    loaded = reorder_to_match(
        load_scene(write_scene_file(scene, tmp_path / f"Ünï code.{suffix.upper()}")).gaussians, scene.gaussians
    )
    np.testing.assert_allclose(loaded.opacities, scene.gaussians.opacities, atol=0.002)
    np.testing.assert_allclose(loaded.colours, scene.gaussians.colours, atol=0.004)
    np.testing.assert_allclose(np.exp(loaded.log_scales), np.exp(scene.gaussians.log_scales), atol=0.005)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("means", np.inf),
        ("log_scales", np.inf),
        ("rotations_wxyz", np.nan),
        ("opacity_logits", np.nan),
        ("sh", -np.inf),
    ],
)
def test_non_finite_scene_keeps_the_existing_file(tmp_path, suffix, field, value):
    scene, path = make_random_scene(5), write_file(tmp_path / f"a.{suffix}", b"earlier")
    getattr(scene.gaussians, field)[3] = value
    with pytest.raises(DdgsError, match="1 Gaussians have NaN"):
        save_scene(scene, path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"earlier")


def test_invalid_output_path_is_rejected(tmp_path):
    for name, message in [("a.sog", "must end with one of"), ("missing/a.ply", "cannot write .*a.ply")]:
        with pytest.raises(DdgsError, match=message):
            save_scene(make_random_scene(), tmp_path / name)
    with pytest.raises(DdgsError, match="no Gaussians"):
        save_scene(make_random_scene(0), tmp_path / "a.ply")


@pytest.mark.parametrize("suffix", ["ply", "compressed.ply", "spz", "glb"])
def test_signature_takes_precedence_over_suffix(tmp_path, suffix):
    misnamed = write_scene_file(make_random_scene(), tmp_path / f"a.{suffix}").rename(tmp_path / "a.splat")
    assert len(load_scene(str(misnamed)).gaussians) == 300


def test_non_scene_files_are_rejected(tmp_path):
    assert_load_fails(tmp_path, "neither a run's scene.ply")
    assert_load_fails(tmp_path / "missing.ply", "cannot read")
    assert_load_fails(write_file(tmp_path / "a.ply", b""), "empty")
    assert_load_fails(write_file(tmp_path / "a.ply", b"\xff\xd8\xff\xe0 a photograph"), "not a PLY")
    assert_load_fails(
        write_file(tmp_path / "a.ply", b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"
    )
    assert_load_fails(write_file(tmp_path / "transforms.json", b'{"frames": []}'), "not a SOG")


def test_import_loads_no_heavy_dependency():
    code = "import sys, taichi_ddgs.formats; print(*{'taichi', 'scipy', 'PIL', 'zstandard'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
