"""Linear transforms of Gaussians and scenes, including their spherical harmonics."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.blocks import process_in_blocks
from taichi_ddgs.formats.parameters import estimate_centre_and_radius, normalise_quaternions
from taichi_ddgs.formats.settings import PLY_UP
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.geometry.similarity import Similarity

ROTATION_180_ABOUT_Z = np.diag([-1.0, -1.0, 1.0])


def recentre_scene(scene: Scene) -> tuple[Scene, np.ndarray]:
    """Returns `scene` translated so that its median is the origin, and the former world position of that median."""
    centre, _ = estimate_centre_and_radius(scene.gaussians.means)
    origin = scene.offset + centre
    gaussians = replace(scene.gaussians, means=scene.gaussians.means - centre)
    camera = scene.camera and scene.camera.recentred(origin)
    return replace(scene, gaussians=gaussians, offset=np.zeros(3), camera=camera), origin


def rotate_and_scale_scene(scene: Scene, rotation: np.ndarray, scale: float = 1.0) -> Scene:
    """The scene rotated and scaled about the world's origin."""
    return transform_scene(scene, Similarity(rotation, scale=scale))


def transform_scene(scene: Scene, transform: Similarity) -> Scene:
    """With a translation, the offset is merged into the means, because most formats do not store one."""
    gaussians = transform_gaussians(scene.gaussians, transform.scale * transform.rotation)
    offset = transform.transform_points(scene.offset)
    if transform.origin.any():
        means = transform.transform_points(scene.gaussians.means + scene.offset)
        gaussians, offset = replace(gaussians, means=means), np.zeros(3)
    return replace(
        scene,
        gaussians=gaussians,
        offset=offset,
        up=None if scene.up is None else transform.rotation @ scene.up,
        camera=scene.camera and transform.transform_camera(scene.camera),
    )


def compute_upright_rotation(scene: Scene, new_up: ArrayLike) -> np.ndarray:
    """The minimal rotation from the scene's up to `new_up`, which is ±Y. If they are opposite, its axis is Z."""
    up = np.array(PLY_UP if scene.up is None else scene.up, np.float64)
    bisector = up / np.linalg.norm(up) + np.asarray(new_up)
    if np.linalg.norm(bisector) < 1e-9:
        return ROTATION_180_ABOUT_Z
    return _build_reflection(np.asarray(new_up)) @ _build_reflection(bisector)


def transform_gaussians(gaussians: Gaussians, linear: np.ndarray) -> Gaussians:
    """The Gaussians under any 3×3 matrix."""
    if np.array_equal(linear, np.eye(3)):
        return gaussians
    # LAPACK's SVD does not terminate on infinite input.
    if not (np.abs(linear) < 1e30).all():
        raise DdgsError("the transform matrix is not finite")
    from scipy.spatial.transform import Rotation

    left, singular_values, right = np.linalg.svd(linear)
    orthogonal = left @ right
    quaternions = normalise_quaternions(gaussians.rotations_wxyz)
    if singular_values[0] - singular_values[2] <= 1e-6 * singular_values[0]:
        # A Gaussian is point-symmetric, so a reflection acts on its covariance as the negated matrix, a rotation, does.
        w, x, y, z = Rotation.from_matrix(orthogonal * np.sign(np.linalg.det(orthogonal))).as_quat(scalar_first=True)
        quaternions = quaternions @ np.array([[w, x, y, z], [-x, w, z, -y], [-y, -z, w, x], [-z, y, -x, w]])
        log_scales = gaussians.log_scales + np.log(singular_values[1])
    else:
        scales = np.exp(np.minimum(gaussians.log_scales, 100), dtype=np.float64)
        rotations = Rotation.from_quat(quaternions, scalar_first=True).as_matrix()
        axes, new_scales, _ = np.linalg.svd(linear @ rotations * scales[:, None])
        log_scales = np.where(np.sort(scales)[:, ::-1] == 0, -np.inf, np.log(new_scales))
        proper_axes = axes * np.sign(np.linalg.det(axes))[:, None, None]
        quaternions = Rotation.from_matrix(proper_axes).as_quat(scalar_first=True)
    sh = _rotate_sh(gaussians.sh, orthogonal)
    return Gaussians(gaussians.means @ linear.T, log_scales, quaternions, gaussians.opacity_logits, sh)


def _build_reflection(normal: np.ndarray) -> np.ndarray:
    return np.eye(3) - 2 * np.outer(normal, normal) / (normal @ normal)


def _rotate_sh(sh: np.ndarray, orthogonal: np.ndarray) -> np.ndarray:
    """Coefficients whose value in direction `orthogonal @ d` equals that of `sh` in direction `d`."""
    directions = np.random.default_rng(0).normal(size=(64, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    source_basis, target_basis = (
        _evaluate_sh_basis(d)[:, : sh.shape[1]] for d in (directions, directions @ orthogonal.T)
    )
    sh_rotation = np.linalg.lstsq(target_basis, source_basis, rcond=None)[0].round(12)
    row_rotation = np.kron(sh_rotation.T, np.eye(3)).astype(np.float32)
    rotated = np.empty(sh.shape, np.float32)

    def rotate_block(rows: slice) -> None:
        rotated[rows] = (sh[rows].reshape(-1, len(row_rotation)) @ row_rotation).reshape(-1, *sh.shape[1:])

    process_in_blocks(rotate_block, len(sh), 16384)
    return rotated


def _evaluate_sh_basis(directions: np.ndarray) -> np.ndarray:
    """The 16 real spherical harmonics with the Condon-Shortley signs of 3DGS, each times 2√π."""
    x, y, z = directions.T
    xx, yy, zz = x * x, y * y, z * z
    polynomials = [
        *(np.ones_like(x), -y, z, -x),
        *(x * y, -y * z, 3 * zz - 1, -x * z, xx - yy),
        *(y * (yy - 3 * xx), x * y * z, y * (1 - 5 * zz), z * (5 * zz - 3), x * (1 - 5 * zz)),
        *(z * (xx - yy), x * (3 * yy - xx)),
    ]
    squared_norms = [1, 3, 3, 3, 15, 15, 5 / 4, 15, 15 / 4, 35 / 8, 105, 21 / 8, 7 / 4, 21 / 8, 105 / 4, 35 / 8]
    return np.stack(polynomials, axis=1) * np.sqrt(squared_norms)
