"""Handles SIGTERM like Ctrl-C, and defers both during an update that must complete."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Terminated(SystemExit):
    """The process received SIGTERM. Uncaught, it exits with the shell's status for that signal."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextlib.contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """Converts SIGTERM to `Terminated`, so that cleanup runs, unless the program has its own handler."""

    def raise_terminated(*_: Any) -> None:
        raise Terminated

    with _set_handler([signal.SIGTERM] * (signal.getsignal(signal.SIGTERM) == signal.SIG_DFL), raise_terminated):
        yield


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Delivers SIGINT and SIGTERM only after the block."""
    received: list[int] = []
    try:
        with _set_handler([signal.SIGINT, signal.SIGTERM], lambda number, _: received.append(number)):
            yield
    finally:
        for number in received[:1]:
            signal.raise_signal(number)


@contextlib.contextmanager
def _set_handler(numbers: list[signal.Signals], handler: Callable[[int, Any], None]) -> Iterator[None]:
    # Only the main thread receives signals, and a handler that C code installed cannot be restored.
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = {n: signal.signal(n, handler) for n in numbers if is_main_thread and signal.getsignal(n) is not None}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)
