import struct

import imagecodecs
import numpy as np
import OpenEXR
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, PngImagePlugin

from taichi_ddgs.capture import load_capture
from taichi_ddgs.capture.decoding import pixels
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes
from tests.capture.colours import (
    ADOBE,
    BT2020_LINEAR,
    CHART,
    LINEAR,
    P3,
    P3_LINEAR,
    encode_pq,
    measure_chart_error,
    quantise_samples,
)

P3_CHROMATICITIES = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06, 0.3127, 0.329)


def decode_image(path, output_size=None):
    with pixels.decode_srgb(path, output_size) as decoded:
        return np.asarray(decoded.colour), decoded.alpha and np.asarray(decoded.alpha)


def write_exr(path, channels, **header):
    channels = {name: np.ascontiguousarray(samples, np.float16) for name, samples in channels.items()}
    OpenEXR.File(header, channels).write(str(path))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic"])
@pytest.mark.parametrize(("profile_name", "samples"), [("displayp3", P3), ("adobergb", ADOBE)], ids=["p3", "adobe"])
def test_icc_profile_is_applied(tmp_path, suffix, profile_name, samples):
    scenes.write_colmap(tmp_path)
    (tmp_path / "images/000.png").unlink()
    profile = imagecodecs.cms_profile(profile_name)
    options = {"subsampling": "4:4:4"} if suffix != "heic" else {"chroma": 444}
    options |= {} if suffix == "tif" else {"quality": 100}
    Image.fromarray(quantise_samples(samples)).save(tmp_path / f"images/000.{suffix}", icc_profile=profile, **options)
    assert measure_chart_error(quantise_samples(samples)) > 5
    assert measure_chart_error(load_capture(tmp_path).views[0].load().rgb) < 1.5


def test_reduction_before_conversion_keeps_geometry(tmp_path):
    scenes.write_colmap(tmp_path, cameras=scenes.make_lens(width=429, height=321))
    profiles = imagecodecs.cms_profile("srgb"), imagecodecs.cms_profile("displayp3")
    scenes.edit_images(
        tmp_path / "images",
        lambda image: imagecodecs.cms_transform(np.asarray(image), *profiles),
        icc_profile=profiles[1],
    )
    scenes.assert_consistent(load_capture(tmp_path, downscale=8.5))


@pytest.mark.parametrize("profile", [imagecodecs.cms_profile("srgb"), b"damaged", b"\0" * 16 + b"RGB " + b"\0" * 200])
def test_srgb_or_damaged_profile_changes_nothing(tmp_path, profile):
    Image.fromarray(CHART).save(tmp_path / "a.png", icc_profile=profile)
    np.testing.assert_array_equal(decode_image(tmp_path / "a.png")[0], CHART)


@pytest.mark.parametrize(("dtype", "suffix"), [(np.uint8, "png"), (np.uint16, "png"), (np.uint16, "tif")])
def test_grey_profile_is_applied(tmp_path, dtype, suffix):
    profile = imagecodecs.cms_profile("gray", gamma=1.0)
    Image.fromarray(quantise_samples(LINEAR[..., 0], dtype)).save(tmp_path / f"a.{suffix}", icc_profile=profile)
    assert np.abs(decode_image(tmp_path / f"a.{suffix}")[0] - CHART[..., :1].astype(int)).max() <= 2


def make_cmyk_profile():
    """A profile whose only table maps C, M, Y and K to neutral greys: 100 L* with no ink, and linear in K."""
    ramp, corners = bytes(range(256)), bytes([255, 128, 128, 0, 128, 128] * 8)
    identity = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + 4 * ramp + corners + 3 * ramp
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk_profile_is_applied(tmp_path, suffix):
    Image.new("CMYK", (16, 16), (200, 0, 0, 127)).save(tmp_path / f"a.{suffix}", icc_profile=make_cmyk_profile())
    assert np.abs(decode_image(tmp_path / f"a.{suffix}")[0] - 119.0).max() <= 2  # L* = 50


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["png", "tif", "exr", "heic", "avif"])
def test_mutated_files_raise_only_ddgs_errors(tmp_path, suffix):
    path, rng = tmp_path / f"a.{suffix}", np.random.default_rng(0)
    if suffix == "png":
        path.write_bytes(imagecodecs.png_encode(quantise_samples(P3, np.uint16), primaries=12, transfer=13))
    elif suffix == "tif":
        tifffile.imwrite(path, np.float32(LINEAR), photometric="rgb", compression="lzw")
    elif suffix == "exr":
        write_exr(path, {"RGB": LINEAR})
    else:
        Image.fromarray(CHART).save(path)
    content, error_count = np.frombuffer(path.read_bytes(), np.uint8), 0
    for _ in range(25):
        mutated = content.copy()
        mutated[rng.integers(min(len(content), 400), size=2)] = rng.integers(256, size=2)
        path.write_bytes(mutated.tobytes())
        try:
            decode_image(path)
        except DdgsError:
            error_count += 1
    assert error_count > 0


