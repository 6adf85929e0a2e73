import os
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil
import pycolmap
import pytest
from PIL import ExifTags, Image
from scipy.spatial.distance import pdist

from taichi_ddgs.capture import load_capture
from taichi_ddgs.capture.demo import demo_cameras, draw
from taichi_ddgs.capture.discovery.unposed_files import select_files
from taichi_ddgs.capture.readers import unposed
from taichi_ddgs.capture.sfm import runner
from taichi_ddgs.capture.sfm.pairs import select_image_pairs
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes
from tests.capture.videos import write_video

CAMERAS = demo_cameras(160, 384, 288)[:24:4]


@pytest.fixture(scope="module")
def images():
    return [Image.fromarray(draw(camera)[0]) for camera in CAMERAS]


def assert_camera_layout(capture):
    """Up to a similarity transform, which structure from motion leaves undetermined."""
    actual, expected = (
        pdist([camera.position for camera in cameras]) for cameras in ([v.camera for v in capture.views], CAMERAS)
    )
    np.testing.assert_allclose(actual / actual.mean(), expected / expected.mean(), rtol=0.05)


def test_estimated_poses_are_cached_and_colmap_prints_nothing(tmp_path, images, monkeypatch, capfd):
    root, run, stages = tmp_path / "my photos", tmp_path / "run", {}
    for index, image in enumerate(images):
        tag, degrees = {1: (6, 90), 2: (3, 180)}.get(index, (1, 0))
        scenes.save_image(
            image.rotate(degrees, expand=True), root / f"día {index}.JPG", exif=scenes.make_orientation_exif(tag)
        )
    scenes.save_image(Image.new("RGB", (200, 100)), root / "lens cap.png")
    before = sorted(root.rglob("*"))
    capture = load_capture(root, work_dir=run, progress=lambda stage, done, total: stages.update({stage: done / total}))
    assert_camera_layout(capture)
    assert "1 skipped, no pose: lens cap.png" in scenes.join_summary(capture)
    assert capture.unposed == {"lens cap.png": "It has too few features (0): it is blurred, dark or plain."}
    assert len(capture.points) > 100
    for view, image in zip(capture.views, images, strict=True):
        assert np.abs(view.load().rgb - np.asarray(image, float)).mean() < 5
    assert "Finding poses" in stages and set(stages.values()) == {1}
    assert sorted(root.rglob("*")) == before
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr(runner, "estimate_poses", None)
    assert load_capture(root.rename(tmp_path / "moved"), work_dir=run).fingerprint == capture.fingerprint
    next(run.glob("poses-*/unposed.json")).unlink()  # version 0.1.0 did not write it
    reloaded = load_capture(tmp_path / "moved", work_dir=run)
    assert (reloaded.fingerprint, list(reloaded.unposed)) == (capture.fingerprint, ["lens cap.png"])


def test_photographs_that_do_not_overlap(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(3):
        scenes.save_image(rng.integers(0, 256, (96, 128), np.uint8), tmp_path / f"photos/images/{index}.png")
    (tmp_path / "run").mkdir()
    with pytest.raises(DdgsError, match=r"0 of 3 photographs could be posed.*Walk around"):
        load_capture(tmp_path / "photos", work_dir=tmp_path / "run")
    assert not any((tmp_path / "run").iterdir())


def test_too_few_or_too_many_photographs(tmp_path, monkeypatch):
    scenes.write_photos(tmp_path, scenes.NAMES[:2])
    with pytest.raises(DdgsError, match=r"only 2 photographs.*Walk around"):
        load_capture(tmp_path)
    scenes.write_photos(tmp_path)
    monkeypatch.setattr(unposed, "MAX_UNPOSED_VIEWS", 3)
    with pytest.raises(DdgsError, match="the limit is 3"):
        load_capture(tmp_path)


def test_retrieval_finds_shuffled_neighbours_with_linear_pair_count():
    rng = np.random.default_rng(0)
    features, positions = rng.integers(0, 256, (120 * 30 + 90, 128), np.uint8), rng.permutation(120)
    pairs = select_image_pairs(120, lambda index: features[30 * positions[index] :][:90])
    assert sum(abs(positions[first] - positions[second]) == 1 for first, second in pairs) == 119
    assert len(pairs) <= 20 * 120


def test_turntable_with_a_textured_backdrop_is_posed(tmp_path, images):
    noise = np.random.default_rng(0).integers(0, 256, (72, 160), np.uint8)
    backdrop = Image.fromarray(noise).resize((640, 288), Image.Resampling.BICUBIC).convert("RGB")
    for index, image in enumerate(images):
        backdrop.paste(image, (128, 0))
        scenes.save_image(backdrop, tmp_path / f"{index}.png")
    assert_camera_layout(load_capture(tmp_path))


def test_video_is_posed(tmp_path, images):
    (tmp_path / "walk").mkdir()
    write_video(tmp_path / "walk/clip.MP4", images)
    capture = load_capture(tmp_path / "walk", work_dir=tmp_path / "run")
    assert_camera_layout(capture)
    assert load_capture(tmp_path / "walk/clip.MP4", work_dir=tmp_path / "run").fingerprint == capture.fingerprint


def make_exif(**tags):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base[name]: value for name, value in tags.items()})
    return exif


@pytest.mark.parametrize("suffix", ["jpg", "heic"])
@pytest.mark.parametrize("sensor_width", [3200, 6400])
def test_focal_plane_resolution_is_scaled_with_the_copy(tmp_path, sensor_width, suffix):
    exif = make_exif(
        FocalLength=18.0,
        FocalPlaneXResolution=sensor_width / 24 * 25.4,
        FocalPlaneResolutionUnit=2,
        ExifImageWidth=sensor_width,
    )
    Image.new("RGB", (3200, 64)).save(tmp_path / f"photo.{suffix}", exif=exif)
    runner.write_sfm_copy(tmp_path / f"photo.{suffix}", tmp_path / "copy.jpg")
    assert pycolmap.infer_camera_from_image(tmp_path / "copy.jpg").focal_length == pytest.approx(
        1600 * 18 / 24, rel=1e-4
    )


