"""The report of `ddgs-train --check`, fit to paste into a bug report: it names no user, host or directory of theirs."""

import platform
from collections.abc import Callable

import numpy as np

from taichi_ddgs.device.hardware import BACKENDS, find_device
from taichi_ddgs.device.language import ti
from taichi_ddgs.device.verification import verify_device
from taichi_ddgs.version import VERSION


def print_report(print_line: Callable[[str], object]) -> None:
    """Runs the self-test of every back end that has a device, and replaces its stored verdict."""
    versions = {"taichi-ddgs": VERSION, "Taichi": ".".join(map(str, ti.__version__)), "NumPy": np.__version__}
    versions["Python"] = platform.python_version()
    print_line(", ".join(f"{name} {version}" for name, version in versions.items()))
    print_line(platform.platform())
    for backend in BACKENDS:
        device = find_device(backend)
        if device is None:
            print_line(f"{backend}: no device")
            continue
        details = [device.name, f"{device.memory / 2**30:.1f} GiB"]
        details += [f"driver {device.driver_version}"] if device.driver_version else []
        details += ["emulated, so --device auto skips it"] if device.emulated else []
        print_line(f"{backend}: {', '.join(details)}")
        verdict = verify_device(device, refresh=True)
        print_line(f"  FAILED: {verdict.failure}" if verdict.failure else "  passed")
        if verdict.milliseconds:
            print_line("  " + ", ".join(f"{name} {time:.1f} ms" for name, time in verdict.milliseconds.items()))
