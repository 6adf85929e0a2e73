import zipfile

import numpy as np
import pytest

from taichi_ddgs.formats import load_scene
from tests.formats import reference_decoders
from tests.formats.file_builders import encode_sog_files, make_sog_parts, pack_zip
from tests.formats.scene_fixtures import assert_close, assert_identical, assert_load_fails, write_file


def write_sog_directory(directory, files):
    directory.mkdir(exist_ok=True)
    for name, data in files.items():
        write_file(directory / name, data)
    return directory / "meta.json"


@pytest.mark.parametrize("bands", range(4))
@pytest.mark.parametrize("version", [1, 2, 3])
def test_reader_matches_reference_decoder(tmp_path, version, bands):
    parts = make_sog_parts(version, bands)
    scene = load_scene(write_sog_directory(tmp_path, encode_sog_files(*parts)))
    assert_close(scene.gaussians, reference_decoders.decode_sog(*parts), radians=1e-3)
    assert (scene.projection, scene.up.tolist()) == ("affine", [0, -1, 0])


def test_bundled_and_unbundled_files_load_identically(tmp_path):
    files = encode_sog_files(*make_sog_parts())
    expected = load_scene(write_sog_directory(tmp_path / "unbundled", files)).gaussians
    nested_archive = pack_zip({f"scene/{name}": data for name, data in files.items()}, zipfile.ZIP_DEFLATED)
    for path in [
        tmp_path / "unbundled",
        write_sog_directory(tmp_path / "bom", files | {"meta.json": b"\xef\xbb\xbf" + files["meta.json"]}),
        write_file(tmp_path / "a.sog", pack_zip(files)),
        write_file(tmp_path / "a.zip", nested_archive),
    ]:
        assert_identical(load_scene(path).gaussians, expected)


def test_2dgs_model_loads_as_flat(tmp_path):
    meta, images = make_sog_parts()
    scene = load_scene(write_sog_directory(tmp_path, encode_sog_files(meta | {"model": "2dgs"}, images)))
    assert (scene.projection, scene.gaussians.is_flat.all()) == ("2dgs", True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "SOG version 4"),
        ({"count": 10**12}, "the limit is"),
        ({"count": 30_000_000}, "Gaussians in only"),
        ({"count": 49}, "is 8×6"),
        ({"quats": {"files": ["../quats.webp"]}}, "outside its directory"),
        ({"quats": {"files": ["gone.webp"]}}, "needs 'gone.webp'"),
        ({"quats": {"files": ["meta.json"]}}, "not an image"),
    ],
)
def test_invalid_metadata_is_rejected(tmp_path, change, message):
    meta, images = make_sog_parts()
    assert_load_fails(write_sog_directory(tmp_path, encode_sog_files(meta | change, images)), message)


def test_decompression_bombs_and_other_archives_are_rejected(tmp_path):
    meta, images = make_sog_parts()
    files = encode_sog_files(meta, images)
    for data, message in [
        (pack_zip({"notes.txt": b"hello"}), "no meta.json"),
        (pack_zip({"meta.json": b"{}"}), "not a SOG"),
        (pack_zip(files, zipfile.ZIP_BZIP2), "neither stored nor deflated"),
        (pack_zip(files | {"sh0.webp": bytes(10**6)}, zipfile.ZIP_DEFLATED), "inflates"),
        (pack_zip(encode_sog_files(meta, images | {"sh0.webp": np.zeros((512, 512, 4), np.uint8)})), "is 512×512"),
        (
            pack_zip(encode_sog_files(meta, images | {"shN_labels.webp": np.full((6, 8, 4), 255, np.uint8)})),
            "beyond the palette",
        ),
    ]:
        assert_load_fails(write_file(tmp_path / "a.sog", data), message)
