"""The Gaussians that training starts from, in the normalised frame."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.spatial import KDTree

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import Gaussians, Scene
from taichi_ddgs.geometry.normalisation import SceneNormalisation
from taichi_ddgs.stereo.cloud import compute_dense_cloud
from taichi_ddgs.stereo.data_types import OrientedPointCloud
from taichi_ddgs.train.settings import LargeCount
from taichi_ddgs.train.views import TrainingViews

_MIN_POINT_COUNT = 100
"""With fewer sparse points than this, stereo supplies them."""
_RELATIVE_THICKNESS = 0.3
"""Of a Gaussian from stereo, over its width: oriented, but still 3D, so that the switch decides."""
_WIDTH_PER_SPACING = 0.65
"""A wider Gaussian blurs the texture, and a narrower one leaves gaps between its neighbours."""


@dataclass(frozen=True)
class InitialisationConfig:
    """Initialisation"""

    init_method: Literal["sparse", "sparse discs", "stereo"] = "sparse"
    """`sparse` puts 3D Gaussians on the capture's sparse points, and `sparse discs` 2D ones. `stereo` creates oriented
    3D Gaussians by PatchMatch."""
    init_point_count: LargeCount = 20_000
    """The number of points from stereo, which also runs for a capture with under 100 sparse points."""
    stereo_max_pixel_count: LargeCount = 40_000
    """Stereo works on photographs halved until they have no more pixels than this, counting 50 to 100 photographs."""

    def needs_stereo(self, views: TrainingViews) -> bool:
        return self.init_method == "stereo" or len(views.points) < _MIN_POINT_COUNT


def initialise_gaussians(views: TrainingViews, config: InitialisationConfig, budget: int) -> Gaussians:
    """From the sparse points, or from `views.stereo` if `config` or their absence calls for it."""
    points, colours = views.points, views.point_colours
    if config.needs_stereo(views):
        assert views.stereo is not None
        point_count = min(config.init_point_count, budget * 2 // 3)
        surface, hole_fill = compute_dense_cloud(views.stereo, views.depth_ranges[:, 1], point_count)
        if len(surface) >= min(_MIN_POINT_COUNT, point_count // 4):
            if config.init_method == "stereo":
                return _create_stereo_gaussians(surface, hole_fill)
            cloud = OrientedPointCloud.concatenate([surface, hole_fill])
            points, colours = cloud.points, cloud.colours
        elif len(points) < _MIN_POINT_COUNT:
            raise DdgsError(
                "the photographs match almost nowhere under their camera poses: check that the poses belong to "
                "these photographs, and that the subject has texture"
            )
    indices = np.random.default_rng(0).permutation(len(points))[: budget * 3 // 4]
    return _create_point_gaussians(points[indices], colours[indices], config.init_method == "sparse discs")


def normalise_gaussians(scene: Scene, normalisation: SceneNormalisation) -> Gaussians:
    gaussians = scene.gaussians
    means = normalisation.normalise_points(gaussians.means + scene.offset)
    return replace(gaussians, means=means, log_scales=gaussians.log_scales - np.log(normalisation.scene_scale))


def _compute_spacings(points: np.ndarray) -> np.ndarray:
    """The root mean square distance to the three nearest others."""
    distances = KDTree(points).query(points, [2, 3, 4], workers=-1)[0]
    return np.sqrt((distances**2).mean(axis=1)).clip(1e-5, 1)


def _create_point_gaussians(points: np.ndarray, colours: np.ndarray, is_flat: bool) -> Gaussians:
    """As 3DGS and 2DGS start."""
    rotations = np.random.default_rng(0).normal(size=(len(points), 4))
    rotations /= np.linalg.norm(rotations, axis=1, keepdims=True)
    scales = np.outer(_compute_spacings(points), (1, 1, 0 if is_flat else 1))
    return Gaussians.from_values(points, scales, rotations, np.full(len(points), 0.1), colours)


def _create_stereo_gaussians(*clouds: OrientedPointCloud) -> Gaussians:
    """From the surface and hole-filling points. The latter are sparser, and get wider Gaussians."""
    cloud, counts = OrientedPointCloud.concatenate(clouds), [len(cloud) for cloud in clouds]
    spacings = _compute_spacings(cloud.points) * np.repeat((1, 1.5), counts)
    widths = _WIDTH_PER_SPACING * np.minimum(spacings, 2 * cloud.footprints)
    return create_oriented_gaussians(cloud, widths, np.repeat((0.7, 0.5), counts))


def create_oriented_gaussians(cloud: OrientedPointCloud, widths: np.ndarray, opacities: np.ndarray) -> Gaussians:
    scales = np.c_[widths, widths, widths * _RELATIVE_THICKNESS]
    x, y, z = (cloud.normals * np.where(cloud.normals[:, 2:] < 0, -1, 1)).T
    rotations = np.c_[1 + z, -y, x, 0 * z] / np.sqrt(2 + 2 * z)[:, None]  # the shortest rotation from z to the normal
    return Gaussians.from_values(cloud.points, scales, rotations, opacities, cloud.colours)
