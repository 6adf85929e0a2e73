"""A run's edits: level, true scale, location, crop box and deleted Gaussians. They never modify `scene.ply`.

They define the *edited frame*, `scale * rotation @ (point - origin)` of a point in the capture's frame.
"""

import hashlib
import math
import os
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.mesh_frame import TRANSFORM_KEY
from taichi_ddgs.formats.transform import transform_scene
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.framing import compute_level_axes
from taichi_ddgs.geometry.similarity import Similarity
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.pipeline.run import Run

if TYPE_CHECKING:
    import trimesh

Vector = tuple[float, float, float]

LEVEL_UP = (0.0, 0.0, 1.0)
"""The up direction in the edited frame of a levelled run."""
_VERSION = 1


def _to_tuples(values: ArrayLike) -> tuple:
    array = np.asarray(values, np.float64)
    return tuple(array.tolist()) if array.ndim == 1 else tuple(map(_to_tuples, array))


@dataclass(frozen=True)
class Level:
    rotation: tuple[Vector, Vector, Vector]
    """Its rows are the edited frame's axes in the capture's frame: right, forward and up."""
    origin: Vector
    """In the capture's frame."""

    def __post_init__(self) -> None:
        rotation = np.array(self.rotation)
        if not (np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-5) and np.linalg.det(rotation) > 0):
            raise DdgsError(f"the level's rotation is not a rotation matrix: {rotation.tolist()}")
        if not np.isfinite(self.origin).all():
            raise DdgsError(f"the level's origin must be finite, not {self.origin}")

    @classmethod
    def from_arrays(cls, rotation: ArrayLike, origin: ArrayLike) -> Self:
        return cls(_to_tuples(rotation), _to_tuples(origin))

    @classmethod
    def from_up(cls, up: ArrayLike, origin: ArrayLike) -> Self:
        return cls.from_arrays(compute_level_axes(np.asarray(up, np.float64)), origin)


@dataclass(frozen=True)
class Scale:
    metres_per_unit: float
    """The length of the capture's unit."""
    source: Literal["distance", "gps", "given"] = "given"
    residual: float | None = None
    """Of a GPS fit: the root mean square distance between the cameras and their GPS positions, in metres."""
    endpoints: tuple[Vector, Vector] | None = None
    """Of a known distance, in the capture's frame."""

    def __post_init__(self) -> None:
        if not 1e-12 <= self.metres_per_unit <= 1e12:
            raise DdgsError(f"the scale must be from 1e-12 to 1e12 metres per unit, not {self.metres_per_unit}")

    @classmethod
    def from_distance(cls, start: ArrayLike, end: ArrayLike, metres: float) -> Self:
        """The scale at which `start` and `end`, in the capture's frame, are `metres` apart."""
        endpoints = _to_tuples(start), _to_tuples(end)
        if not 0 < (length := math.dist(*endpoints)) < math.inf:
            raise DdgsError("a known distance needs two different, finite points")
        if not 0 < metres < math.inf:
            raise DdgsError(f"a known distance must be positive, not {metres}")
        return cls(metres / length, "distance", endpoints=endpoints)


@dataclass(frozen=True)
class Location:
    """The WGS 84 position of the edited frame's origin. With one, +X is east and +Y is north."""

    latitude: float
    longitude: float
    altitude: float
    """In metres, as the photographs' GPS tags give it."""


