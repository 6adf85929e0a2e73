import os
import shutil
import subprocess
import sys

import pytest

from taichi_ddgs.device.kernel_cache import repair_kernel_cache

COMPILE_A_KERNEL = """
import numpy, taichi_ddgs
from taichi_ddgs.device.buffers import upload_array
taichi_ddgs.start("cpu")
upload_array(numpy.zeros(3))
"""


def run_program(cache_directory):
    environment = os.environ | {"TI_OFFLINE_CACHE_FILE_PATH": str(cache_directory)}
    subprocess.run([sys.executable, "-c", COMPILE_A_KERNEL], env=environment, check=True)


@pytest.fixture(scope="module")
def original_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    run_program(directory)
    return directory


@pytest.fixture
def cache(original_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TI_OFFLINE_CACHE_FILE_PATH", str(tmp_path))
    return shutil.copytree(original_cache, tmp_path, dirs_exist_ok=True)


def test_an_intact_cache_is_kept(cache):
    repair_kernel_cache()
    assert len(list(cache.glob("*.tic"))) == 1 and (cache / "ticache.tcb").exists()


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def leave_a_stale_lock(path):
    path.unlink()
    path.with_name("ticache.lock").touch()
    os.utime(path.with_name("ticache.lock"), (0, 0))


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.tic", lambda path: os.truncate(path, 100)),
        ("*.tic", flip_a_byte),
        ("*.tic", os.unlink),
        ("*.tic", leave_a_stale_lock),
        ("*.tcb", lambda path: os.truncate(path, 30)),
    ],
    ids=["truncated", "corrupted", "deleted", "locked", "truncated index"],
)
def test_a_damaged_cache_is_rebuilt(cache, pattern, damage):
    repair_kernel_cache()
    (kernel_file,) = cache.glob("*.tic")
    sizes = [path.stat().st_size for path in (kernel_file, cache / "ticache.tcb")]
    damaged_path = next(cache.glob(pattern))
    damage(damaged_path)
    damaged_bytes = damaged_path.read_bytes() if damaged_path.exists() else None
    run_program(cache)
    assert [path.stat().st_size for path in (kernel_file, cache / "ticache.tcb")] == sizes
    assert damaged_path.read_bytes() != damaged_bytes
