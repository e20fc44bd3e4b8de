"""The `klts` command. JAX is imported only when a command runs, so that `--help` is fast."""

import gc
import logging
import os
import sys

import click

from klts.cli import calibrate, convert, evaluate, finetune, generate, serve, sweep, view
from klts.cli.allocator import configure_malloc
from klts.errors import KltsError, get_first_line
from klts.signals import Terminated, raise_on_sigterm
from klts.text.escaping import escape_controls
from klts.version import VERSION

_OUT_OF_MEMORY_MESSAGES = ("RESOURCE_EXHAUSTED", "Out of memory")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="klts")
def cli() -> None:
    """KL-divergence guided temperature sampling. Run `klts generate` alone for a demo."""


for _module in (generate, serve, view, evaluate, sweep, calibrate, finetune, convert):
    cli.add_command(_module.command, _module.__name__.rpartition(".")[2])


def main(arguments: list[str] | None = None) -> int:
    """Runs a command and returns its exit status. An error that the user can fix is one line, with no traceback."""
    logging.getLogger("klts").handlers = [_MessageHandler()]
    if arguments is None:  # the process is klts's own
        configure_malloc()
        gc.set_threshold(100_000)  # imports, which are most of a short run, create many objects and little garbage
    if "" not in sys.path:
        sys.path.append("")  # last, so that --judge module:function finds a file here and shadows nothing
    given_flags: dict[str, object] = {}  # `GinCommand` fills it
    try:
        with raise_on_sigterm():
            cli.main(arguments, "klts", standalone_mode=False, obj=given_flags)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        return _report_failure(error.format_message(), 2)
    except KltsError as error:
        return _report_failure(str(error), 2)
    except (click.Abort, KeyboardInterrupt):
        return _report_failure(f"interrupted{_get_resume_advice(given_flags)}", 130)
    except Terminated:
        return _report_failure(f"terminated{_get_resume_advice(given_flags)}", 143)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return 1
    except OSError as error:
        problem = f"{error.filename or 'output'}: {error.strerror or get_first_line(error)}"
        return _report_failure(problem + (_get_resume_advice(given_flags) if given_flags.get("overwrite") else ""), 1)
    except (MemoryError, RuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and not any(text in str(error) for text in _OUT_OF_MEMORY_MESSAGES):
            raise
        return _report_failure(
            "out of memory; try a lower --kv-cache-bytes or --max-input-tokens, or --shard-weights", 1
        )
    return 0


def _get_resume_advice(given_flags: dict[str, object]) -> str:
    if not given_flags.get("output"):
        return "; a run with --output can be continued" if "output" in given_flags else ""
    return f"; to continue, run the same command{' without --overwrite' if given_flags.get('overwrite') else ' again'}"


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_message(record.getMessage())


def _print_message(message: str) -> None:
    print(f"klts: {escape_controls(' '.join(message.splitlines()))}", file=sys.stderr)


def _report_failure(message: str, status: int) -> int:
    _print_message(message)
    return status
