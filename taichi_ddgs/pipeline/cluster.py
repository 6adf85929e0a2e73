"""Dispatching a batch's tasks to a Ray cluster whose nodes share the captures and the output directory."""

import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from taichi_ddgs.device import runtime
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.interrupts import handle_interrupts, reinstall_handlers
from taichi_ddgs.pipeline.batch import Task, TaskResult
from taichi_ddgs.pipeline.reconstruct import Listener
from taichi_ddgs.train.trainer import Trainer

MAX_RETRY_COUNT = 3
"""Retries after a lost worker. More tolerate more preemptions, and delay the report of a task that always crashes."""
_STATUS_INTERVAL_SECONDS = 30
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_EXIT_SECONDS = 30
"""The time a stopping worker gets to save and release its lock. Longer covers slower disks, but delays a stop."""
_OBJECT_STORE_BYTES = 100 << 20
"""Only tasks and metrics pass through it. Ray's default is 30% of the memory."""


@contextmanager
def connect_to_ray(address: str) -> Iterator[Any]:
    """The `ray` module, connected to the cluster at `address` or, for "local", to a private one on this machine."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_DEDUP_LOGS="0"))  # or it hides lines that differ only in digits
        try:
            options = _isolate_local_ray(stack) if address == "local" else {}
            import ray
        except ModuleNotFoundError as error:
            raise DdgsError("--ray needs the ray extra: use `uv run --extra ray ddgs-train ...`") from error
        stack.callback(ray.shutdown)
        try:
            if (head := urlsplit(f"//{address}")).port:  # Ray would retry a wrong address for minutes
                socket.create_connection((head.hostname, head.port), _CONNECT_TIMEOUT_SECONDS).close()
            ray.init(address, logging_level=logging.ERROR, **options)
        except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
            raise DdgsError(f"cannot use Ray at {address}: {error}") from error
        reinstall_handlers()
        yield ray


def _isolate_local_ray(stack: ExitStack) -> dict[str, Any]:
    """Binds a Ray started within `stack` to loopback, with a token and no telemetry. Returns `ray.init` options."""
    environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_ENABLED": "0"}
    # Despite its name, this is the one switch that makes Ray use 127.0.0.1 as its address on any system.
    stack.enter_context(patch.dict(os.environ, environment | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}))
    stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
    # Even with the dashboard and usage reports off, this process queries cloud metadata services.
    stack.enter_context(patch("ray._private.node.Node.start_api_server"))
    # So does TPU detection, unless the TPU count is given.
    return {"include_dashboard": False, "resources": {"TPU": 0}, "object_store_memory": _OBJECT_STORE_BYTES}


def dispatch_tasks(ray: Any, tasks: Sequence[Task], device: str) -> Iterator[tuple[Task, TaskResult]]:
    """Yields each task with its result as it completes. A task whose worker is lost resumes from its checkpoint."""
    cpu_count, gpu_count = compute_task_resources([node["Resources"] for node in ray.nodes() if node["Alive"]], device)
    # max_calls=1: a process per task releases all of its GPU memory.
    # max_retries=0: with any other value, Ray retries a task that its memory monitor killed without limit.
    remote = ray.remote(num_cpus=cpu_count, num_gpus=gpu_count, max_calls=1, max_retries=0)(_train_capture)
    pending = {remote.remote(task, device, cpu_count, is_retry=False): (task, 0) for task in tasks}
    try:
        while pending:
            # The timeout returns control to Python, which runs signal handlers.
            for reference in ray.wait(list(pending), timeout=1)[0]:
                task, retry_count = pending.pop(reference)
                try:
                    result = ray.get(reference)
                    failure, is_lost = "it was interrupted", True
                except ray.exceptions.RayError as error:
                    cause = getattr(error, "cause", error)
                    result, failure = None, f"{type(cause).__name__}: {cause}"
                    is_lost = not isinstance(error, ray.exceptions.RayTaskError)
                if result is None and is_lost and retry_count < MAX_RETRY_COUNT:
                    pending[remote.remote(task, device, cpu_count, is_retry=True)] = task, retry_count + 1
                else:
                    yield task, result or task.make_failure_result(DdgsError(f"its worker failed ({failure})"))
    except KeyboardInterrupt:
        if pending:
            for reference in pending:
                ray.cancel(reference)  # interrupts the worker as SIGINT does, so it saves a checkpoint
            ray.wait(list(pending), num_returns=len(pending), timeout=_WORKER_EXIT_SECONDS)
        raise


def compute_task_resources(nodes: Sequence[dict[str, float]], device: str) -> tuple[int, int]:
    """The CPU and GPU counts of a task: one GPU and the cores per GPU or, without GPUs, the smallest node's cores."""
    gpu_nodes = [node for node in nodes if node.get("GPU", 0) >= 1]
    if gpu_nodes and device != "cpu":
        return min(int(node.get("CPU", 0) // node["GPU"]) for node in gpu_nodes), 1
    return min((int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1), default=1), 0


def _train_capture(task: Task, device: str, cpu_count: int, is_retry: bool) -> TaskResult | None:
    """Runs on a worker. Returns None if a signal stopped it."""
    next_status_time = 0.0

    def log_message(line: str) -> None:
        print(f"{task.run.directory.name}: {line}", flush=True)

    def on_training_update(trainer: Trainer) -> None:
        nonlocal next_status_time
        if time.monotonic() >= next_status_time:
            next_status_time, status = time.monotonic() + _STATUS_INTERVAL_SECONDS, trainer.status()
            log_message(f"step {status.step:,} of {status.steps:,}, PSNR {status.psnr:.2f} dB")

    os.environ["TI_CPU_MAX_NUM_THREADS"] = str(max(cpu_count, 1))
    try:
        for path in (task.job.capture, task.run.directory):
            if not path.exists():
                raise DdgsError(f"{socket.gethostname()} cannot access {path}: every node needs it at that same path")
        runtime.start(device)
    except DdgsError as error:
        return task.make_failure_result(error)
    try:
        with handle_interrupts():
            result = task.execute_attempt(
                Listener(log_message, on_training_update=on_training_update), _WORKER_EXIT_SECONDS if is_retry else 0
            )
    except KeyboardInterrupt:
        return None
    runtime.ti.reset()  # saves the compiled kernels for this node's next task
    return result
