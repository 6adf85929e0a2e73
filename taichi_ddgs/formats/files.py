"""Scene loading and saving, with format detection."""

import codecs
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import compressed_ply, gltf, gltf_container, ply, point_cloud, settings, sog, splat, spz
from taichi_ddgs.formats.checks import check_gaussian_count, find_valid_rows
from taichi_ddgs.formats.ply_container import PlyFile
from taichi_ddgs.formats.report import Report, discard_report
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.host.parsing import wrap_file_errors, wrap_parse_errors

Reader = Callable[[Path, Report], Scene]
Writer = Callable[[Scene, Path, Report], None]

_WRITERS: dict[str, Writer] = {
    ".compressed.ply": compressed_ply.write_scene,
    ".ply": ply.write_scene,
    ".splat": splat.write_scene,
    ".spz": spz.write_scene,
    ".glb": gltf.write_scene,
    ".gltf": gltf.write_scene,
}

# Raised inside a reader by JSON of the wrong structure, a corrupt archive or a malformed number.
_READER_ERRORS = (AttributeError, RuntimeError, SyntaxError, struct.error, zipfile.BadZipFile, zlib.error)
_DAMAGE_TEMPLATE = "the file is truncated or damaged ({:.200})"


def load_scene(path: str | Path, *, report: Report = discard_report) -> Scene:
    """Reads a splat file, a SOG directory or a run directory. `report` receives a line for each omission."""
    path = resolve_scene_path(path)
    with wrap_parse_errors(path, DdgsError, *_READER_ERRORS, template=_DAMAGE_TEMPLATE):
        scene = _detect_reader(path)(path, report)
        is_valid = find_valid_rows(scene.gaussians)
        if not is_valid.any():
            raise DdgsError("all Gaussians have NaN or infinite values")
        if not is_valid.all():
            report(
                f"Dropped {np.count_nonzero(~is_valid):,} of {len(is_valid):,} Gaussians for NaN or infinite values."
            )
            scene.gaussians = scene.gaussians[is_valid]
        # Trainers render a zero quaternion as the identity rotation.
        rotations = scene.gaussians.rotations_wxyz
        zero_w_indices = np.flatnonzero(rotations[:, 0] == 0)
        rotations[zero_w_indices[~rotations[zero_w_indices].any(axis=1)], 0] = 1
    return scene


def save_scene(scene: Scene, path: str | Path, *, report: Report = discard_report) -> None:
    """Writes `scene` atomically, in the format that the suffix of `path` selects.

    `report` receives one line for each loss that the format causes.
    """
    path = Path(path)
    writer = get_writer(path)
    with replace_file_atomically(path) as temporary_path, wrap_file_errors(f"cannot write {path}", DdgsError):
        check_gaussian_count(len(scene.gaussians))
        settings.check_settings(scene)
        if invalid_count := np.count_nonzero(~find_valid_rows(scene.gaussians)):
            raise DdgsError(f"{invalid_count:,} Gaussians have NaN or infinite values")
        writer(scene, temporary_path, report)


def resolve_scene_path(path: str | Path) -> Path:
    """`path` itself or, if it is a directory, the scene file in it."""
    path = Path(path)
    if not path.is_dir():
        return path
    for name in ("scene.ply", sog.METADATA_NAME):
        if (path / name).exists():
            return path / name
    raise DdgsError(f"{path} contains neither a run's scene.ply nor a SOG scene's {sog.METADATA_NAME}")


def get_writer(path: Path) -> Writer:
    for suffix, writer in _WRITERS.items():
        if path.name.lower().endswith(suffix):
            return writer
    raise DdgsError(
        f"cannot write {path}: its name must end with one of {', '.join(_WRITERS)}. "
        "These are splat formats; ddgs-mesh writes meshes"
    )


def _detect_reader(path: Path) -> Reader:
    """Selects the reader by the file's signature or, for formats without one, by its suffix."""
    if not path.stat().st_size:
        raise DdgsError("the file is empty")
    with path.open("rb") as file:
        signature = file.read(64).removeprefix(codecs.BOM_UTF8)
    suffix = path.suffix.lower()
    if signature.startswith((b"ply\n", b"ply\r")):
        return _read_ply
    if signature.startswith(gltf_container.MAGIC):
        return gltf.read_scene
    if signature.startswith(b"PK\x03\x04"):
        return sog.read_bundled_scene
    if signature.startswith((spz.MAGIC, spz.GZIP_MAGIC)):
        return spz.read_scene
    if suffix == ".splat":
        return splat.read_scene
    if signature.lstrip().startswith(b"{") and suffix in (".gltf", ".json"):
        return gltf.read_scene if suffix == ".gltf" else sog.read_unbundled_scene
    if signature.startswith(b"version https://git-lfs"):
        raise DdgsError("the file is a Git LFS pointer: fetch its content with git lfs pull")
    raise DdgsError("the content is not a PLY, .splat, SPZ, SOG or glTF scene")


def _read_ply(path: Path, report: Report) -> Scene:
    file = PlyFile(path)
    check_gaussian_count(file.row_counts.get("vertex", 0))
    if compressed_ply.contains_gaussians(file):
        return compressed_ply.read_scene(file, report)
    return (ply if ply.contains_gaussians(file) else point_cloud).read_scene(file, report)
