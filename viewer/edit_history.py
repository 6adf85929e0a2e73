"""The current edits, their undo history, and their storage in the run."""

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.locking import lock_directory
from taichi_ddgs.pipeline.edits import Edits, load_edits, save_edits
from taichi_ddgs.pipeline.run import Run


class EditHistory:
    def __init__(self, edits: Edits, run: Run | None) -> None:
        """Without a `run`, nothing is stored. `edits` may differ from the run's, which change only on a commit."""
        self.run, self.current = run, edits
        """Assigning to `current` previews a change, which `commit` makes a step of the history."""
        self.save_error = ""
        """Why the last `save` failed, or empty."""
        self._committed = self._saved = edits
        self._undo_stack: list[Edits] = []
        self._redo_stack: list[Edits] = []
        self._stored = run and load_edits(run)
        self._scene_version = self._get_scene_version()

    @property
    def is_saved(self) -> bool:
        return self._committed == self._saved

    def mark_saved(self) -> None:
        self._saved = self._committed

    def commit(self) -> None:
        if self.current != self._committed:
            self._push(self.current)
            self.save()

    def undo(self) -> None:
        self._move(self._undo_stack, self._redo_stack, "undo")

    def redo(self) -> None:
        self._move(self._redo_stack, self._undo_stack, "redo")

    def reload(self) -> bool:
        """If another program changed the run's edits, makes them the newest step and returns True."""
        if self.run is None or self._get_scene_version() != self._scene_version:
            return False
        if (stored := load_edits(self.run)) == self._stored:
            return False
        self._push(stored)
        self._stored = self._saved = stored
        return True

    def save(self) -> None:
        """Records a failure in `save_error`, so that editing can continue and a later call can retry."""
        if self.run is None:
            return
        try:
            if self._get_scene_version() != self._scene_version:
                raise DdgsError(f"{self.run.scene_path} has changed since it was opened")
            with lock_directory(self.run.directory):
                if not self.reload():
                    save_edits(self.run, self._committed)
                    self._stored = self._saved = self._committed
            self.save_error = ""
        except DdgsError as error:
            self.save_error = str(error)

    def _push(self, edits: Edits) -> None:
        self._undo_stack.append(self._committed)
        self._redo_stack.clear()
        self.current = self._committed = edits

    def _move(self, source_stack: list[Edits], target_stack: list[Edits], action_name: str) -> None:
        if not source_stack:
            raise DdgsError(f"there is nothing to {action_name}")
        target_stack.append(self._committed)
        self.current = self._committed = source_stack.pop()
        self.save()

    def _get_scene_version(self) -> int | None:
        """A run that is trained again may have another frame, in which these edits would be wrong."""
        return self.run.scene_path.stat().st_mtime_ns if self.run and self.run.scene_path.exists() else None
