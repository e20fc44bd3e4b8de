"""Reads records one at a time from JSON Lines, a JSON array, CSV, TSV or Parquet, local or remote."""

import contextlib
import io
import lzma
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TextIO

import fsspec
from fsspec.utils import infer_compression

from klts.errors import KltsError, get_first_line
from klts.text.examples import Example
from klts.text.json_records import check_layout, check_nesting, parse_json_lines, parse_json_values
from klts.text.parsing import MAX_RECORD_CHARACTERS, FieldMapper, NumberedRecord, ParseError
from klts.text.table_records import parse_table

_UNSUPPORTED_FORMATS = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls"], "an Excel workbook; save the sheet as CSV UTF-8"),
    **dict.fromkeys([".ods", ".numbers"], "a spreadsheet; export the sheet as CSV in UTF-8"),
    **dict.fromkeys([".arrow", ".feather", ".pkl", ".pickle"], "a serialized table; export it with to_parquet"),
    **dict.fromkeys([".zip", ".tar", ".tgz"], "an archive; extract the file of records"),
}


def read_examples(
    path: str | Path, fields: Mapping[str, str] | None = None, label: str | None = None, limit: int | None = None
) -> Iterator[Example]:
    """Reads a file's records.

    Args:
      path: a local path or an fsspec URL. The extension selects Parquet and compression.
      fields: maps klts's field names to the file's, such as `{"source": "article"}`.
      label: replaces `path` in error messages.
      limit: the maximum number of records.
    """
    for origin, record in read_records(path, fields, label, limit):
        yield Example.from_record(record, origin)


def read_records(
    path: str | Path, fields: Mapping[str, str] | None = None, label: str | None = None, limit: int | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each record after its origin, such as `qa.csv, line 3`. The arguments are those of `read_examples`."""
    label, mapper, suffix = label or str(path), FieldMapper(fields or {}), _get_format_suffix(path)
    if suffix in _UNSUPPORTED_FORMATS:
        raise KltsError(f"{label}: klts cannot read {_UNSUPPORTED_FORMATS[suffix]}")
    unit = "row" if suffix == ".parquet" else "line"
    with open_binary(path, label) as file:
        try:
            records = _parse_parquet(file) if suffix == ".parquet" else _parse_text(_decode(file), suffix, mapper)
            for count, (number, record) in enumerate(records, 1):
                check_nesting(record, number)
                check_layout(record, number)
                renamed = mapper.rename_fields(record, number)
                if limit is None or count <= limit:
                    yield f"{label}, {unit} {number}", renamed
                # Past the limit, records are read only to tell a misspelt mapping from an optional field.
                if limit is not None and count >= limit and not mapper.unused_mappings:
                    break
        except ParseError as error:
            raise KltsError(f"{label}, {unit} {error.args[0]}: {error.args[1]}") from error
    for name, file_name in mapper.unused_mappings.items():
        raise KltsError(f"{label}: no record has the field {file_name!r}, which was to be read as {name}")


def read_text(path: str | Path) -> str:
    """Reads a whole text file."""
    with open_binary(path, str(path)) as file:
        text = _decode(file).read(MAX_RECORD_CHARACTERS + 1)
    if len(text) > MAX_RECORD_CHARACTERS:
        raise KltsError(f"{path}: a source may have at most {MAX_RECORD_CHARACTERS:,} characters")
    return text


@contextlib.contextmanager
def open_binary(path: str | Path, label: str, decompress: bool = True) -> Iterator[BinaryIO]:
    """Opens `path`, and converts the errors of reading it to `KltsError`s that start with `label`."""
    filesystem, name = _get_filesystem(path, label)
    try:
        with fsspec.core.OpenFile(filesystem, name, "rb", "infer" if decompress else None) as file:
            yield file
    except UnicodeDecodeError as error:
        where = f"{label}, line {_find_undecodable_line(path)}"
        raise KltsError(f"{where}: not UTF-8 text; save the file as UTF-8 (in Excel: CSV UTF-8)") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        default = "No such file" if isinstance(error, FileNotFoundError) else get_first_line(error)
        raise KltsError(f"{label}: {getattr(error, 'strerror', None) or default}") from error


def is_url(path: str | Path) -> bool:
    return "://" in str(path)


def is_directory(path: str | Path) -> bool:
    with _convert_listing_errors(path) as (filesystem, name):
        return not str(path).startswith("http") and filesystem.isdir(name)  # any web page would count as one


def find_files(directory: str | Path, pattern: str) -> list[str]:
    """Returns the sorted paths or URLs under `directory` that match the glob `pattern`."""
    if not is_url(directory):
        return sorted(map(str, Path(directory).glob(pattern)))
    with _convert_listing_errors(directory) as (filesystem, name):
        return sorted(map(filesystem.unstrip_protocol, filesystem.glob(f"{name.rstrip('/')}/{pattern}")))


def find_relative_files(url: str) -> list[str]:
    """Returns the paths of all files under `url`, relative to it."""
    with _convert_listing_errors(url) as (filesystem, name):
        return [path.removeprefix(name).lstrip("/") for path in filesystem.find(name)]


def _get_filesystem(path: str | Path, label: str) -> tuple[Any, str]:
    try:
        # A local name may contain characters that fsspec would parse as a URL chain.
        return fsspec.url_to_fs(path) if is_url(path) else (fsspec.filesystem("file"), str(path))
    except (ImportError, ValueError) as error:
        raise KltsError(f"{label}: {get_first_line(error)}") from error


@contextlib.contextmanager
def _convert_listing_errors(path: str | Path) -> Iterator[tuple[Any, str]]:
    located = _get_filesystem(path, str(path))
    try:
        yield located
    except Exception as error:  # each driver has its own errors for credentials and the network
        raise KltsError(f"{path}: {get_first_line(error)}") from error


def _get_format_suffix(path: str | Path) -> str:
    name = PurePosixPath(str(path).lower())
    is_compressed = name.suffix not in _UNSUPPORTED_FORMATS and infer_compression(name.name)
    return (name.with_suffix("") if is_compressed else name).suffix


def _decode(file: BinaryIO, errors: str = "strict") -> TextIO:
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors=errors, newline="")


def _parse_text(file: TextIO, suffix: str, mapper: FieldMapper) -> Iterator[NumberedRecord]:
    start = file.read(2**16).lstrip()
    file.seek(0)
    if not start:
        return iter([])
    if suffix in (".csv", ".tsv") or (start[0] not in "[{" and suffix not in (".json", ".jsonl")):
        return parse_table(file, mapper)
    # An object that an editor has formatted over several lines is parsed like an array.
    is_multiline = start[0] == "[" or start.partition("\n")[0].strip().endswith(("{", "[", ","))
    return parse_json_values(file) if is_multiline else parse_json_lines(file)


def _parse_parquet(file: BinaryIO) -> Iterator[NumberedRecord]:
    import pyarrow.parquet  # slow to import

    number = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256):
            for record in batch.to_pylist():
                number += 1
                yield number, record
    except pyarrow.ArrowException as error:
        raise ParseError(number + 1, f"not valid Parquet: {get_first_line(error)}") from error


def _find_undecodable_line(path: str | Path) -> int:
    with open_binary(path, str(path)) as file:
        text = _decode(file, "surrogateescape")
        lines = iter(lambda: text.readline(MAX_RECORD_CHARACTERS), "")
        return next((number for number, line in enumerate(lines, 1) if re.search("[\udc80-\udcff]", line)), 1)
