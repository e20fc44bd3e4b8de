"""Runs the rounds of many records on one engine, each record on one prefill."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from klts.decoding.guides import get_guide_properties
from klts.engine.engine import Engine
from klts.engine.sequence import Sequence
from klts.judging.claims import find_first_invention, get_question
from klts.judging.repetition import is_repetitive
from klts.judging.verdicts import SUPPORT_THRESHOLD, Response, ResponseScorer
from klts.outputs import Sample
from klts.request_builder import derive_random_key
from klts.selection.pool import Candidate, CandidatePool, Round
from klts.text.sentences import find_last_sentence_end

# In nats. It doubles a chat model's supported candidates. A T5 gains none, and makes more grammatical errors.
_DECODER_ONLY_SOURCE_BIAS = 2.0


class Selector:
    """The caller steps the engine between calls of `advance`. No decision depends on another record."""

    def __init__(self, engine: Engine, scorer: ResponseScorer) -> None:
        self._engine, self._scorer = engine, scorer
        self._pools: dict[Sequence, CandidatePool] = {}
        self._drawn: dict[Sequence, list[Sequence]] = {}  # the sequences of all rounds

    def select(
        self, requests: list[Sequence], max_records: int, max_prompt_tokens: int
    ) -> Iterator[tuple[Sequence, list[Sample]]]:
        """Yields each of `requests` with its samples. Records take their rounds together, so that batches are wide.

        Args:
          max_records, max_prompt_tokens: limits on the records in progress, whose prompts stay in the KV cache.
        """

        def has_capacity(request: Sequence) -> bool:
            token_count = sum(len(r.prompt.ids) + len(r.prompt.ids_without_source) for r in [*self._pools, request])
            return not self._pools or (len(self._pools) < max_records and token_count <= max_prompt_tokens)

        waiting = collections.deque(requests)
        while waiting or self._pools:
            while waiting and has_capacity(waiting[0]):
                self.add(waiting.popleft())
            while self._engine.has_unfinished_requests:
                self._engine.step()
            yield from self.advance()

    def add(self, request: Sequence) -> None:
        """Starts the first round for `request`, which is a record's first sequence and its id in the engine."""
        counts = request.options.num_samples, request.options.max_candidates or 0
        pool = self._pools[request] = CandidatePool(request.setting, get_question(request.example), *counts)
        self._drawn[request] = []
        self._start_round(request, pool.plan_first_round())

    def abort(self, request: Sequence) -> None:
        self._engine.abort(request)
        del self._pools[request], self._drawn[request]

    def advance(self) -> Iterator[tuple[Sequence, list[Sample]]]:
        """Judges the rounds that have finished. Yields each record that is done, and starts the others' next rounds."""
        pools = {r: pool for r, pool in self._pools.items() if all(s.finish_reason for s in self._drawn[r])}
        for request, pool in pools.items():
            pool.add(list(map(self._build_candidate, self._drawn[request][len(pool.candidates) :])))
        while pending := [candidate for pool in pools.values() for candidate in pool.update_accepted()]:
            self._judge(pending)
        for request, pool in pools.items():
            if next_round := pool.plan_next_round():
                self._start_round(request, next_round)
            else:
                samples = self._build_samples(pool.get_results(), self._drawn[request])
                self.abort(request)
                yield request, samples

    def _start_round(self, request: Sequence, plan: Round) -> None:
        # One stream cannot tell the source's tokens from the rest of the prompt.
        has_two_streams = get_guide_properties(plan.setting.resolve_guide()).stream_count > 1
        has_bias = plan.favors_source and has_two_streams and not self._engine.runner.model.is_encoder_decoder
        digest = request.example.compute_digest()
        sequences = [
            dataclasses.replace(
                request,
                setting=plan.setting,
                sample_index=index,
                random_key=derive_random_key(digest, request.options.seed, index),
                branch=branch,
                source_bias=_DECODER_ONLY_SOURCE_BIAS * has_bias,
            )
            for index, branch in plan.branches.items()
        ]
        self._engine.add_request(request, sequences, earlier_rounds=self._drawn[request])
        self._drawn[request] += sequences

    def _build_candidate(self, sequence: Sequence) -> Candidate:
        """A response that the token limit cut off is shortened to its whole sentences, if it has any."""
        processor = self._engine.output_processor
        sample = drawn_sample = processor.build_sample(sequence)
        if sample.finish_reason == "length" and (end := find_last_sentence_end(sample.response)):
            sample = processor.build_sample(processor.truncate(sequence, end))
        texts, unknown_id = (sample.example, sample.response), processor.tokenizer.unknown_token_id
        unknown_indices = [index for index, token in enumerate(sample.token_ids) if token == unknown_id]
        unknown_offsets = [len("".join(sample.tokens[:index]).strip()) for index in unknown_indices]
        offset = min([find_first_invention(*texts), *unknown_offsets])
        return Candidate(sample, drawn_sample, offset, is_repetitive(*texts), bool(unknown_indices))

    def _judge(self, candidates: list[Candidate]) -> None:
        scores = self._scorer.score_responses(_get_responses(candidates), minimum=SUPPORT_THRESHOLD)
        for candidate, score in zip(candidates, scores, strict=True):
            candidate.is_judged, candidate.attribution = True, score
        supported = [candidate for candidate in candidates if (candidate.attribution or 0) >= SUPPORT_THRESHOLD]
        for candidate, fits in zip(supported, self._scorer.check_questions(_get_responses(supported)), strict=True):
            candidate.fits_question = fits

    def _build_samples(self, candidates: list[Candidate], drawn: list[Sequence]) -> list[Sample]:
        attributions = self._scorer.score_responses(_get_responses(candidates))  # rejected ones are not fully judged
        return [
            dataclasses.replace(
                candidate.sample,
                sample=rank,
                attribution=attribution,
                accepted=candidate.rejection is None,
                rejection=candidate.rejection,
                candidate=_describe_candidate(drawn[candidate.sample.sample]),
            )
            for rank, (candidate, attribution) in enumerate(zip(candidates, attributions, strict=True))
        ]


def _describe_candidate(sequence: Sequence) -> dict[str, Any]:
    fields = {"index": sequence.sample_index, "prefix_tokens": len(sequence.branch.prefix)}
    setting = sequence.setting.record()
    return fields | {name: setting[name] for name in ("sigma", "temperature")} | {"source_bias": sequence.source_bias}


def _get_responses(candidates: list[Candidate]) -> list[Response]:
    return [Response(candidate.sample.example, candidate.sample.response) for candidate in candidates]
