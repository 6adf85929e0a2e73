import numpy as np
import pytest
from PIL import Image

from taichi_ddgs.capture import load_capture
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes
from tests.capture.scenes import assert_consistent, write_idr, write_llff


@pytest.mark.parametrize("scale", [1, -0.01])
@pytest.mark.parametrize(("file", "directory"), [("cameras_sphere.npz", "image"), ("cameras.npz", "images")])
def test_idr_cameras_are_in_the_world_frame_with_half_a_pixel_added(tmp_path, file, directory, scale):
    capture = load_capture(write_idr(tmp_path, file=file, directory=directory, scale=scale))
    assert_consistent(capture)
    np.testing.assert_allclose(capture.views[2].camera.intrinsics, scenes.make_lens().calibration_matrix())
    np.testing.assert_allclose(capture.views[2].camera.camera_from_world, scenes.make_pose(2), atol=1e-9)


def test_idr_skew_is_corrected(tmp_path):
    matrices = dict(np.load(write_idr(tmp_path) / "cameras_sphere.npz"))
    shear = np.eye(4) + 0.05 * np.outer([1, 0, 0, 0], [0, 1, -23.5, 0])
    np.savez(tmp_path / "cameras_sphere.npz", **{name: shear @ matrix for name, matrix in matrices.items()})
    camera = scenes.make_lens()
    for index, name in enumerate(scenes.NAMES):
        x, y = np.meshgrid(np.arange(64) + 0.5, np.arange(48) + 0.5)
        slopes = camera.cam_from_img(np.c_[(x - 0.05 * (y - 24)).ravel(), y.ravel()]).reshape(48, 64, 2)
        scenes.save_image(
            scenes.shade_floor(slopes, scenes.make_pose(index)).round().astype(np.uint8), tmp_path / "image" / name
        )
    assert_consistent(load_capture(tmp_path))


@pytest.mark.parametrize(("write", "directory"), [(write_idr, "image"), (write_llff, "images")])
def test_unrelated_and_missing_files_do_not_shift_the_pairing(tmp_path, write, directory):
    images = write(tmp_path) / directory
    for unrelated_name, content in {".DS_Store": b"x", "Thumbs.db": b"x", "._000.png": b"x", "0.png": b""}.items():
        (images / unrelated_name).write_bytes(content)
    assert_consistent(load_capture(tmp_path))
    (images / "001.png").unlink()
    assert_consistent(load_capture(tmp_path), 3)
    scenes.save_image(Image.new("RGB", (64, 48)), images / "preview.png")
    assert_consistent(load_capture(tmp_path), 3)


@pytest.mark.parametrize(("write", "directory"), [(write_idr, "image"), (write_llff, "images")])
def test_gap_among_unnumbered_files_is_rejected(tmp_path, write, directory):
    write(tmp_path, ["IMG_4026.png", "IMG_4027.png", "IMG_4030.png", "IMG_4031.png"])
    assert_consistent(load_capture(tmp_path))
    (tmp_path / directory / "IMG_4027.png").unlink()
    with pytest.raises(DdgsError, match=r"4 cameras but .* 3 photographs"):
        load_capture(tmp_path)


def test_idr_numbers_need_no_padding(tmp_path):
    assert_consistent(load_capture(write_idr(tmp_path, [f"{index}.png" for index in range(11)])), 11)


def test_idr_photographs_reduced_without_their_cameras_are_rejected(tmp_path):
    scenes.edit_images(write_idr(tmp_path) / "image", lambda image: image.reduce(2))
    with pytest.raises(DdgsError, match="photographs were reduced"):
        load_capture(tmp_path)
