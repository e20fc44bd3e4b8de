"""klts sweep."""

from pathlib import Path
from typing import Any

import click

from klts.cli import flags

_EXAMPLES = """
klts sweep qa.jsonl --sigma 0.1,0.3,1 --output sweep
klts sweep qa.jsonl --gin_file configs/paper.gin --output paper
"""


@click.command(cls=flags.GinCommand, epilog=flags.format_examples(_EXAMPLES))
@click.argument("file")
@click.option("--output", type=flags.PATH, required=True, help="A directory. The same command again resumes it.")
@click.option("--grid", hidden=True)  # so that GRID is a macro
@click.option("--sigma", metavar="LIST", help="Values to compare with plain top-p, such as 0.1,0.3,1.")
@flags.model
@flags.judge
@flags.sampling
@flags.data
@flags.overwrite
def command(file: str, output: Path, **given: Any) -> None:
    """Plot attribution against diversity over a grid of settings.

    The default is a quick grid of 10 settings, with 2 samples of each record. --gin_file configs/paper.gin
    has the paper's 60, and configs/guides.gin compares all guides.
    """
    import logging

    from klts.cli import inputs, outputs
    from klts.evaluation import sweeps
    from klts.evaluation.grids import build_sigma_grid
    from klts.judging.model_judge import find_judge
    from klts.report import terminal
    from klts.report.sweep import write_report
    from klts.sampler import Sampler
    from klts.storage.files import refuse_same_file

    if "sigma" in given:
        if "grid" in given:
            raise click.UsageError("--sigma replaces GRID; give one of them")
        given["grid"] = build_sigma_grid(_parse_sigmas(given.pop("sigma")))
    refuse_same_file([file], [output / name for name in (sweeps.SAMPLES, sweeps.TABLE, sweeps.RESULTS)])
    examples = inputs.open_input(file, **flags.pop_options(given, *flags.DATA))
    sampler = Sampler.from_pretrained(**flags.pop_options(given, *flags.MODEL), lazy=True)
    judge = find_judge(given.pop("judge", None), given.pop("judge_format", None), sampler)
    with outputs.show_progress("Sweeping") as bar:
        rows = sweeps.sweep(sampler, examples, output, judge=judge, progress=bar, **given)
    page = write_report(output)
    if outputs.is_terminal():
        outputs.print_over_progress(terminal.render_sweep(rows))
    for row in () if outputs.is_terminal() else rows:
        outputs.print_json(row)
    logging.getLogger("klts").warning(f"the report is {page}")
    if best := sweeps.describe_best_setting(rows):
        logging.getLogger("klts").warning(f"best setting: {best}")


def _parse_sigmas(text: str) -> list[float]:
    try:
        return [float(value) for value in text.split(",")]
    except ValueError as error:
        raise click.UsageError(f"--sigma takes numbers with commas between them, not {text!r}") from error
