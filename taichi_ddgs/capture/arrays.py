"""Reading `.npy` data, with the header validated before anything is allocated."""

import io
import math
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike


def read_array_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the type of a `.npy` stream of numbers."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    try:
        shape, fortran_order, dtype = read_header(file)
    except (SyntaxError, TokenError) as error:
        raise ValueError("an array's header is damaged") from error
    if dtype.kind not in "fiu":
        raise ValueError(f"an array holds {dtype}, not numbers")
    return shape, fortran_order, dtype


def read_array(file: IO[bytes], max_bytes: int, dtype: DTypeLike | None = np.float64) -> np.ndarray:
    """A `.npy` stream of at most `max_bytes`, as `dtype` or else as stored. `np.load` allocates first."""
    content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"an array is larger than the limit of {max_bytes:,} bytes")
    stream = io.BytesIO(content)
    shape, fortran_order, stored_dtype = read_array_header(stream)
    data = stream.read()
    if math.prod(shape) * stored_dtype.itemsize != len(data):
        raise ValueError(f"an array's header declares the shape {shape}, but {len(data):,} bytes follow")
    array = np.frombuffer(data, stored_dtype).reshape(shape, order="F" if fortran_order else "C")
    return array.astype(dtype or stored_dtype)
