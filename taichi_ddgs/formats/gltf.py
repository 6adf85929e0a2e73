"""glTF's `KHR_gaussian_splatting`: point primitives with a Gaussian's parameters as attributes, and +Y up."""

from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import precision_loss, settings
from taichi_ddgs.formats.blocks import process_in_blocks
from taichi_ddgs.formats.checks import check_gaussian_count, find_valid_rows
from taichi_ddgs.formats.gltf_container import GltfFile, Json, write_gltf
from taichi_ddgs.formats.parameters import (
    allocate_gaussians,
    compute_logits,
    convert_colours_to_sh,
    limit_sh_coefficient_count,
    normalise_quaternions,
    set_scene_positions,
)
from taichi_ddgs.formats.report import Report, report_ignored
from taichi_ddgs.formats.srgb import LINEAR_SEGMENT_END, decode_srgb
from taichi_ddgs.formats.transform import compute_upright_rotation, rotate_and_scale_scene, transform_gaussians
from taichi_ddgs.gaussians import Gaussians, Scene

EXTENSION = "KHR_gaussian_splatting"
MAX_PRIMITIVES = 2**14

_GLTF_UP = (0.0, 1.0, 0.0)
_SH_NAMES = [f"SH_DEGREE_{degree}_COEF_{index}" for degree in range(5) for index in range(2 * degree + 1)]
_RENDERED_PROPERTIES = {"kernel": "ellipse", "projection": "perspective", "sortingMethod": "cameraDistance"}
"""The extension's values that describe our renderer. Files that declare others are rendered in this way too."""


def read_scene(path: Path, report: Report) -> Scene:
    file = GltfFile(path)
    primitives, matrices = _collect_splat_primitives(file, report)
    coefficient_count = limit_sh_coefficient_count(
        max(1, *(len(_list_sh_names(primitive)) for primitive in primitives)), report
    )
    scene = settings.build_default_scene(allocate_gaussians(0, 1), _GLTF_UP)
    scene.sort_order, scene_from_world = "distance", np.eye(4)
    if "ddgs" in (extras := file.json["asset"].get("extras") or {}):
        scene = settings.build_scene_from_json(scene.gaussians, extras["ddgs"])
        scene_from_world[:3] = np.c_[compute_upright_rotation(scene, _GLTF_UP).T, -scene.offset]
    parts = [_read_primitive(file, primitive, coefficient_count) for primitive in primitives]
    _report_unused(primitives, report)
    _convert_scales_to_log(parts)
    positions = []
    for index, world_from_node in enumerate(matrices):
        linear, translation = np.split((scene_from_world @ world_from_node)[:3], [3], axis=1)
        # The SVD fails on NaNs, so invalid rows keep only a NaN position, which makes `load_scene` drop them.
        is_valid = find_valid_rows(parts[index])
        positions.append(np.where(is_valid[:, None], parts[index].means @ linear.T + translation.T, np.nan))
        parts[index].rotations_wxyz[~is_valid] = parts[index].log_scales[~is_valid] = 0
        parts[index] = transform_gaussians(parts[index], linear)
    columns = ([getattr(part, column.name) for part in parts] for column in fields(Gaussians))
    scene.gaussians = parts[0] if len(parts) == 1 else Gaussians(*map(np.concatenate, columns))
    set_scene_positions(scene, np.concatenate(positions))
    return scene


