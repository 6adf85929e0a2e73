"""Extracting sharp frames from a video, as a player displays them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np
from av.video.reformatter import Interpolation
from PIL import Image

from taichi_ddgs.capture.decoding import colour
from taichi_ddgs.capture.discovery.files import list_visible_files
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.host.parsing import wrap_parse_errors
from taichi_ddgs.host.progress import Progress

SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".qt", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".m2t", ".ts"),
    *(".mpg", ".mpeg", ".vob", ".mod", ".tod", ".mxf", ".dv", ".wmv", ".asf", ".flv", ".ogv", ".y4m", ".nut"),
    *(".h264", ".h265", ".hevc", ".ivf", ".mjpeg"),
)
"""Suffixes that identify a video in a directory. A file that is named directly may have any suffix."""

_FRAMES_PER_SECOND = 3
_MIN_FRAME_COUNT, _MAX_FRAME_COUNT = 30, 200
"""More frames overlap more, but pose estimation takes longer and each has fewer candidates to be the sharpest of."""
_SHARPNESS_LONG_SIDE = 960
"""In pixels. At larger sizes sensor noise dominates the Laplacian."""
_MAX_REORDER_DEPTH = 16
"""In frames: how far H.264 and HEVC let decoding order run ahead of display order"""
_UNSPECIFIED_MATRIX = 2
_RGB_INTERPOLATION = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_MAX_MISSING_SECONDS = 1.0
"""How much shorter than its declared duration a file may be before it is reported as truncated"""
_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")
"""FFmpeg renders text files as video"""


@dataclass(frozen=True)
class _DecodedFrame:
    frame: av.VideoFrame
    index: int
    packet_index: int
    """Non-decreasing. Unlike `index`, it tracks the position in the file when frames are lost or span two packets."""
    is_damaged: bool
    """It is corrupt, or is predicted from a frame that is"""


@dataclass
class _Damage:
    error_seconds: list[float] = field(default_factory=list)
    truncation_seconds: float | None = None

    def format_summary(self) -> str:
        phrases = []
        if count := len(self.error_seconds):
            times = list(dict.fromkeys(f"{seconds:.1f} s" for seconds in self.error_seconds))
            listing = ", ".join(times[:5]) + (", ..." if len(times) > 5 else "")
            phrases.append(f"{count} damaged {'frame' if count == 1 else 'frames'}, near {listing}")
        if self.truncation_seconds is not None:
            phrases.append(f"the file is truncated at {self.truncation_seconds:.1f} s")
        return "; ".join(phrases)


def read_duration(path: Path) -> float | None:
    """Seconds, 0 if the file does not declare them, or None if it is not a video."""
    try:
        with _open_video(path) as (container, _):
            return float((container.duration or 0) / av.time_base)
    except DdgsError:
        return None


def extract_sharp_frames(path: Path, output_directory: Path, progress: Progress) -> tuple[list[Path], str]:
    """Writes the sharpest frame of each of several equal intervals, unless `output_directory` already has them.

    Returns their paths, and a description of the video's damage that is empty if there is none.
    """
    marker = output_directory / ".finished"
    if marker.is_file():
        return list_visible_files(output_directory), marker.read_text(encoding="utf-8")
    damage, frame_paths = _Damage(), []
    with _open_video(path) as (container, stream):
        packet_count = _scan_packets(container, stream, damage)
        seconds = packet_count / float(stream.average_rate or 30)
    interval_count = int(np.clip(seconds * _FRAMES_PER_SECOND, _MIN_FRAME_COUNT, _MAX_FRAME_COUNT))
    with _open_video(path) as (container, stream):
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        windows = _add_neighbours(_decode_frames(container, stream, damage))
        for _, interval in groupby(windows, lambda window: window[1].packet_index * interval_count // packet_count):
            previous, best, following = max(
                interval, key=lambda window: (not window[1].is_damaged, _measure_sharpness(window[1].frame))
            )
            frame = best.frame
            if frame.interlaced_frame:
                frame = _deinterlace(previous.frame, frame, following.frame)
            image = _apply_display_matrix(_convert_to_srgb(frame, pixel_aspect), best.frame)
            frame_paths.append(output_directory / f"{best.index:07}.jpg")
            with replace_file_atomically(frame_paths[-1]) as partial:
                output_directory.mkdir(parents=True, exist_ok=True)
                image.save(partial, quality=96, subsampling=0)
            progress("Choosing frames", best.packet_index, packet_count)
    if not frame_paths:
        raise DdgsError(f"cannot read {path}: it is damaged, and none of its frames can be decoded")
    with replace_file_atomically(marker) as partial:
        partial.write_text(damage.format_summary(), encoding="utf-8")
    progress("Choosing frames", packet_count, packet_count)
    return frame_paths, damage.format_summary()


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    """The container and its main video stream."""
    with wrap_parse_errors(path, av.FFmpegError), path.open("rb") as file:
        try:
            # FFmpeg detects formats by content. With no protocol allowed, a playlist cannot open other files or hosts.
            container = av.open(file, "r", container_options={"protocol_whitelist": "none"})
        except av.FFmpegError as error:
            raise ValueError(
                "it is damaged or not a video. An interrupted recording or download has no index; copy it again"
            ) from error
        with container:
            cover_art = av.stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
            if not streams or container.format.name in _TEXT_FORMATS or container.format.name.endswith("_pipe"):
                raise ValueError("it has no video stream")
            best = container.streams.best("video")
            stream = best if best in streams else streams[0]
            if stream.codec_context is None:
                raise ValueError("FFmpeg has no decoder for its video codec; export it as H.264 or HEVC")
            yield container, stream


def _demux_packets(container: Any, *streams: Any) -> Iterator[Any]:
    """The packets that have data, up to the first that cannot be read."""
    try:
        yield from (packet for packet in container.demux(*streams) if packet.size)
    except av.FFmpegError:
        return


def _scan_packets(container: Any, stream: Any, damage: _Damage) -> int:
    """Counts the packets of `stream` that an edit list does not hide, and records truncation in `damage`."""
    packet_count, end_seconds = 0, None
    for packet in _demux_packets(container):
        packet_count += packet.stream_index == stream.index and not packet.is_discard
        if packet.pts is not None and packet.stream.type in ("video", "audio"):
            end_seconds = max(end_seconds or 0.0, float((packet.pts + (packet.duration or 0)) * packet.time_base))
    if end_seconds is not None and end_seconds + _MAX_MISSING_SECONDS < (container.duration or 0) / av.time_base:
        damage.truncation_seconds = end_seconds
    return max(packet_count, 1)


def _decode_frames(container: Any, stream: Any, damage: _Damage) -> Iterator[_DecodedFrame]:
    """Continues past packets that cannot be decoded, and records them in `damage`."""
    decoder = stream.codec_context
    decoder.thread_type, decoder.copy_opaque = "AUTO", True
    start_seconds = float((stream.start_time or 0) * stream.time_base)
    shown_packet_count, frame_index, packet_index, seconds, is_damaged = 0, 0, 0, 0.0, False
    for packet in chain(_demux_packets(container, stream), [None]):
        if packet is not None and not packet.is_discard:
            packet.opaque = [shown_packet_count]
            shown_packet_count += 1
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            frames, is_damaged = [], True
            damage.error_seconds.append(seconds)
        for frame in frames:
            seconds = seconds if frame.time is None else frame.time - start_seconds
            packet_index = max(packet_index, frame_index, frame.opaque[0] - _MAX_REORDER_DEPTH if frame.opaque else 0)
            if is_corrupt := bool(frame.is_corrupt or frame.decode_error_flags):
                damage.error_seconds.append(seconds)
            is_damaged = is_corrupt or (is_damaged and not frame.key_frame)
            yield _DecodedFrame(frame, frame_index, packet_index, is_damaged)
            frame_index += 1


def _add_neighbours[Item](items: Iterator[Item]) -> Iterator[tuple[Item, Item, Item]]:
    """(previous, item, next) for each item. The first and last replace their own missing neighbour."""
    previous = None
    for item, following in pairwise(chain(items, [None])):
        assert item is not None
        yield previous or item, item, following or item
        previous = item


def _measure_sharpness(frame: av.VideoFrame) -> float:
    """The variance of the Laplacian. One field of an interlaced frame is used, because combing grows with motion."""
    factor = max(1, max(frame.width, frame.height) / _SHARPNESS_LONG_SIDE)
    height, row_step = (frame.height, 2) if frame.interlaced_frame else (round(frame.height / factor), 1)
    grey = frame.to_ndarray(width=round(frame.width / factor), height=height, format="gray")
    grey = grey[::row_step].astype(np.float32)
    return float((grey[1:-1, :-2] + grey[1:-1, 2:] + grey[:-2, 1:-1] + grey[2:, 1:-1] - 4 * grey[1:-1, 1:-1]).var())


def _deinterlace(previous: av.VideoFrame, frame: av.VideoFrame, following: av.VideoFrame) -> av.VideoFrame:
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)),
        graph.add("bwdif", mode="send_frame"),
        graph.add("buffersink"),
    ).configure()
    layout = frame.width, frame.height, frame.format.name
    # bwdif reads the neighbours as evidence that nothing moved, so a frame must not be its own neighbour.
    before, after = (
        [other] if other is not frame and (other.width, other.height, other.format.name) == layout else []
        for other in (previous, following)
    )
    for source in (*before, frame, *after, None):
        graph.push(source)
    output = [graph.pull() for _ in (*before, frame)][-1]
    assert isinstance(output, av.VideoFrame)
    return output


def _convert_to_srgb(frame: av.VideoFrame, pixel_aspect: float) -> Image.Image:
    colour_space = colour.make_cicp_colour_space(frame.color_primaries, frame.color_trc)
    # Players assume BT.709 for untagged high-definition video, where libswscale assumes BT.601.
    is_untagged_hd = frame.colorspace == _UNSPECIFIED_MATRIX and (frame.width >= 1280 or frame.height > 576)
    samples = frame.to_ndarray(
        width=round(frame.width * pixel_aspect),
        height=frame.height,
        format="rgb24" if colour_space is None else "rgb48le",
        src_colorspace="ITU709" if is_untagged_hd else None,
        interpolation=_RGB_INTERPOLATION,
    )
    return Image.fromarray(colour.convert_to_srgb(samples, colour_space))


def _apply_display_matrix(image: Image.Image, frame: av.VideoFrame) -> Image.Image:
    """Applies the nearest of the eight orientations; `frame.rotation` alone would drop a mirror."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return image
    # A stored pixel (x, y) is displayed at (x, y) @ matrix.
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        image, matrix = image.transpose(Image.Transpose.TRANSPOSE), matrix[::-1]
    if matrix[0, 0] < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if matrix[1, 1] < 0:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image
