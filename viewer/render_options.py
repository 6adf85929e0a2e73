"""The options that control how a scene is rendered."""

from dataclasses import dataclass
from typing import Literal, get_args

from taichi_ddgs.render.palette import BLACK, Mode, Rgb

MODES: tuple[Mode, ...] = get_args(Mode)
Dimensions = Literal["both", "2d", "3d"]
DIMENSION_CHOICES: tuple[Dimensions, ...] = get_args(Dimensions)

MeshSurface = Literal["grey", "colours", "texture"]

BACKGROUNDS: dict[str, Rgb] = {"black": BLACK, "grey": (110, 110, 110), "white": (255, 255, 255)}

DEFAULT_SCALE_RATIO = 10.0
"""The ratio of middle to smallest scale at which DDGS makes a Gaussian 2D."""


@dataclass(frozen=True)
class RenderOptions:
    mode: Mode = "colour"
    dimensions: Dimensions = "both"
    """Which Gaussians to draw."""
    scale_ratio: float | None = None
    """Also count as 2D the Gaussians that the DDGS rule would flatten at this ratio."""
    projection: Literal["exact", "affine"] | None = None
    """None selects the projection that the scene was trained with."""
    sh_degree: int = 3
    splat_scale: float = 1.0
    background: Rgb = BLACK
    mesh_surface: MeshSurface = "grey"
    """Draw the full mesh in grey or with its vertex colours, or the decimated one with its texture."""

    @property
    def shading_mode(self) -> Mode:
        """A texture is drawn unlit, because it holds the photographs' lighting."""
        return "colour" if self.mode == "mesh" and self.mesh_surface == "texture" else self.mode
