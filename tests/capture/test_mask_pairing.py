import numpy as np
import pytest

from taichi_ddgs.capture import load_capture, load_photos
from taichi_ddgs.errors import DdgsError
from tests.capture.scenes import join_summary, save_image, write_colmap, write_idr, write_transforms
from tests.capture.test_masks import make_mask

STEMS = ["cam1_1", "cam1_10", "cam1_11", "cam1_2"]
"""A suffix changes their sorted order."""
SIDECAR_NAMES = ["{}_mask.png", "{}.mask.png", "{}.jpg.mask.png", "{}-Mask.PNG", "mask_{}.png"]


def write_capture(root, mask_paths, stems=STEMS):
    write_colmap(root, [f"{stem}.jpg" for stem in stems])
    for index, path in enumerate(mask_paths):
        save_image(make_mask(index), root / path)
    return root


def assert_masks_match(root):
    capture = load_capture(root, masks="subject")
    for index, photo in enumerate(load_photos(capture.views)):
        np.testing.assert_array_equal(photo.subject, make_mask(index))
    assert "Unused" not in join_summary(capture)
    return capture


@pytest.mark.parametrize("name", [*SIDECAR_NAMES, "{}.png", "{}.jpg.png", "{}_seg.png", "images/{}_mask.png"])
def test_mask_directory_pairs_by_name(tmp_path, name):
    assert_masks_match(write_capture(tmp_path, ["Masks/" + name.format(stem) for stem in STEMS]))


@pytest.mark.parametrize("name", SIDECAR_NAMES)
def test_sidecar_masks_are_not_photographs(tmp_path, name):
    capture = assert_masks_match(write_capture(tmp_path, ["images/" + name.format(stem) for stem in STEMS]))
    assert "4 / 4 images registered" in join_summary(capture)
    np.testing.assert_array_equal(load_capture(tmp_path).views[1].load().valid, make_mask(1))


def test_sidecar_masks_do_not_shift_unnamed_cameras(tmp_path):
    write_idr(tmp_path, [f"{stem}.png" for stem in STEMS])
    for index, stem in enumerate(STEMS):
        save_image(make_mask(index), tmp_path / "image" / f"{stem}.mask.png")
    assert_masks_match(tmp_path)


@pytest.mark.parametrize(
    ("stems", "mask_stems"),
    [
        (STEMS, ["a", "b", "c", "d"]),
        (STEMS, ["0", "1", "2", "3"]),
        (["000", "005", "010", "015"], ["000", "001", "002", "003"]),
    ],
    ids=["unrelated names", "numeric and sorted orders differ", "names and indices disagree"],
)
def test_masks_are_never_paired_by_a_guess(tmp_path, stems, mask_stems):
    with pytest.raises(DdgsError, match="named after a photograph"):
        load_capture(write_capture(tmp_path, [f"mask/{stem}.png" for stem in mask_stems], stems))


def test_two_masks_for_one_photograph_are_rejected(tmp_path):
    with pytest.raises(DdgsError, match=r"cam1_1_mask\.png.*ambiguous"):
        load_capture(write_capture(tmp_path, ["mask/cam1_1_mask.png", "mask/mask_cam1_1.png"]))


def test_unpaired_and_missing_masks_are_named(tmp_path):
    capture = load_capture(write_capture(tmp_path / "a", ["mask/cam1_1.png", "mask/other.png"]))
    assert "Unused masks: 1 (mask/other.png)" in capture.summary
    write_transforms(tmp_path / "b", frame_keys=lambda index: {"mask_path": f"cut/{index}.png"})
    save_image(make_mask(), tmp_path / "b/cut/0.png")
    assert "Missing masks: 3 that transforms.json names, such as cut/1.png" in load_capture(tmp_path / "b").summary
