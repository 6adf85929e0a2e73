"""The lines of `Capture.summary`."""

from collections import Counter
from collections.abc import Sequence

from taichi_ddgs.capture.decoding.loader import PhotoLoader
from taichi_ddgs.capture.decoding.masks import MASK_MEANINGS
from taichi_ddgs.capture.decoding.pixels import Size
from taichi_ddgs.capture.model import View

RESOLUTION_PREFIX = "Resolution: "


def describe_skipped_names(names: Sequence[str], reason: str) -> str:
    suffix = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f"{len(names)} skipped, {reason}: {', '.join(sorted(names)[:5])}{suffix}"


def describe_views(views: Sequence[View], skipped: Sequence[str], has_split: bool) -> str:
    held_out_count = sum(view.held_out for view in views)
    split = " (the capture's test split)" if has_split else ""
    used = f"{len(views)} used" + (f", {held_out_count} of them held out{split}" if held_out_count else "")
    return "Views: " + "; ".join([used, *skipped])


def describe_lenses(loaders: Sequence[PhotoLoader]) -> str:
    lenses = {loader.posed_image.lens for loader in loaders}
    models = ", ".join(sorted({lens.model for lens in lenses}))
    count = f", {len(lenses)} calibrations" if len(lenses) > 1 else ""
    return f"Lens: {models}{count}" + ("" if all(lens.is_pinhole for lens in lenses) else ", undistorted")


def describe_masks(loaders: Sequence[PhotoLoader]) -> str:
    uses = Counter(("files", loader.mask_meaning) for loader in loaders if loader.posed_image.mask)
    uses += Counter(("alpha", loader.alpha_meaning) for loader in loaders)
    parts = [
        f"{kind} for {count} of {len(loaders)} views: {MASK_MEANINGS[meaning]}"
        for (kind, meaning), count in uses.items()
        if meaning
    ]
    return "Masks: " + ("; ".join(parts) or "none")


def describe_points(point_count: int, total_count: int) -> str:
    return (
        "Points: "
        + (f"{point_count:,}" if point_count else "none")
        + (f" of {total_count:,}" if total_count > point_count else "")
    )


def describe_resolution(views: Sequence[View]) -> str:
    sizes = {(view.camera.width, view.camera.height) for view in views}
    working_sizes = _format_size_range(sizes)
    sizes_on_disk = _format_size_range(
        {view.load.size_on_disk for view in views if isinstance(view.load, PhotoLoader)} or sizes
    )
    return (
        RESOLUTION_PREFIX
        + working_sizes
        + (f", reduced from {sizes_on_disk}" if sizes_on_disk != working_sizes else "")
    )


def _format_size_range(sizes: set[Size]) -> str:
    ordered = sorted(sizes, key=lambda size: (size[0] * size[1], size))
    return " to ".join(f"{width}x{height}" for width, height in dict.fromkeys([ordered[0], ordered[-1]]))
