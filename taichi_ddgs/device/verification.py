"""Running the self-test of a back end in a subprocess, where it may crash or hang, and remembering the verdict."""

import contextlib
import hashlib
import json
import logging
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from taichi_ddgs.device.hardware import Device
from taichi_ddgs.device.kernel_cache import get_kernel_cache_directory
from taichi_ddgs.device.language import ti
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.version import VERSION

SELF_TEST_COMMAND = (sys.executable, "-P", "-m", "taichi_ddgs.pipeline.self_test")
TIMEOUT_SECONDS = 300
"""Most of the self-test's time is compilation: about a minute on two slow cores."""
_FAILURE_LIFETIME_SECONDS = 24 * 3600
"""A failure may be transient, as when another program holds the GPU's memory, so it is tested again after this long."""


@dataclass(frozen=True)
class Verdict:
    failure: str = ""
    """Empty if every check passed."""
    milliseconds: dict[str, float] = field(default_factory=dict)
    """The time of each check that passed, without compilation."""
    timestamp: float = field(default_factory=time.time)


def verify_device(device: Device, *, refresh: bool = False) -> Verdict:
    """The verdict for this device, driver and version. The self-test runs if none is stored, or with `refresh`."""
    if device.setup_error:
        return Verdict(device.setup_error)
    identity = repr((device.backend, device.name, device.driver_version, ti.__version__, VERSION))
    path = get_kernel_cache_directory() / f"ddgs-self-test-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
    if not refresh:
        if verdict := _load_verdict(path):
            return verdict
        logging.getLogger(__name__).warning("Testing %s, once for this driver.", device)
    verdict = _run_self_test(device.backend)
    with contextlib.suppress(OSError, DdgsError):  # without a writable cache, every start is tested
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_file_atomically(path) as partial:
            partial.write_text(json.dumps(asdict(verdict)), encoding="utf-8")
    return verdict


def _load_verdict(path: Path) -> Verdict | None:
    try:
        verdict = Verdict(**json.loads(path.read_bytes()))
        return None if verdict.failure and time.time() - verdict.timestamp > _FAILURE_LIFETIME_SECONDS else verdict
    except (OSError, ValueError, TypeError):
        return None


def _run_self_test(backend: str) -> Verdict:
    """The subprocess prints a line as it starts each check, and another with the result."""
    try:
        process = subprocess.run([*SELF_TEST_COMMAND, backend], capture_output=True, timeout=TIMEOUT_SECONDS)
        output, ending = process.stdout, process.returncode and f"crashed with exit status {process.returncode}"
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", f"did not finish within {TIMEOUT_SECONDS} s"
    events = [json.loads(line) for line in output.splitlines() if line.startswith(b'{"check"')] or [{"check": "start"}]
    milliseconds = {event["check"]: event["milliseconds"] for event in events if "milliseconds" in event}
    failure = events[-1].get("failure") or ending
    return Verdict(f"the {events[-1]['check']} check of its self-test {failure}" if failure else "", milliseconds)
