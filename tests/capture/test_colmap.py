import shutil
import unicodedata

import numpy as np
import pycolmap
import pytest

from taichi_ddgs.capture import load_capture, posed
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes
from tests.capture.scenes import NAMES, POINTS, assert_consistent, join_summary, make_lens, write_colmap

binary_and_text = pytest.mark.parametrize("text", [False, True], ids=["binary", "text"])


@binary_and_text
def test_full_intrinsics_poses_and_points(tmp_path, text):
    capture = load_capture(write_colmap(tmp_path, text=text))
    assert_consistent(capture)
    assert [view.name for view in capture.views] == list(NAMES)
    np.testing.assert_allclose(capture.views[0].camera.intrinsics, make_lens().calibration_matrix())
    np.testing.assert_allclose(np.sort(capture.points, axis=0), np.sort(POINTS, axis=0))
    assert (capture.point_colours == scenes.COLOUR).all()


@binary_and_text
def test_rig_gives_each_image_its_own_lens_and_pose(tmp_path, text):
    cameras, model, rig = (
        [make_lens(), make_lens("SIMPLE_RADIAL", [0.1], 50, 60)],
        pycolmap.Reconstruction(),
        pycolmap.Rig(),
    )
    rig.rig_id = 1
    for index, camera in enumerate(cameras):
        camera.camera_id = index + 1
        model.add_camera(camera)
    second_from_first = scenes.make_pose(1) @ np.linalg.inv(scenes.make_pose(0))
    rig.add_ref_sensor(cameras[0].sensor_id)
    rig.add_sensor(cameras[1].sensor_id, pycolmap.Rigid3d(second_from_first[:3]))
    model.add_rig(rig)
    for number, start in enumerate([scenes.make_pose(0), scenes.make_pose(0) + 0.2 * np.eye(4, k=3)], 1):
        frame = pycolmap.Frame(frame_id=number, rig_id=1, rig_from_world=pycolmap.Rigid3d(start[:3]))
        images = [
            pycolmap.Image(name=f"cam{side}/{number}.png", camera_id=side + 1, image_id=2 * number + side)
            for side in (0, 1)
        ]
        for image in images:
            image.frame_id = number
            frame.add_data_id(image.data_id)
        model.add_frame(frame)
        for image, camera, pose in zip(images, cameras, [start, second_from_first @ start], strict=True):
            model.add_image(image)
            scenes.save_image(scenes.render_photo_from_pose(camera, pose), tmp_path / "images" / image.name)
    scenes.write_model(tmp_path / "sparse/0", model, text)
    assert_consistent(load_capture(tmp_path))


def test_sizes_that_differ_by_a_pixel(tmp_path):
    capture = load_capture(write_colmap(tmp_path, cameras=[make_lens(height=48 + i) for i in range(4)]))
    assert [view.camera.height for view in capture.views] == [48, 49, 50, 51]
    assert_consistent(capture)
    assert "64x48 to 64x51" in join_summary(capture)


@binary_and_text
def test_names_with_spaces_unicode_and_other_case(tmp_path, text):
    names = ["my photo  1.png", "día 2/写真.png", "a/b/IMG_3.JPG", "café.jpg", "Shout.png", "#5 1 2.png"]
    images = write_colmap(tmp_path, names, text=text) / "images"
    (images / "café.jpg").rename(images / unicodedata.normalize("NFD", "café.png"))
    (images / "Shout.png").rename(images / "SHOUT.PNG")
    assert_consistent(load_capture(tmp_path), 6)


@pytest.mark.parametrize("prefix", ["C:\\Users\\me\\scan\\", "/home/me/scan/images/", "images/", "./"])
def test_leading_directories_of_names_are_dropped(tmp_path, prefix):
    scenes.write_model(
        tmp_path / "sparse", scenes.make_colmap_model([prefix + name for name in NAMES], [make_lens()] * 4)
    )
    scenes.write_photos(tmp_path / "images")
    assert_consistent(load_capture(tmp_path))


def test_missing_images_are_skipped_by_name_until_too_few_remain(tmp_path):
    write_colmap(tmp_path)
    (tmp_path / "images/001.png").unlink()
    capture = load_capture(tmp_path)
    assert_consistent(capture, 3)
    assert "1 skipped, no photograph: 001.png" in join_summary(capture)
    (tmp_path / "images/002.png").write_bytes(b"")
    with pytest.raises(DdgsError, match=r"2 usable views.*001\.png, 002\.png"):
        load_capture(tmp_path)


@pytest.mark.parametrize("names", [["l/0.png", "r/0.png", "l/1.png", "r/1.png"], ["a.jpg", "a.png", "b.png", "c.png"]])
def test_missing_image_is_not_replaced_by_one_with_the_same_stem(tmp_path, names):
    (write_colmap(tmp_path, names) / "images" / names[0]).unlink()
    assert_consistent(load_capture(tmp_path), 3)


