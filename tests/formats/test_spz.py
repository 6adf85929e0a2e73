import gzip
import struct

import numpy as np
import pytest

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import load_scene, spz
from tests.formats import reference_decoders
from tests.formats.file_builders import make_spz_parts, pack_spz_gzip, pack_spz_zstandard
from tests.formats.scene_fixtures import (
    assert_close,
    assert_load_fails,
    make_random_scene,
    make_trained_scene,
    write_file,
    write_scene_file,
)


@pytest.mark.parametrize("degree", range(4))
def test_writer_matches_reference_decoder(tmp_path, degree):
    scene, report_lines = make_random_scene(degree=degree), []
    decoded = reference_decoders.decode_spz(write_scene_file(scene, tmp_path / "a.spz", report_lines))
    assert_close(decoded, scene.gaussians, 2**-13, 1 / 32, 0.005, 0.002, 0.0131)
    assert (tmp_path / "a.spz").read_bytes()[:8] == b"NGSP\4\0\0\0"
    assert not report_lines


def test_round_trip_restores_the_frame_and_settings(tmp_path):
    scene = make_trained_scene()
    scene.offset = np.array([1.0, 2.0, 3.0])
    scene.gaussians = make_random_scene().gaussians
    scene.gaussians.sh *= 0.3  # stays within ±1 after rotation
    actual = load_scene(write_scene_file(scene, tmp_path / "a.spz"))
    scene.gaussians.means += scene.offset
    assert_close(actual.gaussians, scene.gaussians, 2**-12, 1 / 32, 0.005, 0.002, 0.0131)
    assert (actual.projection, actual.filter_variance, actual.offset.tolist()) == ("exact", 0.1, [0, 0, 0])
    assert (actual.up.tolist(), actual.camera.to_json()) == (scene.up.tolist(), scene.camera.to_json())


@pytest.mark.parametrize("degree", [0, 3])
@pytest.mark.parametrize("version", [2, 3, 4])
def test_reader_matches_reference_decoder(tmp_path, version, degree):
    parts = make_spz_parts(version, degree)
    expected = reference_decoders.decode_spz(write_file(tmp_path / "gzip.spz", pack_spz_gzip(*parts)))
    scene = load_scene(write_file(tmp_path / "a.spz", (pack_spz_zstandard if version == 4 else pack_spz_gzip)(*parts)))
    assert_close(scene.gaussians, expected, 0)
    assert (scene.projection, scene.up.tolist()) == ("affine", [0, -1, 0])


def test_sh_degree_4_is_truncated_to_3(tmp_path):
    header, streams = make_spz_parts(4, degree=4)
    report_lines = []
    loaded = load_scene(
        write_file(tmp_path / "a.spz", pack_spz_zstandard(header, streams)), report=report_lines.append
    ).gaussians
    stored = np.frombuffer(streams[5], np.uint8).reshape(-1, 24, 3)
    np.testing.assert_array_equal(loaded.sh[:, 1:], stored[:, :15] / 128 - 1)
    assert "degree 4" in report_lines[0]


@pytest.mark.parametrize(("version", "pack"), [(3, pack_spz_gzip), (4, pack_spz_zstandard)])
@pytest.mark.parametrize(("system", "up"), [(0, [0, -1, 0]), (4, [0, 1, 0]), (6, [0, -1, 0]), (12, [0, 0, 1])])
def test_declared_coordinate_system_sets_up(tmp_path, version, pack, system, up):
    extensions = struct.pack("<II5x", 0x12340001, 5) + struct.pack("<III", 0xADBE0003, 4, system)
    assert (
        load_scene(write_file(tmp_path / "a.spz", pack(*make_spz_parts(version, flags=2), extensions))).up.tolist()
        == up
    )


@pytest.mark.parametrize("size", [0.01, 2500])
def test_fractional_bits_adapt_to_scene_size(tmp_path, size):
    scene = make_random_scene()
    scene.gaussians.means *= size
    scene.gaussians.log_scales += np.log(size)
    scene.offset = np.array([0, 2.0 * size, 0])
    decoded = reference_decoders.decode_spz(write_scene_file(scene, tmp_path / "a.spz"))
    np.testing.assert_allclose(decoded.means, scene.gaussians.means + scene.offset, rtol=0, atol=0.003 * size)


@pytest.mark.parametrize(
    ("offset", "growth", "message"),
    [(5e6, 0, "--recentre"), (1e8, 0, "--recentre"), (0, 9, "--scale"), (0, -9, "--scale")],
)
def test_out_of_range_scene_is_rejected(tmp_path, offset, growth, message):
    scene = make_random_scene()
    scene.offset += offset
    scene.gaussians.log_scales += growth
    with pytest.raises(DdgsError, match=message):
        write_scene_file(scene, tmp_path / "a.spz")


def test_flat_axes_and_clipped_colours_are_reported(tmp_path):
    scene, report_lines = make_trained_scene(), []
    scene.offset[:], scene.up = 0, None
    scene.gaussians.sh[:7, 3, 1] = 2
    loaded = load_scene(write_scene_file(scene, tmp_path / "a.spz", report_lines)).gaussians
    assert loaded.log_scales[np.isinf(scene.gaussians.log_scales)].max() < -8.8
    assert all(loss in " ".join(report_lines) for loss in ("225 2D Gaussians", "colours of 7 Gaussians"))


def test_invalid_headers_and_decompression_bombs_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(spz, "MAX_EXTENSION_BYTES", 1000)
    header, streams = make_spz_parts(4)
    oversized_stream = pack_spz_zstandard(header, [bytes(10**6), *streams[1:]], sizes=list(map(len, streams)))
    for data, message in [
        (gzip.compress(b"a gzipped text file, not splats"), "not SPZ"),
        (pack_spz_gzip(*make_spz_parts(1)), "SPZ version 1"),
        (pack_spz_zstandard(*make_spz_parts(5)), "SPZ version 5"),
        (pack_spz_gzip(header[:8] + struct.pack("<I", 2**32 - 1) + header[12:], streams), "the limit is"),
        (pack_spz_gzip(header[:8] + struct.pack("<I", 30_000_000) + header[12:], streams), "Gaussians in only"),
        (pack_spz_gzip(header, streams[:-1]), "truncated"),
        (pack_spz_gzip(header, streams, bytes(10**6)), "inflates"),
        (pack_spz_zstandard(header, streams[:-1]), "does not match"),
        (pack_spz_zstandard(*make_spz_parts(4, flags=2), bytes(8 * 1025)), "more than 1,024"),
        (pack_spz_zstandard(*make_spz_parts(4, flags=2), struct.pack("<II", 1, 99)), "truncated"),
        (oversized_stream, "do not match 40 Gaussians"),
    ]:
        assert_load_fails(write_file(tmp_path / "a.spz", data), message)