@dataclass(frozen=True)
class Deletion:
    """A set of Gaussians of one scene."""

    scene_hash: str
    count: int
    compressed_mask: bytes

    @classmethod
    def from_mask(cls, scene: Scene, is_deleted: np.ndarray) -> Self:
        """`scene` is the whole scene, as `load_scene` reads it from the run."""
        if is_deleted.shape != (len(scene.gaussians),):
            raise ValueError(f"expected a mask of {len(scene.gaussians)} Gaussians, not of shape {is_deleted.shape}")
        return cls(_hash_scene(scene), int(is_deleted.sum()), zlib.compress(np.packbits(is_deleted).tobytes()))

    def matches_scene(self, scene: Scene) -> bool:
        return self.scene_hash == _hash_scene(scene)

    def decode_mask(self, scene: Scene) -> np.ndarray:
        # Ignoring a stale deletion would export what the user removed.
        if not self.matches_scene(scene):
            raise DdgsError(
                f"the run's scene has changed since {self.count:,} of its Gaussians were deleted: "
                "delete them again in ddgs-view, or export with --no-edits"
            )
        count = len(scene.gaussians)
        try:
            bits = zlib.decompressobj().decompress(self.compressed_mask, count // 8 + 1)
            return np.unpackbits(np.frombuffer(bits, np.uint8).reshape((count + 7) // 8), count=count).astype(bool)
        except (zlib.error, ValueError) as error:
            raise DdgsError(f"the run's list of deleted Gaussians is damaged: {error}") from error


@dataclass(frozen=True)
class Edits:
    """Immutable and comparable. The default changes nothing."""

    level: Level | None = None
    scale: Scale | None = None
    location: Location | None = None
    crop: tuple[Vector, Vector] | None = None
    """A box's lowest and highest corner, in the edited frame."""
    deletion: Deletion | None = None
    version: int = _VERSION

    def __post_init__(self) -> None:
        if self.version != _VERSION:
            raise DdgsError(f"the edits have version {self.version}, and this release reads version {_VERSION}")
        if self.crop is not None and not (np.isfinite(self.crop).all() and np.less(*self.crop).all()):
            raise DdgsError("the crop box needs two finite corners, the first lower than the second in x, y and z")

    @property
    def transform(self) -> Similarity:
        """From the capture's frame to the edited frame."""
        scale = self.scale.metres_per_unit if self.scale else 1.0
        if self.level is None:
            return Similarity(scale=scale)
        return Similarity(np.array(self.level.rotation), np.array(self.level.origin), scale)

    def with_level(self, level: Level | None) -> Self:
        """Drops the location, which described the previous origin and axes. The crop box grows to keep its content."""
        return self if level == self.level else self._transfer_crop(replace(self, level=level, location=None))

    def with_scale(self, scale: Scale | None) -> Self:
        """The crop box keeps its content."""
        return self._transfer_crop(replace(self, scale=scale))

    def with_crop(self, box: ArrayLike | None) -> Self:
        return replace(self, crop=None if box is None else _to_tuples(box))

    def with_deleted(self, scene: Scene, is_deleted: np.ndarray) -> Self:
        """Replaces the set of deleted Gaussians."""
        return replace(self, deletion=Deletion.from_mask(scene, is_deleted) if is_deleted.any() else None)

    def _transfer_crop(self, edits: Self) -> Self:
        return edits.with_crop(self.crop and (edits.transform @ self.transform.invert()).transform_box(self.crop))

    def get_deleted_mask(self, scene: Scene) -> np.ndarray:
        """Raises `DdgsError` if the deletion was made for another scene."""
        return self.deletion.decode_mask(scene) if self.deletion else np.zeros(len(scene.gaussians), bool)

    def is_inside_crop(self, points: np.ndarray) -> np.ndarray:
        """A mask of `points`, which are in the capture's frame."""
        if self.crop is None:
            return np.ones(len(points), bool)
        points = self.transform.transform_points(points)
        return ((points >= self.crop[0]) & (points <= self.crop[1])).all(axis=1)

    def filter_scene(self, scene: Scene) -> Scene:
        """The Gaussians that are neither deleted nor outside the crop box, still in the capture's frame."""
        if self.deletion is None and self.crop is None:
            return scene
        is_kept = ~self.get_deleted_mask(scene) & self.is_inside_crop(scene.gaussians.means + scene.offset)
        if not is_kept.any():
            raise DdgsError("the run's edits delete or crop every Gaussian: change them, or pass --no-edits")
        return replace(scene, gaussians=scene.gaussians[is_kept])

    def transform_scene(self, scene: Scene) -> Scene:
        """`scene`, with its camera and up direction, in the edited frame."""
        scene = transform_scene(scene, self.transform)
        return replace(scene, up=np.array(LEVEL_UP)) if self.level else scene

    def apply_to_scene(self, scene: Scene) -> Scene:
        return self.transform_scene(self.filter_scene(scene))

    def transform_mesh(self, mesh: "trimesh.Trimesh") -> "trimesh.Trimesh":
        """A copy in the edited frame, whose metadata describes that frame to `save_mesh`."""
        transform = self.transform
        if self.level is None and self.scale is None:
            return mesh
        normals = mesh.vertex_normals if mesh.visual.kind == "texture" else None  # they are smooth across seams
        attributes, mesh = dict(mesh.vertex_attributes), mesh.copy()
        mesh.vertices = transform.transform_points(mesh.vertices)
        mesh.vertex_attributes.update(attributes)
        if normals is not None:
            mesh.vertex_normals = normals @ transform.rotation.T
        mesh.metadata |= {TRANSFORM_KEY: transform.invert().matrix.tolist(), "is_metric": self.scale is not None}
        if self.level:
            mesh.metadata["up"] = LEVEL_UP
        if self.location:
            mesh.metadata["location"] = asdict(self.location)
        return mesh


def load_edits(run: Run | str | os.PathLike[str]) -> Edits:
    """The edits of a run or a run directory, or the default if it has none."""
    run = run if isinstance(run, Run) else Run.open(Path(run))
    try:
        return msgspec.json.decode(run.edits_path.read_bytes(), type=Edits)
    except FileNotFoundError:
        return Edits()
    except (OSError, msgspec.DecodeError, DdgsError) as error:
        raise DdgsError(f"cannot read {run.edits_path}: {error}") from error


def save_edits(run: Run | str | os.PathLike[str], edits: Edits) -> None:
    run = run if isinstance(run, Run) else Run.open(Path(run))
    with replace_file_atomically(run.edits_path) as partial_path:
        partial_path.write_bytes(msgspec.json.format(msgspec.json.encode(edits, enc_hook=float)) + b"\n")


def _hash_scene(scene: Scene) -> str:
    return hashlib.sha256(np.ascontiguousarray(scene.gaussians.means)).hexdigest()[:16]
