"""Implements `klts generate`."""

import contextlib
import dataclasses
import logging
import math
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from rich.console import Console
from rich.live import Live
from rich.text import Text

from klts.backend.distributed import gather
from klts.cli import flags, outputs
from klts.cli.demo import DEMO_EXAMPLES, DEMO_SAMPLES
from klts.cli.exports import Exports
from klts.cli.inputs import Input, open_input
from klts.config import Options, Setting, split_keywords
from klts.errors import KltsError
from klts.generation_stats import GenerationStats
from klts.judging.model_judge import find_judge
from klts.judging.verdicts import verify_judge
from klts.report import terminal
from klts.runs import StoredRun
from klts.sampler import Sampler
from klts.storage.files import is_special_file, lock_output, refuse_same_file
from klts.storage.record_log import Record, RecordLog
from klts.text.escaping import escape_controls
from klts.text.examples import Example
from klts.text.files import read_text

_LOG = logging.getLogger("klts")


def generate(file: str | None, given: dict[str, Any]) -> None:
    """`given` holds the flags that were set."""
    compare, show_prompts, overwrite = (given.pop(name) for name in ("compare", "show_prompts", "overwrite"))
    output, export_paths = given.pop("output", None), flags.pop_options(given, "html", "csv")
    output = None if output == Path("-") else output
    template = given["template"] if os.path.isfile(given.get("template", "")) else None
    refuse_same_file([file, given.get("source_file"), template], [output, *export_paths.values()])
    _validate_output_paths(output, export_paths)
    cluster = flags.pop_options(given, "coordinator", "num_processes", "process_id")
    if given.pop("distributed") or cluster:
        _init_distributed(**cluster)
    examples, model = _open_examples(file, given), flags.pop_options(given, *flags.MODEL)
    if examples is None:
        examples, compare = Input(lambda: DEMO_EXAMPLES, "the demo"), True
        given.setdefault("num_samples", DEMO_SAMPLES)
    judge_format = given.pop("judge_format", None)
    values, options = split_keywords(given)
    setting = Setting(**values)
    if setting.sigma not in (None, setting.resolve_sigma(None).sigma) and setting.guide != "baseline":
        _LOG.warning(f"the guide {setting.guide} reads no sigma")
    settings = [dataclasses.replace(setting, guide="baseline", sigma=math.inf)] * compare + [setting]

    sampler = Sampler.from_pretrained(**model, lazy=True)
    if show_prompts:
        return _show_prompts(sampler, examples, options)
    if options.uses_judge or judge_format:
        options = dataclasses.replace(options, judge=find_judge(options.judge, judge_format, sampler))
    if jax.process_index() > 0:
        return _run_worker(sampler, examples, settings, options)
    with contextlib.ExitStack() as stack:
        # Samples for a pipe or a terminal are stored in a temporary file, for the exports and the summary.
        is_stored = output is not None and not is_special_file(output)
        path = output if output and is_stored else Path(stack.enter_context(tempfile.TemporaryDirectory()), "samples")
        run = StoredRun(path, sampler, examples, settings, options)
        exports, total = Exports(run.log, export_paths), examples.count * len(settings) * options.num_samples
        start: list[Any] | None = None
        try:
            stack.enter_context(lock_output(path))
            exports.lock(stack)
            if not overwrite:
                run.resume()
                exports.refuse_foreign_files()
            sampler.requests.validate_examples(examples, run.options)
            _ = sampler.params  # nothing is deleted for a model that cannot load
            if overwrite and options.uses_judge:
                verify_judge(options.judge)
            if overwrite:
                run.log.delete()
            if run.done_count < total:
                exports.delete()
            start = [run.done_count, run.options.max_new_tokens, run.options.max_input_tokens]
            start.append(run.options.template_sigmas)
        finally:
            gather(start)  # None tells the other processes of a refusal
        if run.done_count:
            _LOG.warning(f"{path} has {run.done_count:,} of {total:,} samples already")
        can_stream = not options.uses_judge and examples.count == len(settings) == jax.process_count() == 1
        if output is None and outputs.is_terminal() and can_stream:
            run.log.append(_stream_to_terminal(sampler, examples, given))
        else:
            _generate_to_log(run, total, None if is_stored else RecordLog(output).append if output else _print_records)
        exports.write()
        _print_summary(run.log, is_comparison=len(settings) > 1)


