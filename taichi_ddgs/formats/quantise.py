"""Quantisation and bit packing for the compact formats."""

import numpy as np

SMALLEST_THREE_LIMIT = 0.5**0.5
"""No component of a unit quaternion but the largest exceeds this."""

_REMAINING_INDICES = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])


def quantise_to_uint8(values: np.ndarray) -> np.ndarray:
    rounded = np.rint(values)
    return rounded.clip(0, 255, out=rounded).astype(np.uint8)


def pack_bits(fields: np.ndarray, bit_widths: tuple[int, ...]) -> np.ndarray:
    """Each row of whole numbers as one uint32, its first field in the highest bits."""
    packed = np.zeros(len(fields), np.uint32)
    for column, width in zip(fields.T, bit_widths, strict=True):
        packed = packed << np.uint32(width) | column.astype(np.uint32)
    return packed


def unpack_bits(packed: np.ndarray, bit_widths: tuple[int, ...]) -> np.ndarray:
    shifts = sum(bit_widths) - np.cumsum(bit_widths)
    fields = [packed >> int(shift) & 2**width - 1 for shift, width in zip(shifts, bit_widths, strict=True)]
    return np.stack(fields, axis=1)


def encode_smallest_three(quaternions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of each unit quaternion's largest component, and the other three once that one is made positive."""
    largest_indices = np.abs(quaternions).argmax(axis=1)
    sign = np.sign(np.take_along_axis(quaternions, largest_indices[:, None], axis=1))
    return largest_indices, sign * np.take_along_axis(quaternions, _REMAINING_INDICES[largest_indices], axis=1)


def decode_smallest_three(largest_indices: np.ndarray, smallest_three: np.ndarray) -> np.ndarray:
    """The inverse of `encode_smallest_three`."""
    a, b, c = smallest_three.T
    largest_value = np.sqrt(np.maximum(0, 1 - a * a - b * b - c * c))
    is_first, is_second, is_third, is_fourth = (largest_indices == index for index in range(4))
    columns = [
        np.where(is_first, largest_value, a),
        np.where(is_first, a, np.where(is_second, largest_value, b)),
        np.where(is_third, largest_value, np.where(is_fourth, c, b)),
        np.where(is_fourth, largest_value, c),
    ]
    return np.stack(columns, axis=1)
