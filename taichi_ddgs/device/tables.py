"""Tables: vector fields with a row per item, laid out for the back end."""

from typing import Any

from taichi_ddgs.device.language import is_gpu, ti, uses_spirv

_BLOCK_ROWS = 32
"""A GPU stores a table in blocks of this many rows, column by column: a warp's accesses are contiguous, and all columns
of a row lie in one memory page."""


def _make_empty_tree() -> Any:
    return ti.FieldsBuilder().finalize(raise_warning=False)


class FieldArena:
    """The SNode trees of fields that are freed together, where Taichi 1.7 can do so safely.

    - Metal cannot destroy a tree.
    - A Vulkan kernel binds trees by their order of creation, but the offline cache identifies them by ids that
      destroying reuses. A later process can then load a kernel that binds the wrong buffer, with no error.
    - On the CPU and CUDA, destroying fails halfway if a Python thread compiled its first kernel after the tree was
      created. An empty tree that is older than the others detects that without damaging them.
    """

    def __init__(self) -> None:
        self._trees: list[Any] = []
        self._probe_tree = None if uses_spirv() else _make_empty_tree()

    def finalize_builder(self, builder: Any) -> None:
        self._trees.append(builder.finalize())

    def place_table(self, table: Any, capacity: int) -> Any:
        """Gives an unplaced vector field a buffer of its own, with `capacity` rows. A CPU stores it row by row."""
        builder = ti.FieldsBuilder()
        if is_gpu():
            blocks = builder.dense(ti.i, capacity // _BLOCK_ROWS)
            for column in range(table.n):
                blocks.dense(ti.i, _BLOCK_ROWS).place(table.get_scalar_field(column))
        else:
            builder.dense(ti.i, capacity).place(table)
        self.finalize_builder(builder)
        return table

    def try_free_fields(self) -> bool:
        """Returns whether the fields were freed. If so, Taichi traces every kernel again at its next launch."""
        probe_tree, self._probe_tree = self._probe_tree, None
        if probe_tree is None:
            return False
        ti.sync()
        try:
            probe_tree.destroy()
        except RuntimeError:
            return False
        for tree in self._trees:
            tree.destroy()
        # `ti.ad.Tape` clears the gradients of every tree, and aborts on a destroyed one until its id is reused.
        for _ in (probe_tree, *self._trees):
            _make_empty_tree()
        return True


def select_columns(table: Any, column_count: int) -> Any:
    """The first columns of a vector field, as a vector field that shares their memory."""
    return ti.MatrixField(table.vars[:column_count], column_count, 1, ndim=1)