def write_scene(scene: Scene, path: Path, report: Report) -> None:
    """Bakes the rotation to +Y up into the data, since some readers reject node transforms. Reading reverts it."""
    upright = rotate_and_scale_scene(replace(scene, camera=None), compute_upright_rotation(scene, _GLTF_UP))
    gaussians = upright.gaussians
    opacities = gaussians.opacities[:, None]
    extension_attributes = {
        "ROTATION": normalise_quaternions(gaussians.rotations_wxyz)[:, [1, 2, 3, 0]].astype(np.float32),
        "SCALE": precision_loss.compute_linear_scales(gaussians),
        "OPACITY": opacities,
    } | dict(zip(_SH_NAMES, gaussians.sh.transpose(1, 0, 2), strict=False))
    # COLOR_0 is linear light, in which 8 bits would merge the 7 darkest sRGB levels.
    point_colours = np.rint(65535 * np.hstack([decode_srgb(gaussians.colours), opacities])).astype("<u2")
    attributes = {"POSITION": gaussians.means, "COLOR_0": point_colours}
    attributes |= {f"{EXTENSION}:{name}": values for name, values in extension_attributes.items()}
    primitive = {
        "mode": 0,
        "attributes": {name: index for index, name in enumerate(attributes)},
        # The extension defines only cameraDistance as sortingMethod, and splat-transform rejects any other.
        "extensions": {EXTENSION: {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"}},
    }
    document = {
        "asset": {"version": "2.0", "generator": "taichi-ddgs", "extras": {"ddgs": settings.encode_json(scene)}},
        "extensionsUsed": [EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0} | ({"translation": upright.offset.tolist()} if upright.offset.any() else {})],
        "meshes": [{"primitives": [primitive]}],
    }
    write_gltf(path, document, list(attributes.values()))
    if scene.sort_order == "depth":
        report("glTF viewers sort Gaussians by distance, not by depth: overlapping ones may blend in another order.")


def _collect_splat_primitives(file: GltfFile, report: Report) -> tuple[list[Json], list[np.ndarray]]:
    """The scene's splat primitives and their `world_from_node` matrices, checked against the size limits."""
    for name in file.json.get("extensionsRequired", []):
        if "compression" in name:
            raise DdgsError(f"the file needs the glTF extension {name!r}, which is not supported")
    primitives: list[Json] = []
    matrices, count, other_count = [], 0, 0
    for mesh, matrix in file.iterate_mesh_instances():
        if len(primitives) + other_count + len(mesh["primitives"]) > MAX_PRIMITIVES:
            raise DdgsError(f"the file has more than {MAX_PRIMITIVES:,} primitives")
        for primitive in mesh["primitives"]:
            if EXTENSION in primitive.get("extensions", {}):
                primitives.append(primitive)
                matrices.append(matrix)
                count += len(file.read_accessor(primitive.get("indices", primitive["attributes"]["POSITION"])))
                check_gaussian_count(count, file.stored_byte_count)
            else:
                other_count += 1
    if not primitives:
        raise DdgsError(f"the file is a glTF model, such as a mesh, with no {EXTENSION} splats")
    if other_count:
        report(f"Ignored {other_count:,} glTF primitives that are not splats.")
    return primitives, matrices


def _map_attribute_names(primitive: Json) -> dict[str, int]:
    """Accessors by name, without the extension's prefix or the underscore of its early drafts."""
    return {name.removeprefix(f"{EXTENSION}:").lstrip("_"): index for name, index in primitive["attributes"].items()}


def _list_sh_names(primitive: Json) -> list[str]:
    attributes = _map_attribute_names(primitive)
    return _SH_NAMES[: 1 + sum(name in attributes for name in _SH_NAMES[1:])]


def _report_unused(primitives: list[Json], report: Report) -> None:
    """Reports the attributes, extension properties and other extensions of `primitives` that have no effect."""
    attribute_names, property_values, extension_names = [], [], []
    for primitive in primitives:
        # COLOR_0 either is read or duplicates the degree-0 coefficient.
        used_names = {"POSITION", "COLOR_0", "ROTATION", "SCALE", "OPACITY", *_list_sh_names(primitive)}
        attribute_names += [name for name in _map_attribute_names(primitive) if name not in used_names]
        property_values += [
            f"{name}={value}"
            for name, value in primitive["extensions"][EXTENSION].items()
            if _RENDERED_PROPERTIES.get(name) != value and not (name == "colorSpace" and "709" in value)
        ]
        extension_names += [name for name in primitive["extensions"] if name != EXTENSION]
    report_ignored(report, "glTF attributes", attribute_names)
    report_ignored(report, f"{EXTENSION} properties", property_values)
    report_ignored(report, "glTF extensions", extension_names)


def _read_primitive(file: GltfFile, primitive: Json, coefficient_count: int) -> Gaussians:
    """The Gaussians of `primitive` in its node's frame, with the stored scales in `log_scales`."""
    attributes = _map_attribute_names(primitive)
    selected_rows = file.read_accessor(primitive["indices"])[:, 0] if "indices" in primitive else slice(None)
    stored_count = len(file.read_accessor(attributes["POSITION"]))

    def read_attribute(name: str, width: int) -> np.ndarray:
        if name not in attributes:
            raise DdgsError(f"a splat primitive lacks the attribute {name}")
        rows = file.read_accessor(attributes[name])
        if len(rows) != stored_count or rows.shape[1] < width:
            raise DdgsError(f"attribute {name} has shape {rows.shape}, expected {(stored_count, width)}")
        return rows[selected_rows, :width]

    means = read_attribute("POSITION", 3)
    gaussians = allocate_gaussians(len(means), coefficient_count)
    gaussians.means[:], gaussians.log_scales[:] = means, read_attribute("SCALE", 3)
    gaussians.rotations_wxyz[:, [1, 2, 3, 0]] = read_attribute("ROTATION", 4)
    if "OPACITY" in attributes or "COLOR_0" not in attributes:
        opacities, sh_dc = read_attribute("OPACITY", 1)[:, 0], read_attribute(_SH_NAMES[0], 3)
    else:
        opacities, sh_dc = read_attribute("COLOR_0", 4)[:, 3], convert_colours_to_sh(read_attribute("COLOR_0", 3))
    gaussians.opacity_logits[:] = compute_logits(opacities)
    sh = [sh_dc, *(read_attribute(name, 3) for name in _list_sh_names(primitive)[1:coefficient_count])]
    sh += [np.broadcast_to(np.float32(0), sh_dc.shape)] * (coefficient_count - len(sh))

    def interleave_block(rows: slice) -> None:
        np.stack([coefficient[rows] for coefficient in sh], axis=1, out=gaussians.sh[rows])

    process_in_blocks(interleave_block, len(means), 4096)
    if primitive["extensions"][EXTENSION].get("colorSpace", "").startswith("lin"):
        _encode_srgb(gaussians)
    return gaussians


def _convert_scales_to_log(parts: list[Gaussians]) -> None:
    """Scales are linear and non-negative, but drafts of the extension stored logarithms, mostly negative."""
    negative_count = sum(np.count_nonzero(part.log_scales < 0) for part in parts)
    if negative_count < 0.1 * sum(part.log_scales.size for part in parts):
        for part in parts:
            part.log_scales = np.log(np.abs(part.log_scales))


def _encode_srgb(gaussians: Gaussians) -> None:
    """Converts linear-light colour to sRGB: exactly for the base colour, and to first order for the rest."""
    linear = gaussians.colours
    is_power_segment = linear > LINEAR_SEGMENT_END / 12.92
    gaussians.sh *= np.where(is_power_segment, 1.055 / 2.4 * linear ** (1 / 2.4 - 1), 12.92)[:, None]
    gaussians.sh[:, 0] = convert_colours_to_sh(
        np.where(is_power_segment, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    )
