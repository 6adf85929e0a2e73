"""Static checks of every shader that Vulkan and Metal receive."""

import os
import re
import shutil
import struct
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from taichi_ddgs.device import hardware
from tests.conftest import skip_or_fail

SPIRV_MAGIC = struct.pack("<I", 0x07230203)


def run_tool(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return result.stdout


@pytest.fixture(scope="module")
def shaders(tmp_path_factory):
    """The SPIR-V files of all kernels, named KERNEL-INSTANCE-TASK.spv."""
    if not (all(map(shutil.which, ("spirv-val", "spirv-dis", "spirv-cross"))) and hardware.find_device("vulkan")):
        skip_or_fail("needs a Vulkan driver, spirv-tools and spirv-cross")
    directory = tmp_path_factory.mktemp("shaders")
    environment = os.environ | {"TI_OFFLINE_CACHE_FILE_PATH": str(directory)}
    command = [sys.executable, "-m", "tests.device.all_kernels", "vulkan"]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
    for entry in directory.glob("*.tic"):
        data = entry.read_bytes()
        names = re.findall(rb'"name":\s*"(\w+)_t\d\d"', data)
        for task, (name, module) in enumerate(zip(names, re.finditer(re.escape(SPIRV_MAGIC), data), strict=True)):
            (word_count,) = struct.unpack_from("<Q", data, module.start() - 8)
            code = data[module.start() : module.start() + 4 * word_count]
            (directory / f"{name.decode()}-{entry.stem[:9]}-{task}.spv").write_bytes(code)
    paths = sorted(directory.glob("*.spv"))
    assert len(paths) > 50
    return paths


def test_shaders_are_valid_spirv(shaders):
    for path in shaders:
        assert run_tool("spirv-val", path) == ""


def test_metal_gets_no_barrier_but_those_of_workgroup_loops(shaders):
    """Ours are `workgroup.barrier` calls, which whole workgroups reach. Taichi's own would be in divergent code."""
    for path in shaders:
        assembly, metal = run_tool("spirv-dis", path), run_tool("spirv-cross", "--msl", "--msl-version", "20100", path)
        assert "OpMemoryBarrier" not in assembly, f"{path.name} has an integer atomic, or mem_sync"
        assert metal.count("threadgroup_barrier") <= assembly.count("OpControlBarrier"), path.name


def test_one_loop_of_a_kernel_has_shared_memory(shaders):
    sharing = [path for path in shaders if re.search(r"OpVariable .* Workgroup", run_tool("spirv-dis", path))]
    loop_counts = Counter(path.stem.rpartition("-")[0] for path in sharing)
    assert set(loop_counts.values()) == {1}, loop_counts
