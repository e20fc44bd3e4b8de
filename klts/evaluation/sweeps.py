"""Generates and scores every example at every setting of a grid, in a directory from which it resumes."""

import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from klts import migrations
from klts.config import SETTING_NAMES, Options, Setting, split_keywords
from klts.errors import KltsError
from klts.evaluation.grids import Grid, GridPoint, expand_grid
from klts.evaluation.scoring import as_scorable, score_examples, score_in_chunks, validate_responses
from klts.evaluation.summary import MetricAccumulator, warn_of_unscored
from klts.generation_stats import GenerationStats
from klts.identity import identify_function
from klts.judging.model_judge import find_judge
from klts.judging.verdicts import Judge, verify_judge
from klts.runs import StoredRun
from klts.sampler import Sampler
from klts.storage.files import format_json_line, lock_output, write_atomically, write_json
from klts.storage.manifests import init_run_directory, read_manifest
from klts.storage.record_log import Record, RecordLog
from klts.text.examples import Example, as_examples, digest_examples
from klts.text.fields import merge_fields

MANIFEST, SAMPLES, RESULTS = "sweep.json", "samples.jsonl", "results.json"
TABLE, REPORT = "table.csv", "report.html"
PLOTS = {name: f"attribution_{name}" for name in ("var_rank", "self_bleu4", "prompt_self_bleu4")}
PLOT_FORMATS = ("png", "svg", "pdf")
_OWNED_NAMES = [
    SAMPLES,
    RESULTS,
    TABLE,
    REPORT,
    *(f"{stem}.{kind}" for stem in PLOTS.values() for kind in PLOT_FORMATS),
]
DEFAULT_GRID, DEFAULT_SAMPLES = "quick", 2
_ADDED_FIELDS = ("setting_index", "attribution")
_LOG = logging.getLogger("klts")


def sweep(
    sampler: Sampler,
    examples: Iterable[Any],
    output: str | Path,
    *,
    grid: Grid | str = DEFAULT_GRID,
    judge: str | Path | Judge | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
    **keywords: Any,
) -> list[Record]:
    """Returns a row of metrics for each setting.

    Args:
      sampler: the model.
      examples: records, as for `Sampler.generate`.
      output: a directory. A second call with the same arguments continues where the first stopped.
      grid: groups of settings by name, or a gin file that sets GRID.
      judge: as for `klts.evaluate`.
      overwrite: replaces a sweep that is in `output`.
      progress: called with the number of finished samples and their total.
      **keywords: those of `Sampler.generate`, for whatever the grid leaves unset.
    """
    if jax.process_count() > 1:
        raise KltsError("a sweep runs in one process, on all of its devices")
    shared, options = split_keywords({"num_samples": DEFAULT_SAMPLES} | keywords)
    points, validated, directory = expand_grid(grid, shared), list(as_examples(examples)), Path(output)
    if not validated:
        raise KltsError("there are no examples to sweep")
    if (directory / MANIFEST).is_file() and not overwrite:
        options = migrations.apply_stored_defaults(options, read_manifest(directory / MANIFEST), sampler.model)
    options = sampler.resolve_judge(options)
    sampler.requests.validate_examples(validated, options)
    settings = list(dict.fromkeys(point.setting for point in points))  # groups may share a setting
    scorer = find_judge(judge, None, sampler)
    manifest = _build_manifest(sampler, validated, points, options, scorer)
    # An earlier result is not deleted for a model or a judge that cannot load.
    _ = sampler.params
    if overwrite:
        verify_judge(scorer)
    if shared and points == expand_grid(grid, {}):
        _LOG.warning(f"{', '.join(shared)}: this changes none of the grid's settings")

    with lock_output(directory / SAMPLES):
        migrate = functools.partial(migrations.migrate_settings, model=sampler.model)
        init_run_directory(directory / MANIFEST, manifest, _OWNED_NAMES, overwrite, migrate)
        run = StoredRun(directory / SAMPLES, sampler, validated, settings, options, _ADDED_FIELDS)
        run.resume()
        total = len(validated) * len(settings) * options.num_samples
        if run.done_count < total or not (directory / RESULTS).is_file():
            _migrate_scores(directory, scorer)
            _generate_and_score(run, len(settings), total, scorer, progress)
            _write_results(directory, points)
        for notice in GenerationStats.from_records(run.log.iter_records()).format_notices():
            _LOG.warning(notice)
        warn_of_unscored(sum(record["attribution"] is None for record in run.log.iter_records()))
        return json.loads((directory / RESULTS).read_bytes())


