"""Repairing Taichi's on-disk kernel cache.

Taichi recompiles a kernel whose file is damaged, but never rewrites it while the index lists it. It also stops saving
kernels for good once a killed process has left its lock file behind.
"""

import contextlib
import hashlib
import os
import re
import time
from pathlib import Path

from taichi_ddgs.device.language import ti

_STALE_LOCK_SECONDS = 60
"""Taichi holds its lock only while it writes the cache, which takes well under a second."""
_HEADER_BYTES, _DIGEST_BYTES = 24, 64
"""A kernel's file is a header, its contents, and their SHA-256 in hexadecimal."""


def get_kernel_cache_directory() -> Path:
    return Path(os.environ.get("TI_OFFLINE_CACHE_FILE_PATH") or ti.lang.impl.default_cfg().offline_cache_file_path)


def repair_kernel_cache() -> None:
    """Empties the cache if any part of it is damaged. Only files that changed since the last call are read."""
    directory = get_kernel_cache_directory()
    index, lock, stamp = (directory / name for name in ("ticache.tcb", "ticache.lock", "ddgs-verified"))
    with contextlib.suppress(OSError):  # a missing or read-only cache only costs compile time
        if lock.exists():
            if time.time() - lock.stat().st_mtime < _STALE_LOCK_SECONDS:
                return
            lock.unlink()
        verified_time = stamp.stat().st_mtime if stamp.exists() else 0
        if not _is_intact(index, verified_time):
            for path in [index, *directory.glob("T*.tic")]:
                path.unlink()
        stamp.touch()


def _is_intact(index: Path, verified_time: float) -> bool:
    contents = index.read_bytes()
    if int.from_bytes(contents[:8], "little") != len(contents) or not contents:  # it starts with its own length
        return False
    for key in set(re.findall(rb"T[0-9a-f]{64}", contents)):
        path = index.with_name(f"{key.decode()}.tic")
        if not path.exists():
            return False
        if max(path.stat().st_mtime, path.stat().st_ctime) >= verified_time:
            data = path.read_bytes()
            if hashlib.sha256(data[_HEADER_BYTES:-_DIGEST_BYTES]).hexdigest().encode() != data[-_DIGEST_BYTES:]:
                return False
    return True
