"""klts view."""

from pathlib import Path
from typing import Any

import click

from klts.cli import flags

_EXAMPLES = """
klts view samples.jsonl --limit 20
klts view t5x_output/ --html samples.html
"""


@click.command(cls=flags.GinCommand, epilog=flags.format_examples(_EXAMPLES))
@click.argument("file", metavar="SAMPLES")
@click.option("--html", type=flags.PATH, help="Write one page, and not to the terminal.")
@click.option("--limit", type=click.IntRange(min=1), help="Show only the first so many samples.")
@flags.field
@flags.overwrite
def command(file: str, overwrite: bool, html: Path | None = None, limit: int | None = None, **given: Any) -> None:
    """Show stored samples, with each token coloured by its temperature.

    SAMPLES is a file of `klts generate`, a sweep's directory, or what T5X's infer.py or eval.py wrote.
    """
    import itertools

    from rich.console import Console

    from klts.cli import inputs
    from klts.compat.output_rows import find_output_files
    from klts.errors import KltsError
    from klts.report import terminal
    from klts.storage import files
    from klts.views.html import render_samples
    from klts.views.records import as_viewable

    files.refuse_same_file(find_output_files(file), [html])
    records = map(as_viewable, itertools.islice(inputs.open_samples(file, **given), limit))
    if html is None:
        for rendered in terminal.iter_rendered_examples(records):
            Console().print(rendered)
        return Console().print(terminal.render_legend())
    page = [render_samples(records).encode()]
    with files.lock_output(html):
        if html.is_dir() or (html.is_file() and not overwrite and not files.has_content(html, page)):
            raise KltsError(f"{html} exists; {files.OVERWRITE_ADVICE}")
        files.write_atomically(html, page)
