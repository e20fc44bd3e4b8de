"""Implements `klts evaluate`."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from klts.cli import flags, outputs
from klts.cli.inputs import Input, open_samples
from klts.compat.output_rows import find_output_files
from klts.config import SETTING_NAMES
from klts.errors import KltsError
from klts.evaluation.scoring import as_scorable, score_in_chunks, validate_responses
from klts.evaluation.summary import MetricAccumulator, warn_of_unscored
from klts.identity import identify_function
from klts.judging.model_judge import find_judge
from klts.judging.verdicts import Judge
from klts.migrations import has_format_1_identity, has_judge_changed
from klts.report import terminal
from klts.storage.files import lock_output, refuse_same_file
from klts.storage.record_log import ExpectedRecord, Record, RecordLog
from klts.text.examples import Example
from klts.text.fields import merge_fields, rename_conflicting_fields
from klts.views.labels import identify_setting, label_settings


def evaluate(file: str, output: Path | None, overwrite: bool, given: dict[str, Any]) -> None:
    """`given` holds the other flags that were set."""
    refuse_same_file([file, *find_output_files(file)], [output])
    if output and output.is_dir():
        raise KltsError(f"--output {output}: it takes a JSON Lines file, not a directory")
    if given["cite"] and not output:
        raise KltsError("--cite adds sentences to each record, so it needs --output")
    examples = open_samples(file, **flags.pop_options(given, "field"))
    for example in examples:
        as_scorable(example, example.origin)
    judge = find_judge(given.get("judge"), given.get("judge_format"))
    validate_responses(examples, judge)
    judge_name, overall = identify_function(judge), MetricAccumulator()
    by_setting: dict[str, MetricAccumulator] = collections.defaultdict(MetricAccumulator)
    distinct_settings = {}
    with lock_output(output) if output else contextlib.nullcontext(), outputs.show_progress("Judging") as update_bar:
        scored = _score_or_resume(examples, judge, RecordLog(output) if output else None, overwrite, given["cite"])
        for done_count, (example, fields) in enumerate(scored, 1):
            attribution, judge_name = fields["attribution"], fields["judge"]
            overall.add(example, attribution)
            if isinstance(settings := example.extra.get("settings"), dict) and {"klts", *SETTING_NAMES} <= set(
                settings
            ):
                by_setting[key := identify_setting(settings)].add(example, attribution)
                distinct_settings[key, settings["sigma"]] = settings
            update_bar(done_count, examples.count)
    summary = overall.summarize() | {"judge": judge_name}
    if len(by_setting) > 1:  # the pooled metrics would mislead
        labels = label_settings(distinct_settings.values())
        summary["by_setting"] = {labels[key]: accumulator.summarize() for key, accumulator in by_setting.items()}
    outputs.print_result(summary, terminal.render_summary(summary))
    warn_of_unscored(overall.unscored_count)


def _score_or_resume(
    examples: Input, judge: Judge, log: RecordLog | None, overwrite: bool, cite: bool
) -> Iterator[tuple[Example, Record]]:
    """Yields each example with the fields that it gains, which are read from `log` or else appended to it."""
    judge_name, added_names = identify_function(judge), ["attribution", *["sentences"] * cite, "judge"]

    def diff_settings(stored: Record) -> str:
        if stored["judge"] != judge_name and not has_format_1_identity(stored["judge"], judge_name):
            return f"judge was {stored['judge']!r}, is now {judge_name!r}"
        return "" if list(stored)[-len(added_names) :] == added_names else f"cite was {not cite}, is now {cite}"

    remaining = iter(examples)
    if log and not overwrite:
        done_count = log.verify(
            ExpectedRecord(rename_conflicting_fields(example.record(), added_names), diff_settings)
            for example in examples
        )
        log.truncate_partial_line()
        # One file never mixes two methods, so an unfinished one is judged again from the start.
        overwrite = 0 < done_count < examples.count and has_judge_changed(next(log.iter_records())["judge"], judge_name)
        if not overwrite:
            yield from zip(itertools.islice(remaining, done_count), log.iter_records(), strict=True)
    for index, chunk in enumerate(score_in_chunks(remaining, judge, cite)):
        scored = [(example, fields | {"judge": judge_name}) for example, fields in chunk]
        if log:
            if overwrite and index == 0:  # only now, so that nothing is deleted for a judge that cannot load
                log.delete()
            log.append(merge_fields(example.record(), fields) for example, fields in scored)
        yield from scored
