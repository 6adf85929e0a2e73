import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import View, load_capture, load_photos
from taichi_ddgs.capture.decoding import pixels
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.threads import count_threads
from tests.capture import scenes
from tests.capture.scenes import assert_consistent, edit_images, make_lens, make_orientation_exif, write_colmap

JPEGS = ["0.jpg", "1.jpg", "2.jpg"]


def test_smaller_images_scale_each_axis(tmp_path):
    write_colmap(tmp_path, cameras=make_lens(width=203, height=149))
    edit_images(tmp_path / "images", lambda image: image.resize((50, 38)))
    capture = load_capture(tmp_path)
    assert (capture.views[0].camera.width, capture.views[0].camera.height) == (50, 38)
    assert_consistent(capture)


def test_change_of_aspect_is_rejected_with_both_sizes(tmp_path):
    edit_images(write_colmap(tmp_path) / "images", lambda image: image.crop((0, 0, 64, 44)))
    with pytest.raises(DdgsError, match=r"000\.png is 64x44 but its camera is 64x48"):
        load_capture(tmp_path)


@pytest.mark.parametrize("tag", [3, 6, 8])
def test_exif_is_ignored_where_the_stored_pixels_fit(tmp_path, tag):
    edit_images(write_colmap(tmp_path, JPEGS) / "images", lambda image: image, exif=make_orientation_exif(tag))
    assert_consistent(load_capture(tmp_path), 3)


@pytest.mark.parametrize("downscale", [1, 4])
@pytest.mark.parametrize(("tag", "degrees"), [(6, 90), (8, 270)])
def test_exif_is_applied_where_that_makes_the_size_fit(tmp_path, tag, degrees, downscale):
    write_colmap(tmp_path, JPEGS, make_lens(width=255, height=191))
    edit_images(tmp_path / "images", lambda image: image.rotate(degrees, expand=True), exif=make_orientation_exif(tag))
    assert_consistent(load_capture(tmp_path, downscale=downscale), 3)


@pytest.mark.parametrize("downscale", [1.3, 2, 4, 8.5])
def test_reduction_keeps_geometry_at_odd_sizes(tmp_path, downscale):
    capture = load_capture(write_colmap(tmp_path, JPEGS, make_lens(width=429, height=321)), downscale=downscale)
    assert capture.views[0].camera.width == round(429 / downscale)
    assert_consistent(capture, 3, tolerance=1)


def test_reduction_does_not_alias(tmp_path):
    stripes = np.tile(np.uint8([0, 255]), (48, 32))
    edit_images(write_colmap(tmp_path) / "images", lambda image: stripes)
    assert np.abs(load_capture(tmp_path, downscale=3).views[0].load().rgb[:, 2:-2] - 127.5).max() < 6


def test_large_photographs_are_reduced_by_default(tmp_path):
    edit_images(
        write_colmap(tmp_path, JPEGS) / "images", lambda image: image.resize((2000, 1500), Image.Resampling.NEAREST)
    )
    assert "Resolution: 1600x1200, reduced from 2000x1500" in load_capture(tmp_path).summary
    assert "Resolution: 2000x1500" in load_capture(tmp_path, downscale=1).summary


@pytest.mark.parametrize(
    ("suffix", "convert"),
    [
        ("png", lambda grey: grey),
        ("png", lambda grey: np.asarray(grey, np.uint16) * 257),
        ("tif", lambda grey: np.asarray(grey, np.uint16) * 257),
        ("tif", lambda grey: np.asarray(grey, np.float32) / 255),
        ("png", lambda grey: grey.convert("RGB").quantize(256, Image.Quantize.MEDIANCUT)),
        ("png", lambda grey: grey.convert("LA")),
        ("png", lambda grey: grey.convert("RGBA")),
        ("jpg", lambda grey: grey.convert("CMYK")),
        ("bmp", lambda grey: grey),
    ],
)
def test_pixel_formats_are_read_at_the_right_scale(tmp_path, suffix, convert):
    write_colmap(tmp_path)
    grey = scenes.render_photo(make_lens(), 0).getchannel("R")
    (tmp_path / "images/000.png").unlink()
    image = convert(grey)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(tmp_path / f"images/000.{suffix}")
    photo = load_capture(tmp_path).views[0].load()
    assert np.abs(photo.rgb - np.asarray(grey, float)[..., None]).mean() < (2 if suffix == "jpg" else 0.01)
    assert photo.alpha is None


def test_damaged_header_is_named_on_loading_and_damaged_pixels_on_decoding(tmp_path):
    path = write_colmap(tmp_path) / "images/002.png"
    path.write_bytes(path.read_bytes()[:200])
    views = load_capture(tmp_path).views
    with pytest.raises(DdgsError, match=r"002\.png"):
        list(load_photos(views))
    path.write_bytes(b"<html>not found</html>")
    with pytest.raises(DdgsError, match=r"002\.png.*not an image"):
        load_capture(tmp_path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_400, 1_000_000])
def test_huge_image_is_rejected_from_its_header(tmp_path, side):
    path = write_colmap(tmp_path) / "images/000.png"
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(DdgsError, match="limit of 300 megapixels"):
        load_capture(tmp_path)


def test_200_megapixel_jpeg_is_decoded_at_reduced_size(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "large.jpg")
    with pixels.decode_srgb(tmp_path / "large.jpg", (800, 600)) as decoded:
        assert decoded.colour.size == (2040, 1530)
        assert decoded.colour.getpixel((9, 9)) == (90, 90, 90)


def test_large_decodes_do_not_overlap():
    active, concurrent_counts = [], []

    def decode_image(index):
        with pixels.reserve_pixels(250_000_000):
            active.append(index)
            time.sleep(0.01)
            concurrent_counts.append(len(active))
            active.remove(index)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(decode_image, range(4)))
    assert concurrent_counts == [1, 1, 1, 1]


def test_load_photos_keeps_order_and_bounds_prefetch():
    started = []
    views = [View(str(i), Camera(1, 1, 1, 1, 0, 0), lambda i=i: started.append(i) or i) for i in range(2000)]
    for index, photo in enumerate(load_photos(views)):
        assert photo == index
        assert len(started) <= index + 2 * count_threads()
    assert len(started) == 2000
