"""The headerless `.splat` format: 32 bytes for each Gaussian, with no view-dependent colour."""

from pathlib import Path

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import precision_loss
from taichi_ddgs.formats.checks import check_gaussian_count
from taichi_ddgs.formats.parameters import compute_logits, convert_colours_to_sh, normalise_quaternions
from taichi_ddgs.formats.quantise import quantise_to_uint8
from taichi_ddgs.formats.report import Report
from taichi_ddgs.formats.settings import build_default_scene
from taichi_ddgs.gaussians import Gaussians, Scene

_ROW_DTYPE = np.dtype([("mean", "<f4", 3), ("scale", "<f4", 3), ("rgb", "u1", 3), ("alpha", "u1"), ("wxyz", "u1", 4)])


def read_scene(path: Path, report: Report) -> Scene:
    count, remainder = divmod(path.stat().st_size, _ROW_DTYPE.itemsize)
    if remainder:
        raise DdgsError(
            f"the file is truncated or not a .splat file: its size is not a multiple of {_ROW_DTYPE.itemsize} bytes"
        )
    check_gaussian_count(count)
    if not _is_plausible(np.fromfile(path, _ROW_DTYPE, min(count, 4096))):
        raise DdgsError("the file is not a .splat file: most rows have an invalid scale or rotation")
    rows = np.fromfile(path, _ROW_DTYPE)
    levels = np.arange(256, dtype=np.float32) / 255
    gaussians = Gaussians(
        rows["mean"].copy(),
        np.log(rows["scale"]),
        _decode_rotations(rows),
        compute_logits(levels)[rows["alpha"]],
        convert_colours_to_sh(rows["rgb"][:, None] / np.float32(255)),
    )
    return build_default_scene(gaussians)


def write_scene(scene: Scene, path: Path, report: Report) -> None:
    gaussians = scene.gaussians
    rows = np.empty(len(gaussians), _ROW_DTYPE)
    rows["mean"] = positions = gaussians.means + scene.offset
    precision_loss.check_displacement(gaussians, rows["mean"] - positions, report)
    rows["scale"] = precision_loss.compute_linear_scales(gaussians)
    rows["rgb"] = quantise_to_uint8(255 * gaussians.colours)
    rows["alpha"] = quantise_to_uint8(255 * gaussians.opacities)
    rows["wxyz"] = quantise_to_uint8(128 * normalise_quaternions(gaussians.rotations_wxyz) + 128)
    if gaussians.sh_degree:
        report("Dropped view-dependent colour, which this format does not store.")
    precision_loss.report_clipped_colours(precision_loss.find_clipped_rows(gaussians.colours, -0.01, 1.01), report)
    precision_loss.report_lost_settings(scene, report)
    path.write_bytes(rows.data)


def _decode_rotations(rows: np.ndarray) -> np.ndarray:
    return rows["wxyz"] / np.float32(128) - 1


def _is_plausible(rows: np.ndarray) -> bool:
    """Whether at least half of `rows` are valid Gaussians. The format has no signature to check."""
    has_unit_rotation = np.abs(np.linalg.norm(_decode_rotations(rows), axis=1) - 1) < 0.2
    has_valid_scale = ((rows["scale"] >= 0) & (rows["scale"] < 1e9)).all(axis=1)
    return bool(np.mean(has_unit_rotation & has_valid_scale) >= 0.5)
