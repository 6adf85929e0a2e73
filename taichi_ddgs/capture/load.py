"""Detecting a capture's format, and building its views."""

import hashlib
import math
import os
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np

from taichi_ddgs.capture import summary
from taichi_ddgs.capture.checks.orientation_tags import resolve_orientations
from taichi_ddgs.capture.checks.overlap import CAPTURE_ADVICE, check_overlap
from taichi_ddgs.capture.checks.poses import check_poses
from taichi_ddgs.capture.checks.subject_masks import check_subject_masks
from taichi_ddgs.capture.decoding.loader import PhotoLoader
from taichi_ddgs.capture.decoding.masks import MASK_MEANINGS
from taichi_ddgs.capture.depth import find_depth_inputs
from taichi_ddgs.capture.discovery import inventory
from taichi_ddgs.capture.discovery.archive import extract_archive
from taichi_ddgs.capture.discovery.files import hash_file, make_absolute, make_temporary_directory
from taichi_ddgs.capture.discovery.mask_pairing import attach_masks
from taichi_ddgs.capture.limits import DEFAULT_LONG_SIDE, MIN_IMAGE_SIDE, MIN_VIEWS
from taichi_ddgs.capture.model import Capture, View
from taichi_ddgs.capture.posed import PosedImage, PoseSet
from taichi_ddgs.capture.readers import colmap, idr, llff, transforms, unposed
from taichi_ddgs.capture.stationary import mask_stationary_pixels
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.parsing import wrap_parse_errors
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.host.threads import map_in_parallel

MASK_CHOICES = ("auto", *MASK_MEANINGS, "none")

_MAX_COORDINATE = 1e15
"""In world units. Larger values are treated like NaN, because float64 cannot resolve a scene that far out."""
_SUPPORTED_FORMATS = """Looked for:
  a COLMAP model (cameras and images, .bin or .txt) in sparse/0, sparse, colmap/sparse/0 or beside the images
  transforms.json or transforms_train.json (nerfstudio, instant-ngp, Blender)
  cameras.npz or cameras_sphere.npz (IDR, NeuS)
  poses_bounds.npy (LLFF)
  photographs (JPEG, HEIC, PNG, TIFF, WebP, EXR; convert raw files first)
  a video
  a zip file of any of these"""
_SUBSET_ADVICE = (
    "Pose them again, or remove the pose files to have the poses estimated. To train on this subset, move the "
    "other photographs out of the capture"
)


