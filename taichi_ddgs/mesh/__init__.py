"""From depth maps to a coloured or textured mesh on disk."""

from taichi_ddgs.mesh.fusion import fuse
from taichi_ddgs.mesh.sampling import DepthMap
from taichi_ddgs.mesh.save import save_mesh
from taichi_ddgs.mesh.texturing import texture

__all__ = ["DepthMap", "fuse", "save_mesh", "texture"]
