"""What the parsers of all formats share: line numbers, the record size limit, and field name mapping."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TextIO

from klts.errors import make_unknown_name_error
from klts.text.fields import FIELDS, normalize_field_name

MAX_RECORD_CHARACTERS = 32 * 2**20
KNOWN_FIELDS = (*FIELDS, "response")

NumberedRecord = tuple[int, Any]  # the line on which a record starts, and the record


class ParseError(Exception):
    """Its arguments are a line number and a message."""


class FieldMapper:
    """Maps a file's field names to klts's, in any case and spacing. `fields` has the user's mappings."""

    def __init__(self, fields: Mapping[str, str]) -> None:
        for name in fields.keys() - set(KNOWN_FIELDS):
            raise make_unknown_name_error("field", name, KNOWN_FIELDS)
        self.unused_mappings = dict(fields)
        # A field with one of klts's names that is mapped from elsewhere, such as a `source` that is a URL.
        self._displaced_names = {name: f"original_{name}" for name in fields}
        self._known_names = {name: name for name in KNOWN_FIELDS if name not in fields}
        self._known_names |= {normalize_field_name(file_name): name for name, file_name in fields.items()}

    def get_known_name(self, file_name: str) -> str | None:
        return self._known_names.get(normalize_field_name(file_name))

    def rename_fields(self, record: Any, line: int) -> dict[str, Any]:
        if not isinstance(record, dict):
            raise ParseError(line, "a record must be a JSON object")
        names = [self.get_known_name(name) or self._displaced_names.get(name) or str(name) for name in record]
        check_distinct(names, line)
        for name in record:
            self.unused_mappings.pop(self.get_known_name(name) or "", None)
        return dict(zip(names, record.values(), strict=True))


def check_distinct(names: list[str], line: int) -> None:
    for name, following in itertools.pairwise(sorted(names)):
        if name == following:
            raise ParseError(line, f"field {name!r} comes twice")


def read_bounded_lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise ParseError(number, f"a record may have at most {MAX_RECORD_CHARACTERS:,} characters")
        yield line
