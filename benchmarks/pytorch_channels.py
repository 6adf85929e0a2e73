"""Times a forward and backward pass of `taichi_ddgs.pytorch.rasterization` for several numbers of feature channels."""

import time
from collections.abc import Iterator
from pathlib import Path

import click
import torch

from benchmarks.measure import print_table
from benchmarks.workloads import load_workload
from taichi_ddgs.cli.console import Command, device_option
from taichi_ddgs.device import runtime
from taichi_ddgs.pytorch import rasterization


@click.command(cls=Command)
@click.argument("scene", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--view", default=23, help="The index of the scene's camera to render from.")
@click.option("--width", default=800, help="The image's width.")
@click.option("--channels", "channel_counts", type=int, multiple=True, default=[3, 16, 32, 128], help="Repeatable.")
@device_option
def main(scene: Path | None, view: int, width: int, channel_counts: list[int], device: str) -> None:
    """Time SCENE: a run directory or an .npz of arrays. Without it, a generated scene."""
    torch_device = "cuda" if runtime.start(device).backend == "cuda" else "cpu"
    gaussians, camera = load_workload(scene, view)
    camera = camera.downscaled(camera.width / width)
    arrays = gaussians.means, gaussians.rotations_wxyz, gaussians.log_scales, gaussians.opacity_logits
    means, quats, log_scales, logits = (torch.tensor(a, device=torch_device, requires_grad=True) for a in arrays)
    viewmats, Ks = (torch.tensor(a[None]).to(means) for a in (camera.camera_from_world, camera.intrinsics))

    def measure_pass(features: torch.Tensor, gradient: torch.Tensor) -> tuple[float, float]:
        """In ms of wall time and of CPU time."""
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        inputs = means, quats, log_scales.exp(), logits.sigmoid(), features, viewmats, Ks, camera.width, camera.height
        rasterization(*inputs)[0].backward(gradient)
        features.grad.sum().item()  # waits for a GPU
        return 1e3 * (time.perf_counter() - start_time), 1e3 * (time.process_time() - start_cpu_time)

    def measure_rows() -> Iterator[list[object]]:
        for channel_count in channel_counts:
            features = torch.rand(len(means), channel_count, device=torch_device, requires_grad=True)
            gradient = torch.randn(1, camera.height, camera.width, channel_count, device=torch_device)
            yield [channel_count, *map(min, zip(*(measure_pass(features, gradient) for _ in range(4)), strict=True))]

    print(f"{len(means):,} Gaussians at {camera.width}×{camera.height}, on {runtime.start()}.\n")
    print_table(["Channels", "Wall time, ms", "CPU time, ms"], measure_rows())


if __name__ == "__main__":
    main()
