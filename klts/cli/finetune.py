"""klts finetune."""

from pathlib import Path
from typing import Any

import click

from klts.cli import flags
from klts.defaults import DEFAULT_MODEL, TRAINING_DEFAULTS

_EXAMPLES = """
klts finetune train.jsonl --model google/flan-t5-small --output tuned
"""


@click.command(cls=flags.GinCommand, epilog=flags.format_examples(_EXAMPLES))
@click.argument("file")
@click.option("--output", type=flags.PATH, required=True, help="A directory. The same command again resumes it.")
@flags.model
@click.option(
    "--source-dropout",
    type=float,
    help=f"The fraction of examples trained on without their source. [default: {TRAINING_DEFAULTS['source_dropout']}]",
)
@click.option("--validation", metavar="FILE", help="Records to validate on. [default: 5% of FILE, held out]")
@click.option("--steps", type=int, help="[default: one pass over FILE]")
@click.option(
    "--batch-size", type=int, help=f"Examples in memory at once. [default: {TRAINING_DEFAULTS['batch_size']}]"
)
@click.option("--accumulate", type=int, help=f"Batches in one step. [default: {TRAINING_DEFAULTS['accumulate']}]")
@click.option(
    "--learning-rate", type=float, help=f"Adam's, at its peak. [default: {TRAINING_DEFAULTS['learning_rate']}]"
)
@click.option(
    "--max-target-tokens",
    type=int,
    help=f"Longer references are cut. [default: {TRAINING_DEFAULTS['max_target_tokens']}]",
)
@click.option(
    "--save-every",
    type=int,
    help=f"Steps between checkpoints and validations. [default: {TRAINING_DEFAULTS['save_every']}]",
)
@flags.seed
@flags.data
@flags.overwrite
def command(file: str, output: Path, **given: Any) -> None:
    """Train a model on the references in FILE, sometimes without the source.

    That teaches it a sensible guess for the source-free stream. The directory loads in klts and in transformers.
    """
    from klts.cli import inputs, outputs
    from klts.report import terminal
    from klts.training.finetune import finetune

    data = flags.pop_options(given, *flags.DATA)
    examples = inputs.open_input(file, **data)
    if "validation" in given:
        data.pop("limit", None)
        given["validation"] = inputs.open_input(given["validation"], **data)
    with outputs.show_progress("Training") as bar:
        history = finetune(given.pop("model", DEFAULT_MODEL), examples, output, progress=bar, **given)
    outputs.print_result({"history": history}, terminal.render_history(history))
