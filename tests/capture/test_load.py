import shutil
import subprocess
import sys

import numpy as np
import pytest

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import limits, load_capture, load_photos
from taichi_ddgs.capture.checks.overlap import check_overlap
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes
from tests.capture.scenes import write_colmap

WRITERS = [write_colmap, scenes.write_idr, scenes.write_llff, scenes.write_transforms]


def test_holdout_counts_in_name_order(tmp_path):
    capture = load_capture(write_colmap(tmp_path, [f"{name}.png" for name in "gfedcba"]), holdout=3)
    assert [view.name for view in capture.test_views] == ["a.png", "d.png", "g.png"]
    assert "Views: 7 used, 3 of them held out" in capture.summary


@pytest.mark.parametrize(
    "option",
    [{"downscale": 0}, {"downscale": float("nan")}, {"downscale": 30}, {"holdout": 1}, {"holdout": -8}, {"masks": "x"}],
)
def test_invalid_options_are_named(tmp_path, option):
    with pytest.raises(DdgsError, match=next(iter(option))):
        load_capture(write_colmap(tmp_path), **option)


def test_unrecognised_path_lists_the_supported_formats(tmp_path):
    (tmp_path / "images.txt").write_text("notes")
    for path in (tmp_path, tmp_path / "images.txt"):
        with pytest.raises(DdgsError, match=r"(?s)COLMAP.*transforms\.json.*cameras\.npz.*poses_bounds.*video"):
            load_capture(path)
    with pytest.raises(DdgsError, match="absent"):
        load_capture(tmp_path / "absent")


@pytest.mark.parametrize("write", WRITERS)
def test_too_many_views(tmp_path, write, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VIEWS", 3)
    with pytest.raises(DdgsError, match="the limit is 3"):
        load_capture(write(tmp_path))


def test_fingerprint_depends_on_content_and_not_on_path(tmp_path):
    root = write_colmap(tmp_path / "a")
    fingerprints = [load_capture(root).fingerprint]
    assert load_capture(shutil.copytree(root, tmp_path / "b"), downscale=2, holdout=2).fingerprint == fingerprints[0]
    for change in (
        lambda: scenes.save_image(np.ones((48, 64), bool), root / "mask/001.png"),
        lambda: scenes.save_image(np.zeros((48, 64), bool), root / "mask/001.png"),
        lambda: write_colmap(root, unit=1.001),
        lambda: scenes.edit_images(root / "images", lambda image: image.point(lambda level: level // 2)),
    ):
        change()
        fingerprints.append(load_capture(root).fingerprint)
    assert len(set(fingerprints)) == len(fingerprints)


def test_cameras_need_a_baseline_and_overlap():
    axes = np.array([[1, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]])

    def make_cameras(eyes, directions):
        return [
            Camera.look_at(eye, eye + direction, (0, 0, 1), 64, 48)
            for eye, direction in zip(eyes, directions, strict=True)
        ]

    check_overlap(make_cameras(axes, -axes))
    check_overlap(make_cameras(np.outer(range(4), axes[0]), [axes[0]] * 4))
    with pytest.raises(DdgsError, match=r"overlap.*Walk around"):
        check_overlap(make_cameras(axes, axes))
    with pytest.raises(DdgsError, match="one spot"):
        check_overlap(make_cameras(np.full((4, 3), 0.3), axes))


def test_pinhole_capture_imports_neither_pycolmap_nor_taichi(tmp_path):
    code = (
        "import sys; from taichi_ddgs.capture import load_capture; load_capture(sys.argv[1]).views[0].load();"
        "sys.exit('pycolmap' in sys.modules or 'taichi' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, write_colmap(tmp_path)]).returncode == 0


@pytest.mark.parametrize(
    ("name", "views", "points"),
    [
        ("dtu_scan24", 49, 0),
        ("still_life", 49, 17_559),
        ("fox", 50, 0),
        ("lego", 125, 0),
        ("book", 7, 495),
        ("statuette", 23, 1443),
    ],
)
def test_real_captures(real_data, name, views, points):
    capture = load_capture(real_data / name, downscale=4)
    assert (len(capture.views), len(capture.points)) == (views, points)
    assert all(photo.rgb.std() > 10 for photo in load_photos(capture.views[:3]))
