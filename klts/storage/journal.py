"""Keeps samples that have finished out of order, until they can be appended to the output in order."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from klts.storage.files import get_hidden_sibling
from klts.storage.record_log import Record, RecordLog


class Journal:
    """A key-value file beside `output`. A key is a digest of all that determines a value, so none can be stale."""

    def __init__(self, output: Path) -> None:
        self._output, self._log = output, RecordLog(get_hidden_sibling(output, "journal"))
        self._values: dict[str, Record] = {}
        self._log.truncate_partial_line()
        with contextlib.suppress(ValueError):  # it is not synced, so a power failure can corrupt its end
            for entry in self._log.iter_records():
                self._values[entry["key"]] = entry["value"]

    def get(self, identity: Any) -> Record | None:
        """Returns what an earlier process stored for `identity`, which is any JSON value."""
        return self._values.get(_compute_key(identity)) if self._values else None

    def put(self, identity: Any, value: Record) -> None:
        try:
            self._log.append([{"key": _compute_key(identity), "value": value}], sync=False)
        except OSError as error:
            error.filename = str(self._output)
            raise

    def delete(self) -> None:
        self._log.delete()


def _compute_key(identity: Any) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