def load_capture(
    path: str | Path,
    *,
    downscale: float | None = None,
    long_side: int | None = None,
    holdout: int = 0,
    masks: str = "auto",
    work_dir: Path | None = None,
    progress: Progress = ignore_progress,
    check_consistency: bool = True,
) -> Capture:
    """Reads a capture in any supported format. Photographs are decoded later, by `View.load`.

    `downscale` divides the size of the photographs on disk; without it, those longer than `long_side` (1600 pixels
    by default) are reduced to that.
    `holdout` N holds out views 0, N, 2N... in name order, unless the capture has a test split of its own.
    `masks` says what masks and alpha mean: "subject", "ignore", "empty", "none", or "auto" to infer it from their path.
    `work_dir` keeps estimated poses, a video's frames and a zip file's contents for the next call.
    `check_consistency` rejects poses and masks that contradict the photographs, and poses for too few of them.
    """
    if downscale is not None and not 1 <= downscale < math.inf:
        raise DdgsError(f"downscale must be 1 or more, not {downscale}")
    if long_side is not None and long_side < MIN_IMAGE_SIDE:
        raise DdgsError(f"long_side must be {MIN_IMAGE_SIDE} pixels or more, not {long_side}")
    if holdout < 0 or holdout == 1:
        raise DdgsError(f"holdout must be 0, for none, or 2 or more, not {holdout}")
    if masks not in MASK_CHOICES:
        raise DdgsError(f"masks must be one of {', '.join(MASK_CHOICES)}, not {masks!r}")
    source = make_absolute(Path(path))
    with wrap_parse_errors(source):
        source.stat()
    path = source
    if path.suffix.lower() == ".zip" and path.is_file():
        path = extract_archive(path, work_dir or make_temporary_directory(), progress)
    path = inventory.skip_wrapper_directories(path, work_dir)
    root = path if path.is_dir() else path.parent
    # The other files beside a video are not part of its capture.
    files = inventory.list_files(root, work_dir) if path.is_dir() or path.suffix.lower() == ".json" else []
    given_poses = _read_given_poses(path)
    pose_set = given_poses or unposed.read_poses(path, work_dir, progress)
    if pose_set is None:
        unused_lines = inventory.describe_unused_files(inventory.find_unused_files(root, files, []))
        raise DdgsError("\n".join([f"{source} is not a capture. {_SUPPORTED_FORMATS}", *unused_lines]))
    photo_paths = {posed_image.path for posed_image in pose_set.posed_images}
    unused = inventory.find_unused_files(root, files, [*photo_paths, *pose_set.pose_files])
    if check_consistency:
        inventory.check_name_encoding(source, pose_set.missing, [file.name for file in unused.get("photographs", [])])
    posed_images, skipped, unposed_reasons = _select_usable_images(source, pose_set, unused)
    if check_consistency:
        unposed_count = len(pose_set.unposed) + len(photo_paths) - len(posed_images)
        unposed_count += inventory.count_unposed_photos(root, photo_paths, unused) if given_poses else 0
        advice = _SUBSET_ADVICE if given_poses else CAPTURE_ADVICE
        inventory.check_posed_fraction(source, len(posed_images), unposed_count, advice)
    posed_images, mask_meaning, alpha_meaning = _apply_masks(root, posed_images, masks)

    def prepare_loader(posed_image: PosedImage) -> tuple[PhotoLoader, bytes]:
        max_side = long_side or DEFAULT_LONG_SIDE
        loader = PhotoLoader.from_posed_image(posed_image, downscale, max_side, mask_meaning, alpha_meaning)
        return loader, _serialise_for_fingerprint(posed_image)

    loaders, fingerprint = [], hashlib.sha256()
    for loader, fingerprint_bytes in map_in_parallel(prepare_loader, posed_images.values()):
        loaders.append(loader)
        fingerprint.update(fingerprint_bytes)
        progress("Checking photographs", len(loaders), len(posed_images))
    loaders = resolve_orientations(loaders)
    loaders, stationary_lines = mask_stationary_pixels(loaders, progress) if masks == "auto" else (loaders, [])
    depth = find_depth_inputs(root, files, dict(zip(posed_images, loaders, strict=True)))
    has_split = any(posed_image.held_out for posed_image in posed_images.values())
    views = []
    for index, (name, loader) in enumerate(zip(posed_images, loaders, strict=True)):
        held_out = loader.posed_image.held_out if has_split else holdout > 0 and index % holdout == 0
        views.append(View(name, loader.camera, loader, held_out, depth.loaders.get(name)))
    _check_views(views)
    pose_lines = []
    if check_consistency and given_poses:
        pose_lines = check_poses(list(posed_images), loaders, has_image_size=pose_set.has_image_size)
    check_overlap([view.camera for view in views if not view.held_out])
    if check_consistency:
        check_subject_masks(loaders)

    mask_paths = [posed_image.mask for posed_image in posed_images.values() if posed_image.mask]
    depth_paths = [loader.path for loader in depth.loaders.values()]
    unused = inventory.find_unused_files(root, files, [*photo_paths, *pose_set.pose_files, *mask_paths, *depth_paths])
    if not given_poses:  # the views line names those for which no pose was found
        unused["photographs"] = inventory.exclude_names(unused.get("photographs", []), pose_set.unposed)
    is_finite = (np.abs(pose_set.points.positions) < _MAX_COORDINATE).all(axis=1)
    lines = [
        f"Format: {pose_set.format}",
        summary.describe_views(views, skipped, has_split),
        summary.describe_lenses(loaders),
        summary.describe_masks(loaders),
        *stationary_lines,
        summary.describe_points(int(is_finite.sum()), pose_set.points.total_count),
        summary.describe_resolution(views),
        *depth.summary,
        *pose_lines,
        *pose_set.notes,
        *inventory.describe_unused_files(unused),
    ]
    lines = [inventory.escape_undecodable(line) for line in lines]
    name = source.name if source.is_dir() else root.name if source.suffix.lower() == ".json" else source.stem
    points, colours = pose_set.points.positions[is_finite], pose_set.points.colours[is_finite]
    has_explicit_size = downscale is not None or long_side is not None
    return Capture(
        name,
        views,
        points,
        colours,
        lines,
        fingerprint.hexdigest(),
        has_explicit_size,
        unposed_reasons,
        not given_poses,
        depth_fingerprint=depth.fingerprint,
    )


