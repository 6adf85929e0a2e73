"""Exports the images from a sequence of cameras as an MP4 file or as directories of frames."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.atomic import get_partial_path, remove_partial_files, replace_file_atomically
from taichi_ddgs.host.interrupts import defer_interrupts
from taichi_ddgs.host.locking import LOCK_NAME, lock_directory
from taichi_ddgs.host.progress import Progress

from .device_scene import DeviceScene
from .image_files import has_description, save_image
from .render_options import RenderOptions
from .scene_source import fit_camera_to_size

_FRAME_DESCRIPTION = "frame"


def write_frames(
    device_scene: DeviceScene,
    cameras: Mapping[str, Camera],
    mode_options: Sequence[RenderOptions],
    output_directory: Path,
    overwrite: bool,
    progress: Progress,
) -> list[Path]:
    """Writes `MODE/NAME.png`, and for depth and normals their values in `MODE/NAME.npy`.

    Frames from an earlier call are removed once all the new ones exist. Returns the other images and arrays that the
    directories hold, which are kept.
    """
    with ExitStack() as stack:
        directories, write_directories = [output_directory / options.mode for options in mode_options], []
        for directory in directories:
            stack.enter_context(lock_directory(directory))
            remove_partial_files(directory)
            if all(path.name == LOCK_NAME for path in directory.iterdir()):
                write_directories.append(directory)  # nothing to protect, so an interruption keeps finished frames
            elif overwrite:
                write_directories.append(get_partial_path(directory / "frames"))
                stack.callback(shutil.rmtree, write_directories[-1], ignore_errors=True)
                write_directories[-1].mkdir()
            else:
                raise DdgsError(f"{directory} exists: choose another name, or add --overwrite")
        for frame_count, (name, camera) in enumerate(cameras.items(), 1):
            for options, directory in zip(mode_options, write_directories, strict=True):
                _write_frame(device_scene, camera, options, directory / f"{name}.png")
            progress("Rendering", frame_count, len(cameras))
        pairs = zip(write_directories, directories, strict=True)
        return _replace_frames({staging: destination for staging, destination in pairs if staging != destination})


def _write_frame(device_scene: DeviceScene, camera: Camera, options: RenderOptions, path: Path) -> None:
    save_image(device_scene.render_image(camera, options), path, _FRAME_DESCRIPTION)
    if options.mode in ("depth", "normal"):
        frame = device_scene.render_frame(camera, options)
        lengths = np.maximum(np.linalg.norm(frame.normal, axis=-1, keepdims=True), 1e-12)
        normals = frame.normal / lengths * (frame.median_depth > 0)[..., None]
        depths = frame.median_depth * np.float32(device_scene.source.edits.transform.scale)
        with replace_file_atomically(path.with_suffix(".npy")) as partial_path:
            np.save(partial_path, depths if options.mode == "depth" else normals)


def _replace_frames(destinations: Mapping[Path, Path]) -> list[Path]:
    """Moves each staging directory's files to its destination. Old frames are deleted first, so that renders never
    mix.
    """
    with defer_interrupts():
        for directory in destinations.values():
            for path in list(directory.glob("*.png")):
                if has_description(path, _FRAME_DESCRIPTION):
                    if directory.name in ("depth", "normal"):
                        path.with_suffix(".npy").unlink(missing_ok=True)
                    path.unlink()
        kept_paths = {
            path
            for directory in destinations.values()
            for path in directory.iterdir()
            if path.suffix in (".png", ".npy")
        }
        for staging_directory, directory in destinations.items():
            for path in list(staging_directory.iterdir()):
                kept_paths.discard(path.replace(directory / path.name))
    return sorted(kept_paths)


def write_video(
    device_scene: DeviceScene,
    cameras: Sequence[Camera],
    mode_options: Sequence[RenderOptions],
    path: Path,
    fps: float,
    progress: Progress,
) -> None:
    """Writes H.264, with `mode_options` side by side. Width and height are rounded up to even, for YUV 4:2:0."""
    import av  # slow to load, and not needed for image output

    width, height = (side + side % 2 for side in (cameras[0].width, cameras[0].height))
    with (
        _translate_ffmpeg_errors(),
        replace_file_atomically(path) as partial_path,
        av.open(f"file:{partial_path}", "w", "mp4") as container,
    ):
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "18"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width * len(mode_options), height, "yuv420p"
        # Without these tags, players infer the colour matrix from the resolution. 1 is BT.709.
        codec.colorspace = codec.color_primaries = codec.color_trc = 1
        for frame_count, camera in enumerate(cameras, 1):
            image = np.hstack(
                [
                    device_scene.render_image(fit_camera_to_size(camera, width, height), options)
                    for options in mode_options
                ]
            )
            frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(format="yuv420p", dst_colorspace="ITU709")
            container.mux(stream.encode(frame))
            progress("Rendering", frame_count, len(cameras))
        container.mux(stream.encode())


@contextmanager
def _translate_ffmpeg_errors() -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        raise DdgsError(f"cannot encode the video: {error}") from error
