"""Finding each photograph's mask file by its name."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from taichi_ddgs.capture.discovery.files import (
    ImagePathResolver,
    fold_name,
    list_images,
    list_visible_files,
    parse_file_number,
    select_photos,
    strip_image_suffixes,
    strip_mask_affix,
)
from taichi_ddgs.capture.posed import PosedImage
from taichi_ddgs.errors import DdgsError

MASK_DIRECTORIES = {"mask": "subject", "masks": "ignore", "masks_2": "ignore", "masks_4": "ignore", "masks_8": "ignore"}
"""With the default meaning of the masks in each"""


def attach_masks(root: Path, posed_images: dict[str, PosedImage]) -> tuple[dict[str, PosedImage], str | None]:
    """The images with their mask files, and the default meaning of masks in that location."""
    if any(posed_image.mask for posed_image in posed_images.values()):
        return posed_images, "ignore"

    def assign_masks(masks: dict[Path, Path]) -> dict[str, PosedImage]:
        return {
            name: replace(posed_image, mask=masks.get(posed_image.path)) for name, posed_image in posed_images.items()
        }

    listings = [
        list_visible_files(parent)
        for parent in sorted({posed_image.path.parent for posed_image in posed_images.values()})
    ]
    resolver = ImagePathResolver()
    for directory_name, meaning in MASK_DIRECTORIES.items():
        directory = resolver.find_directory(root, directory_name)
        if directory and (files := list_images(directory)):
            photos = [path for listing in listings for path in select_photos(listing)]
            masks = _pair_directory(directory, files, posed_images, photos)
            if not masks:
                raise DdgsError(
                    f"the files in {directory} are not each named after a photograph: the first is {files[0].name}, "
                    f"and the first photograph is {next(iter(posed_images))}. Rename the masks, or pass --masks none"
                )
            return assign_masks(masks), meaning
    posed_paths = {posed_image.path for posed_image in posed_images.values()}
    sidecars = [path for listing in listings for path in listing if "mask" in path.name.lower()]
    masks = _pair_by_stem(
        {path: (path.parent.as_posix(), path.name) for path in posed_paths},
        {path: (path.parent.as_posix(), path.name) for path in sidecars if path not in posed_paths},
    )
    return (assign_masks(masks), "ignore") if masks else (posed_images, None)


def _pair_directory(
    directory: Path, files: list[Path], posed_images: dict[str, PosedImage], photos: list[Path]
) -> dict[Path, Path]:
    """Each photograph's mask among `files`; none if the names are ambiguous. `photos` includes the unposed ones."""
    resolver = ImagePathResolver()
    by_name: dict[Path, Path] = {}
    mask_names = {path: path.relative_to(directory).parts for path in files}
    # Masks mirror the photographs' subdirectories, with or without the directory that holds them all.
    for extra_count in (1, 0):
        photo_names = {
            posed_image.path: posed_image.path.parts[-name.count("/") - 1 - extra_count :]
            for name, posed_image in posed_images.items()
        }
        exact = {path: mask for path, parts in photo_names.items() if (mask := resolver.find_image(directory, parts))}
        remaining = {path: parts for path, parts in photo_names.items() if path not in exact}
        by_name |= _pair_by_stem(remaining, mask_names) | exact
    if len({path.parent for path in files}) > 1 or len({path.parent for path in photos}) > 1:
        return by_name

    photos_by_number, masks_by_number = _index_by_number(photos), _index_by_number(files)
    for offset in (1, -1):  # one set counts from 0 and the other from 1, so equal names would mislead
        if 0 in photos_by_number | masks_by_number and {n + offset for n in photos_by_number} == masks_by_number.keys():
            return {photo: masks_by_number[number + offset] for number, photo in photos_by_number.items()}
    shared = photos_by_number.keys() & masks_by_number.keys()
    is_subset = bool(shared) and len(shared) == min(len(photos_by_number), len(masks_by_number))
    if not is_subset and len(photos) == len(files) and _are_indices(files):
        # IDR's convention: a mask's name is its photograph's index in name order.
        is_order_ambiguous = photos != sorted(photos, key=lambda path: _pad_numbers(path.name))
        if by_name or is_order_ambiguous:
            return by_name if len(by_name) == len(files) else {}
        return dict(zip(photos, (masks_by_number[number] for number in sorted(masks_by_number)), strict=True))
    if by_name or not is_subset:
        return by_name
    return {photos_by_number[number]: masks_by_number[number] for number in shared}


def _pair_by_stem(photos: Mapping[Path, Sequence[str]], masks: Mapping[Path, Sequence[str]]) -> dict[Path, Path]:
    """Pairs paths whose parts are equal but for case, image suffixes and an affix such as `_mask`."""

    def get_key(directory_names: Sequence[str], stem: str) -> tuple[str, ...]:
        return *map(fold_name, directory_names), stem

    candidates, owners = defaultdict(list), defaultdict(list)
    for path, (*directory_names, name) in masks.items():
        for stem in {strip_mask_affix(name), strip_image_suffixes(name)} - {None}:
            candidates[get_key(directory_names, str(stem))].append(path)
    for path, (*directory_names, name) in photos.items():
        owners[get_key(directory_names, strip_image_suffixes(name))].append(path)
    pairs = {}
    for key in sorted(owners.keys() & candidates.keys()):
        if len(candidates[key]) > 1 or len(owners[key]) > 1:
            mask_names, photo_names = (" and ".join(map(str, paths[key][:2])) for paths in (candidates, owners))
            raise DdgsError(f"pairing {mask_names} with {photo_names} is ambiguous; remove or rename a mask")
        pairs[owners[key][0]] = candidates[key][0]
    return pairs


def _pad_numbers(name: str) -> str:
    return re.sub("[0-9]+", lambda match: match[0].zfill(32), name)


def _are_indices(paths: list[Path]) -> bool:
    """Whether the names are only the numbers from 0 or 1 up, with or without a mask affix."""
    stems = [strip_mask_affix(path.name) or strip_image_suffixes(path.name) for path in paths]
    ranges = [list(range(start, start + len(paths))) for start in (0, 1)]
    return all(map(str.isdecimal, stems)) and sorted(_index_by_number(paths)) in ranges


def _index_by_number(paths: list[Path]) -> dict[int, Path]:
    """The files by the only number in their names; none if a number repeats."""
    pairs = [(number, path) for path in paths if (number := parse_file_number(path)) is not None]
    return dict(pairs) if len(dict(pairs)) == len(pairs) else {}