def test_wrong_exif_focal_length_is_discarded(tmp_path, images):
    for index, image in enumerate(images):
        scenes.save_image(image, tmp_path / f"DCIM/100APPLE/{index}.jpg", exif=make_exif(FocalLengthIn35mmFilm=1))
    capture = load_capture(tmp_path)
    assert_camera_layout(capture)
    assert capture.views[0].camera.fx == pytest.approx(CAMERAS[0].fx, rel=0.15)


@pytest.fixture
def noise_capture(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(4):
        noise = Image.fromarray(rng.integers(0, 256, (60, 80), np.uint8))
        scenes.save_image(noise.resize((240, 180)), tmp_path / f"photos/{index}.png")
    (tmp_path / "temporary").mkdir()
    return tmp_path / "photos"


@pytest.mark.parametrize("interrupted_stage", ["Preparing photographs", "Finding features"])
def test_interrupt_leaves_no_process_or_temporary_file(tmp_path, noise_capture, monkeypatch, capfd, interrupted_stage):
    def raise_interrupt(stage, done_count, total_count):
        if stage == interrupted_stage:
            raise KeyboardInterrupt

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    children = psutil.Process().children()
    with pytest.raises(KeyboardInterrupt):
        load_capture(noise_capture, work_dir=tmp_path / "run", progress=raise_interrupt)
    assert not any((tmp_path / "temporary").iterdir())
    assert set(psutil.Process().children()) <= set(children)
    assert capfd.readouterr() == ("", "")


def run_python(script, tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path / "temporary")}
    command = [sys.executable, "-B", "-c", script]
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_worker_cleans_up_after_its_parent_is_killed(tmp_path, noise_capture):
    script = """
import os, pathlib, taichi_ddgs
def kill_process(stage, *counts):
    if stage == "Finding features":
        os.kill(os.getpid(), 9)
taichi_ddgs.load_capture("photos", work_dir=pathlib.Path("run"), progress=kill_process)
"""
    assert run_python(script, tmp_path).returncode == -signal.SIGKILL
    deadline = time.monotonic() + 30
    while any((tmp_path / "temporary").iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
@pytest.mark.parametrize("max_file_bytes", [1000, 100_000])
def test_full_temporary_directory_gives_one_error(tmp_path, noise_capture, max_file_bytes):
    script = f"""
import resource, taichi_ddgs
resource.setrlimit(resource.RLIMIT_FSIZE, ({max_file_bytes}, {max_file_bytes}))
try:
    taichi_ddgs.load_capture("photos")
except taichi_ddgs.DdgsError as error:
    print(error)
"""
    result = run_python(script, tmp_path)
    assert (result.returncode, result.stderr, result.stdout.count("\n")) == (0, "", 1)
    assert "cannot write temporary files" in result.stdout and "TMPDIR" in result.stdout
    assert not any((tmp_path / "temporary").iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_importing_pycolmap_in_a_thread_keeps_the_sigterm_handler(tmp_path):
    script = """
import signal, sys, threading
from taichi_ddgs.capture.pycolmap_import import import_pycolmap
signal.signal(signal.SIGTERM, lambda *arguments: sys.exit(130))
thread = threading.Thread(target=import_pycolmap)
thread.start()
thread.join()
signal.raise_signal(signal.SIGTERM)
"""
    result = run_python(script, tmp_path)
    assert (result.returncode, result.stderr) == (130, "")


def create_files(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"x")


@pytest.mark.parametrize(
    ("used_names", "unused_names", "expected_video_kinds"),
    [
        ("a.HEIC b.HEIC c.JPG", "a.MOV b.MOV", ["Live Photo clips"]),
        ("a.jpg b.jpg c.jpg", "a.heic a.CR3 a_mask.png", []),
        ("a.jpg b.jpg c.jpg", "rejected/d.jpg tour.mp4", ["videos"]),
        ("DCIM/100APPLE/a.HEIC DCIM/100APPLE/b.HEIC DCIM/101APPLE/a.HEIC", "", []),
        ("a.jpg b.jpg c.jpg top/d.jpg top/e.jpg top/f.jpg", "", []),
        ("x/a.jpg x/b.jpg y/a.jpg", "x/depth/a.png masks/a.png x/thumbnails/a.jpg", []),
        ("x/images/a.jpg x/images/b.jpg x/images/c.jpg", "x/images_2/a.jpg", []),
        ("x/a.jpg x/b.jpg x/c.jpg", "y/transforms.json y/images/a.jpg run/frames-0123456789ab/0.jpg", []),
        ("PRIVATE/AVCHD/BDMV/STREAM/00000.MTS", "cover.jpg", []),
    ],
)
def test_file_selection(tmp_path, used_names, unused_names, expected_video_kinds):
    create_files(tmp_path, f"{used_names} {unused_names}")
    selection = select_files(tmp_path)
    selected = selection.photos or [selection.video]
    assert [path.relative_to(tmp_path).as_posix() for path in selected] == used_names.split()
    assert list(selection.unused_videos) == expected_video_kinds


def test_live_photo_clip_is_not_the_capture(tmp_path):
    create_files(tmp_path, "a.HEIC")
    write_video(tmp_path / "a.MOV", [Image.new("RGB", (32, 32))] * 3)
    with pytest.raises(DdgsError, match=r"only 1 photographs.*Live Photo clips: 1 \(a\.MOV\)"):
        load_capture(tmp_path)
