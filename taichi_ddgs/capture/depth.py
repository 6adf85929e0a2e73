"""Giving a capture's views their depth maps."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from taichi_ddgs.capture.decoding.depth_maps import DepthLoader
from taichi_ddgs.capture.decoding.loader import PhotoLoader
from taichi_ddgs.capture.discovery.depth_pairing import pair_depth_files
from taichi_ddgs.capture.discovery.files import hash_file
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.threads import map_in_parallel


@dataclass(frozen=True)
class DepthInputs:
    loaders: dict[str, DepthLoader]
    """By view name"""
    fingerprint: str
    summary: list[str]


def find_depth_inputs(root: Path, files: Sequence[Path], photos: dict[str, PhotoLoader]) -> DepthInputs:
    """The maps that the pose file names, or else those of a depth directory.

    An unsuitable file is skipped and reported, since captures often hold colour visualisations under such names.
    """
    paths = {name: photo.posed_image.depth for name, photo in photos.items() if photo.posed_image.depth}
    paths = paths or pair_depth_files(root, files, {name: photo.posed_image.path for name, photo in photos.items()})

    def open_depth_file(name: str) -> tuple[DepthLoader, bytes] | DdgsError:
        try:
            return DepthLoader.from_photo_loader(photos[name], paths[name]), hash_file(paths[name])
        except DdgsError as error:
            return error

    names = [name for name in photos if name in paths]
    loaders, errors, digest = {}, [], hashlib.sha256()
    for name, result in zip(names, map_in_parallel(open_depth_file, names), strict=True):
        if isinstance(result, DdgsError):
            errors.append(result)
        else:
            loaders[name], content_hash = result
            digest.update(ascii((name, loaders[name].scale)).encode() + content_hash)
    summary = [f"Depth maps: {len(loaders):,} of {len(photos):,} views"] if names else []
    if errors:
        summary[0] += f"; {len(errors):,} skipped, the first because {errors[0]}"
    return DepthInputs(loaders, digest.hexdigest() if loaders else "", summary)
