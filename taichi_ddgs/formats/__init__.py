"""Reading, writing and filtering of Gaussian splat scenes. This package does not import Taichi."""

from taichi_ddgs.formats.files import load_scene, save_scene
from taichi_ddgs.formats.selection import filter_scene

__all__ = ["filter_scene", "load_scene", "save_scene"]
