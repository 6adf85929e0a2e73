"""Importing pycolmap without losing the process's SIGTERM handler."""

import ctypes
import signal
import threading
from functools import cache
from types import ModuleType

_IMPORT_LOCK = threading.Lock()


@cache
def import_pycolmap() -> ModuleType:
    """pycolmap installs glog's SIGTERM handler on import, which prints a C++ stack trace and skips Python's cleanup.

    The previous handler is restored through the C API because `signal.signal` works only in the main thread.
    """
    get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
    with _IMPORT_LOCK:
        handler = get_handler(signal.SIGTERM)
        try:
            import pycolmap
        finally:
            set_handler(signal.SIGTERM, handler)
    return pycolmap
