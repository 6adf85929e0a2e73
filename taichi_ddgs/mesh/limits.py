"""Defaults and valid ranges of the meshing options."""

import numpy as np

from taichi_ddgs.errors import DdgsError

MIN_FACES, DEFAULT_FACES, MAX_FACES = 4, 100_000, 1_000_000
"""The default and the maximum apply to textured meshes. More faces keep more detail, and take longer to unwrap."""
WEB_FACES = 30_000
"""With a normal map. Each face takes about 50 bytes of a GLB; fewer show in the silhouette."""
MIN_TEXTURE_SIZE, DEFAULT_TEXTURE_SIZE, MAX_TEXTURE_SIZE = 64, 2048, 8192
"""A texture's width and height, in texels. Memory and time grow with its square."""


def check_options(
    voxel: float | None = None,
    crop: np.ndarray | None = None,
    faces: int | None = None,
    texture_size: int | None = None,
) -> None:
    if voxel is not None and not 0 < voxel < np.inf:
        raise DdgsError(f"the voxel size must be a positive number, not {voxel}")
    if crop is not None and not (crop.shape == (2, 3) and (crop[0] < crop[1]).all()):
        raise DdgsError("the crop box needs two corners, the first lower than the second in x, y and z")
    if faces is not None and faces < MIN_FACES:
        raise DdgsError(f"a mesh needs at least {MIN_FACES} faces, not {faces}")
    if texture_size is not None and not MIN_TEXTURE_SIZE <= texture_size <= MAX_TEXTURE_SIZE:
        raise DdgsError(f"the texture size must be from {MIN_TEXTURE_SIZE} to {MAX_TEXTURE_SIZE}, not {texture_size}")
    if texture_size is not None and (faces or 0) > MAX_FACES:
        raise DdgsError(f"a textured mesh may have at most {MAX_FACES} faces, not {faces}")
