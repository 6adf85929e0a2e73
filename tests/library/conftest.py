import pytest

from tests.conftest import skip_or_fail


@pytest.fixture
def torch():
    try:
        import torch
    except ModuleNotFoundError:
        skip_or_fail("PyTorch is not installed")
    return torch


@pytest.fixture
def rasterization(torch):
    from taichi_ddgs import pytorch

    yield pytorch.rasterization
    pytorch.autograd._get_shared_rasteriser.cache_clear()  # returns its buffers to the pool for other tests


@pytest.fixture
def rasterization_2dgs(rasterization):
    from taichi_ddgs import pytorch

    return pytorch.rasterization_2dgs
