"""The display modes and their colours."""

from typing import Literal

Mode = Literal["colour", "dimension", "depth", "normal", "points", "mesh"]
Rgb = tuple[int, int, int]

BLACK: Rgb = (0, 0, 0)
# Orange and sky blue from Okabe and Ito's palette are distinguishable under every common kind of colour blindness.
COLOUR_2D: Rgb = (230, 159, 0)
COLOUR_3D: Rgb = (86, 180, 233)
DEPTH_RAMP: tuple[Rgb, ...] = ((253, 240, 170), (248, 150, 80), (205, 65, 110), (105, 40, 135), (30, 25, 80))
"""From near to far, with monotonically decreasing lightness."""
ERROR_RAMP: tuple[Rgb, ...] = (BLACK, *DEPTH_RAMP[3::-1])
"""From no error to a large one."""
SELECTION_COLOUR: Rgb = (255, 40, 220)
