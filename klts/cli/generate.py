"""klts generate."""

from typing import Any

import click

from klts.cli import flags

_EXAMPLES = """
klts generate --source "The ferry leaves at 7:40." --query "When does it leave?"
klts generate qa.jsonl --select --num-samples 4 --cite --html answers.html
klts generate qa.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --output samples.jsonl
"""


@click.command(cls=flags.GinCommand, epilog=flags.format_examples(_EXAMPLES))
@click.argument("file", required=False)
@click.option("--source", help="The text to answer from or to summarize, in place of FILE.")
@click.option("--source-file", metavar="FILE", help="The same, from a text file.")
@click.option("--query", help="The question about it.")
@flags.model
@flags.guidance
@flags.sampling
@flags.selection
@flags.cite
@flags.judge
@flags.data
@click.option("--compare", is_flag=True, help="Generate baseline samples too, and show both side by side.")
@click.option("--show-prompts", is_flag=True, help="Show each record's two prompts, and generate nothing.")
@click.option("--output", type=flags.PATH, help="A JSON Lines file. The same command again resumes it.")
@click.option("--html", type=flags.PATH, help="Also write the samples in colour, as one page.")
@click.option("--csv", type=flags.PATH, help="Also write the responses for a spreadsheet.")
@flags.overwrite
@click.option("--distributed", is_flag=True, help="Share the work with other processes (jax.distributed).")
@click.option("--coordinator", metavar="HOST:PORT", help="For --distributed, where JAX cannot detect it.")
@click.option("--num-processes", type=int, help="Likewise.")
@click.option("--process-id", type=int, help="Likewise.")
def command(file: str | None = None, **given: Any) -> None:
    """Generate guided samples for the records of FILE, or with no input run a demo.

    FILE is JSON Lines, a JSON array, CSV, TSV or Parquet; - is standard input. A record has a source, and may have
    an id, a query, a history (or messages in place of both), a system prompt and a reference.
    """
    from klts.cli.generation import generate

    generate(file, given)
