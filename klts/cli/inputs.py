"""Turns the input flags into examples, all validated before any model loads."""

import itertools
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import click

from klts.cli import flags
from klts.compat.output_rows import find_output_files, read_samples
from klts.errors import KltsError
from klts.text import datasets
from klts.text.examples import Example
from klts.text.files import is_directory, is_url, open_binary, read_examples


class Input:
    """Examples that can be iterated repeatedly without being held in memory. `read` starts one pass."""

    def __init__(self, read: Callable[[], Iterable[Example]], label: str) -> None:
        self._read, self._label = read, label
        self.count = sum(1 for _ in read())
        if not self.count:
            raise KltsError(f"{label} has no records")

    def __iter__(self) -> Iterator[Example]:
        count = 0
        for example in itertools.islice(self._read(), self.count):
            count += 1
            yield example
        if count < self.count:
            raise KltsError(f"{self._label} changed during the run: it had {self.count:,} records, and now {count:,}")


def open_input(
    file: str,
    field: tuple[str, ...] = (),
    limit: int | None = None,
    dataset: str | None = None,
    passages: str | None = None,
    **xlsum_options: Any,
) -> Input:
    if (dataset == "qrecc") != (passages is not None):
        raise KltsError("--dataset qrecc and --passages go together")
    if xlsum_options and dataset != "xlsum":
        raise KltsError("--language and --split are for --dataset xlsum")
    if field and dataset:
        raise KltsError(f"--field does not apply to --dataset {dataset}, whose fields are fixed")
    label, path = "standard input" if file == "-" else file, _make_seekable(file)
    if dataset == "xlsum":
        return Input(lambda: itertools.islice(datasets.read_xlsum(path, **xlsum_options), limit), label)
    if passages is None:
        return Input(lambda: read_examples(path, flags.parse_field_mappings(field), label, limit), label)
    examples, dropped = datasets.read_qrecc(path, passages)
    counts = ", ".join(f"{dropped[name]} where {reason}" for name, reason in datasets.QRECC_FILTERS.items())
    logging.getLogger("klts").warning(f"QReCC: kept {len(examples)} turns, and dropped {counts}")
    return Input(lambda: examples[:limit], label)


def open_samples(file: str, field: tuple[str, ...] = ()) -> Input:
    """Opens records with responses, or the file or directory that T5X wrote."""
    label, mappings = "standard input" if file == "-" else file, flags.parse_field_mappings(field)
    paths = {name if name != "-" else label: str(_make_seekable(name)) for name in find_output_files(file)}
    return Input(lambda: (e for name, path in paths.items() for e in read_samples(path, mappings, name)), label)


def _make_seekable(file: str) -> str | Path:
    """The input is read several times, so a pipe or a remote file is first copied to a temporary directory."""
    is_pipe = file == "-" or (os.path.exists(file) and not os.path.isfile(file) and not os.path.isdir(file))
    if not is_pipe and (not is_url(file) or is_directory(file)):
        return file
    context = click.get_current_context()
    copy = Path(context.with_resource(tempfile.TemporaryDirectory()), PurePosixPath(file.partition("?")[0]).name)
    source = sys.stdin.buffer if file == "-" else context.with_resource(_open_stream(file))
    with copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    return copy


def _open_stream(file: str) -> Any:
    return open_binary(file, file, decompress=False) if is_url(file) else open(file, "rb")
