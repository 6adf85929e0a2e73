from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageFilter

from taichi_ddgs.capture import load_capture
from taichi_ddgs.capture.decoding.video import extract_sharp_frames
from taichi_ddgs.capture.discovery.unposed_files import select_files
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.progress import ignore_progress
from tests.capture.colours import BT2020_LINEAR, CHART, P3, encode_hlg, encode_pq, measure_chart_error
from tests.capture.videos import write_video

IMAGE = Image.fromarray(CHART)
TEXTURE = np.asarray(
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 200, 3), np.uint8)).resize((800, 48))
)
LUMA_WEIGHTS = {1: (0.2126, 0.7152, 0.0722), 6: (0.299, 0.587, 0.114), 9: (0.2627, 0.678, 0.0593)}


def extract_frames(path):
    paths, damage = extract_sharp_frames(path, path.with_name("frames"), ignore_progress)
    return {int(path.stem): np.asarray(Image.open(path), float) for path in paths}, damage


def make_pan(frame_count):
    return [Image.fromarray(TEXTURE[:, 4 * index :][:, :64]) for index in range(frame_count)]


def make_ycbcr_frame(rgb, matrix, full_range):
    weights = LUMA_WEIGHTS[matrix]
    luma = rgb @ weights
    chroma = [(rgb[..., channel] - luma) / (2 - 2 * weights[channel]) for channel in (2, 0)]
    offset, luma_scale, chroma_scale = (0, 1023, 1023) if full_range else (64, 876, 896)
    planes = np.round([offset + luma_scale * luma, *(512 + chroma_scale * plane for plane in chroma)])
    frame = av.VideoFrame(rgb.shape[1], rgb.shape[0], "yuv444p10le")
    for plane, samples in zip(frame.planes, planes, strict=True):
        plane.update(samples.astype("<u2").tobytes())
    return frame


def test_sharpest_frame_of_each_interval_is_selected(tmp_path):
    frames = [IMAGE if index % 3 == 1 else IMAGE.filter(ImageFilter.GaussianBlur(1.5)) for index in range(90)]
    extracted, damage = extract_frames(write_video(tmp_path / "clip.mov", frames))
    assert (list(extracted), damage) == (list(range(1, 90, 3)), "")


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_display_matrix_is_applied(tmp_path, degrees, mirrored):
    frames, _ = extract_frames(write_video(tmp_path / "clip.mov", [IMAGE], display=(degrees, mirrored)))
    expected = np.rot90(CHART, degrees // 90)
    assert np.abs(frames[0] - (expected[:, ::-1] if mirrored else expected)).mean() < 6


def test_sample_aspect_ratio_is_applied_before_rotation(tmp_path):
    path = write_video(tmp_path / "clip.mov", [IMAGE], display=(90, False), sample_aspect_ratio=Fraction(3, 2))
    assert extract_frames(path)[0][0].shape == (96, 48, 3)


@pytest.mark.parametrize(
    ("rgb", "matrix", "full_range", "primaries", "transfer", "tolerance"),
    [
        (CHART / 255, 1, False, 1, 1, 1),
        (CHART / 255, 1, True, 1, 1, 1),
        (CHART / 255, 6, False, 2, 6, 1),
        (P3, 1, False, 12, 1, 1.5),
        (encode_pq(BT2020_LINEAR), 9, False, 9, 16, 3),
        (encode_hlg(BT2020_LINEAR), 9, False, 9, 18, 5),
    ],
    ids=["bt709", "full-range", "bt601", "p3", "pq", "hlg"],
)
def test_frames_are_srgb(tmp_path, rgb, matrix, full_range, primaries, transfer, tolerance):
    tags = {"colorspace": matrix, "color_range": 1 + full_range, "color_primaries": primaries, "color_trc": transfer}
    frame = make_ycbcr_frame(rgb, matrix, full_range)
    for name, value in tags.items():
        setattr(frame, name, value)
    frames, _ = extract_frames(write_video(tmp_path / "clip.mkv", [frame], "ffv1", pix_fmt="yuv444p10le", **tags))
    assert measure_chart_error(frames[0]) < tolerance


def test_untagged_hd_video_is_bt709(tmp_path):
    frame = make_ycbcr_frame(np.tile(CHART / 255, (1, 20, 1)), 1, False)
    frames, _ = extract_frames(write_video(tmp_path / "clip.mkv", [frame], "ffv1", pix_fmt="yuv444p10le"))
    assert measure_chart_error(frames[0][:, :64]) < 1


def test_interlaced_frames_have_no_combing(tmp_path):
    fields = np.array(make_pan(12))
    interlaced = np.where(np.arange(48)[:, None, None] % 2, fields[1::2], fields[::2])
    options = {"flags": "+ildct+ilme", "crf": "12"}
    frames, damage = extract_frames(
        write_video(tmp_path / "a.mts", [*map(Image.fromarray, interlaced)], "libx264", options=options)
    )
    assert (len(frames), damage) == (6, "")
    for frame in frames.values():
        assert np.abs(frame[1:] - frame[:-1]).mean() < np.abs(frame[2:] - frame[:-2]).mean()


@pytest.mark.parametrize("packet_index", [40, 88])
def test_corrupt_packet_is_skipped_and_reported(tmp_path, packet_index):
    path = write_video(tmp_path / "clip.mp4", make_pan(90), "libx264", gop_size=10)
    with av.open(path) as container:
        offset, size = [(packet.pos, packet.size) for packet in container.demux()][packet_index]
    content = path.read_bytes()
    path.write_bytes(content[:offset] + bytes(size) + content[offset + size :])
    frames, damage = extract_frames(path)
    assert len(frames) >= 27
    assert "damaged frame" in damage and "near" in damage
    assert extract_frames(path)[1] == damage


def test_truncated_video(tmp_path):
    for name in ("clip.mkv", "clip.mp4"):
        path = write_video(tmp_path / name, make_pan(120))
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DdgsError, match=r"clip\.mp4: it is damaged.*interrupted recording"):
        extract_frames(tmp_path / "clip.mp4")
    frames, damage = extract_frames(tmp_path / "clip.mkv")
    assert len(frames) == 30 and "truncated at" in damage


@pytest.mark.parametrize(
    ("container_format", "codec"), [("flv", "flv"), ("asf", "wmv2"), ("mpeg", "mpeg2video"), ("h264", "libx264")]
)
def test_container_is_detected_by_content(tmp_path, container_format, codec):
    path = write_video(tmp_path / "clip 100%d.bak", make_pan(20), codec, container_format=container_format)
    assert select_files(path).video == path
    frames, damage = extract_frames(path)
    assert len(frames) >= 5 and not damage


def test_title_that_is_not_utf8(tmp_path):
    path = write_video(tmp_path / "clip.avi", make_pan(2))
    assert b"A cafe" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"A cafe", "A café".encode("latin-1")))
    assert len(extract_frames(path)[0]) == 2


def test_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mp4", [IMAGE])
    (tmp_path / "clip.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(DdgsError, match=r"cannot read .*clip\.mp4"):
        load_capture(tmp_path / "clip.mp4", work_dir=tmp_path / "run")
