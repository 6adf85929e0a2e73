import zipfile

import numpy as np
import pytest

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.train import checkpoint
from taichi_ddgs.train.checkpoint import load_checkpoint, save_checkpoint

STATE = {"step": np.array(7), "parameters": np.arange(46, dtype=np.float32).reshape(2, 23)}


def assert_equals_state(loaded):
    assert loaded.keys() == STATE.keys()
    for name, array in STATE.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_corruption_raises_an_error_or_leaves_the_state_unchanged(tmp_path):
    path, rng = tmp_path / "checkpoint.npz", np.random.default_rng(0)
    save_checkpoint(path, STATE)
    assert_equals_state(load_checkpoint(path))
    intact_bytes, error_count = path.read_bytes(), 0
    for trial in range(400):
        damaged = bytearray(intact_bytes[: rng.integers(len(intact_bytes))] if trial % 4 == 0 else intact_bytes)
        if trial % 4:
            damaged[rng.integers(len(intact_bytes))] = rng.integers(256)
        path.write_bytes(damaged)
        try:
            loaded = load_checkpoint(path)
        except DdgsError:
            error_count += 1
        else:
            assert_equals_state(loaded)
    assert error_count > 200


def test_pickles_zip_bombs_and_newer_versions_are_rejected(tmp_path, monkeypatch):
    path = tmp_path / "checkpoint.npz"
    np.savez(path, version=np.array(1), values=np.array([print], object))
    with pytest.raises(DdgsError, match="not numbers"):
        load_checkpoint(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("values.npy", bytes(10**7))
    with pytest.raises(DdgsError, match="larger than"):
        load_checkpoint(path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", checkpoint.VERSION + 1)
        save_checkpoint(path, STATE)
    with pytest.raises(DdgsError, match="newer"):
        load_checkpoint(path)
