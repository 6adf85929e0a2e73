import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import skip_or_fail


@pytest.fixture(scope="session")
def mock_cuda_directory(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        skip_or_fail("the mock CUDA driver needs Linux and a C compiler")
    directory = tmp_path_factory.mktemp("mock_cuda")
    source = Path(__file__).with_name("mock_cuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", directory / "libcuda.so.1", source], check=True)
    (directory / "libcuda.so").symlink_to("libcuda.so.1")
    return directory


@pytest.fixture
def mock_cuda_environment(mock_cuda_directory, tmp_path):
    """For a subprocess whose only GPU is the mock, with a kernel cache of its own."""
    return os.environ | {
        "LD_LIBRARY_PATH": str(mock_cuda_directory),
        "TI_OFFLINE_CACHE_FILE_PATH": str(tmp_path / "cache"),
        "VK_DRIVER_FILES": str(tmp_path / "no_driver.json"),
    }
