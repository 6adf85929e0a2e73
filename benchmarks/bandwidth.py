"""The device's memory bandwidth, the minimum memory traffic of each kernel of a step, and a trainer's allocations."""

from math import prod

from benchmarks.measure import measure_milliseconds
from taichi_ddgs.device.buffers import DeviceArray
from taichi_ddgs.device.language import Array, is_gpu, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.render import layout
from taichi_ddgs.train.trainer import Trainer

_ROW_COUNT, _ROW_LENGTH = 4, 2**23 - 2**19 - 32
"""In floats. The length is within every Vulkan device's thread limit, and maps the rows to different cache sets."""


@kernel
def _copy_array(source: Array, target: Array):
    ti.loop_config(block_dim=ti.static(128 if is_gpu() else 512))
    for i in range(_ROW_LENGTH):
        for k in ti.static(range(_ROW_COUNT)):
            target[i + k * _ROW_LENGTH] = source[i + k * _ROW_LENGTH]


def measure_copy_bandwidth() -> float:
    """Bytes read plus bytes written per millisecond, by a kernel that copies an array larger than any cache."""
    source, target = (DeviceArray(ti.f32, _ROW_COUNT * _ROW_LENGTH) for _ in range(2))
    return 8 * _ROW_COUNT * _ROW_LENGTH / measure_milliseconds(lambda: _copy_array(source, target), ti.sync)


def compute_min_traffic_bytes(trainer: Trainer, pixel_count: int) -> dict[str, int]:
    """Each kernel's traffic in the last step, if it read its inputs once and wrote its outputs once."""
    rasteriser, buffers = trainer.model.rasteriser, trainer.model.buffers
    count, intersection_count = rasteriser.count, rasteriser.count_intersections()
    visible_count, touched_count = (
        int((flags.to_numpy()[:count] > 0).sum()) for flags in (buffers.is_visible, buffers.has_gradient)
    )
    splat_width, image_words = layout.SPLAT_WIDTH, layout.CHANNEL_COUNTS["geometry"] * pixel_count
    parameter_count, gradient_width = buffers.parameter_count, layout.GRADIENT_WIDTH
    word_counts = {
        "cull_gaussians": 8 * count,
        "project_gaussians": count + (parameter_count + splat_width) * visible_count,
        "bin_splats": count + (layout.OPACITY + 1) * visible_count + 2 * intersection_count,
        "sort": 3 * intersection_count,
        "blend_splats": intersection_count + splat_width * touched_count + image_words,
        "differentiate_colour_losses": 7 * pixel_count,
        "differentiate_windows": 16 * pixel_count,
        "gather_window_gradients": 21 * pixel_count,
        "sum_pixel_terms": 15 * pixel_count,
        "blend_splats_backward": intersection_count + 2 * splat_width * touched_count + 2 * image_words,
        "finalise_splat_gradients": 2 * count + splat_width * visible_count,
        "project_gaussians.grad": count + (parameter_count + 2 * gradient_width + 2 * splat_width) * touched_count,
        "update_parameters": count + (6 * parameter_count + 2 * gradient_width) * touched_count,
    }
    return {name: 4 * word_count for name, word_count in word_counts.items()}


def count_allocated_bytes(trainer: Trainer) -> int:
    """The size of the fields and arrays that `trainer` keeps on the device, excluding the driver's own memory."""
    model = trainer.model
    owners = trainer, trainer.context, model.rasteriser, model.buffers, trainer.views.load_partition(0)
    attributes = [value for owner in owners for value in vars(owner).values()]
    attributes += [model.buffers.splats.grad, *model.attributes.values()]
    arrays = [value for value in attributes if isinstance(value, ti.Field | ti.Ndarray)]
    return sum(4 * prod(array.shape) * getattr(array, "n", 1) for array in arrays)
