import numpy as np
import pycolmap
import pytest

from taichi_ddgs.capture import load_capture
from taichi_ddgs.capture.lenses import COLMAP_MODELS, Lens, compute_pinhole_camera
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes

DISTORTIONS = {
    "SIMPLE_PINHOLE": [],
    "PINHOLE": [],
    "SIMPLE_RADIAL": [0.2],
    "RADIAL": [-0.15, 0.05],
    "OPENCV": [0.15, -0.05, 0.01, -0.02],
    "OPENCV_FISHEYE": [0.05, -0.02, 0.01, 0.005],
    "FULL_OPENCV": [0.1, -0.05, 0.01, -0.02, 0.03, -0.1, 0.02, 0.01],
    "FOV": [0.9],
    "SIMPLE_RADIAL_FISHEYE": [0.05],
    "RADIAL_FISHEYE": [0.05, -0.03],
    "THIN_PRISM_FISHEYE": [0.05, -0.02, 0.01, -0.01, 0.01, 0.005, 0.02, -0.02],
    "RAD_TAN_THIN_PRISM_FISHEYE": [0.05, -0.02, 0.01, 0, 0, 0, 0.01, -0.01, 0.02, 0, -0.02, 0],
    "SIMPLE_DIVISION": [0.15],
    "DIVISION": [-0.2],
    "SIMPLE_FISHEYE": [],
    "FISHEYE": [],
    "EUCM": [0.6, 1.1],
}


@pytest.mark.parametrize("text", [False, True], ids=["binary", "text"])
@pytest.mark.parametrize("model", COLMAP_MODELS)
def test_every_lens_is_undistorted_with_no_border(tmp_path, model, text):
    capture = load_capture(
        scenes.write_colmap(tmp_path, cameras=scenes.make_lens(model, DISTORTIONS[model]), text=text)
    )
    scenes.assert_consistent(capture)
    assert model in scenes.join_summary(capture)


def test_undistortion_of_reduced_photographs_and_their_masks(tmp_path):
    camera = scenes.make_lens("OPENCV", DISTORTIONS["OPENCV"], 256, 192)
    scenes.write_colmap(tmp_path, cameras=camera)
    scenes.edit_images(tmp_path / "images", lambda image: image.reduce(2))
    scenes.save_image(np.asarray(scenes.render_photo(camera, 0))[..., 0] > 128, tmp_path / "mask/000.png")
    capture = load_capture(tmp_path, downscale=1.7)
    scenes.assert_consistent(capture)
    red = scenes.render_expected(capture.views[0].camera)[..., 0]
    assert (capture.views[0].load().subject == (red > 128))[np.abs(red - 128) > 8].all()


@pytest.mark.parametrize("seed", range(20))
def test_undistortion_uses_the_smallest_zoom_without_a_border(seed):
    distortion = np.random.default_rng(seed).normal(0, [0.15, 0.05, 0.01, 0.01])
    lens = Lens(640, 480, 600, 590, 330, 230, "OPENCV", tuple(distortion))
    pinhole = compute_pinhole_camera(lens)
    grid = lens.compute_source_positions(pinhole, np.arange(0.5, 640, 9), np.linspace(0.5, 479.5, 50))
    margin = min(grid.min(), 1 - grid.max())
    assert margin >= 0
    assert pinhole.fx == lens.fx or margin < 0.003


@pytest.mark.parametrize("text", [False, True], ids=["binary", "text"])
def test_panorama_is_rejected_by_name(tmp_path, text):
    camera = pycolmap.Camera.create_from_model_name(1, "EQUIRECTANGULAR", 1.0, 64, 32)
    scenes.write_model(tmp_path / "sparse", scenes.make_colmap_model(scenes.NAMES, [camera] * 4), text)
    with pytest.raises(DdgsError, match="EQUIRECTANGULAR cannot become a pinhole view"):
        load_capture(tmp_path)


def test_non_monotonic_distortion_is_rejected():
    with pytest.raises(DdgsError, match=r"SIMPLE_RADIAL.*cannot become a pinhole view"):
        compute_pinhole_camera(Lens(64, 48, 60, 60, 32, 24, "SIMPLE_RADIAL", (-9.0,)))
