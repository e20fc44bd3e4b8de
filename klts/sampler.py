"""The public facade: validates examples, submits them to the engine, and collects the samples."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from klts.backend.distributed import gather
from klts.config import Options, Setting, split_keywords
from klts.engine.sequence import Sequence
from klts.errors import KltsError
from klts.judging.model_judge import find_judge
from klts.judging.verdicts import Judge, Response, ResponseScorer
from klts.outputs import Sample, Samples
from klts.request_builder import SampleSpecs, get_sample_specs
from klts.runtime import ModelRuntime
from klts.selection.selector import Selector
from klts.storage.journal import Journal
from klts.text.examples import Example, as_examples
from klts.text.prompts import Prompt

Progress = Callable[[int], None]
_CITATION_BATCH_SIZE = 16
_MAX_WINDOW_CHARACTERS = 2**26
_MAX_WINDOW_SAMPLES_PER_EXAMPLE = 16 / 3  # a window with more samples per example has fewer examples


class Sampler(ModelRuntime):
    """A model and its tokenizer, ready to generate. `from_pretrained` creates one."""

    def generate(self, examples: Iterable[Any], *, progress: Progress | None = None, **keywords: Any) -> Samples:
        """Returns `num_samples` samples for each example, flat and in input order.

        Args:
          examples: mappings of record fields or `Example`s, or a single one.
          progress: called with each count of newly finished samples.
          **keywords: the fields of `Setting` and `Options`, and `converter`. A number of `Setting` may be a list,
            with a value for each example or for each sample.
        """
        values, options = split_keywords(keywords)
        validated = list(as_examples(examples))
        specs = get_sample_specs(values, len(validated), options.num_samples)
        if options.select and any(len({s for s, _ in specs(index)}) > 1 for index in range(len(validated))):
            raise KltsError("select takes one setting for each example, not one for each sample")
        windows = self._generate_windows(validated, specs, options.num_samples, options, 0, progress, None)
        return Samples(itertools.chain.from_iterable(windows))

    def generate_windows(
        self,
        examples: Iterable[Any],
        settings: Iterable[Setting],
        options: Options,
        *,
        done: int = 0,
        progress: Progress | None = None,
        journal: Journal | None = None,
    ) -> Iterator[list[Sample]]:
        """Yields the samples of a window of examples at a time, in flat memory, ordered by example, setting and index.

        Args:
          examples: as for `generate`; consumed lazily.
          settings: each example is sampled at all of them, from one prefill.
          options: what all samples share.
          done: the number of leading samples to omit.
          progress: as for `generate`.
          journal: stores each sample when it finishes, and supplies those of an interrupted run.
        """
        specs = [(setting, index) for setting in settings for index in range(options.num_samples)]
        return self._generate_windows(
            as_examples(examples), lambda _: specs, len(specs), options, done, progress, journal
        )

    def stream(self, example: Any, **keywords: Any) -> Iterator[Sample]:
        """Yields the samples of `example` as they grow; a finished one has a `finish_reason`. See `generate`."""
        values, options = split_keywords(keywords)
        if options.uses_judge:
            raise KltsError("select and cite need whole responses; call generate, not stream")
        validated = list(as_examples(example))
        if len(validated) != 1:
            raise KltsError(f"stream takes one example, not {len(validated)}")
        specs = get_sample_specs(values, 1, options.num_samples)
        [sequences] = self.requests.build_requests([(0, validated[0])], specs, options)
        request = [dataclasses.replace(sequence, is_streaming=True) for sequence in sequences]
        return (sample for _, sample in self._run_requests([request], options))

    def prompts(self, example: Any, **keywords: Any) -> Prompt:
        """Returns the two prompts that `generate(example, **keywords)` would use, as text and as ids."""
        return self.requests.create_prompt_builder(split_keywords(keywords)[1]).build(Example.from_record(example))

    def resolve_judge(self, options: Options) -> Options:
        """Returns `options` with a function as its judge, if it needs one. A named judge is loaded once."""
        if callable(options.judge) or not options.uses_judge:
            return options
        if (name := str(options.judge)) not in self._judges:
            self._judges[name] = find_judge(options.judge, None, self)
        return dataclasses.replace(options, judge=self._judges[name])

    @functools.cached_property
    def _judges(self) -> dict[str, Judge]:
        return {}

    def _run_requests(self, requests: list[list[Sequence]], options: Options) -> Iterator[tuple[Sequence, Sample]]:
        """Yields each sample when it finishes, or after each step if it is streaming."""
        with self.create_engine(options.batch_size, options.speculative_tokens) as engine:
            for request_id, sequences in enumerate(_sort_by_length(requests)):
                engine.add_request(request_id, sequences)
            while engine.has_unfinished_requests:
                for sequence in engine.step():
                    if sequence.finish_reason or sequence.is_streaming:
                        yield sequence, engine.output_processor.build_sample(sequence)

    def _generate_windows(
        self,
        examples: Iterable[Example],
        specs: SampleSpecs,
        samples_per_example: int,
        options: Options,
        done_count: int,
        progress: Progress | None,
        journal: Journal | None,
    ) -> Iterator[list[Sample]]:
        options = self.resolve_judge(options)
        self.requests.create_prompt_builder(options)  # raises for invalid options, even without examples
        process_index, process_count = jax.process_index(), jax.process_count()
        size = self.backend.max_window_examples * self.backend.data_parallel_size
        size = int(size * min(_MAX_WINDOW_SAMPLES_PER_EXAMPLE / samples_per_example, 1))
        windows = _split_into_windows(examples, max(size, 2 * (options.batch_size or 0), 1) * process_count)
        windows = (window for window in windows if (window[-1][0] + 1) * samples_per_example > done_count)

        def prepare_window() -> tuple[list[tuple[int, Example]], list[list[Sequence]]]:
            window = next(windows, [])
            return window, self.requests.build_requests(window[process_index::process_count], specs, options)

        with ThreadPoolExecutor(1) as background:  # tokenizes the next window while this one is decoded
            window, requests = prepare_window()
            while window:
                upcoming = background.submit(prepare_window)
                by_process = gather(self._generate_outputs(requests, options, progress, journal))
                samples = [
                    Sample(example, **outputs)
                    for offset, (_, example) in enumerate(window)
                    for outputs in by_process[offset % process_count][offset // process_count]
                ]
                yield samples[max(done_count - window[0][0] * samples_per_example, 0) :]
                window, requests = upcoming.result()

    def _generate_outputs(
        self, requests: list[list[Sequence]], options: Options, progress: Progress | None, journal: Journal | None
    ) -> list[list[dict[str, Any]]]:
        """Returns each sequence's output fields, from `journal` or else from the engine."""

        count = options.num_samples if options.select else 1  # samples that finish together
        units = [[request[i : i + count] for i in range(0, len(request), count)] for request in requests]

        def identify(sequence: Sequence) -> Any:
            return [sequence.random_key.hex(), sequence.prompt.text, sequence.metadata]

        outputs: dict[Sequence, list[dict[str, Any]]] = {}
        for first, *_ in itertools.chain(*units):
            if journal and (stored := journal.get(identify(first))):
                outputs[first] = stored["samples"]
        for _ in range(count * len(outputs)) if progress else ():
            progress(1)  # type: ignore[misc]
        remaining = [[unit[0] for unit in request if unit[0] not in outputs] for request in units]
        for first, samples in self._run_and_judge(list(filter(None, remaining)), options):
            outputs[first] = [sample.get_outputs() for sample in samples]
            if journal:
                journal.put(identify(first), {"samples": [sample.get_json_outputs() for sample in samples]})
            for _ in samples if progress else ():
                progress(1)  # type: ignore[misc]
        return [[fields for unit in request for fields in outputs[unit[0]]] for request in units]

    def _run_and_judge(
        self, requests: list[list[Sequence]], options: Options
    ) -> Iterator[tuple[Sequence, list[Sample]]]:
        """Yields each sequence with its sample or, with `select`, with the samples selected for its setting."""
        scorer = ResponseScorer(options.judge)
        finished = (
            self._select(requests, options, scorer)
            if options.select
            else ((sequence, [sample]) for sequence, sample in self._run_requests(requests, options))
        )
        for chunk in itertools.batched(finished, _CITATION_BATCH_SIZE if options.cite and not options.select else 1):
            samples = [sample for _, group in chunk for sample in group]
            results = iter(add_citations(samples, scorer) if options.cite else samples)
            yield from ((sequence, [next(results) for _ in group]) for sequence, group in chunk)

    def _select(
        self, requests: list[list[Sequence]], options: Options, scorer: ResponseScorer
    ) -> Iterator[tuple[Sequence, list[Sample]]]:
        max_records = max(self.backend.max_decode_rows * self.backend.data_parallel_size // options.num_samples, 1)
        max_prompt_tokens = self.planner.kv_cache_bytes // 2 // self.planner.token_bytes
        with self.create_engine(options.batch_size, options.speculative_tokens) as engine:
            ordered = list(itertools.chain(*_sort_by_length(requests)))
            yield from Selector(engine, scorer).select(ordered, max_records, max_prompt_tokens)


def _sort_by_length(requests: list[list[Sequence]]) -> list[list[Sequence]]:
    """Longest first, so that a batch holds similar lengths, and equal prompts are adjacent."""
    return sorted(requests, key=lambda request: (len(request[0].prompt.ids), request[0].prompt.ids), reverse=True)


def add_citations(samples: list[Sample], scorer: ResponseScorer) -> list[Sample]:
    added = scorer.build_fields([Response(sample.example, sample.response) for sample in samples], cite=True)
    return [dataclasses.replace(sample, **fields) for sample, fields in zip(samples, added, strict=True)]


def _split_into_windows(examples: Iterable[Example], size: int) -> Iterator[list[tuple[int, Example]]]:
    window, character_count = [], 0
    for index, example in enumerate(examples):
        window.append((index, example))
        character_count += len(example.source_text)
        if len(window) == size or character_count > _MAX_WINDOW_CHARACTERS:
            yield window
            window, character_count = [], 0
    if window:
        yield window
