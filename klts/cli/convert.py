"""`klts convert`."""

from pathlib import Path

import click

from klts.cli import flags


@click.command("convert")
@click.argument("model")
@click.argument("output", metavar="DIR", type=click.Path(path_type=Path))
@flags.vocabulary
@click.option("--revision", help="A branch, tag or commit of a model on the hub.")
def command(model: str, output: Path, vocabulary: str | None, revision: str | None) -> None:
    """Convert a T5 between Hugging Face and T5X.

    A hub name or Hugging Face directory becomes a T5X checkpoint, with DIR/model.gin and a vocabulary. A T5X
    checkpoint, or the latest one in a run's directory, becomes a Hugging Face directory. MODEL may be a gs:// URL.
    """
    from klts.compat.convert import convert

    layout = convert(model, output, vocabulary, revision)
    usage = f"--gin_file={output / 'model.gin'}" if layout == "T5X" else f"--model {output}"
    click.echo(f"Wrote a {layout} checkpoint. Use it with {usage}", err=True)
