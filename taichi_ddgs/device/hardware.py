"""Querying the drivers for GPUs. Taichi reports neither a device's name, nor its type, nor its memory."""

import ctypes
import platform
import shlex
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

BACKENDS = ("cuda", "metal", "vulkan", "cpu")
"""Fastest first."""


@dataclass(frozen=True)
class Device:
    backend: str
    name: str
    memory: int
    """In bytes."""
    emulated: bool = False
    """A GPU interface served by the CPU, such as lavapipe: slower than the CPU back end."""
    driver_version: str = ""
    setup_error: str = ""
    """Why Taichi cannot use the device as this machine is set up, and the remedy."""

    @property
    def is_gpu(self) -> bool:
        return self.backend != "cpu"

    def __str__(self) -> str:
        return f"{self.backend} ({self.name})"


def find_device(backend: str) -> Device | None:
    """The device that Taichi would use for `backend`, or None if its driver is missing or offers none."""
    try:
        return {"cuda": _find_cuda, "vulkan": _find_vulkan, "metal": _find_metal, "cpu": find_cpu}[backend]()
    except OSError:
        return None


def find_cpu() -> Device:
    return Device("cpu", f"{psutil.cpu_count()} cores", psutil.virtual_memory().total)


def _find_metal() -> Device | None:
    if sys.platform != "darwin":
        return None
    return Device("metal", "system GPU", psutil.virtual_memory().total // 2, driver_version=platform.mac_ver()[0])


def _find_cuda() -> Device | None:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    handle, name, memory, version = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_size_t(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(handle), 0):
        return None
    driver.cuDeviceGetName(name, len(name), handle)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)
    driver.cuDriverGetVersion(ctypes.byref(version))
    driver_version, setup_error = f"CUDA {version.value // 1000}.{version.value % 1000 // 10}", ""
    if sys.platform == "linux":
        paths = (Path(mapping.path) for mapping in psutil.Process().memory_maps())
        library = next((path for path in paths if path.name.startswith("libcuda.so")), Path("libcuda.so.1"))
        driver_version, setup_error = f"{driver_version}, {library.name}", _check_unversioned_library(library)
    return Device("cuda", name.value.decode(), memory.value, driver_version=driver_version, setup_error=setup_error)


def _check_unversioned_library(library: Path) -> str:
    """Taichi loads the driver as libcuda.so, which WSL2 and some containers leave off the loader's path."""
    try:
        ctypes.CDLL("libcuda.so")
    except OSError:
        command = f"mkdir -p ~/lib && ln -s {shlex.quote(str(library.with_name('libcuda.so.1')))} ~/lib/libcuda.so"
        return f"Taichi needs its driver under the name libcuda.so: run `{command}`, and add ~/lib to LD_LIBRARY_PATH"
    return ""


def _find_vulkan() -> Device | None:
    loader = ctypes.CDLL({"win32": "vulkan-1.dll", "darwin": "libvulkan.dylib"}.get(sys.platform, "libvulkan.so.1"))
    instance, count, handles = ctypes.c_void_p(), ctypes.c_uint32(32), (ctypes.c_void_p * 32)()
    create_info = (ctypes.c_uint32 * 16)(1)  # a VkInstanceCreateInfo with nothing set but its type
    if loader.vkCreateInstance(create_info, None, ctypes.byref(instance)):
        return None
    ranked = []
    if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) >= 0:
        for handle in map(ctypes.c_void_p, handles[: count.value]):
            properties, memory = ctypes.create_string_buffer(1024), ctypes.create_string_buffer(1024)
            loader.vkGetPhysicalDeviceProperties(handle, properties)
            loader.vkGetPhysicalDeviceMemoryProperties(handle, memory)
            version, device_type, name = struct.unpack_from("4xI8xI256s", properties.raw)
            (heap_count,) = struct.unpack_from("I", memory.raw, 260)
            heaps = struct.iter_unpack("QI4x", memory.raw[264 : 264 + 16 * heap_count])
            size = max(size for size, flags in heaps if flags & 1)  # device-local
            integrated, discrete, emulated = (device_type == value for value in (1, 2, 4))
            device = Device("vulkan", name.split(b"\0")[0].decode(), size, emulated, f"{version:#010x}")
            ranked.append(((discrete, integrated), device))
    loader.vkDestroyInstance(instance, None)
    return max(ranked, key=lambda entry: entry[0])[1] if ranked else None
