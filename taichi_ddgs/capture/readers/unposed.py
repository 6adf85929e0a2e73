"""Photographs and videos without poses. These are estimated once, and cached in the run directory."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

from taichi_ddgs.capture.checks.overlap import CAPTURE_ADVICE
from taichi_ddgs.capture.decoding.video import extract_sharp_frames
from taichi_ddgs.capture.discovery.files import get_cache_name, hash_file, make_temporary_directory
from taichi_ddgs.capture.discovery.inventory import describe_unused_files
from taichi_ddgs.capture.discovery.unposed_files import select_files
from taichi_ddgs.capture.limits import MAX_UNPOSED_VIEWS, MIN_VIEWS
from taichi_ddgs.capture.posed import PoseSet
from taichi_ddgs.capture.readers import colmap
from taichi_ddgs.capture.sfm import UNPOSED_FILE
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.parsing import wrap_parse_errors
from taichi_ddgs.host.progress import Progress
from taichi_ddgs.host.threads import map_in_parallel


def read_poses(path: Path, work_dir: Path | None, progress: Progress) -> PoseSet | None:
    selection = select_files(path)
    if selection is None:
        return None
    directory, photos, kind = selection.directory, selection.photos, "photographs"
    notes = describe_unused_files(selection.unused_videos)
    if selection.video:
        work_dir = work_dir or make_temporary_directory()
        directory = work_dir / get_cache_name("frames", hash_file(selection.video))
        photos, damage = extract_sharp_frames(selection.video, directory, progress)
        kind = f"frames of {selection.video.name}"
        notes += [f"Damage in {selection.video.name}: {damage}"] if damage else []
    if len(photos) < MIN_VIEWS:
        raise DdgsError(". ".join([f"{path} has no cameras and only {len(photos)} {kind}", *notes, CAPTURE_ADVICE]))
    if len(photos) > MAX_UNPOSED_VIEWS:
        raise DdgsError(
            f"{path} has {len(photos):,} photographs without poses, and the limit is {MAX_UNPOSED_VIEWS:,}; "
            "keep fewer, or pose them with COLMAP first"
        )
    names = [photo.relative_to(directory).as_posix() for photo in photos]
    content_hash = hashlib.sha256(ascii(names).encode() + b"".join(map_in_parallel(hash_file, photos))).digest()
    model = (work_dir or make_temporary_directory()) / get_cache_name("poses", content_hash)
    if not (model / "images.bin").is_file():
        from taichi_ddgs.capture.sfm.runner import estimate_poses

        try:
            estimate_poses(dict(zip(names, photos, strict=True)), model, progress)
        except DdgsError as error:
            raise DdgsError(". ".join([str(error), *notes])) from error
    pose_set = colmap.read_model(model, [directory])
    registered = {posed_image.path for posed_image in pose_set.posed_images}
    reasons = _read_reasons(model / UNPOSED_FILE)
    return replace(
        pose_set,
        format=f"{kind}, posed by pycolmap; {len(registered)} / {len(photos)} images registered",
        posed_images=[replace(posed_image, upright=True) for posed_image in pose_set.posed_images],
        unposed={
            name: reasons.get(name, "No pose was found for it.")
            for name, photo in zip(names, photos, strict=True)
            if photo not in registered
        },
        notes=[*pose_set.notes, *notes],
    )


def _read_reasons(path: Path) -> dict[str, str]:
    """Version 0.1 stored poses without this file."""
    with wrap_parse_errors(path):
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
