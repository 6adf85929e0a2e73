"""Converting the exceptions of file readers and writers to a `DdgsError` that names the file."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from taichi_ddgs.errors import DdgsError

_PARSE_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, EOFError)


def wrap_parse_errors(
    source: object, *error_types: type[Exception], template: str = "{}"
) -> AbstractContextManager[None]:
    """Reports `error_types`, and the built-in exceptions that malformed data raises, as a failure to read `source`."""
    return wrap_file_errors(f"cannot read {source}", *_PARSE_ERRORS, *error_types, template=template)


@contextmanager
def wrap_file_errors(prefix: str, *error_types: type[Exception], template: str = "{}") -> Iterator[None]:
    """Re-raises OSError, MemoryError and `error_types` as a `DdgsError` whose message starts with `prefix`.

    `template` adds an explanation to a library's message. NumPy's warnings are off, because callers validate values.
    """
    caught_types: tuple[type[Exception], ...] = (OSError, MemoryError, *error_types)
    try:
        with np.errstate(all="ignore"):
            yield
    except caught_types as error:
        raise DdgsError(f"{prefix}: {_describe_cause(error, template)}") from error


def _describe_cause(error: Exception, template: str) -> str:
    match error:
        case DdgsError():
            return str(error)
        case MemoryError():
            return "there is not enough memory"
        case OSError():
            return error.strerror or str(error)
        case EOFError():
            return "the file is truncated"
        case KeyError():
            return template.format(f"{error} is missing")
        case UnicodeDecodeError():
            context = error.object[max(0, error.start - 20) : error.end + 20].decode(errors="backslashreplace")
            return (
                f"the text near '{' '.join(context.split())}' is not UTF-8. If it is in a legacy code page, such as "
                "Windows-1252, save it as UTF-8"
            )
    return template.format(str(error))
