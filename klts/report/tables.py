"""CSV in which text stays text."""

import codecs
import csv
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from klts.outputs import PER_TOKEN_FIELDS
from klts.storage.record_log import Record
from klts.text.fields import merge_fields
from klts.views.labels import format_setting


def format_number(value: float | None) -> str:
    """Returns three significant digits, without an exponent for large numbers."""
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def encode_csv(columns: Sequence[str], rows: Iterable[Record]) -> Iterator[bytes]:
    """Yields the file line by line, after the byte-order mark by which Excel recognizes UTF-8."""
    yield codecs.BOM_UTF8
    for cells in itertools.chain([columns], ([row.get(name) for name in columns] for row in rows)):
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_escape_cell, cells))
        yield line.getvalue().encode()


def encode_samples(read_records: Callable[[], Iterable[Record]]) -> Iterator[bytes]:
    """Yields a CSV with one row per sample, without the per-token lists. `read_records` is called twice."""

    def iter_rows() -> Iterator[Record]:
        for record in read_records():
            kept = {name: value for name, value in record.items() if name not in (*PER_TOKEN_FIELDS, "settings")}
            yield merge_fields(kept, {"setting": format_setting(record["settings"])})

    return encode_csv(list(dict.fromkeys(name for row in iter_rows() for name in row)), iter_rows())


def _escape_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet runs a cell that starts with one of these as a formula.
    is_formula = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value[:1] in ("\t", "\r"))
    return f"'{value}" if is_formula else value
