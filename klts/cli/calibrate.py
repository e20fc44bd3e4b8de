"""klts calibrate."""

from typing import Any

import click

from klts.cli import flags

_EXAMPLES = """
klts calibrate qa.jsonl --model google/flan-t5-small
"""


@click.command(cls=flags.GinCommand, epilog=flags.format_examples(_EXAMPLES))
@click.argument("file")
@flags.model
@flags.sampling
@flags.data
def command(file: str, **given: Any) -> None:
    """Show how much the source matters, and recommend a sigma.

    It takes 48 records from all over FILE, or with --limit the first so many. The result is JSON when piped.
    """
    import dataclasses
    import itertools

    from klts.cli import inputs, outputs
    from klts.evaluation.calibration import DEFAULT_EXAMPLES, calibrate
    from klts.report import terminal
    from klts.sampler import Sampler

    max_count = given.get("limit", DEFAULT_EXAMPLES)
    examples = inputs.open_input(file, **flags.pop_options(given, *flags.DATA))
    indices = {i * examples.count // max_count for i in range(max_count)}
    selected = [example for i, example in enumerate(examples) if i in indices]
    sampler = Sampler.from_pretrained(**flags.pop_options(given, *flags.MODEL), lazy=True)
    total, done = len(selected) * given.get("num_samples", 1), itertools.count(1)
    with outputs.show_progress("Measuring") as bar:
        result = calibrate(sampler, selected, progress=lambda count: bar(next(done), total), **given)
    outputs.print_result(dataclasses.asdict(result), terminal.render_calibration(result))
