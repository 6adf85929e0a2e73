"""Choosing a back end and starting Taichi on it."""

import contextlib
import io
import logging

from taichi_ddgs.device import hardware
from taichi_ddgs.device.hardware import BACKENDS, Device
from taichi_ddgs.device.kernel_cache import repair_kernel_cache
from taichi_ddgs.device.language import get_config, get_session, ti
from taichi_ddgs.device.verification import verify_device
from taichi_ddgs.errors import DdgsError

_active: tuple[object, Device] | None = None
"""The session that was started or adopted last, and its device."""


def start(backend: str = "auto") -> Device:
    """Starts Taichi on `backend`, unless it runs there already. `auto` keeps what runs, or takes the fastest.

    A GPU must pass a self-test first, once for each driver. Moving to another back end discards everything on the old
    one.
    """
    if backend not in ("auto", *BACKENDS):
        raise DdgsError(f"unknown device {backend!r}: choose from auto, {', '.join(BACKENDS)}")
    device = _active[1] if _active and _active[0] is get_session() else _adopt_host_session()
    if device is not None and backend in ("auto", device.backend):
        return device
    if backend == "auto":
        return _start_fastest()
    device = hardware.find_device(backend)
    if device is None:
        raise DdgsError(f"no {backend} device was found; try --device auto")
    return _start_verified(device)


def start_unverified(device: Device) -> Device:
    """Starts Taichi on `device` without the self-test."""
    repair_kernel_cache()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            ti.init(
                getattr(ti, device.backend),
                enable_fallback=False,
                force_scalarize_matrix=True,  # without it, autodiff on the CPU gives wrong gradients
                unrolling_limit=0,
                offline_cache_max_size_of_files=500 * 2**20,  # 100 MB evicts kernels that a few presets and sizes need
                make_cpu_multithreading_loop=False,  # it gives each thread one fixed run of 512 or more iterations
                default_cpu_block_dim=64,
                device_memory_fraction=0.7,  # used only where CUDA has no memory pools, in place of 1 GB
            )
    except RuntimeError as error:
        ti.reset()
        raise DdgsError(f"Taichi cannot start on {device}") from error
    return _activate(device)


def _activate(device: Device) -> Device:
    global _active
    _active = get_session(), device
    return device


def _adopt_host_session() -> Device | None:
    """The device of a host program that called `ti.init` itself."""
    if get_session().prog is None:
        return None
    config = get_config()
    backend = next((name for name in BACKENDS if getattr(ti, name) == config.arch), None)
    if backend is None or config.default_fp != ti.f32 or config.default_ip != ti.i32:
        raise DdgsError(f"Taichi must run on one of {', '.join(BACKENDS)}, with its default 32-bit number types")
    config.force_scalarize_matrix, get_session().unrolling_limit = True, 0
    device = hardware.find_device(backend)
    return device and _activate(device)


def _start_fastest() -> Device:
    for backend in BACKENDS[:-1]:
        device = hardware.find_device(backend)
        if device is not None and not device.emulated:
            try:
                return _start_verified(device)
            except DdgsError as error:
                logging.getLogger(__name__).warning("Skipping a GPU: %s", error)
    return start_unverified(hardware.find_cpu())


def _start_verified(device: Device) -> Device:
    if device.is_gpu and (failure := verify_device(device).failure):
        raise DdgsError(f"{device} cannot be used: {failure} (ddgs-train --check tests it again)")
    return start_unverified(device)
