"""Structure from motion: prepares the photographs, and runs COLMAP on them in a child process.

COLMAP aborts when it cannot write its database and holds signals until a stage ends, so it never runs in this process.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict, deque
from collections.abc import Hashable
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import TypeGuard

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from taichi_ddgs.capture.checks.overlap import CAPTURE_ADVICE
from taichi_ddgs.capture.decoding import pixels
from taichi_ddgs.capture.decoding.image_formats import read_exif
from taichi_ddgs.capture.decoding.orientation import OrientationHeader
from taichi_ddgs.capture.limits import DEFAULT_LONG_SIDE, MIN_VIEWS
from taichi_ddgs.capture.sfm import UNPOSED_FILE
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.host.progress import Progress
from taichi_ddgs.host.threads import map_in_parallel

JOB_FILE = "job.json"
DATABASE_FILE = "database.db"
PROGRESS_PREFIX = "ddgs-progress "
RESULT_PREFIX = "ddgs-result "

_MIN_REGISTERED_FRACTION = 0.3
_SUFFICIENT_REGISTERED_COUNT = 20
"""A model must reach one of the two. Lower values accept fragments that cover little of the subject."""
_MODEL_FILES = (UNPOSED_FILE, "rigs.bin", "frames.bin", "cameras.bin", "points3D.bin", "images.bin")
_CAMERA_TAGS: tuple[int, ...] = (ExifTags.Base.Make, ExifTags.Base.Model)
_FOCAL_PLANE_TAGS = (ExifTags.Base.FocalPlaneXResolution, ExifTags.Base.FocalPlaneYResolution)
_SHORT_TAGS = (ExifTags.Base.FocalLengthIn35mmFilm, ExifTags.Base.FocalPlaneResolutionUnit)
_FOCAL_TAGS: tuple[int, ...] = (ExifTags.Base.FocalLength, *_FOCAL_PLANE_TAGS, *_SHORT_TAGS)
_SINGLE_THREADED_BLAS = {"OPENBLAS_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
"""The worker already matches one pair on each core."""
_SQLITE_WRITE_ERRORS = ("database or disk is full", "disk I/O error")


def estimate_poses(photos: dict[str, Path], model_directory: Path, progress: Progress) -> None:
    """Writes a COLMAP model of the named photographs, as displayed, to `model_directory`. `images.bin` comes last."""
    try:
        temporary = tempfile.TemporaryDirectory(prefix="ddgs-")
    except OSError as error:
        raise _make_storage_error("the temporary directory", error.strerror) from error
    with temporary:
        directory = Path(temporary.name).absolute()
        copy_names = [f"{index:06}.jpg" for index in range(len(photos))]
        camera_groups = defaultdict(list)
        jobs = zip(photos.values(), copy_names, strict=True)
        camera_keys = map_in_parallel(lambda job: write_sfm_copy(job[0], directory / job[1]), jobs)
        try:
            for index, camera_key in enumerate(camera_keys):
                camera_groups[camera_key].append(copy_names[index])
                progress("Preparing photographs", index + 1, len(photos))
        finally:
            del camera_keys  # closes the generator, which joins its threads before their directory is removed
        job = {"names": dict(zip(copy_names, photos, strict=True)), "camera_groups": list(camera_groups.values())}
        _append_bytes(directory / JOB_FILE, json.dumps(job).encode())
        registered_count = _run_worker(directory, progress)
        if registered_count < max(MIN_VIEWS, min(_MIN_REGISTERED_FRACTION * len(photos), _SUFFICIENT_REGISTERED_COUNT)):
            raise DdgsError(
                f"only {registered_count} of {len(photos)} photographs could be posed: they overlap too little, are "
                f"blurred, or show too little texture. {CAPTURE_ADVICE}"
            )
        for name in _MODEL_FILES:
            with replace_file_atomically(model_directory / name) as partial:
                model_directory.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(directory / name, partial)


def write_sfm_copy(path: Path, copy_path: Path) -> Hashable:
    """Writes `path` as a small upright sRGB JPEG. Returns a key that is equal for photographs that share a lens."""
    with pixels.open_checked_image(path) as image:
        transpose, source_exif = OrientationHeader.from_image(image).get_transpose(upright=True), read_exif(image)
        width, height = pixels.transpose_size(image.size, transpose)
        factor = max(1, max(width, height) / DEFAULT_LONG_SIDE)
        size = max(1, round(width / factor)), max(1, round(height / factor))
        source_tags = source_exif.get_ifd(ExifTags.IFD.Exif)
        camera_tags = {tag: source_exif[tag] for tag in _CAMERA_TAGS if tag in source_exif}
        focal_tags = {tag: float(value) for tag in _FOCAL_TAGS if _is_positive(value := source_tags.get(tag))}
        # The focal plane resolution counts the camera's own pixels, whose number an editor may since have reduced.
        tagged_size = [source_tags.get(tag) for tag in (ExifTags.Base.ExifImageWidth, ExifTags.Base.ExifImageHeight)]
        sensor_long_side = max([width, height, *filter(_is_positive, tagged_size)])
        for tag in focal_tags.keys() & _FOCAL_PLANE_TAGS:
            focal_tags[tag] *= max(size) / sensor_long_side
        exif = Image.Exif()
        exif.update(camera_tags)
        # COLMAP ignores a tag whose type is not the standard's, and Pillow would write a float as DOUBLE.
        exif.get_ifd(ExifTags.IFD.Exif).update(
            (tag, round(value) if tag in _SHORT_TAGS else IFDRational(Fraction(value).limit_denominator(1000)))
            for tag, value in focal_tags.items()
        )
        exif_bytes = exif.tobytes()
    with pixels.decode_srgb(path, pixels.transpose_size(size, transpose)) as decoded:
        copy = pixels.resize_image(decoded.composite_over_black(), size, transpose, decoded.box)
    try:
        copy.save(copy_path, quality=96, exif=exif_bytes)
    except OSError as error:
        raise _make_storage_error(copy_path.parent.parent, error.strerror) from error
    return width, height, str(sorted((camera_tags | focal_tags).items()))


def _is_positive(value: object) -> TypeGuard[float]:
    return isinstance(value, Real) and float(value) > 0


def _run_worker(directory: Path, progress: Progress) -> int:
    """Runs `sfm.worker` in `directory`, and returns the number of registered photographs."""
    registered_count, log_lines = None, deque[str](maxlen=100)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "taichi_ddgs.capture.sfm.worker"],
        cwd=directory,
        env=os.environ
        | _SINGLE_THREADED_BLAS
        | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)},
        stdin=subprocess.PIPE,  # the worker exits when this closes, so it cannot outlive a killed parent
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # the terminal's signals reach only this process
    ) as worker:
        assert worker.stdout is not None
        try:
            for line in worker.stdout:
                if line.startswith(PROGRESS_PREFIX):
                    progress(*json.loads(line.removeprefix(PROGRESS_PREFIX)))
                elif line.startswith(RESULT_PREFIX):
                    registered_count = int(line.removeprefix(RESULT_PREFIX))
                elif line.strip() and not line.lstrip().startswith(("@", "***", "PC:")):  # glog's stack trace
                    log_lines.append(line.strip())
            worker.wait()
        finally:
            worker.kill()
            worker.wait()
    # COLMAP does not check its writes of the model, so a full disk would otherwise pass as a truncated file.
    _append_bytes(directory / DATABASE_FILE, bytes(2**16))
    if registered_count is not None:
        return registered_count
    for reason in _SQLITE_WRITE_ERRORS:
        if any(reason in line for line in log_lines):
            raise _make_storage_error(directory.parent, reason)
    if not log_lines or any("bad_alloc" in line or "MemoryError" in line for line in log_lines):
        raise DdgsError(
            f"pose estimation ended with status {worker.returncode}, probably for lack of memory; "
            "close other programs, or use fewer photographs"
        )
    raise DdgsError(f"pycolmap failed to find poses (status {worker.returncode}): {log_lines[-1]}")


def _append_bytes(path: Path, content: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        raise _make_storage_error(path.parent.parent, error.strerror) from error


def _make_storage_error(directory: object, reason: str | None) -> DdgsError:
    return DdgsError(
        f"cannot write temporary files for pose estimation in {directory}: {reason or 'write error'}. "
        "Free about 2 MB of disk space per photograph there, or set TMPDIR to another directory"
    )
