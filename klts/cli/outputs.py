"""Data goes to standard output, and progress and messages to standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import MofNCompleteColumn, Progress

from klts.storage.files import format_json_line

_STDERR_CONSOLE = Console(stderr=True)


def is_terminal() -> bool:
    return sys.stdout.isatty()


def print_json(record: dict[str, Any]) -> None:
    """As UTF-8, whatever the locale."""
    sys.stdout.buffer.write(format_json_line(record).encode())
    sys.stdout.buffer.flush()


def print_over_progress(*renderables: RenderableType) -> None:
    """Standard output and the progress bar may share a terminal; then the bar's console must do it."""
    (_STDERR_CONSOLE if sys.stderr.isatty() else Console()).print(*renderables)


def print_result(data: dict[str, Any], rendered: RenderableType) -> None:
    if is_terminal():
        Console().print(rendered)
    else:
        print_json(data)


@contextlib.contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of (done, total). The bar is drawn only on a terminal."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    options = {"transient": True, "redirect_stdout": False, "disable": not sys.stderr.isatty()}
    with Progress(*columns, console=_STDERR_CONSOLE, speed_estimate_period=600, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
