import json
import math

import numpy as np
import pytest
from plyfile import PlyData, PlyElement

from taichi_ddgs.capture import load_capture
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes
from tests.capture.scenes import assert_consistent, make_lens, write_transforms

RADIAL = {"k1": 0.15, "k2": -0.05}
TANGENTIAL = {"p1": 0.01, "p2": -0.02}


@pytest.mark.parametrize(
    ("camera", "keys"),
    [
        (make_lens(), {"camera_model": "OPENCV", "k1": 0, "k2": None}),
        (make_lens("OPENCV", [0.15, -0.05, 0.01, -0.02]), RADIAL | TANGENTIAL),
        (make_lens("OPENCV", [0.15, -0.05, 0.01, -0.02]), {"distortion_params": [0.15, -0.05, 0, 0, 0.01, -0.02]}),
        (make_lens("FULL_OPENCV", [0.15, -0.05, 0.01, -0.02, 0.5, 0, 0, 0]), RADIAL | TANGENTIAL | {"k3": 0.5}),
        (make_lens("OPENCV_FISHEYE", [0.15, -0.05, 0, 0.1]), RADIAL | {"k4": 0.1, "camera_model": "OPENCV_FISHEYE"}),
        (make_lens("OPENCV_FISHEYE", [0.15, -0.05, 0, 0]), RADIAL | {"is_fisheye": True}),
    ],
)
def test_lenses(tmp_path, camera, keys):
    assert_consistent(load_capture(write_transforms(tmp_path, camera, keys)))


@pytest.mark.parametrize("keys", [{"camera_model": "EQUIRECTANGULAR"}, {"latlong": True}])
def test_panoramas_are_rejected(tmp_path, keys):
    with pytest.raises(DdgsError, match=r"(EQUIRECTANGULAR|latlong) cannot become a pinhole"):
        load_capture(write_transforms(tmp_path, file_keys=keys))


def test_frame_intrinsics_override_top_level_ones(tmp_path):
    wrong = scenes.make_intrinsics_keys(make_lens(width=99))
    assert_consistent(
        load_capture(
            write_transforms(tmp_path, file_keys=wrong, frame_keys=lambda _: scenes.make_intrinsics_keys(make_lens()))
        )
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"camera_angle_x": 2 * math.atan(0.5)},
        {"x_fov": math.degrees(2 * math.atan(0.5))},
        {"camera_angle_y": 2 * math.atan(0.375)},
    ],
)
def test_blender_splits(tmp_path, keys):
    for split, indices in {"train": [0, 1, 2], "test": [3], "val": [4]}.items():
        frames = [scenes.make_frame(index, f"./{split}/r_{number}") for number, index in enumerate(indices)]
        (tmp_path / f"transforms_{split}.json").write_text(json.dumps(keys | {"frames": frames}))
        for number, index in enumerate(indices):
            scenes.save_image(
                scenes.render_photo(scenes.make_centred_lens(), index), tmp_path / split / f"r_{number}.png"
            )
    capture = load_capture(tmp_path, holdout=2)
    assert_consistent(capture)
    assert [view.name for view in capture.test_views] == ["test/r_0.png"]


def test_test_file_that_repeats_the_training_views_holds_none_out(tmp_path):
    content = (write_transforms(tmp_path) / "transforms.json").read_text()
    for split in ("train", "test"):
        (tmp_path / f"transforms_{split}.json").write_text(content)
    assert len(load_capture(tmp_path).training_views) == 4


def test_nerfstudio_masks_points_and_split(tmp_path):
    swap = [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0]]
    file_keys = {"ply_file_path": "sparse_pc.ply", "applied_transform": swap, "test_filenames": ["./images/002.png"]}
    write_transforms(
        tmp_path, file_keys=file_keys, frame_keys=lambda index: {"mask_path": "cut\\m.png"} if index in (1, 3) else {}
    )
    scenes.write_model(tmp_path / "colmap/sparse/0", scenes.make_colmap_model(scenes.NAMES[:3], [make_lens()] * 3))
    mask = np.tri(48, 64, dtype=bool)
    scenes.save_image(mask, tmp_path / "cut/m.png")
    columns = [(name, "f4") for name in "xyz"] + [(name, "u1") for name in ("red", "green", "blue")]
    rows = np.array([(*point, *scenes.COLOUR) for point in scenes.POINTS], columns)
    PlyData([PlyElement.describe(rows, "vertex")], text=True).write(tmp_path / "sparse_pc.ply")
    capture = load_capture(tmp_path)
    assert_consistent(capture)
    assert [view.name for view in capture.test_views] == ["002.png"]
    assert capture.views[0].load().valid is None
    np.testing.assert_array_equal(capture.views[3].load().valid, mask)
    np.testing.assert_allclose(capture.points, scenes.POINTS, atol=1e-6)
    assert (capture.point_colours == scenes.COLOUR).all()


def test_named_masks_that_are_all_missing_are_an_error(tmp_path):
    write_transforms(tmp_path, frame_keys=lambda index: {"mask_path": f"cut/{index}.png"})
    with pytest.raises(DdgsError, match=r"cut.0\.png"):
        load_capture(tmp_path)
    assert_consistent(load_capture(tmp_path, masks="none"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("directory", [".\\\\images\\\\", "D:\\\\scan\\\\images\\\\", "/gone/images/", "../a/Images/"])
def test_json_tolerates_encodings_and_path_styles(tmp_path, encoding, directory):
    clean = load_capture(write_transforms(tmp_path / "a"))
    path = tmp_path / "a/transforms.json"
    path.write_bytes(path.read_text().replace("images/", directory).replace("\n", "\r\n").encode(encoding))
    capture = load_capture(path)
    assert (capture.name, capture.fingerprint, capture.summary) == ("a", clean.fingerprint, clean.summary)


def test_scaled_camera_is_a_rotation_and_a_mirrored_or_transposed_one_is_rejected(tmp_path):
    def make_frame_keys(change):
        return lambda i: {"transform_matrix": change(np.array(scenes.make_frame(i, "")["transform_matrix"])).tolist()}

    assert_consistent(
        load_capture(write_transforms(tmp_path, frame_keys=make_frame_keys(lambda m: m[:3] * (3, 3, 3, 1))))
    )
    with pytest.raises(DdgsError, match="mirrored"):
        load_capture(write_transforms(tmp_path, frame_keys=make_frame_keys(lambda m: m * (-1, 1, 1, 1))))
    with pytest.raises(DdgsError, match="position last"):
        load_capture(write_transforms(tmp_path, frame_keys=make_frame_keys(np.transpose)))


def test_degrees_in_place_of_radians_are_rejected(tmp_path):
    write_transforms(tmp_path, file_keys={"fl_x": None, "fl_y": None, "camera_angle_x": 45})
    with pytest.raises(DdgsError, match="camera_angle_x is 45"):
        load_capture(tmp_path)
