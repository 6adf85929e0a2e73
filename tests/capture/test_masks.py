import numpy as np
import pytest
from PIL import Image

from taichi_ddgs.capture import load_capture, load_photos
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes
from tests.capture.scenes import NAMES, assert_consistent, edit_images, save_image, write_colmap


def make_mask(index=0):
    """Different for each view, and not symmetrical."""
    mask = np.zeros((48, 64), bool)
    mask[8:32, 8 : 24 + 8 * index] = True
    return mask


def get_mask_layers(photo):
    return {name: getattr(photo, name) for name in ("alpha", "valid", "subject") if getattr(photo, name) is not None}


def add_alpha(root):
    edit_images(root / "images", lambda image: np.dstack([image, make_mask(3) * np.uint8(255)]))
    return root


@pytest.mark.parametrize(
    ("directory", "choice", "layer"),
    [
        ("mask", "auto", "subject"),
        ("masks", "auto", "valid"),
        ("masks", "subject", "subject"),
        ("mask", "ignore", "valid"),
        ("mask", "empty", "alpha"),
        (None, "auto", "alpha"),
        (None, "subject", "subject"),
        (None, "ignore", "valid"),
    ],
)
def test_mask_meaning_selects_the_layer(tmp_path, directory, choice, layer):
    write_colmap(tmp_path)
    if directory:
        save_image(make_mask(3), tmp_path / directory / "000.png")
    else:
        add_alpha(tmp_path)
    photo = load_capture(tmp_path, masks=choice).views[0].load()
    assert list(get_mask_layers(photo)) == [layer]
    np.testing.assert_array_equal(get_mask_layers(photo)[layer], make_mask(3) * (255 if layer == "alpha" else 1))
    uncropped = np.asarray(scenes.render_photo(scenes.make_lens(), 0))
    np.testing.assert_array_equal(photo.rgb, uncropped * make_mask(3)[..., None] if layer == "alpha" else uncropped)


def test_none_disregards_masks_and_alpha(tmp_path):
    save_image(make_mask(), add_alpha(write_colmap(tmp_path)) / "masks/000.png")
    capture = load_capture(tmp_path, masks="none")
    assert_consistent(capture)
    assert not get_mask_layers(capture.views[0].load())


def test_subject_mask_overrides_alpha_and_ignore_mask_keeps_it(tmp_path):
    save_image(make_mask(), add_alpha(write_colmap(tmp_path)) / "mask/000.png")
    capture = load_capture(tmp_path)
    assert_consistent(capture)
    np.testing.assert_array_equal(capture.views[0].load().subject, make_mask())
    (tmp_path / "mask").rename(tmp_path / "masks")
    assert set(get_mask_layers(load_capture(tmp_path).views[0].load())) == {"alpha", "valid"}


def test_colour_under_transparent_pixels_does_not_bleed(tmp_path):
    rgba = np.where(np.arange(64)[:, None] < 31, (200, 0, 0, 255), (0, 255, 0, 0)).astype(np.uint8)
    edit_images(write_colmap(tmp_path) / "images", lambda image: np.tile(rgba, (48, 1, 1)))
    photo = load_capture(tmp_path, downscale=2).views[0].load()
    assert photo.rgb[..., 1].max() == 0
    assert abs(photo.alpha[10, 15] - 127.5) < 2 and abs(photo.rgb[10, 15, 0] - 100.0) < 2


@pytest.mark.parametrize("name", ["{:03}.png", "{:03}.png.png", "{:03}.PNG", "{:06}.png", "mask_{}.png"])
@pytest.mark.parametrize("present", [(0, 1, 2, 3), (1, 3)])
def test_pairing_tolerates_unrelated_and_missing_files(tmp_path, name, present):
    write_colmap(tmp_path)
    for index in present:
        save_image(make_mask(index), tmp_path / "mask" / name.format(index))
    for unrelated_name, content in {".DS_Store": b"x", "Thumbs.db": b"x", "._000.png": b"x", "0.png": b""}.items():
        for directory in ("images", "mask"):
            (tmp_path / directory / unrelated_name).write_bytes(content)
    for index, photo in enumerate(load_photos(load_capture(tmp_path).views)):
        np.testing.assert_array_equal(photo.subject, make_mask(index) if index in present else None)


@pytest.mark.parametrize("names", [["a.jpg", "b.jpg", "c.jpg"], ["1.jpg", "2.jpg", "3.jpg"]])
def test_masks_named_by_index_pair_only_as_a_complete_set(tmp_path, names):
    write_colmap(tmp_path, names)
    for index in range(3):
        save_image(make_mask(index), tmp_path / "mask" / NAMES[index])
    for index, photo in enumerate(load_photos(load_capture(tmp_path).views)):
        np.testing.assert_array_equal(photo.subject, make_mask(index))
    (tmp_path / "mask/001.png").unlink()
    with pytest.raises(DdgsError, match="named after a photograph"):
        load_capture(tmp_path)


