"""klts evaluate."""

from pathlib import Path
from typing import Any

import click

from klts.cli import flags

_EXAMPLES = """
klts evaluate samples.jsonl --cite --output scored.jsonl
klts evaluate t5x_output/
"""


@click.command(cls=flags.GinCommand, epilog=flags.format_examples(_EXAMPLES))
@click.argument("file")
@flags.judge
@flags.cite
@flags.field
@click.option("--output", type=flags.PATH, help="The records, each with its attribution. The same command resumes it.")
@flags.overwrite
def command(file: str, overwrite: bool, output: Path | None = None, **given: Any) -> None:
    """Score the samples in FILE for usable answers, attribution and diversity.

    FILE may be what T5X's infer.py or eval.py wrote, or their directory. Records from other systems need only a source
    and a response. The summary is JSON when piped.
    """
    from klts.cli.evaluation import evaluate

    evaluate(file, output, overwrite, given)
