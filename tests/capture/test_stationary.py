import pickle

import numpy as np
import pycolmap
import pytest
from PIL import Image

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import load_capture
from taichi_ddgs.capture.backdrop import compute_subject_mask, fit_backdrop
from tests.capture import scenes

WIDTH, HEIGHT, VIEW_COUNT = 200, 150, 12
Y, X = np.indices((HEIGHT, WIDTH))


def make_texture(seed):
    noise = np.random.default_rng(seed).integers(20, 200, (HEIGHT // 4, WIDTH // 4, 3), np.uint8)
    return np.array(Image.fromarray(noise).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))


def make_silhouette(index):
    angle = 2 * np.pi * index / VIEW_COUNT
    return np.hypot(X - 100 - 40 * np.cos(angle), Y - 75 - 15 * np.sin(angle)) < 28


def write_capture(root, photos):
    """The poses orbit the origin."""
    model = pycolmap.Reconstruction()
    model.add_camera_with_trivial_rig(pycolmap.Camera.create_from_model_name(1, "PINHOLE", 200, WIDTH, HEIGHT))
    for index, photo in enumerate(photos):
        angle = 2 * np.pi * index / VIEW_COUNT
        camera = Camera.look_at(
            (4 * np.cos(angle), 4 * np.sin(angle), 1 + index // VIEW_COUNT), (0, 0, 0), (0, 0, 1), 1, 1
        )
        image = pycolmap.Image(name=f"{index:02}.png", camera_id=1, image_id=index + 1)
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(camera.camera_from_world[:3]))
        scenes.save_image(photo, root / "images" / image.name)
    scenes.write_model(root / "sparse/0", model)
    return root


def test_each_lap_loses_its_own_backdrop_despite_noise_and_exposure(tmp_path):
    rng, photos = np.random.default_rng(0), []
    for index in range(2 * VIEW_COUNT):
        photo = np.where(make_silhouette(index)[..., None], make_texture(10 + index), make_texture(index // VIEW_COUNT))
        photos.append((photo * rng.uniform(0.85, 1.15) + rng.normal(0, 1, photo.shape)).clip(0, 255).astype(np.uint8))
    capture = load_capture(write_capture(tmp_path, photos), check_consistency=False)
    assert "in 24 of 24 views, from 2 camera positions" in scenes.join_summary(capture)
    for index, view in enumerate(capture.views):
        photo, silhouette = view.load(), make_silhouette(index)
        assert (photo.alpha[silhouette] == 255).mean() > 0.99 and (photo.alpha[~silhouette] == 0).mean() > 0.99
        assert not photo.rgb[photo.alpha == 0].any()
    reduced = pickle.loads(pickle.dumps(capture.limit_image_size(100).views[0])).load()
    assert ((reduced.alpha > 127) == make_silhouette(0)[::2, ::2]).mean() > 0.98
    unmasked = load_capture(tmp_path, masks="none", check_consistency=False)
    assert unmasked.views[0].load().alpha is None and unmasked.fingerprint == capture.fingerprint


def test_plain_mug_on_the_axis_stays_opaque():
    mug, photos = (abs(X - 100) < 30) & (abs(Y - 75) < 40), []
    for index in range(VIEW_COUNT):
        photo = np.where(mug[..., None], np.uint8(230), make_texture(0))
        photo[65:80, 74 + 3 * index :][:, :15] = make_texture(1 + index)[:15, :15]  # its logo
        photos.append(photo)
    backdrop = fit_backdrop(photos, X < 50)
    for photo in photos:
        mask = compute_subject_mask(backdrop, photo)
        assert mask[mug].mean() > 0.9 and mask[~mug].mean() < 0.02


@pytest.mark.parametrize("has_overlay", [False, True])
def test_only_an_overlay_is_ignored_in_a_moving_scene(tmp_path, has_overlay):
    overlay = (abs(X - 170) < 18) & (abs(Y - 135) < 7) & has_overlay
    photos = [np.where(overlay[..., None], make_texture(0), make_texture(1 + index)) for index in range(VIEW_COUNT)]
    photo = load_capture(write_capture(tmp_path, photos), check_consistency=False).views[3].load()
    assert photo.alpha is None
    if has_overlay:
        assert not photo.valid[overlay].any() and photo.valid.mean() > 0.95
    else:
        assert photo.valid is None