def score_sweep(
    records: list[Record], points: list[GridPoint], directory: Path, run: Record, judge: Judge
) -> list[Record]:
    """Like `sweep`, for `records` that exist and have a `setting_index`. `run` has the manifest's other fields."""
    examples = [as_scorable(record, f"sample {i + 1}") for i, record in enumerate(records)]
    manifest = run | {"judge": identify_function(judge), "input": digest_examples(examples)}
    manifest |= {"grid": [{"group": point.group, **point.setting.record()} for point in points]}
    with lock_output(directory / SAMPLES):
        init_run_directory(directory / MANIFEST, manifest, _OWNED_NAMES, False, lambda stored, expected: stored)
        if not (directory / RESULTS).is_file():
            scored = (e.record() | {"attribution": score} for e, score in score_examples(examples, judge))
            write_atomically(directory / SAMPLES, (format_json_line(record).encode() for record in scored))
            _write_results(directory, points)
        return json.loads((directory / RESULTS).read_bytes())


def describe_best_setting(rows: list[Record]) -> str:
    """Names the row with the most usable responses; attribution decides a tie. Returns "" if no row has that metric."""
    scored = [row for row in rows if row.get("usable") is not None]
    if not scored:
        return ""
    best = max(scored, key=lambda row: (row["usable"], row["attribution"]))
    name, (low, high) = ", ".join(filter(None, [best["group"], best["label"]])), best["intervals"]["usable"]
    count = f"{best['usable']:.2f} usable responses of {best['samples'] // best['examples']} per example"
    return f"{name}, with {count} (95% interval {low:.2f} to {high:.2f})"


def load_accumulators(directory: Path) -> list[MetricAccumulator]:
    """Returns one for each distinct setting of a finished sweep, in the order of `setting_index`."""
    accumulators: dict[int, MetricAccumulator] = {}
    for record in RecordLog(directory / SAMPLES).iter_records():
        accumulator = accumulators.setdefault(record["setting_index"], MetricAccumulator())
        accumulator.add(Example.from_record(record), record["attribution"])
    return list(accumulators.values())


def _build_manifest(
    sampler: Sampler, examples: list[Example], points: list[GridPoint], options: Options, judge: Judge
) -> Record:
    metadata = sampler.requests.get_run_metadata(
        sampler.requests.create_prompt_builder(options).template, Setting(), options
    )
    return {
        **{name: value for name, value in metadata.items() if name not in (*SETTING_NAMES, "defaults")},
        "judge": identify_function(judge),
        "examples": len(examples),
        "input": digest_examples(examples),
        "grid": [{"group": point.group, **point.setting.record()} for point in points],
    }


def _migrate_scores(directory: Path, judge: Judge) -> None:
    """Judges the stored samples again if the judge's method has changed, so that one table never mixes two."""
    manifest, name = read_manifest(directory / MANIFEST), identify_function(judge)
    if migrations.has_judge_changed(manifest["judge"], name):
        records = list(RecordLog(directory / SAMPLES).iter_records())
        scored = score_examples(map(Example.from_record, records), judge)
        lines = [format_json_line(r | {"attribution": score}) for r, (_, score) in zip(records, scored, strict=True)]
        write_atomically(directory / SAMPLES, map(str.encode, lines))
        write_json(directory / MANIFEST, manifest | {"judge": name})


def _generate_and_score(
    run: StoredRun, setting_count: int, total: int, judge: Judge, progress: Callable[[int, int], None]
) -> None:
    progress(run.done_count, total)
    # Progress counts half of a sample when it is generated, and half when it is scored.
    half_counts, sample_indices = itertools.count(2 * run.done_count + 1), itertools.count(run.done_count)

    def advance(count: int = 1) -> None:
        progress(min(next(half_counts) // 2, total), total)

    for window in run.generate_windows(advance):
        scorable, samples = [as_scorable(sample, sample.example.origin) for sample in window], iter(window)
        validate_responses(scorable, judge)
        for chunk in score_in_chunks(scorable, judge):
            records = []
            for _, fields in chunk:
                setting_index = next(sample_indices) // run.options.num_samples % setting_count
                added = dict(zip(_ADDED_FIELDS, [setting_index, fields["attribution"]], strict=True))
                records.append(merge_fields(next(samples).record(), added))
                advance()
            run.log.append(records)


def _write_results(directory: Path, points: list[GridPoint]) -> None:
    settings = list(dict.fromkeys(point.setting for point in points))
    summaries, rows = [accumulator.summarize() for accumulator in load_accumulators(directory)], []
    for group, label, setting in points:
        names = {"group": group, "label": label, "setting_index": settings.index(setting)}
        rows.append(names | setting.record() | summaries[settings.index(setting)])
    write_json(directory / RESULTS, rows)