def _read_given_poses(path: Path) -> PoseSet | None:
    return (
        colmap.read_poses(path, colmap.TOP_LEVEL_PATTERNS)
        or transforms.read_poses(path)
        or colmap.read_poses(path, colmap.NESTED_PATTERNS)
        or idr.read_poses(path)
        or llff.read_poses(path)
    )


def _select_usable_images(
    path: Path, pose_set: PoseSet, unused: dict[str, list[Path]]
) -> tuple[dict[str, PosedImage], list[str], dict[str, str]]:
    """The images with a finite pose, by name and in name order; each kind that was skipped; `Capture.unposed`."""
    usable: dict[Path, PosedImage] = {}
    without_pose = dict(pose_set.unposed)
    # Training views come first, so a photograph that is in both splits is used for training.
    for image in sorted(pose_set.posed_images, key=lambda image: image.held_out):
        if not (np.abs(image.camera_from_world) < _MAX_COORDINATE).all():
            without_pose[image.path.name] = "Its pose in the capture is not finite."
        elif not np.allclose(usable.setdefault(image.path, image).camera_from_world, image.camera_from_world):
            raise DdgsError(f"{path} gives {image.path.name} two different poses")
    reasons = {"no photograph": pose_set.missing, "no pose": list(without_pose)}
    skipped = [summary.describe_skipped_names(names, reason) for reason, names in reasons.items() if names]
    if len(usable) < MIN_VIEWS:
        advice = (
            "Put the photographs where the cameras name them, or in images/" if pose_set.missing else CAPTURE_ADVICE
        )
        problem = "; ".join([f"{path} has {len(usable)} usable views, and {MIN_VIEWS} are needed", *skipped])
        lines = [f"{problem}. {advice}", *inventory.describe_unused_files(unused)]
        raise DdgsError(inventory.escape_undecodable("\n".join(lines)))
    paths = {Path(os.path.normpath(photo)): posed_image for photo, posed_image in usable.items()}
    directory = os.path.commonpath([photo.parent for photo in paths])
    by_name = dict(sorted((photo.relative_to(directory).as_posix(), image) for photo, image in paths.items()))
    return by_name, skipped, {inventory.escape_undecodable(name): reason for name, reason in without_pose.items()}


def _apply_masks(
    root: Path, posed_images: dict[str, PosedImage], mask_choice: str
) -> tuple[dict[str, PosedImage], str | None, str | None]:
    """The images with their mask files, the meaning of those files, and the meaning of alpha."""
    if mask_choice == "none":
        return {name: replace(posed_image, mask=None) for name, posed_image in posed_images.items()}, None, None
    posed_images, default_meaning = attach_masks(root, posed_images)
    posed_images = idr.attach_mask_crops(root, posed_images)
    meaning = default_meaning if mask_choice == "auto" else mask_choice
    # Alpha takes the chosen meaning if there are no mask files. With subject masks, it duplicates them.
    return posed_images, meaning, meaning if meaning == "subject" or (meaning and not default_meaning) else "empty"


def _serialise_for_fingerprint(posed_image: PosedImage) -> bytes:
    """Stored runs compare fingerprints, so these bytes must not change. That includes the field order of `Lens`."""
    pose = posed_image.camera_from_world.round(7) + 0.0  # the last digits, and the sign of zero, vary between machines
    lens = [f"{value:.7f}" if isinstance(value, float) else value for value in astuple(posed_image.lens)]
    files = b"".join(hash_file(path) for path in (posed_image.path, posed_image.mask) if path)
    return files + pose.tobytes() + repr((lens, posed_image.held_out)).encode()


def _check_views(views: list[View]) -> None:
    for view in views:
        if min(view.camera.width, view.camera.height) < MIN_IMAGE_SIDE:
            size = f"{view.camera.width}x{view.camera.height}"
            raise DdgsError(f"{view.name} would be {size}, under {MIN_IMAGE_SIDE} pixels on a side; lower --downscale")
    cameras = [view.camera for view in views if not view.held_out]
    if len(cameras) < 2:
        raise DdgsError(f"only {len(cameras)} of {len(views)} views would be left to train on; hold out fewer")
