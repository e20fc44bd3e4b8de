"""The `--html` and `--csv` views of a run's samples."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from klts.errors import KltsError
from klts.report import tables
from klts.storage.files import OVERWRITE_ADVICE, has_content, lock_output, write_atomically
from klts.storage.record_log import RecordLog
from klts.views import html


class Exports:
    """Renders the records of `log` to each of `paths`, whose keys are `html` and `csv`."""

    def __init__(self, log: RecordLog, paths: dict[str, Path]) -> None:
        self._log, self._paths = log, paths

    def lock(self, stack: contextlib.ExitStack) -> None:
        for path in self._paths.values():
            stack.enter_context(lock_output(path))

    def refuse_foreign_files(self) -> None:
        """Raises for an existing file, unless it is exactly the export of the records that are in the log now."""
        for kind, path in self._paths.items():
            if path.is_file() and not (self._log.path.is_file() and has_content(path, self._render(kind))):
                raise KltsError(f"{path} exists, and is not an unedited export of this run; {OVERWRITE_ADVICE}")

    def delete(self) -> None:
        """Called before the log changes, after which an old export could not be told from a user's file."""
        for path in self._paths.values():
            if path.is_file():
                path.resolve().unlink()

    def write(self) -> None:
        self.refuse_foreign_files()  # one may have appeared during the run
        for kind, path in self._paths.items():
            write_atomically(path, self._render(kind))

    def _render(self, kind: str) -> Iterable[bytes]:
        if kind == "html":
            return [html.render_samples(self._log.iter_records()).encode()]
        return tables.encode_samples(self._log.iter_records)