def test_photographs_counted_from_one_and_masks_from_zero(tmp_path):
    scenes.write_idr(tmp_path, NAMES[1:])
    for index in range(3):
        save_image(make_mask(index), tmp_path / "mask" / NAMES[index])
    for index, photo in enumerate(load_photos(load_capture(tmp_path).views)):
        np.testing.assert_array_equal(photo.subject, make_mask(index))


def test_masks_in_subdirectories(tmp_path):
    names = ["l/a.jpg", "l/b.jpg", "r/a.jpg", "r/b.jpg"]
    write_colmap(tmp_path, names)
    for index, name in enumerate(names):
        save_image(make_mask(index), tmp_path / "masks" / f"{name}.png")
    for index, photo in enumerate(load_photos(load_capture(tmp_path).views)):
        np.testing.assert_array_equal(photo.valid, make_mask(index))


@pytest.mark.parametrize(("directory", "layer"), [("mask", "subject"), ("masks", "valid")])
@pytest.mark.parametrize(
    ("suffix", "convert"),
    [
        ("png", lambda mask: mask.astype(np.uint8)),
        ("png", lambda mask: mask.astype(np.uint16)),
        ("png", lambda mask: mask[..., None] * np.uint8([128, 0, 0])),
        ("png", lambda mask: Image.fromarray(mask[..., None] * np.uint8([0, 0, 90])).quantize(2)),
        ("png", lambda mask: np.uint8([255, 255, 255, 0]) + mask[..., None] * np.uint8([0, 0, 0, 255])),
        ("jpg", lambda mask: mask * np.uint8(255)),
    ],
)
def test_mask_pixel_formats(tmp_path, directory, layer, suffix, convert):
    mask = np.roll(make_mask(), 3, axis=(0, 1))
    save_image(convert(mask), write_colmap(tmp_path) / directory / f"000.{suffix}", quality=80)
    np.testing.assert_array_equal(get_mask_layers(load_capture(tmp_path).views[0].load())[layer], mask)


@pytest.mark.parametrize("size", [(32, 24), (192, 144)])
def test_masks_of_another_size(tmp_path, size):
    save_image(Image.fromarray(make_mask()).resize(size), write_colmap(tmp_path) / "mask/000.png")
    assert (load_capture(tmp_path).views[0].load().subject != make_mask()).sum() <= 4


def test_partly_ignored_pixel_is_invalid_after_downscaling(tmp_path):
    save_image(np.roll(make_mask(), 1, axis=1), write_colmap(tmp_path) / "masks/000.png")
    valid = load_capture(tmp_path, downscale=4).views[0].load().valid
    assert np.flatnonzero(valid[4]).tolist() == [3, 4, 5]


def test_upright_mask_is_transposed_to_the_stored_orientation(tmp_path):
    write_colmap(tmp_path, ["a.jpg", "b.jpg", "c.jpg"])
    save_image(np.rot90(make_mask(), -1), tmp_path / "mask/a.png")
    with pytest.raises(DdgsError, match=r"a\.png is 48x64.*64x48"):
        load_capture(tmp_path)
    edit_images(tmp_path / "images", lambda image: image, exif=scenes.make_orientation_exif(6))
    np.testing.assert_array_equal(load_capture(tmp_path).views[0].load().subject, make_mask())


def test_masks_of_2dgs_dtu_data_are_cropped(tmp_path):
    uncropped, cropped = scenes.make_lens(), scenes.make_lens()
    cropped.width, cropped.height, cropped.params = 62, 42, uncropped.params - [0, 0, 2, 6]
    root = write_colmap(tmp_path, [f"0{name}" for name in NAMES], cropped)
    edit_images(root / "images", lambda image: np.dstack([image, make_mask(3)[6:, 2:] * np.uint8(255)]))
    scenes.write_idr(tmp_path, camera=uncropped, file="cameras.npz", directory=None)
    for index, name in enumerate(NAMES):
        save_image(make_mask(index), tmp_path / "mask" / name)
    capture = load_capture(tmp_path)
    assert_consistent(capture)
    assert len(capture.points) == 3
    for index, photo in enumerate(load_photos(capture.views)):
        assert list(get_mask_layers(photo)) == ["subject"]
        np.testing.assert_array_equal(photo.subject, make_mask(index)[6:, 2:])
