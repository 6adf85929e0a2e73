"""The renderer for PyTorch, with the arguments and results of gsplat's `rasterization` and `rasterization_2dgs`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("this module needs PyTorch: install the torch extra", name="torch") from error

from taichi_ddgs.pytorch.interface import RenderMode, rasterization, rasterization_2dgs

__all__ = ["RenderMode", "rasterization", "rasterization_2dgs"]
