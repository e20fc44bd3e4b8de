"""An append-only JSON Lines file, by which generate, evaluate and sweep resume."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from klts.errors import KltsError
from klts.storage.files import OVERWRITE_ADVICE, format_json_line

Record = dict[str, Any]


class ExpectedRecord(NamedTuple):
    """What one line must hold, if it was written by this run."""

    leading_fields: Record
    diff_settings: Callable[[Record], str]  # describes how a stored record's settings differ, or returns ""


class RecordLog:
    """A JSON Lines file at `path` that only grows, by whole lines."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def verify(self, expected_records: Iterable[ExpectedRecord]) -> int:
        """Returns the number of complete lines. Raises if any line is from another input or other settings."""
        expected, count = iter(expected_records), 0
        for line in self._iter_lines():
            if problem := _find_mismatch(line, next(expected, None)):
                raise KltsError(f"{self.path}, line {count + 1}: {problem}; {OVERWRITE_ADVICE}")
            count += line.endswith(b"\n")
        return count

    def truncate_partial_line(self) -> None:
        """Removes the incomplete last line that a kill can leave."""
        for line in self._iter_lines():
            if not line.endswith(b"\n"):
                os.truncate(self.path, self.path.stat().st_size - len(line))

    def append(self, records: Iterable[Record], sync: bool = True) -> None:
        """Appends whole lines. With `sync`, they are on the disk when this returns."""
        with self.path.open("ab", buffering=0) as file:
            for record in records:
                data, size = format_json_line(record).encode(), os.fstat(file.fileno()).st_size
                try:
                    while data:
                        data = data[file.write(data) :]
                except BaseException as error:
                    if self.path.is_file():
                        file.truncate(size)
                    if isinstance(error, OSError):
                        error.filename = str(self.path)
                    raise
            if sync and self.path.is_file():
                os.fsync(file.fileno())

    def delete(self) -> None:
        if self.path.is_file():
            self.path.resolve().unlink()  # a symbolic link stays one

    def iter_records(self) -> Iterator[Record]:
        """Yields the record of each complete line."""
        return (json.loads(line) for line in self._iter_lines() if line.endswith(b"\n"))

    def _iter_lines(self) -> Iterator[bytes]:
        if self.path.is_file():
            with self.path.open("rb") as file:
                yield from file


def _find_mismatch(line: bytes, expected: ExpectedRecord | None) -> str:
    if expected is None:
        return "it has more samples than this run makes"
    if not line.endswith(b"\n"):
        prefix = format_json_line(expected.leading_fields).encode()[:-2] + b","
        return "" if prefix.startswith(line[: len(prefix)]) else "it is not a sample of this input"
    try:
        stored = json.loads(line)
        changes = expected.diff_settings(stored)
    except KltsError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        return "it is not a klts sample"
    if changes:
        return f"it was made with other settings ({changes})"
    leading_fields = {name: stored[name] for name in list(stored)[: len(expected.leading_fields)]}
    return "" if leading_fields == json.loads(json.dumps(expected.leading_fields)) else "it was made from other input"