def _validate_output_paths(output: Path | None, export_paths: dict[str, Path]) -> None:
    if output is not None and (output.is_dir() or output.suffix.lower() in (".csv", ".tsv", ".html")):
        raise KltsError(f"--output {output}: it takes a JSON Lines file; see also --csv and --html")
    for kind, path in export_paths.items():
        if path.is_dir():
            raise KltsError(f"--{kind} {path}: it takes a file, not a directory")


def _init_distributed(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    if coordinator is not None and not re.fullmatch(r".+:\d{1,5}", coordinator):
        raise KltsError(f"--coordinator takes HOST:PORT, such as localhost:1234, not {coordinator!r}")
    try:
        jax.distributed.initialize(coordinator, num_processes, process_id)
    except ValueError as error:
        raise KltsError(f"--distributed: {error} Give --coordinator, --num-processes and --process-id") from error


def _open_examples(file: str | None, given: dict[str, Any]) -> Input | None:
    data, inline = flags.pop_options(given, *flags.DATA), flags.pop_options(given, "source", "source_file", "query")
    if sum([file is not None, "source" in inline, "source_file" in inline]) > 1 or (file and inline):
        raise KltsError("give FILE, or else one of --source and --source-file with an optional --query")
    if file is not None:
        return open_input(file, **data)
    if data:
        raise KltsError(f"--{next(iter(data))} needs a FILE; - is standard input")
    if "source_file" in inline:
        inline["source"] = read_text(inline.pop("source_file"))
    if inline and "source" not in inline:
        raise KltsError("--query needs --source or --source-file")
    return Input(lambda: [Example(**inline, origin="--source")], "--source") if inline else None


def _run_worker(sampler: Sampler, examples: Input, settings: list[Setting], options: Options) -> None:
    """Runs in every process but process 0, which alone writes."""
    start = gather(None)[0]
    if start is None:
        raise KltsError("process 0 could not start the run")
    done_count, new_tokens, input_tokens, sigmas = start
    options = dataclasses.replace(
        options, max_new_tokens=new_tokens, max_input_tokens=input_tokens, template_sigmas=tuple(map(tuple, sigmas))
    )
    for _ in sampler.generate_windows(examples, settings, options, done=done_count):
        pass


def _generate_to_log(run: StoredRun, total: int, echo: Callable[[list[Record]], None] | None) -> None:
    finished_count = run.done_count
    with outputs.show_progress("Sampling") as update_bar:

        def advance(count: int) -> None:
            nonlocal finished_count
            finished_count += count * jax.process_count()
            update_bar(min(finished_count, total), total)

        advance(0)
        for window in run.generate_windows(advance):
            records = [sample.record() for sample in window]
            run.log.append(records)
            if echo:
                echo(records)


def _print_records(records: list[Record]) -> None:
    if outputs.is_terminal():
        outputs.print_over_progress(terminal.render_samples(records), terminal.render_legend())
    else:
        for record in records:
            outputs.print_json(record)


def _stream_to_terminal(sampler: Sampler, examples: Input, keywords: dict[str, Any]) -> list[Record]:
    latest: dict[int, Record] = {}
    with Live(Text("Reading the prompt…"), console=Console(), refresh_per_second=15) as live:
        for sample in sampler.stream(list(examples), **keywords):
            latest[sample.sample] = sample.record()
            live.update(terminal.render_samples(latest.values()))
    Console().print(terminal.render_legend())
    return list(latest.values())


def _show_prompts(sampler: Sampler, examples: Input, options: Options) -> None:
    prompt_builder = sampler.requests.create_prompt_builder(options)
    for example in examples:
        prompt, rendered = prompt_builder.build(example), Text()
        texts = {"prompt": prompt.text, "prompt_without_source": prompt.text_without_source}
        for name, text in texts.items():
            rendered.append(escape_controls(f"── {example.origin}: {name} ──\n"), "bold")
            rendered.append(escape_controls(f"{text}\n"))
        outputs.print_result(
            {"id": example.id, **texts, "source_tokens_dropped": prompt.source_tokens_dropped}, rendered
        )


def _print_summary(log: RecordLog, is_comparison: bool) -> None:
    stats = GenerationStats.from_records(log.iter_records())
    for notice in stats.format_notices():
        _LOG.warning(notice)
    if is_comparison:
        stats = GenerationStats.from_records(r for r in log.iter_records() if r["settings"]["guide"] != "baseline")
    if stats.token_count:
        _LOG.warning(stats.format_summary("guided sample" if is_comparison else "sample"))
