"""Decides what to prefill, what to admit and which batch to decode. Plain Python, with no JAX."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable
from typing import NamedTuple

from klts.engine.batch_planner import BatchLimits, BatchPlanner
from klts.engine.cost_model import BatchShape, WorkloadStats
from klts.engine.pages import PagedPrompt, PageKey, PrefillBatch
from klts.engine.prefix_cache import PrefixCache
from klts.engine.sequence import SequenceGroup, Status

SYNC_INTERVAL_FOR_STREAMING, SYNC_INTERVAL = 2, 4  # decode steps; the second for stop strings and concurrent batches
MAX_SKIPPED_STEPS = 32  # after which a batch decodes, even if the queue waits for another


@dataclasses.dataclass(eq=False)
class DecodeBatch:
    """The running sequences of one guide. A slot holds at most `shape.samples_per_slot` of one group."""

    guide: Hashable
    shape: BatchShape
    slots: list[SequenceGroup | None]
    last_step: int = 0


class DecodeCall(NamedTuple):
    batch: DecodeBatch
    max_steps: int  # decoding yields to the host after this many steps,
    min_free_slots: int  # or once this many slots are free


@dataclasses.dataclass
class SchedulerOutput:
    """What the model runner does in one step, in this order."""

    prefills: list[PrefillBatch] = dataclasses.field(default_factory=list)
    resizes: dict[DecodeBatch, list[int]] = dataclasses.field(default_factory=dict)  # the kept slots' old indices
    admissions: list[tuple[DecodeBatch, int]] = dataclasses.field(default_factory=list)  # with the slot index
    released_pages: list[PageKey] = dataclasses.field(default_factory=list)
    decodes: list[DecodeCall] = dataclasses.field(default_factory=list)  # these run concurrently


class Scheduler:
    """Admits groups first in, first out."""

    def __init__(self, planner: BatchPlanner, limits: BatchLimits, prefix_cache: PrefixCache) -> None:
        self.planner, self._limits, self._step = planner, limits, 0
        self.waiting: collections.deque[SequenceGroup] = collections.deque()
        self.batches: dict[Hashable, DecodeBatch] = {}
        self._prefix_cache = prefix_cache
        self._retained: dict[Hashable, list[PagedPrompt]] = {}  # by request id

    def add(self, group: SequenceGroup, retain_prompts: bool = False) -> None:
        self.waiting.append(group)
        if retain_prompts:
            self._retained.setdefault(group.request_id, group.prompts)

    def abort(self, request_id: Hashable) -> None:
        self._retained.pop(request_id, None)
        for group in filter(None, [*self.waiting, *(slot for batch in self.batches.values() for slot in batch.slots)]):
            for sequence in group.sequences if group.request_id == request_id else ():
                sequence.status = Status.FINISHED if sequence.status is Status.FINISHED else Status.ABORTED
        self.waiting = collections.deque(group for group in self.waiting if group.request_id != request_id)
        self.free_finished_slots()

    def free_finished_slots(self) -> None:
        for key, batch in list(self.batches.items()):
            batch.slots = [
                s if s and any(q.status is Status.RUNNING for q in s.sequences) else None for s in batch.slots
            ]
            if not any(batch.slots) and all(group.batch_key != key for group in self.waiting):
                del self.batches[key]

    def schedule(self) -> SchedulerOutput:
        output, self._step = SchedulerOutput(), self._step + 1
        if not self.batches and not self._limits.max_slots:
            count = self.planner.count_concurrent_batches(list(self.waiting))
            for index, group in enumerate(self.waiting):
                group.partition = index % count
        keys = dict.fromkeys([*self.batches, *(group.batch_key for group in self.waiting)])
        for key in keys:
            self._plan_batch(key, len(keys), output)
        admitted = [prompt for group in self._admit(output) for prompt in group.prompts]
        waiting = [prompt for group in self.waiting for prompt in group.prompts]
        output.prefills = self._prefix_cache.plan_prefills(admitted, waiting)
        output.released_pages = self._prefix_cache.release_pages(itertools.chain(*self._retained.values(), waiting))
        self._plan_decodes(output)
        return output

    def _plan_batch(self, key: Hashable, batch_count: int, output: SchedulerOutput) -> None:
        """Creates the batch for `key`, or resizes it if its work no longer fits or has become much smaller."""
        batch, waiting = self.batches.get(key), [group for group in self.waiting if group.batch_key == key]
        running = list(filter(None, batch.slots)) if batch else []
        others = [self.planner.costs.get_batch_bytes(b.shape, 2) for b in self.batches.values() if b is not batch]
        budget = (self.planner.kv_cache_bytes - sum(others)) // (batch_count - len(others))
        guide, workload = (running + waiting)[0].guide, WorkloadStats.from_groups(running, waiting)
        shape = self.planner.plan_decode_batch(guide, workload, batch.shape if batch else None, budget, self._limits)
        if batch is None or (shape != batch.shape and not running):
            self.batches[key] = DecodeBatch(guide, shape, [None] * shape.slot_count, self._step)
        elif shape != batch.shape:
            output.resizes[batch] = [index for index, slot in enumerate(batch.slots) if slot]
            batch.shape, batch.slots = shape, [*running, *[None] * (shape.slot_count - len(running))]

    def _admit(self, output: SchedulerOutput) -> list[SequenceGroup]:
        admitted = []
        while self.waiting and None in (batch := self.batches[self.waiting[0].batch_key]).slots:
            if self.waiting[0].prompt_token_count > batch.shape.prompt_capacity:
                break
            group, index, count = self.waiting.popleft(), batch.slots.index(None), batch.shape.samples_per_slot
            if len(group.sequences) > count:
                self.waiting.appendleft(dataclasses.replace(group, sequences=group.sequences[count:]))
            batch.slots[index] = slot = dataclasses.replace(group, sequences=group.sequences[:count])
            for sequence in slot.sequences:
                sequence.status = Status.RUNNING
            admitted.append(slot)
            output.admissions.append((batch, index))
        return admitted

    def _plan_decodes(self, output: SchedulerOutput) -> None:
        """Decodes the guide that the queue waits for, so that batches decode full; otherwise guides take turns."""
        running = [batch for batch in self.batches.values() if any(batch.slots)]
        if not running:
            return
        oldest = min(running, key=lambda batch: batch.last_step)
        is_blocking = bool(self.waiting) and self._step - oldest.last_step < MAX_SKIPPED_STEPS
        batches = [batch for batch in running if batch.guide == (self.waiting[0] if is_blocking else oldest).guide]
        for batch in batches:
            sequences = [s for slot in filter(None, batch.slots) for s in slot.sequences if s.status is Status.RUNNING]
            needs_sync = any(s.stop_strings for s in sequences) or (is_blocking and len(batches) > 1)
            max_steps = min(
                SYNC_INTERVAL if needs_sync else self.planner.backend.max_decode_steps,
                batch.shape.decode_capacity - max(len(sequence.token_ids) for sequence in sequences),
                *[SYNC_INTERVAL_FOR_STREAMING] * any(sequence.is_streaming for sequence in sequences),
            )
            # Each yield to the host has a cost, so a wide batch waits for several free slots.
            min_free_slots = 1 + len(batch.slots) // 8 if is_blocking and len(batches) == 1 else len(batch.slots)
            output.decodes.append(DecodeCall(batch, max_steps, min_free_slots))
            batch.last_step = self._step
