"""Compares our files with PlayCanvas's splat-transform and with Niantic's SPZ library, which it depends on."""

import json
import struct

import numpy as np
import pytest

from taichi_ddgs.formats import load_scene
from tests.formats import reference_decoders
from tests.formats.file_builders import make_spz_parts, pack_spz_zstandard
from tests.formats.scene_fixtures import (
    assert_close,
    compute_covariances,
    make_random_scene,
    reorder_to_match,
    write_file,
    write_scene_file,
)
from tests.node_tools import find_node_package, run_node

DECODE_WITH_NIANTIC = """
import { readFileSync, writeFileSync } from "node:fs";
const [moduleUrl, ...paths] = process.argv.slice(1);
const spz = await (await import(moduleUrl)).default();
for (const path of paths) {
  const { positions } = spz.loadSpzFromBuffer(readFileSync(path), { to: spz.CoordinateSystem.RUB });
  writeFileSync(`${path}.json`, JSON.stringify([...positions]));
}
"""


def run_splat_transform(*arguments):
    run_node(find_node_package("@playcanvas/splat-transform") / "bin" / "cli.mjs", *arguments)


def decode_with_niantic(paths):
    """The positions in each SPZ file, converted to right-up-back."""
    module_url = (find_node_package("@adobe/spz") / "dist" / "spz.js").resolve().as_uri()
    run_node("--input-type=module", "-e", DECODE_WITH_NIANTIC, module_url, *paths)
    return [np.reshape(json.loads(path.with_suffix(".spz.json").read_text()), (-1, 3)) for path in paths]


def assert_congruent_and_upright(positions_y_up, scene, tolerance):
    """`positions_y_up` must be the scene's means under a rotation, not a reflection, that takes its up to +Y."""
    means = scene.gaussians.means.astype(float)
    rotation = np.linalg.lstsq(means, positions_y_up)[0].T
    np.testing.assert_allclose(means @ rotation.T, positions_y_up, atol=tolerance)
    np.testing.assert_allclose(rotation @ scene.up, [0, 1, 0], atol=1e-3)
    assert np.linalg.det(rotation) == pytest.approx(1, abs=1e-3)
    return rotation


@pytest.mark.parametrize("up", [(0, -1, 0), (0, 1, 0), (0.6, 0, 0.8)])
def test_written_spz_is_upright_in_both_references(tmp_path, up):
    scene = make_random_scene()
    scene.up = np.array(up, float)
    path = write_scene_file(scene, tmp_path / "a.spz")
    assert_congruent_and_upright(decode_with_niantic([path])[0], scene, 1e-3)
    run_splat_transform(path, tmp_path / "a.glb")  # glTF defines +Y as up
    _, actual = reference_decoders.decode_glb(tmp_path / "a.glb")
    rotation = assert_congruent_and_upright(actual.means, scene, 1e-3)
    np.testing.assert_allclose(
        compute_covariances(actual), rotation @ compute_covariances(scene.gaussians) @ rotation.T, atol=0.0015
    )


def test_declared_coordinate_systems_match_niantic(tmp_path):
    # For LFD, RFD, LBU and RBU, version 0.3.2 of the library inverts the vertical axis that its README specifies.
    systems = [*range(1, 9), *range(11, 15)]
    records = [struct.pack("<III", 0xADBE0003, 4, system) for system in systems]
    files = [pack_spz_zstandard(*make_spz_parts(4, flags=2), record) for record in records]
    paths = [write_file(tmp_path / f"{index}.spz", data) for index, data in enumerate(files)]
    for path, expected in zip(paths, decode_with_niantic(paths), strict=True):
        assert_congruent_and_upright(expected, load_scene(path), 1e-3)


@pytest.mark.parametrize("version", [3, 4])
def test_spz_from_splat_transform_is_upright(tmp_path, version):
    scene = make_random_scene()
    scene.up = np.array([0.0, 1.0, 0.0])
    run_splat_transform("--spz-version", version, write_scene_file(scene, tmp_path / "a.glb"), tmp_path / "a.spz")
    assert_congruent_and_upright(scene.gaussians.means, load_scene(tmp_path / "a.spz"), 1e-3)


@pytest.mark.parametrize("suffix", ["compressed.ply", "spz", "glb"])
def test_splat_transform_decodes_written_files_as_we_do(tmp_path, suffix):
    path = write_scene_file(make_random_scene(), tmp_path / f"a.{suffix}")
    run_splat_transform(path, tmp_path / "decoded.ply")
    expected = reference_decoders.decode_ply(tmp_path / "decoded.ply")
    assert_close(reorder_to_match(load_scene(path).gaussians, expected), expected, radians=1e-3)
