"""Estimates the cost of decoding, in bytes of memory traffic. It imports no JAX."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from klts.engine.sequence import SequenceGroup

if TYPE_CHECKING:
    from klts.models.base import Model

EXPECTED_NEW_TOKENS = 32
_LOGITS_PASSES = 4  # over a row's float32 logits, per token
_CACHE_ALIGNMENT = 8  # tokens
_COPIED_FRACTION = 0.5  # of a response's tokens, which are in runs that draft lookup predicts
_RUN_HIT_RATE = 0.8  # the probability that such a run goes on for another token
_DRAFT_OVERHEAD = 0.05  # of a step, for the lookup and for compiling a second forward pass


class BatchShape(NamedTuple):
    """The static shape of a decode program."""

    slot_count: int  # a slot holds one prompt for each stream
    samples_per_slot: int
    prompt_capacity: int  # tokens per slot, for all streams
    decode_capacity: int  # generated tokens per sample
    draft_length: int = 0

    @property
    def decode_cache_capacity(self) -> int:
        """The last token's draft is written to the KV cache too."""
        return self.decode_capacity + -(-self.draft_length // _CACHE_ALIGNMENT) * _CACHE_ALIGNMENT


class WorkloadStats(NamedTuple):
    """What the cost of one guide's running and waiting groups depends on."""

    running_count: int
    waiting_sample_counts: list[int]
    sequence_count: int
    stream_count: int
    prompt_tokens: int  # of the largest slot
    generated_tokens: int  # of the longest response
    max_new_tokens: int
    ends_together: bool

    @classmethod
    def from_groups(cls, running: list[SequenceGroup], waiting: list[SequenceGroup]) -> WorkloadStats:
        sequences = [sequence for group in running + waiting for sequence in group.sequences]
        max_new_tokens = max(sequence.max_new_tokens for sequence in sequences)
        return cls(
            running_count=len(running),
            waiting_sample_counts=[len(group.sequences) for group in waiting],
            sequence_count=len(sequences),
            stream_count=len((running + waiting)[0].prompts),
            prompt_tokens=max(group.prompt_token_count for group in running + waiting),
            generated_tokens=max(len(sequence.token_ids) for sequence in sequences),
            max_new_tokens=max_new_tokens,
            ends_together=sequences[0].options.min_new_tokens == max_new_tokens,
        )

    def count_slots(self, samples_per_slot: int) -> int:
        return self.running_count + sum(-(-count // samples_per_slot) for count in self.waiting_sample_counts)


class CostModel:
    """For one model."""

    def __init__(self, model: Model, itemsize: int) -> None:
        sizes = {path: weight.size * itemsize for path, weight in model.get_weights().items()}
        self._model, self._backend = model, model.block.backend
        self.token_bytes = 2 * itemsize * sum(block.num_kv_heads * block.head_dim for block in model.cached_blocks)
        self.weight_bytes = sizes["embedding"] + sum(v for path, v in sizes.items() if path.startswith("decoder/"))
        prefilled = ("encoder/", "memory/") if model.is_encoder_decoder else "decoder/"
        prefill_bytes = sum(size for path, size in sizes.items() if path.startswith(prefilled))
        self.prefill_token_cost = prefill_bytes / self._backend.rows_per_weight_read

    def get_batch_bytes(self, shape: BatchShape, stream_count: int) -> int:
        logits_bytes = 4 * (_LOGITS_PASSES + shape.draft_length) * self._model.vocab_size
        row_bytes = shape.decode_cache_capacity * self.token_bytes + logits_bytes
        slot_bytes = shape.prompt_capacity * self.token_bytes + stream_count * shape.samples_per_slot * row_bytes
        return shape.slot_count * slot_bytes

    def estimate_step_cost(self, shape: BatchShape, stream_count: int) -> float:
        replica_count, free_rows = self._backend.data_parallel_size, self._backend.rows_per_weight_read
        rows_per_slot = shape.samples_per_slot * stream_count
        token_count = shape.slot_count * rows_per_slot * (1 + shape.draft_length) / replica_count
        draft_attention = 1 + shape.draft_length * rows_per_slot / free_rows
        cache_cost = self.get_batch_bytes(shape, stream_count) / replica_count * draft_attention
        return self.weight_bytes * (1 + token_count / free_rows) + cache_cost

    def estimate_draft_cost_ratio(self, shape: BatchShape, stream_count: int) -> float:
        """Returns the cost of a step that reads its draft, over that of a step that does not."""
        plain_cost = self.estimate_step_cost(shape._replace(draft_length=0), stream_count)
        return self.estimate_step_cost(shape, stream_count) / plain_cost

    def estimate_decode_cost(self, shape: BatchShape, workload: WorkloadStats, needed_slot_count: int) -> float:
        """For all of `workload`, which fills `needed_slot_count` slots of this shape."""
        expected = max(EXPECTED_NEW_TOKENS, workload.generated_tokens, workload.max_new_tokens * workload.ends_together)
        token_count = max(min(expected, workload.max_new_tokens - workload.generated_tokens), 1)
        waves = needed_slot_count / shape.slot_count
        # A slot is free only when its last sample ends, and a final wave when all of its samples do.
        final_rows = min(workload.sequence_count, shape.slot_count * shape.samples_per_slot)
        slot_steps, final_steps = (
            1 if workload.ends_together else 1 + math.log2(count) / 4 for count in (shape.samples_per_slot, final_rows)
        )
        earlier_waves = math.ceil(waves) - 1 if workload.ends_together else max(waves - 1, 0)
        position_count = token_count * (earlier_waves * slot_steps + final_steps)
        return position_count * self._estimate_position_cost(shape, workload.stream_count)

    def _estimate_position_cost(self, shape: BatchShape, stream_count: int) -> float:
        """For one more token in every row. Only the steps within a copied run read a draft."""
        tokens_per_draft = sum(_RUN_HIT_RATE**position for position in range(shape.draft_length + 1))
        saving = _COPIED_FRACTION * (1 - self.estimate_draft_cost_ratio(shape, stream_count) / tokens_per_draft)
        plain_cost = self.estimate_step_cost(shape._replace(draft_length=0), stream_count)
        return plain_cost * (1 - saving + _DRAFT_OVERHEAD * bool(shape.draft_length))
