import os
import subprocess
import sys

import pytest

from taichi_ddgs.device import hardware, runtime
from taichi_ddgs.device.hardware import Device
from taichi_ddgs.device.verification import Verdict
from taichi_ddgs.errors import DdgsError


def run_python(code):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TI_")}
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, env=environment)


def test_auto_takes_the_fastest_real_device_that_passes(monkeypatch, caplog):
    devices = {"vulkan": Device("vulkan", "llvmpipe", 1, emulated=True), "cuda": Device("cuda", "broken", 1)}
    monkeypatch.setattr(hardware, "find_device", devices.get)
    monkeypatch.setattr(runtime, "verify_device", lambda device: Verdict("it hangs" * (device.name == "broken")))
    monkeypatch.setattr(runtime, "start_unverified", lambda device: device.backend)
    assert runtime._start_fastest() == "cpu"
    assert len(caplog.messages) == 1 and "cuda (broken) cannot be used: it hangs" in caplog.text
    devices["vulkan"] = Device("vulkan", "a card", 1)
    assert runtime._start_fastest() == "vulkan"


def test_each_device_has_a_name_and_memory(device):
    assert device.name and device.memory > 2**28
    assert device.emulated == any(name in device.name for name in ("llvmpipe", "SwiftShader"))


def test_a_missing_device_is_named():
    with pytest.raises(DdgsError, match=r"no .* device"):
        runtime.start("cuda" if sys.platform == "darwin" else "metal")


def test_starting_is_silent_and_contacts_no_server():
    """Taichi's version check runs in a thread, and only when its last check is old, so the thread is what is
    watched.
    """
    result = run_python(
        "import threading\n"
        "start_thread = threading.Thread.start\n"
        "threading.Thread.start = lambda thread: print('thread', thread) or start_thread(thread)\n"
        "import sys; sys.addaudithook(lambda name, _: name.startswith(('socket.', 'urllib.')) and print(name))\n"
        "from taichi_ddgs.device import runtime; runtime.start('cpu')"
    )
    assert result.stdout + result.stderr == ""


def test_a_missing_x11_library_is_named():
    result = run_python(
        "import sys, taichi_ddgs\n"
        "class Finder:\n"
        "    def find_spec(self, name, *_):\n"
        "        if name == 'taichi': raise ImportError('libX11.so.6: cannot open shared object file')\n"
        "sys.meta_path.insert(0, Finder())\n"
        "try: taichi_ddgs.start()\n"
        "except taichi_ddgs.DdgsError as error: print(error)"
    )
    assert "libX11.so.6" in result.stdout and "install libx11-6" in result.stdout


def test_a_host_programs_taichi_is_kept_and_made_safe_for_autodiff():
    result = run_python(
        "from taichi_ddgs.device import runtime; import taichi as ti\n"
        "ti.init(ti.cpu); field = ti.field(ti.f32, 1); field[0] = 3\n"
        "print(runtime.start().backend, field[0], ti.cfg.force_scalarize_matrix)"
    )
    assert result.stdout.splitlines()[-1] == "cpu 3.0 True"
