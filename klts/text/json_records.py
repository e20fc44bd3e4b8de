"""Records from JSON Lines and from a JSON array."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from klts.text.parsing import MAX_RECORD_CHARACTERS, NumberedRecord, ParseError, check_distinct, read_bounded_lines

MAX_ARRAY_BYTES = 2**30  # a JSON array is read whole; the other formats have no limit
MAX_NESTING = 32
_WHITESPACE = re.compile(r"\s*")


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        check_distinct([name for name, _ in pairs], 0)
    return record


# pandas writes a missing value as NaN.
_JSON = json.JSONDecoder(parse_constant=lambda name: None, object_pairs_hook=_build_object)


def _decode(text: str, start: int, line: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, start)
    except json.JSONDecodeError as error:
        error_line = line + text.count("\n", start, min(error.pos, len(text.rstrip())))
        raise ParseError(error_line, f"not valid JSON: {error.msg} (column {error.colno})") from error
    except RecursionError as error:
        raise ParseError(line, f"a record may be nested at most {MAX_NESTING} deep") from error
    except (ParseError, ValueError) as error:
        raise ParseError(line, error.args[-1]) from error


def _skip_whitespace(text: str, offset: int) -> int:
    return _WHITESPACE.match(text, offset).end()  # type: ignore[union-attr]


def parse_json_lines(file: TextIO) -> Iterator[NumberedRecord]:
    for number, line in enumerate(read_bounded_lines(file), 1):
        if line.strip():
            record, end = _decode(line, _skip_whitespace(line, 0), number)
            if line[end:].strip():
                raise ParseError(number, f"not valid JSON: text after the record (column {end + 1})")
            yield number, record


def parse_json_values(file: TextIO) -> Iterator[NumberedRecord]:
    if file.seek(0, io.SEEK_END) > MAX_ARRAY_BYTES:
        raise ParseError(1, f"a JSON array may have at most {MAX_ARRAY_BYTES:,} bytes; use JSON Lines")
    file.seek(0)
    text = file.read()
    offset = _skip_whitespace(text, 0)
    closing = "]" if text[offset] == "[" else ""
    offset, counted, line = _skip_whitespace(text, offset + len(closing)), 0, 1
    while True:
        line, counted = line + text.count("\n", counted, offset), offset
        if text[offset : offset + 1] == closing:
            break
        record, end = _decode(text, offset, line)
        if end - offset > MAX_RECORD_CHARACTERS:
            raise ParseError(line, f"a record may have at most {MAX_RECORD_CHARACTERS:,} characters")
        yield line, record
        offset = _skip_whitespace(text, end)
        offset = _skip_whitespace(text, offset + text.startswith(",", offset))
    if text[offset + 1 :].strip():
        raise ParseError(line, "not valid JSON: text after the array")


def check_nesting(value: Any, line: int) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    raise ParseError(line, f"a record may be nested at most {MAX_NESTING} deep")


def check_layout(record: Any, line: int) -> None:
    """Refuses a whole table in one object, as `DataFrame.to_json` writes it unless `orient` is `records`."""
    if not isinstance(record, dict) or not record:
        return
    is_nested = all(isinstance(value, dict) and value for value in record.values())
    is_by_index = is_nested and all(key.isdigit() for key in record)
    is_by_column = is_nested and all(key.isdigit() for value in record.values() for key in value)
    if is_by_index or is_by_column or record.keys() in ({"columns", "index", "data"}, {"schema", "data"}):
        advice = "export it with to_json(orient='records', lines=True)"
        raise ParseError(line, f"this is a whole table in one of pandas' JSON layouts; {advice}")
