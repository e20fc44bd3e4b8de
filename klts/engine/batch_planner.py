"""Chooses array shapes from a fixed ladder, by their estimated cost. It imports no JAX."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from klts.buckets import next_power_of_two, round_up_to_bucket
from klts.engine.cost_model import BatchShape, CostModel, WorkloadStats
from klts.engine.pages import PAGE_SIZE, PrefillBatch, PrefillChunk
from klts.engine.sequence import SequenceGroup

if TYPE_CHECKING:
    from klts.models.base import Model

SAMPLES_PER_SLOT = (1, 2, 3, 4, 6, 8)
DECODE_CAPACITIES = (64, 256, 1024, 4096, 16384, 32768)  # a batch starts with the first, and grows on demand
DRAFT_LENGTHS = (0, 1, 3, 7)
PREFILL_ROW_COUNTS = (1, 4, 16, 64)
MIN_SAVING = 0.2  # the fraction of the cost that another shape must save, to be compiled or resized to
DECODE_COMPILE_SECONDS_PER_LAYER = 0.2
PREFILL_COMPILE_SECONDS = 0.3  # between compiling it and loading it from the persistent cache
_COST_TOLERANCE = 1.05  # among batches this close in cost, the one with the least memory is chosen
_MAX_PREFILL_PADDING = 2  # a compiled prefill shape is never used for one this many times smaller


class BatchLimits(NamedTuple):
    """What the user fixes of every decode batch. None leaves it to the planner."""

    max_slots: int | None = None
    draft_length: int | None = None


class BatchPlanner:
    """Plans for one model. It reuses a larger compiled shape until the total waste would pay for a compilation."""

    merges_guides = False  # whether all built-in guides decode in one batch, with two streams

    def __init__(self, model: Model, itemsize: int, kv_cache_bytes: int) -> None:
        self.backend, self.kv_cache_bytes, self._model = model.block.backend, kv_cache_bytes, model
        self.costs = CostModel(model, itemsize)
        self.token_bytes = self.costs.token_bytes
        self._compiled: dict[Hashable, list] = collections.defaultdict(list)  # by guide, or a prefill's past capacity
        self._waste: dict[Hashable, float] = collections.defaultdict(float)

    def count_concurrent_batches(self, groups: list[SequenceGroup]) -> int:
        """Returns 2 if `groups` have one guide, and enough rows and memory to repay reading the weights twice."""
        row_count = sum(len(group.sequences) * len(group.prompts) for group in groups)
        if not self.backend.thread_count or row_count < self.backend.max_decode_rows:
            return 1
        prompt_bytes = self.token_bytes * max(group.prompt_token_count for group in groups)
        has_memory = self.kv_cache_bytes >= prompt_bytes * min(len(groups), self.backend.max_decode_rows) * 2
        return 2 if has_memory and len({group.guide for group in groups}) == 1 else 1

    def plan_decode_batch(
        self, guide: Hashable, workload: WorkloadStats, current: BatchShape | None, budget: int, limits: BatchLimits
    ) -> BatchShape:
        """Returns a shape that holds the running slots and any waiting group, within `budget` bytes if possible."""
        count_slots = functools.cache(workload.count_slots)
        is_allowed = functools.partial(self._is_allowed, workload, current, budget, limits)

        def estimate_cost(shape: BatchShape) -> float:
            return self.costs.estimate_decode_cost(shape, workload, count_slots(shape.samples_per_slot))

        costs = {shape: estimate_cost(shape) for shape in self._iter_ladder(workload, limits) if is_allowed(shape)}
        max_cost = _COST_TOLERANCE * min(costs.values())
        near_best = [shape for shape, cost in costs.items() if cost <= max_cost]
        ideal = min(near_best, key=lambda shape: self.costs.get_batch_bytes(shape, workload.stream_count))
        if current and is_allowed(current) and costs[ideal] > (1 - MIN_SAVING) * estimate_cost(current):
            return current
        compiled = {shape: estimate_cost(shape) for shape in self._compiled[guide] if is_allowed(shape)}
        costs = {ideal: costs[ideal]} | {
            shape: cost
            for shape, cost in compiled.items()
            if all(map(int.__ge__, shape._replace(draft_length=ideal.draft_length), ideal))
            or (1 - MIN_SAVING) * cost <= costs[ideal]
        }
        compile_seconds = DECODE_COMPILE_SECONDS_PER_LAYER * self._model.layer_count
        # However small its waste, another draft length is replaced once that pays.
        tolerated = [shape for shape in costs if shape.draft_length == ideal.draft_length]
        return self._reuse_or_compile(guide, ideal, costs, tolerated, compile_seconds, is_new=not current)

    def plan_prefill_batch(self, chunks: list[PrefillChunk]) -> PrefillBatch:
        """Batches the first of `chunks` with later ones that are not much shorter and have a similar past."""
        backend, replica_count = self.backend, self.backend.data_parallel_size
        length, past_capacity = self.get_prefill_length(len(chunks[0].token_ids)), chunks[0].past_capacity
        min_length = 0 if backend.min_prefill_tokens >= 2 * length else length // 2
        similar = [
            chunk
            for chunk in chunks
            if min_length < self.get_prefill_length(len(chunk.token_ids)) <= length
            and chunk.past_capacity == past_capacity
        ]
        row_count, length = self._choose_prefill_shape(-(-len(similar) // replica_count), length, past_capacity)
        return PrefillBatch(similar[:row_count], row_count, length, past_capacity)

    def get_prefill_length(self, token_count: int) -> int:
        per_octave = self.backend.prefill_buckets_per_octave * (1 if token_count <= 512 else 2)
        return round_up_to_bucket(token_count, per_octave, PAGE_SIZE)

    def _choose_prefill_shape(self, rows_per_replica: int, length: int, past_capacity: int) -> tuple[int, int]:
        backend = self.backend
        max_rows = min(
            backend.max_prefill_tokens // length,
            2 * rows_per_replica - 1,  # less than half is padding
            self.kv_cache_bytes // 4 // max(past_capacity * self.token_bytes, 1) if past_capacity else math.inf,
        )
        ideal = max(n for n in PREFILL_ROW_COUNTS if n <= max(max_rows, 1)) * backend.data_parallel_size, length
        shapes = [ideal, *(shape for shape in self._compiled[past_capacity] if all(map(int.__ge__, shape, ideal)))]
        costs = {(r, n): max(r * n, backend.min_prefill_tokens) * self.costs.prefill_token_cost for r, n in shapes}
        costs = {shape: cost for shape, cost in costs.items() if cost < _MAX_PREFILL_PADDING * costs[ideal]}
        return self._reuse_or_compile(past_capacity, ideal, costs, [], PREFILL_COMPILE_SECONDS, is_new=True)

    def _is_allowed(
        self, workload: WorkloadStats, current: BatchShape | None, budget: int, limits: BatchLimits, shape: BatchShape
    ) -> bool:
        is_minimal = shape.slot_count <= max(next_power_of_two(workload.running_count), self.backend.data_parallel_size)
        is_in_budget = self.costs.get_batch_bytes(shape, workload.stream_count) <= budget
        return (
            shape.slot_count >= workload.running_count
            and (is_minimal or (is_in_budget and shape.slot_count <= (limits.max_slots or math.inf)))
            and (not workload.running_count or not current or shape.samples_per_slot == current.samples_per_slot)
            and shape.prompt_capacity >= workload.prompt_tokens
            and shape.decode_capacity >= _get_decode_capacity(workload)
            and limits.draft_length in (None, shape.draft_length)
        )

    def _iter_ladder(self, workload: WorkloadStats, limits: BatchLimits) -> Iterator[BatchShape]:
        replica_count, decode_capacity = self.backend.data_parallel_size, _get_decode_capacity(workload)
        for samples in SAMPLES_PER_SLOT:
            limit = next_power_of_two(self.backend.max_decode_rows // samples // workload.stream_count + 1) // 2
            limit = -(-max(limits.max_slots or limit * replica_count, workload.running_count) // replica_count)
            for slot_count in {min(2**power, limit) for power in range(limit.bit_length() + 1)}:
                # Padding costs little while the prompts are small beside the weights.
                is_small = 8 * slot_count * workload.prompt_tokens * self.token_bytes < self.costs.weight_bytes
                # The extra page is for the source-free prompt, beside a prompt that was truncated to a round length.
                capacity = round_up_to_bucket(workload.prompt_tokens - PAGE_SIZE, 1 if is_small else 4, 2 * PAGE_SIZE)
                for draft in DRAFT_LENGTHS if limits.draft_length is None else [limits.draft_length]:
                    yield BatchShape(slot_count * replica_count, samples, capacity + PAGE_SIZE, decode_capacity, draft)

    def _reuse_or_compile[S](
        self, key: Hashable, ideal: S, costs: dict[S, float], tolerated: list[S], seconds: float, is_new: bool
    ) -> S:
        """Returns `ideal` or the cheapest compiled substitute in `costs`.

        Args:
          tolerated: the shapes that are reused indefinitely while they waste less than `MIN_SAVING`.
          seconds: the estimated compile time.
          is_new: whether to count the waste, which is done once per batch.
        """
        best = min((shape for shape in costs if shape in self._compiled[key]), key=costs.__getitem__, default=None)
        if best is not None:
            waste = max(costs[best] - costs[ideal], 0)
            is_worth_it = self._waste[key, ideal] + waste >= seconds * self.backend.bytes_per_second
            if not waste or not is_worth_it or (best in tolerated and waste < MIN_SAVING * costs[best]):
                self._waste[key, ideal] += waste * is_new
                return best
        self._compiled[key].append(ideal)
        return ideal


def _get_decode_capacity(workload: WorkloadStats) -> int:
    capacity = next(capacity for capacity in DECODE_CAPACITIES if capacity > workload.generated_tokens)
    return min(capacity, max(next_power_of_two(workload.max_new_tokens), PAGE_SIZE))
