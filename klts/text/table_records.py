"""Records from CSV and TSV, as spreadsheets save them."""

import contextlib
import csv
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from klts.text.fields import ALIASES, normalize_field_name
from klts.text.list_cells import LIST_START, OBJECT_LIST, parse_list_cell
from klts.text.parsing import (
    MAX_RECORD_CHARACTERS,
    FieldMapper,
    NumberedRecord,
    ParseError,
    check_distinct,
    read_bounded_lines,
)

MAX_ROWS_ABOVE_HEADER = 20
_DELIMITERS = ",;\t|"
_TURN_FIELDS = ("history", "messages")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def parse_table(file: TextIO, mapper: FieldMapper) -> Iterator[NumberedRecord]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = read_bounded_lines(file)
    top_lines = list(itertools.islice(lines, MAX_ROWS_ABOVE_HEADER + 1))
    header_line, delimiter, header = _find_header(top_lines, mapper)
    check_distinct(list(filter(None, map(mapper.get_known_name, header))), header_line)
    header = [f"{name} {i + 1}" if name and name in header[:i] else name for i, name in enumerate(header)]
    width = len(header) - len(list(itertools.takewhile(lambda name: not name, reversed(header))))
    # Someone who types a space after each comma does so in the header too.
    is_spaced = top_lines[header_line - 1].count(f"{delimiter} ") >= max(len(header) - 1, 1)
    body = itertools.chain(top_lines[header_line:], lines)
    rows = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    line, joined_cell_count = header_line + 1, 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row):
                if delimiter == "\t" and _has_joined_rows(row, width):
                    advice = "if they are separate rows, quote the cell whole, with its own mark doubled"
                    raise ParseError(line, f"a quotation mark joins lines that each hold {width} cells; {advice}")
                # Empty cells at a row's end may be left out. But short rows that add up to a whole one are
                # more likely one row, with line breaks that nobody quoted.
                joined_cell_count = joined_cell_count + len(row) - 1 if len(row) < width else 1
                if len(row) < width and (len(row) == 1 or joined_cell_count == width):
                    advice = "quote text that holds a line break, or fill the row with separators"
                    raise ParseError(line, f"{len(row)} of {width} cells; {advice}")
                yield line, _build_record(header, row, mapper, line)
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        advice = "a cell that starts with a quotation mark must be quoted whole, with inner marks doubled"
        raise ParseError(line, f"{error}; {advice}") from error


def _has_joined_rows(row: list[str], width: int) -> bool:
    """Many programs write TSV with no quoting, so two marks in the text can look like one quoted cell."""
    lines = [line for line in "\t".join(row).splitlines() if line]
    return width > 1 and len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines)


def _find_header(top_lines: list[str], mapper: FieldMapper) -> Header:
    """Returns the line and delimiter that give a source or prompt column, and the most known columns."""

    def split_line(number: int, delimiter: str) -> list[str]:
        cells = next(csv.reader([top_lines[number - 1]], delimiter=delimiter, skipinitialspace=True))
        return [cell.strip() for cell in cells]

    def count_known(header: Header) -> int:
        known = set(map(mapper.get_known_name, header.names)) - {None}
        aliases = set(map(normalize_field_name, header.names)) & set(ALIASES.values())
        return len(known | aliases) if known & {"source", "prompt"} else 0

    quoted_lines = _find_quoted_lines(top_lines)
    candidates = [
        Header(number, delimiter, split_line(number, delimiter))
        for number in range(1, len(top_lines) + 1)
        if number not in quoted_lines
        for delimiter in _DELIMITERS
    ]
    first = next(filter(count_known, candidates), None)
    if first is None:
        names = next((row.names for row in candidates if len(list(filter(None, row.names))) > 1), candidates[0].names)
        listed = ", ".join(name[:30] for name in names[:8])
        raise ParseError(1, f"no column is named source (found: {listed}); name yours with --field source=NAME")

    def is_data_row(header: Header) -> bool:
        """A title may contain the word "source" too, but then the later lines do not match its column count."""
        column_count = len(split_line(header.line, first.delimiter))
        return header.line > first.line and header.delimiter != first.delimiter and column_count == len(first.names) > 1

    return max(itertools.filterfalse(is_data_row, candidates), key=count_known)


def _find_quoted_lines(top_lines: list[str]) -> set[int]:
    """Returns the numbers of the lines that continue a quoted cell, under any delimiter."""
    quoted_lines: set[int] = set()
    for delimiter in _DELIMITERS:
        # The added line closes a cell that continues past `top_lines`.
        rows, start = csv.reader([*top_lines, '"'], delimiter=delimiter, strict=True, skipinitialspace=True), 1
        while start <= len(top_lines):
            with contextlib.suppress(csv.Error):
                next(rows)
                is_stray_quote_in_title = start == 1 and rows.line_num > len(top_lines)
                quoted_lines.update(() if is_stray_quote_in_title else range(start + 1, rows.line_num + 1))
            start = rows.line_num + 1
    return quoted_lines


def _build_record(header: list[str], row: list[str], mapper: FieldMapper, line: int) -> dict[str, Any]:
    if any(cell.strip() for cell in row[len(header) :]):
        raise ParseError(line, f"{len(row)} cells under {len(header)} columns; quote text that holds the separator")
    record: dict[str, Any] = {}
    for column, (name, cell) in enumerate(itertools.zip_longest(header, row[: len(header)], fillvalue="")):
        field, cell = mapper.get_known_name(name), cell.replace("\r\n", "\n")
        may_be_list = field in ("source", "reference", *_TURN_FIELDS)
        if may_be_list and (items := parse_list_cell(cell)) is not None:
            record[name] = items
        elif (may_be_list and OBJECT_LIST.fullmatch(cell)) or (field in _TURN_FIELDS and LIST_START.match(cell)):
            raise ParseError(line, f"field {field!r} starts like a list, but is not one; write it with json.dumps")
        elif field in _TURN_FIELDS and cell.strip():
            record[name] = [turn for turn in cell.splitlines() if turn.strip()]
        elif cell.strip() or (name and field in (None, "source", "response")):
            record[name or f"column {column + 1}"] = cell.strip() if field == "id" else cell
    fields = set(map(mapper.get_known_name, record))
    if "prompt" in fields and "prompt_without_source" in set(map(mapper.get_known_name, header)) - fields:
        record["prompt_without_source"] = ""
    return record
