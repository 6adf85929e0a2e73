"""Every kernel compiled for CUDA, on the mock driver."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from tests.conftest import skip_or_fail


def find_ptxas():
    try:
        return next(file.locate() for file in metadata.files("nvidia-cuda-nvcc-cu12") if file.name == "ptxas")
    except metadata.PackageNotFoundError:
        skip_or_fail("needs ptxas, from the ci dependency group")


def test_kernels_compile_without_spills_and_load_from_a_warm_cache(mock_cuda_environment, tmp_path):
    ptxas, module_counts = find_ptxas(), []
    for directory in (tmp_path / "cold", tmp_path / "warm"):
        directory.mkdir()
        command = [sys.executable, "-m", "tests.device.all_kernels", "cuda"]
        environment = mock_cuda_environment | {"MOCK_CUDA_PTX": str(directory)}
        subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
        module_counts.append((len(list(directory.iterdir())), len(list((tmp_path / "cache").glob("*.tic")))))
    assert module_counts[0] == module_counts[1] and min(module_counts[0]) > 40

    spills = {}
    for path in (tmp_path / "warm").iterdir():
        command = [ptxas, "--gpu-name", "sm_86", "--verbose", path, "--output-file", tmp_path / "module.cubin"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        spills |= dict(re.findall(r"Function properties for (\w+)\n.* (\d+) bytes spill stores", log))
    assert len(spills) > 50
    assert {name: size for name, size in spills.items() if size != "0"} == {}
