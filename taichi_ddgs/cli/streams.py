"""Standard streams whose failure does not stop a command."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from taichi_ddgs.errors import DdgsError


class _TolerantStream(io.TextIOBase):
    """Escapes the characters that `stream` cannot encode, and discards all output after a write error."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.write_error: OSError | None = None

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding or "utf-8"

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # click tells text streams from binary ones by this error
            raise TypeError(f"text must be str, not {type(text).__name__}")
        try:
            self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self._stream.flush()
        except OSError as error:
            self.write_error = error
            # Python flushes the stream again at exit, and a failure there changes the exit status to 120.
            with suppress(OSError), Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), self.fileno())
        return len(text)


@contextmanager
def tolerate_stream_errors() -> Iterator[None]:
    """Lets a command continue after a closed pipe or terminal, a full log disk, or text that the encoding lacks."""
    with ExitStack() as stack:
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            # A stream that was closed at startup is None.
            tolerant_stream: Any = _TolerantStream(stream or stack.enter_context(Path(os.devnull).open("w")))
            stack.enter_context(redirect(tolerant_stream))
        yield


def print_result(text: str) -> None:
    """Prints a command's only result, so a write error fails the command unless the reader closed the pipe."""
    print(text)
    error = getattr(sys.stdout, "write_error", None)
    if error is not None and not isinstance(error, BrokenPipeError):
        raise DdgsError(f"cannot write to standard output: {error.strerror or error}")
