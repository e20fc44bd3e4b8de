"""A planner with few shapes, so that a server can compile them all in advance. It imports no JAX."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from klts.buckets import round_up_to_bucket
from klts.engine.batch_planner import MIN_SAVING, BatchLimits, BatchPlanner
from klts.engine.cost_model import BatchShape, WorkloadStats
from klts.engine.pages import BLOCK_SIZE, PAGE_SIZE, count_pages, get_past_capacity
from klts.engine.sequence import SequenceGroup

if TYPE_CHECKING:
    from klts.models.base import Model

_SHORT_DECODE_CAPACITY = 96
_SINGLE_SLOT_DRAFT_LENGTH = 3


class FixedPlanner(BatchPlanner):
    """Uses `decode_shapes`, and prefills one row at a time. All built-in guides share its one batch."""

    merges_guides = True

    def __init__(self, model: Model, itemsize: int, kv_cache_bytes: int, buckets_per_octave: int) -> None:
        super().__init__(model, itemsize, kv_cache_bytes)
        self.decode_shapes: Sequence[BatchShape] = ()
        self._buckets_per_octave = buckets_per_octave

    def list_decode_shapes(self, max_input_tokens: int, max_new_tokens: int, limits: BatchLimits) -> list[BatchShape]:
        """Returns shapes for any prompts within the limits. Each has a larger one for `max_new_tokens`."""
        backend, largest = self.backend, 2 * PAGE_SIZE * count_pages(max_input_tokens)  # for both streams
        capacities = [c for power in range(10) if (c := (BLOCK_SIZE << power) + PAGE_SIZE) < 0.75 * largest]
        max_slots = limits.max_slots or backend.max_decode_rows // 4 * backend.data_parallel_size
        shapes: list[BatchShape] = []
        for slot_count in sorted({backend.data_parallel_size, max_slots} | {n for n in (4, 16, 64) if n < max_slots}):
            draft_length = _SINGLE_SLOT_DRAFT_LENGTH * (slot_count == 1)
            draft_length = draft_length if limits.draft_length is None else limits.draft_length
            long = [BatchShape(slot_count, 1, c, max_new_tokens, draft_length) for c in [*capacities, largest]]
            long = [s for s in long if not shapes or self.costs.get_batch_bytes(s, 2) <= self.kv_cache_bytes // 2]
            shapes += [s._replace(decode_capacity=min(_SHORT_DECODE_CAPACITY, max_new_tokens)) for s in long]
            shapes += long[1:2] + long[-1:]
        if not backend.uses_host_memory:  # resizing a batch on a device would compile
            return [max(shape for shape in shapes if shape.prompt_capacity == largest)]
        return list(dict.fromkeys(shapes))

    def list_prefill_shapes(self, max_tokens: int) -> list[tuple[int, int]]:
        """Returns each length and past capacity that a prompt of up to `max_tokens` can need."""
        is_causal = not self._model.is_encoder_decoder
        token_counts = range(1, (min(max_tokens, BLOCK_SIZE) if is_causal else max_tokens) + 1, PAGE_SIZE)
        past_capacities = {get_past_capacity(count) for count in range(count_pages(max_tokens) if is_causal else 1)}
        return list(itertools.product(sorted(set(map(self.get_prefill_length, token_counts))), sorted(past_capacities)))

    def count_concurrent_batches(self, groups: list[SequenceGroup]) -> int:
        return 1

    def plan_decode_batch(
        self, guide: Hashable, workload: WorkloadStats, current: BatchShape | None, budget: int, limits: BatchLimits
    ) -> BatchShape:
        """If no shape holds the running slots and the longest waiting prompt, that prompt waits for some to end."""

        def estimate_cost(shape: BatchShape) -> float:
            return self.costs.estimate_decode_cost(shape, workload, workload.count_slots(1))

        shapes = [
            shape
            for shape in self.decode_shapes
            if shape.slot_count >= workload.running_count
            and shape.decode_capacity >= min(workload.generated_tokens + 1, workload.max_new_tokens)
        ]
        fitting = [shape for shape in shapes if shape.prompt_capacity >= workload.prompt_tokens]
        fitting = fitting or [shape for shape in shapes if current and shape.prompt_capacity >= current.prompt_capacity]
        best = min(fitting, key=estimate_cost)
        is_kept = current in fitting and estimate_cost(best) > (1 - MIN_SAVING) * estimate_cost(current)
        return current if current and is_kept else best

    def get_prefill_length(self, token_count: int) -> int:
        return round_up_to_bucket(token_count, self._buckets_per_octave, PAGE_SIZE)

    def _choose_prefill_shape(self, rows_per_replica: int, length: int, past_capacity: int) -> tuple[int, int]:
        return self.backend.data_parallel_size, length
