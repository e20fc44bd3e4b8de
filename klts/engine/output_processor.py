"""Finishes sequences at end tokens, stop strings and length limits, and detokenizes them into samples."""

import bisect
import copy
import dataclasses

from klts.decoding.guides import get_guide_properties
from klts.decoding.sampling import TokenStats
from klts.engine.model_runner import SequenceOutput
from klts.engine.sequence import Sequence, Status
from klts.outputs import Sample
from klts.text.tokenizer import Tokenizer


class OutputProcessor:
    def __init__(self, tokenizer: Tokenizer, end_ids: tuple[int, ...]) -> None:
        self.tokenizer, self._end_ids = tokenizer, end_ids

    def process(self, output: SequenceOutput) -> Sequence:
        sequence, ids = output.sequence, output.token_ids
        if self._find_stop(sequence, ids) is not None:  # the loop may have run a few steps past it
            count = bisect.bisect(range(len(ids)), False, key=lambda n: self._find_stop(sequence, ids[:n]) is not None)
            ids, sequence.finish_reason = ids[:count], "stop"
        elif output.has_failed or (ids and ids[-1] in self._end_ids):
            sequence.finish_reason = "error" if output.has_failed else "eos"
        elif len(ids) == sequence.max_new_tokens:
            sequence.finish_reason = "length"
        sequence.token_ids, sequence.token_stats = ids, output.token_stats[:, : len(ids)]
        sequence.status = Status.FINISHED if sequence.finish_reason else Status.RUNNING
        return sequence

    def truncate(self, sequence: Sequence, character_count: int) -> Sequence:
        """Returns a copy with the fewest tokens that hold the first `character_count` characters of the response."""
        ids, decode = sequence.token_ids, self.tokenizer.decode_complete_characters
        count = bisect.bisect_left(range(len(ids)), character_count, key=lambda n: len(decode(ids[:n]).strip()))
        stats = sequence.token_stats[:, :count]
        return dataclasses.replace(sequence, token_ids=ids[:count], token_stats=stats, finish_reason="stop")

    def build_sample(self, sequence: Sequence) -> Sample:
        ids, stats = sequence.token_ids, TokenStats(*sequence.token_stats)
        # The shortest decimals that round to each float32.
        kl, temperature, log_prob = ([float(str(x)) for x in v] for v in (stats.kl, stats.temperature, stats.log_prob))
        has_kl = get_guide_properties(sequence.setting.resolve_guide()).stream_count > 1
        return Sample(
            example=sequence.example,
            sample=sequence.sample_index,
            response=self._get_response(sequence).strip(),
            finish_reason=sequence.finish_reason,
            source_tokens_dropped=sequence.prompt.source_tokens_dropped,
            history_turns_dropped=sequence.prompt.history_turns_dropped,
            settings=copy.deepcopy(sequence.metadata),
            token_ids=ids,
            tokens=self.tokenizer.decode_incrementally(ids),
            kl=list(kl) if has_kl else [None] * len(ids),
            temperature=temperature,
            rank=stats.rank.astype(int).tolist(),
            log_prob=log_prob,
        )

    def _get_response(self, sequence: Sequence) -> str:
        ids = sequence.token_ids
        if sequence.finish_reason == "stop":
            return self._decode_for_stops(sequence, ids)[: self._find_stop(sequence, ids)]
        if sequence.finish_reason == "eos":
            return self.tokenizer.decode(ids[:-1])
        text, stops = (
            self.tokenizer.decode_complete_characters(ids),
            () if sequence.finish_reason else sequence.stop_strings,
        )
        # While streaming, a suffix that may become a stop string is held back.
        lengths = [n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n])]
        return text[: len(text) - max(lengths, default=0)]

    def _find_stop(self, sequence: Sequence, ids: list[int]) -> int | None:
        """Returns the offset of the first stop string that ends after `min_new_tokens` and any leading whitespace."""
        min_count = sequence.options.min_new_tokens
        if not sequence.stop_strings or len(ids) < min_count:
            return None
        text = self._decode_for_stops(sequence, ids)
        start = max(len(self._decode_for_stops(sequence, ids[: max(min_count - 1, 0)])), len(text) - len(text.lstrip()))
        offsets = [text.find(stop, max(start - len(stop) + 1, 0)) for stop in sequence.stop_strings]
        return min((offset for offset in offsets if offset >= 0), default=None)

    def _decode_for_stops(self, sequence: Sequence, ids: list[int]) -> str:
        """Keeps the special tokens that a stop string names."""
        hidden, stops = self.tokenizer.hidden_tokens, sequence.stop_strings
        named_ids = {i for i in ids if i in hidden and any(hidden[i] in stop for stop in stops)}
        return self.tokenizer.decode(ids, named_ids - set(self._end_ids))
