"""Handling of SIGINT, SIGTERM and SIGHUP, so that `finally` blocks run and state can be saved before exit."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_SIGHUP = getattr(signal, "SIGHUP", None)
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
_DUPLICATE_SECONDS = 1.0
"""Launchers such as `timeout` and `uv run` deliver one request twice. A longer interval delays a forced stop."""


@dataclass
class _Handler:
    """Raises KeyboardInterrupt. The first signal is only recorded while `is_deferred` is set."""

    received_at: float | None = None
    is_deferred: bool = False

    def __call__(self, signal_number: int, _frame: object) -> None:
        if self.received_at is None:
            self.received_at = time.monotonic()
            if not self.is_deferred:
                raise KeyboardInterrupt
        # A closed terminal sends SIGHUP from both the shell and the kernel, so a repeat never forces a stop.
        elif signal_number != _SIGHUP and time.monotonic() > self.received_at + _DUPLICATE_SECONDS:
            raise KeyboardInterrupt


_active_handler: _Handler | None = None


@contextmanager
def handle_interrupts() -> Iterator[_Handler]:
    """Turns the signals into KeyboardInterrupt. It may be nested, and does nothing outside the main thread."""
    global _active_handler
    if threading.current_thread() is not threading.main_thread():
        yield _Handler()
    elif _active_handler is not None:
        reinstall_handlers()
        yield _active_handler
    else:
        previous_handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        _active_handler = _Handler()
        try:
            reinstall_handlers()
            yield _active_handler
        finally:
            _active_handler = None
            for number, handler in previous_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def reinstall_handlers() -> None:
    """Restores the handlers after a library has replaced them, as `ray.init` does for SIGTERM."""
    if _active_handler is not None and threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if number != _SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                signal.signal(number, _active_handler)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Delays the first signal's KeyboardInterrupt to the end of the block, which can poll `is_interrupted`."""
    with handle_interrupts() as handler:
        was_deferred, handler.is_deferred = handler.is_deferred, True
        try:
            yield
        finally:
            handler.is_deferred = was_deferred
        if handler.received_at is not None and not was_deferred:
            raise KeyboardInterrupt


def is_interrupted() -> bool:
    """Whether a signal has arrived within the enclosing `handle_interrupts` or `defer_interrupts` block."""
    return _active_handler is not None and _active_handler.received_at is not None