def test_largest_model_is_used(tmp_path):
    write_colmap(tmp_path, [*NAMES, "unposed.png"], model="unused")
    write_colmap(tmp_path, NAMES[:2])
    capture = load_capture(write_colmap(tmp_path, model="sparse/1"))
    assert_consistent(capture)
    assert "sparse/1, the largest of 2 models; 4 / 5 images registered" in join_summary(capture)


@pytest.mark.parametrize(
    ("model", "images"),
    [
        ("sparse", "images"),
        ("colmap/sparse/0", "images"),
        (".", "images"),
        (".", "."),
        ("images", "images"),
        ("sparse/0", "images_4"),
    ],
)
def test_model_directory_locations(tmp_path, model, images):
    assert_consistent(load_capture(write_colmap(tmp_path / "a [1]", model=model, images=images)))


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda line: line.replace("\n", "\r\n"), "utf-8-sig"),
        (lambda line: "\n" if line.startswith("1 1 ") and "png" not in line and "PIN" not in line else line, "utf-8"),
        (lambda line: "" if line.startswith("1 1 ") and "png" not in line and "PIN" not in line else line, "utf-8"),
        (lambda line: "  " + line.replace(" ", "\t").replace("\n", " \n\n"), "utf-8"),
    ],
    ids=["crlf and bom", "empty keypoints", "no keypoint lines", "tabs and blank lines"],
)
def test_text_model_tolerates_line_endings_and_whitespace(tmp_path, change, encoding):
    clean = load_capture(write_colmap(tmp_path, text=True))
    for path in (tmp_path / "sparse/0").iterdir():
        path.write_bytes("".join(map(change, path.read_text().splitlines(keepends=True))).encode(encoding))
    capture = load_capture(tmp_path)
    assert capture.fingerprint == clean.fingerprint
    np.testing.assert_array_equal(capture.points, clean.points)


def test_parse_error_names_the_line(tmp_path):
    (write_colmap(tmp_path, text=True) / "sparse/0/cameras.txt").write_text("# one\n1 PINHOLE 64 48 60,5 60,5 32 24\n")
    with pytest.raises(DdgsError, match=r"cameras\.txt, line 2.*60,5"):
        load_capture(tmp_path)


def test_incomplete_model_is_rejected_without_pose_estimation(tmp_path):
    (write_colmap(tmp_path) / "sparse/0/cameras.bin").unlink()
    with pytest.raises(DdgsError, match=r"no cameras\.bin"):
        load_capture(tmp_path)


@binary_and_text
@pytest.mark.parametrize(("unit", "origin"), [(1e3, 0), (1e-6, 0), (1, np.array([5e6, -4e6, 300]))])
def test_units_and_distant_origins_keep_their_precision(tmp_path, text, unit, origin):
    capture = load_capture(write_colmap(tmp_path, text=text, unit=unit, origin=origin))
    assert_consistent(capture, unit=unit, origin=origin)
    np.testing.assert_allclose(np.sort((capture.points - origin) / unit, axis=0), np.sort(POINTS, axis=0), atol=1e-8)


def test_outliers_load_and_non_finite_values_are_dropped(tmp_path):
    model = write_colmap(tmp_path, text=True) / "sparse/0"
    with (model / "points3D.txt").open("a") as file:
        file.write("7 nan 0 0 1 2 3 0\n8 0 inf 0 1 2 3 0\n9 1e6 0 0 1 2 3 0\n")
    with (model / "images.txt").open("a") as file:
        file.write("1 1 0 0 0 1e6 0 0 1 far.png\n\n2 nan 0 0 0 0 0 0 1 lost.png\n\n")
    for name in ("far.png", "lost.png"):
        shutil.copy(tmp_path / "images/000.png", tmp_path / "images" / name)
    capture = load_capture(tmp_path)
    assert (len(capture.views), len(capture.points), len(capture.point_colours)) == (5, 4, 4)
    assert "1 skipped, no pose: lost.png" in join_summary(capture)


@binary_and_text
def test_no_points(tmp_path, text):
    next(write_colmap(tmp_path, text=text).glob("sparse/0/points3D.*")).unlink()
    capture = load_capture(tmp_path)
    assert capture.points.shape == capture.point_colours.shape == (0, 3)


@binary_and_text
def test_many_points_are_sampled_evenly_and_repeatably(tmp_path, text, monkeypatch):
    monkeypatch.setattr(posed, "MAX_POINTS", 100)
    model = scenes.make_colmap_model(NAMES, [make_lens()] * 4)
    for index in range(1, 1000):
        model.add_point3D([index, 2 * index, 0], pycolmap.Track(), np.full(3, index % 256, np.uint8))
    scenes.write_model(write_colmap(tmp_path, text=text) / "sparse/0", model, text)
    capture = load_capture(tmp_path)
    added = capture.points[:, 0] >= 1
    x, y, _ = capture.points[added].T
    assert "Points: 100 of 1,002" in join_summary(capture)
    assert 400 < x.mean() < 600
    assert (y == 2 * x).all() and (capture.point_colours[added, 0] == x % 256).all()
    np.testing.assert_array_equal(load_capture(tmp_path).points, capture.points)
