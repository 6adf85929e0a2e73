"""A frame as Taichi fields with gradients, for users' own kernels. Vulkan's autodiff corrupts ndarrays."""

from typing import Any

from taichi_ddgs.device.language import Array, Static, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.render import layout

GEOMETRY = layout.CHANNEL_COUNTS["geometry"]
ChannelScales: Any = ti.types.vector(GEOMETRY, ti.f32)


def compute_channel_scales(length_scale: float) -> Any:
    """The factor by which each channel changes when lengths are multiplied by `length_scale`."""
    factors = {layout.DEPTH: length_scale, layout.MEDIAN_DEPTH: length_scale, layout.DISTORTION: length_scale**2}
    return ChannelScales([factors.get(channel, 1.0) for channel in range(GEOMETRY)])


class FrameFields:
    """The channels of a `Frame`, each indexed [row, column]. Without `geometry` there are only colour and alpha."""

    def __init__(self, height: int, width: int, geometry: bool) -> None:
        self._components: list[tuple[Any, int | None]] = []
        """The field, and the component in it, of each channel in the rasteriser's order."""
        self._shape = height, width
        self.colour, self.alpha = self._add_field(3), self._add_field()
        if geometry:
            self.normal = self._add_field(3)
            self.weighted_depth, self.median_depth, self.distortion = (
                self._add_field(),
                self._add_field(),
                self._add_field(),
            )

    def _add_field(self, component_count: int = 0) -> Any:
        options = {"dtype": ti.f32, "shape": self._shape, "needs_grad": True}
        field = ti.Vector.field(component_count, **options) if component_count else ti.field(**options)
        self._components += [
            (field, component if component_count else None) for component in range(component_count or 1)
        ]
        return field


@kernel
def fill_fields(fields: Static, image: Array, height: int, width: int, scales: ChannelScales):
    """Copies the top left `height`×`width` of `image` to `fields`, and zeroes the fields' gradients."""
    for y, x in ti.ndrange(height, width):
        for channel in ti.static(range(len(fields._components))):
            field, component = ti.static(fields._components[channel])
            if ti.static(isinstance(component, int)):
                field[y, x][component], field.grad[y, x][component] = scales[channel] * image[channel, y, x], 0.0
            else:
                field[y, x], field.grad[y, x] = scales[channel] * image[channel, y, x], 0.0


@kernel
def add_field_gradients(fields: Static, grad_image: Array, height: int, width: int, scales: ChannelScales):
    """The adjoint of `fill_fields`."""
    for y, x in ti.ndrange(height, width):
        for channel in ti.static(range(len(fields._components))):
            field, component = ti.static(fields._components[channel])
            if ti.static(isinstance(component, int)):
                grad_image[channel, y, x] += scales[channel] * field.grad[y, x][component]
            else:
                grad_image[channel, y, x] += scales[channel] * field.grad[y, x]
