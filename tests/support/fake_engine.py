"""A fake model runner for the scheduler, with the sizes of flan-t5-base."""

import collections
import types

from klts.backend.config import BackendConfig
from klts.engine.batch_planner import BatchLimits, BatchPlanner
from klts.engine.pages import PagedPrompt
from klts.engine.prefix_cache import PrefixCache
from klts.engine.scheduler import Scheduler
from klts.engine.sequence import Sequence, SequenceGroup, Status
from klts.models.registry import build_model

MODEL = build_model({"model_type": "t5", "d_model": 768, "num_heads": 12, "num_layers": 12, "d_ff": 2048})


def make_planner(platform="cpu", kv_cache_bytes=2**32):
    return BatchPlanner(MODEL.with_backend(BackendConfig.for_platform(platform)), 4, kv_cache_bytes)


def make_group(request_id, prompt_length=40, lengths=(5,), guide="kl", max_new_tokens=64, prefix=(), is_causal=False):
    """Each sequence ends after its value in `lengths`."""
    shared = {"example": None, "prompt": types.SimpleNamespace(stops=()), "setting": None, "random_key": b""}
    options = types.SimpleNamespace(max_new_tokens=max_new_tokens, min_new_tokens=0, stop=())
    sequences = [
        Sequence(**shared, options=options, sample_index=i, metadata={"length": n}) for i, n in enumerate(lengths)
    ]
    streams = (*prefix, *(request_id,) * prompt_length), (*prefix, *(-1,) * 9)
    return SequenceGroup(request_id, guide, [PagedPrompt.create(ids, is_causal) for ids in streams], [0, 0], sequences)


class FakeEngine:
    """Checks each plan against what a model runner needs, and appends a token 0 at each decode step."""

    def __init__(self, planner, groups=(), max_slots=None, draft_length=0):
        self.planner, self.scheduler = (
            planner,
            Scheduler(planner, BatchLimits(max_slots, draft_length), PrefixCache(planner)),
        )
        self.prefilled, self.prefill_counts, self.shapes, self.admitted = set(), collections.Counter(), [], []
        self.programs = set()
        for group in groups:
            self.scheduler.add(group)

    def step(self):
        plan = self.scheduler.schedule()
        for prefill in plan.prefills:
            assert len(prefill.chunks) <= prefill.row_count
            for token_ids, _, past_keys in prefill.chunks:
                assert len(token_ids) <= prefill.length and 32 * len(past_keys) <= prefill.past_capacity
                assert set(past_keys) <= self.prefilled
            keys = [key for chunk in prefill.chunks for key in chunk.page_keys]
            self.prefilled.update(keys)
            self.prefill_counts.update(keys)
            self.programs.add((prefill.row_count, prefill.length))
        for batch, index in plan.admissions:
            assert batch.slots[index].page_offsets.keys() <= self.prefilled
            self.admitted.append(batch.slots[index].request_id)
        self.prefilled.difference_update(plan.released_pages)
        for call in plan.decodes:
            self.decode(*call)
        self.scheduler.free_finished_slots()

    def decode(self, batch, max_steps, min_free_slots):
        slots = list(filter(None, batch.slots))
        assert max_steps > 0 and len(batch.slots) == batch.shape.slot_count
        assert all(slot.prompt_token_count <= batch.shape.prompt_capacity for slot in slots)
        self.shapes.append(batch.shape)
        self.programs.add(batch.shape)
        for _ in range(max_steps):
            for sequence in (s for slot in slots for s in slot.sequences if s.status is Status.RUNNING):
                sequence.token_ids.append(0)
                assert len(sequence.token_ids) <= batch.shape.decode_capacity
                sequence.status = (
                    Status.FINISHED if len(sequence.token_ids) == sequence.metadata["length"] else Status.RUNNING
                )
            busy_count = sum(any(s.status is Status.RUNNING for s in slot.sequences) for slot in slots)
            if len(batch.slots) - busy_count >= min_free_slots:
                break

    def run(self):
        while self.scheduler.waiting or self.scheduler.batches:
            self.step()
        return self
