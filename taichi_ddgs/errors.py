"""The exception whose message users read, and the recognition of exhausted memory and disk space."""

import errno
import re
from collections.abc import Iterator

_ALLOCATION_FAILURE = re.compile(
    r"out.of.(device.|host.)?memory"  # CUDA and Vulkan drivers
    r"|allocation (\(\d+ B\) |has )?failed|failed to (pre-)?allocate|bad_alloc"  # Taichi and other C++ libraries
    r"|can't start new thread"  # no address space for a stack
    r"|failed to map segment|cannot allocate memory",  # the dynamic loader
    re.IGNORECASE,
)


class DdgsError(Exception):
    """Bad input or an unusable machine. The message names the cause; commands print it without a traceback."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` or one of its causes is a failed allocation. Taichi raises a plain RuntimeError for those."""
    return any(
        isinstance(cause, MemoryError)
        or (isinstance(cause, OSError) and cause.errno == errno.ENOMEM)
        or (isinstance(cause, RuntimeError | ImportError) and _ALLOCATION_FAILURE.search(str(cause)))
        for cause in _iterate_causes(error)
    )


def is_resource_exhausted(error: BaseException) -> bool:
    """Whether `error` comes from a lack of memory or disk space, so that the same input can succeed later."""
    return is_out_of_memory(error) or any(
        isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        for cause in _iterate_causes(error)
    )


def describe_error(error: BaseException) -> str | None:
    """The message to show for `error`, or None if it is a bug, which needs its traceback."""
    if is_out_of_memory(error) and not (isinstance(error, DdgsError) and "memory" in str(error)):
        *_, root_cause = _iterate_causes(error)
        # Taichi prefixes its messages with "[file:function@line]".
        detail = re.sub(r"^\[.*?@\d+\] ", "", str(root_cause).strip().rpartition("\n")[2]).rstrip(".")
        return f"out of memory{f' ({detail})' if detail else ''}: free some, or lower the resolution"
    return str(error) if isinstance(error, DdgsError | OSError) else None


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
