import os
from pathlib import Path

import pytest

REAL_DATA_DIRECTORY = Path(os.environ.get("DDGS_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def skip_or_fail(reason):
    """Skips the test for a missing dependency, or fails it under DDGS_REQUIRE_ALL: CI provides all but a real GPU."""
    if os.environ.get("DDGS_REQUIRE_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)


def pytest_itemcollected(item):
    """Groups tests for xdist by GPU back end, or else by file. Switching back ends discards all traced kernels."""
    backend = item.callspec.params.get("backend", "cpu") if hasattr(item, "callspec") else "cpu"
    if item.path.stem == "test_cuda_build":  # the largest groups start first, and this test is the longest
        backend = "cuda"
    item.add_marker(
        pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}" if backend == "cpu" else backend)
    )


@pytest.fixture(scope="session")
def real_data():
    """The directory of real captures and splat files, which is not part of the repository."""
    if not REAL_DATA_DIRECTORY.is_dir():
        pytest.skip("no real captures: set DDGS_TEST_DATA")
    return REAL_DATA_DIRECTORY


@pytest.fixture(scope="session", params=["cpu", "vulkan", "cuda", "metal"])
def backend(request):
    from taichi_ddgs.device import hardware, runtime
    from taichi_ddgs.errors import DdgsError

    try:
        runtime.start(request.param)
    except DdgsError as error:
        is_expected = request.param == "vulkan" or hardware.find_device(request.param)
        (skip_or_fail if is_expected else pytest.skip)(str(error))
    return request.param


@pytest.fixture
def memory_checks(monkeypatch):
    from tests.device.memory_checks import install_memory_checks

    install_memory_checks(monkeypatch)


@pytest.fixture
def device(backend, memory_checks):
    """Runs the test on every back end that this machine has."""
    from taichi_ddgs.device import runtime

    return runtime.start(backend)


@pytest.fixture
def cpu(memory_checks):
    from taichi_ddgs.device import runtime

    return runtime.start("cpu")