def test_dcf_adobe_rgb_without_a_profile(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    scenes.save_image(quantise_samples(ADOBE), tmp_path / "a.jpg", exif=exif)
    assert measure_chart_error(decode_image(tmp_path / "a.jpg")[0]) < 1.5


@pytest.mark.parametrize("suffix", ["png", "avif", "heic"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "samples"), [(12, 13, P3), (9, 16, encode_pq(BT2020_LINEAR))], ids=["p3", "pq"]
)
def test_cicp_tags_are_applied(tmp_path, suffix, primaries, transfer, samples):
    path, samples = tmp_path / f"a.{suffix}", quantise_samples(samples, np.uint16)
    if suffix == "png":
        path.write_bytes(imagecodecs.png_encode(samples, primaries=primaries, transfer=transfer))
    elif suffix == "avif":
        encoded = imagecodecs.avif_encode(samples >> 6, bitspersample=10, primaries=primaries, transfer=transfer)
        path.write_bytes(encoded)
    else:
        heif = pillow_heif.from_bytes("RGB;16", samples.shape[1::-1], samples.tobytes())
        heif.save(path, quality=-1, chroma=444, color_primaries=primaries, transfer_characteristics=transfer)
    assert measure_chart_error(decode_image(path)[0]) < 3


def test_png_gamma_is_applied(tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", (100_000).to_bytes(4))
    Image.fromarray(quantise_samples(LINEAR)).save(tmp_path / "a.png", pnginfo=chunks)
    assert measure_chart_error(decode_image(tmp_path / "a.png")[0]) < 1


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (np.float32(CHART / 255), {}),
        (np.float16(CHART / 255), {"compression": "lzw", "predictor": True}),
        (np.moveaxis(CHART / 255, -1, 0), {"planarconfig": "separate", "bigtiff": True}),
        (CHART * np.uint16(257), {"compression": "zlib", "byteorder": ">"}),
        (np.float32(LINEAR), {"iccprofile": imagecodecs.cms_profile("linearrgb")}),
        (quantise_samples(LINEAR, np.uint16), {"iccprofile": imagecodecs.cms_profile("linearrgb")}),
    ],
)
def test_deep_tiff(tmp_path, samples, options):
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", **options)
    np.testing.assert_array_equal(decode_image(tmp_path / "a.tif")[0], CHART)


def test_float_tiff_scaled_to_255_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.float32(CHART), photometric="rgb")
    with pytest.raises(DdgsError, match=r"a\.tif.*float samples.*0\.\.1"):
        decode_image(tmp_path / "a.tif")


def test_exr_is_linear_with_premultiplied_alpha(tmp_path):
    samples = np.dstack([P3_LINEAR / 2, np.full(CHART.shape[:2], 0.5)])
    samples[0, 0, :3] = np.nan, np.inf, -1
    channels = {f"ViewLayer.Combined.{name}": samples[..., index] for index, name in enumerate("RGBA")}
    write_exr(tmp_path / "a.exr", channels, chromaticities=P3_CHROMATICITIES)
    colour, alpha = decode_image(tmp_path / "a.exr")
    assert measure_chart_error(colour) < 0.5
    assert (alpha == 128).all()


def test_unusable_exr_is_named(tmp_path):
    write_exr(tmp_path / "a.exr", {"Z": LINEAR[..., 0]})
    with pytest.raises(DdgsError, match=r"a\.exr.*only Z"):
        decode_image(tmp_path / "a.exr")
    write_exr(tmp_path / "a.exr", {"RGB": LINEAR})
    content = (tmp_path / "a.exr").read_bytes()
    for length in (30, len(content) - 100):
        (tmp_path / "a.exr").write_bytes(content[:length])
        with pytest.raises(DdgsError, match=r"a\.exr.*damaged"):
            decode_image(tmp_path / "a.exr")
