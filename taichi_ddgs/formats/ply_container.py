"""The PLY container: its header is parsed by plyfile, and checked against the file before any row is read."""

import io
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
from plyfile import PlyData, PlyElement, PlyListProperty, PlyParseError

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.checks import check_byte_count
from taichi_ddgs.formats.report import Report, report_ignored

MAX_HEADER_BYTES = 2**18

_ELEMENT_PATTERN = re.compile(r"^element (\S+) (\S+)$", re.MULTILINE)


class PlyFile:
    """A PLY file's comments, row counts and property names, with its rows read on request."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            start = file.read(MAX_HEADER_BYTES)
        end = re.search(rb"^end_header[ \t]*\r?\n", start, re.MULTILINE)
        if not end:
            raise DdgsError("the file has no complete PLY header")
        self._path, self._body_start = path, end.end()
        text = start[: end.end()].decode("utf-8-sig", "replace").encode("ascii", "replace")
        self._header = "".join(" ".join(line.decode().split()) + "\n" for line in text.splitlines())
        declared = _ELEMENT_PATTERN.findall(self._header)
        if not all(count.isdigit() for _, count in declared):
            raise DdgsError("the PLY header has a row count that is not a whole number")
        self.row_counts = {name: int(count) for name, count in declared}
        # plyfile allocates the declared row counts, so the layout is parsed with all counts set to zero.
        self._layout = _parse_ply(_ELEMENT_PATTERN.sub(r"element \1 0", self._header).encode())
        self.comments = [comment for part in (self._layout, *self._layout) for comment in part.comments]

    def list_properties(self, element: str) -> list[str]:
        return (
            [ply_property.name for ply_property in self._layout[element].properties] if element in self._layout else []
        )

    def report_unused(self, used_properties: dict[str, list[str]], report: Report) -> None:
        """Reports the non-empty elements, and their properties, that `used_properties` does not list."""
        for element, used_names in used_properties.items():
            unused_names = [name for name in self.list_properties(element) if name not in used_names]
            report_ignored(report, f"PLY {element} properties", unused_names)
        unused_elements = [name for name, count in self.row_counts.items() if count and name not in used_properties]
        report_ignored(report, "PLY elements", unused_elements)

    def read_elements(self, *names: str) -> list[np.ndarray]:
        """The named elements as structured arrays. Those of a binary file are mapped, not copied."""
        elements = list(self._layout)
        while elements[-1].name not in names:
            elements.pop()
        sizes = [self.row_counts[element.name] * self._compute_min_row_bytes(element) for element in elements]
        check_byte_count(self._body_start + sum(sizes) - self._layout.text, self._path.stat().st_size)
        with self._path.open("rb") as file:
            file.seek(self._body_start)
            if any(
                isinstance(ply_property, PlyListProperty) for element in elements for ply_property in element.properties
            ):
                unread_elements = list(_ELEMENT_PATTERN.finditer(self._header))[len(elements) :]
                header = (
                    self._header[: unread_elements[0].start()] + "end_header\n" if unread_elements else self._header
                )
                rows = {element.name: element.data for element in _parse_ply(header.encode() + file.read())}
            elif self._layout.text:
                rows = {element.name: self._read_ascii_rows(file, element) for element in elements}
            else:
                body = np.asarray(np.memmap(file, np.uint8, "r", self._body_start, sum(sizes)))
                parts = zip(elements, np.split(body, np.cumsum(sizes)[:-1]), strict=True)
                rows = {e.name: part.view(e.dtype(self._layout.byte_order)) for e, part in parts if e.name in names}
        return [rows[name] for name in names]

    def _compute_min_row_bytes(self, element: PlyElement) -> int:
        if self._layout.text:
            return max(1, 2 * len(element.properties))
        types = (
            ply_property.len_dtype if isinstance(ply_property, PlyListProperty) else ply_property.val_dtype
            for ply_property in element.properties
        )
        return max(1, sum(np.dtype(dtype).itemsize for dtype in types))

    def _read_ascii_rows(self, file: io.BufferedReader, element: PlyElement) -> np.ndarray:
        count = self.row_counts[element.name]
        lines = list(islice(filter(bytes.strip, file), count))
        if len(lines) < count:
            raise DdgsError(f"the file is truncated: expected {count:,} rows, found {len(lines):,}")
        return np.loadtxt(lines, element.dtype(), comments=None, ndmin=1) if lines else np.empty(0, element.dtype())


def write_ply(path: Path, elements: dict[str, np.ndarray], comments: list[str]) -> None:
    """Writes structured arrays as a little-endian binary PLY."""
    described = [PlyElement.describe(rows, name) for name, rows in elements.items()]
    PlyData(described, byte_order="<", comments=comments).write(str(path))


def write_ply_blocks(
    path: Path, property_names: list[str], row_count: int, blocks: Iterable[np.ndarray], comments: list[str]
) -> None:
    """Writes one `vertex` element from contiguous little-endian float32 row blocks, without holding them all."""
    placeholder = np.broadcast_to(np.zeros((), [(name, "<f4") for name in property_names]), row_count)
    header = PlyData([PlyElement.describe(placeholder, "vertex")], byte_order="<", comments=comments).header
    with path.open("wb") as file:
        file.write(f"{header}\n".encode("ascii"))
        file.writelines(block.data for block in blocks)


def view_as_structured(table: np.ndarray, names: list[str]) -> np.ndarray:
    """A 2D array as a structured one."""
    return np.ascontiguousarray(table).view([(name, table.dtype) for name in names])[:, 0]


def stack_properties(rows: np.ndarray, names: list[str], dtype: type = np.float32) -> np.ndarray:
    """The named properties of structured rows as a 2D array."""
    require_properties(list(rows.dtype.names or ()), names)
    return rows[names].astype([(name, dtype) for name in names]).view(dtype).reshape(len(rows), len(names))


def require_properties(available_names: list[str], required_names: list[str]) -> None:
    if missing_names := [name for name in required_names if name not in available_names]:
        raise DdgsError(f"the file lacks the PLY properties {', '.join(missing_names)}")


def _parse_ply(data: bytes) -> PlyData:
    try:
        return PlyData.read(io.BytesIO(data), mmap=False)
    except PlyParseError as error:
        raise DdgsError(f"the file is not a valid PLY file ({error})") from error
