"""Atomic writes, and the lock and overwrite rules of every output."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from klts.errors import KltsError

OVERWRITE_ADVICE = "choose another name, or pass --overwrite to replace it"
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


def format_json_line(record: dict[str, Any]) -> str:
    """Returns strict JSON, with terminal control characters and Unicode line separators escaped."""
    return json.dumps(record, ensure_ascii=False, allow_nan=False).translate(_ESCAPES) + "\n"


def is_special_file(path: Path) -> bool:
    """Whether `path` is a pipe or a device, such as /dev/stdout."""
    return path.exists() and not path.is_file() and not path.is_dir()


def refuse_same_file(inputs: Iterable[str | Path | None], outputs: Iterable[Path | None]) -> None:
    """Raises if an output is also an input or another output."""
    seen = [Path(path) for path in inputs if path]
    for output in filter(None, outputs):
        for other in seen:
            if output.resolve() == other.resolve() or (output.is_file() and other.exists() and output.samefile(other)):
                raise KltsError(f"{output} and {other} are the same file; write to another")
        seen.append(output)


@contextlib.contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then replaces `path` atomically. The caller holds the lock on `path`.

    The path is in a directory of its own, since some writers put temporary files beside their output.
    """
    if is_special_file(path):
        yield path
        return
    target = path.resolve()  # a symbolic link stays one
    remove_staging_directory(target)
    staged = _get_staging_directory(target) / target.name
    staged.parent.mkdir(parents=True)
    try:
        staged.touch()
        mode = staged.stat().st_mode  # the umask's, which a writer that renames its own file would lose
        yield staged
        staged.chmod(mode)
        staged.replace(target)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        remove_staging_directory(target)


def remove_staging_directory(path: Path) -> None:
    """Removes what a killed `stage_file(path)` left."""
    shutil.rmtree(_get_staging_directory(path.resolve()), ignore_errors=True)


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    with stage_file(path) as staged, staged.open("wb") as file:
        file.writelines(chunks)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, [json.dumps(value, indent=2, allow_nan=False).encode(), b"\n"])


def has_content(path: Path, chunks: Iterable[bytes]) -> bool:
    """Whether the file at `path` is exactly the concatenation of `chunks`."""
    with path.open("rb") as file:
        return all(file.read(len(chunk)) == chunk for chunk in chunks) and not file.read(1)


@contextlib.contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Refuses a second run that writes `path`, under any symbolic link. The lock ends with its process."""
    if is_special_file(path):
        yield
        return
    lock = filelock.FileLock(get_hidden_sibling(path, "lock"), blocking=False)
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise KltsError(f"another run is writing {path}") from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


def get_hidden_sibling(path: Path, extension: str) -> Path:
    """Returns `.NAME.extension` beside the file that `path` resolves to."""
    target = path.resolve()
    return target.with_name(f".{target.name}.{extension}")


def _get_staging_directory(path: Path) -> Path:
    return get_hidden_sibling(path, "partial")
