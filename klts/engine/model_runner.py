"""Runs a step of the scheduler on the device: prefill, insertion and decoding."""

import functools
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from klts.decoding.constraints import Constraints, apply_constrained_guide
from klts.decoding.guides import Guide, get_guide_properties
from klts.decoding.loop import EMPTY_TOKEN_ID, LoopState, StreamState, decode
from klts.decoding.random_keys import sample_with_row_keys
from klts.decoding.settings import Settings
from klts.decoding.speculation import propose_draft
from klts.decoding.token_masks import PromptTokens
from klts.engine import kv_cache
from klts.engine.batch_inputs import (
    build_constraints,
    build_loop_state,
    build_prompt_arrays,
    build_sibling_tokens,
    iter_running_rows,
)
from klts.engine.cost_model import CostModel
from klts.engine.pages import PageKey
from klts.engine.prefill_runner import Page, PrefillRunner
from klts.engine.scheduler import DecodeBatch, SchedulerOutput
from klts.engine.sequence import Sequence
from klts.layers.kv_cache import KVCache
from klts.models.base import Model


class DecodeInputs(NamedTuple):
    """What the host builds for each call of the decode loop, from its sequences."""

    state: LoopState
    settings: Settings
    prompt_tokens: Int[Array, "slots s"]
    prompt_distances: Int[Array, "streams slots s"]
    sibling_tokens: Int[Array, "slots other"]
    constraints: Constraints | None
    end_ids: Int[Array, " ends"]
    max_steps: Int[Array, ""]
    min_free_slots: Int[Array, ""]


class SequenceOutput(NamedTuple):
    """All of a sequence's tokens after a decode call."""

    sequence: Sequence
    token_ids: list[int]
    token_stats: np.ndarray
    has_failed: bool


@functools.partial(
    jax.jit, static_argnames=("model", "guide", "draft_length", "draft_cost_ratio"), donate_argnames="cache"
)
def run_decode_loop(
    params: PyTree,
    cache: kv_cache.BatchKVCache,
    inputs: DecodeInputs,
    *,
    model: Model,
    guide: Guide,
    draft_length: int,
    draft_cost_ratio: float,
) -> tuple[LoopState, kv_cache.BatchKVCache]:
    backend, distances, slot_count = model.block.backend, inputs.prompt_distances, len(inputs.prompt_tokens)
    corpus = jnp.hstack([jnp.where(distances[0] > 0, inputs.prompt_tokens, EMPTY_TOKEN_ID), inputs.sibling_tokens])

    def step_stream(stream: StreamState) -> tuple[Float[Array, "rows positions vocab"], list[KVCache]]:
        tokens = jnp.column_stack([stream.tokens, stream.draft])
        tokens, index = (backend.shard(x.reshape(slot_count, -1, *x.shape[1:]), "data") for x in (tokens, stream.index))
        logits, new_kv = model.decode_step(params, tokens, index, stream.cache, cache.prompt, stream.context)
        return backend.shard(jax.lax.collapse(logits, 0, 2), "data"), kv_cache.shard_cache(new_kv, backend)

    def should_yield(state: LoopState) -> Bool[Array, ""]:
        free_slot_count = state.finished.reshape(slot_count, -1).all(-1).sum()
        is_full = (~state.finished & (state.index >= state.sequences.shape[1])).any()
        return is_full | (state.step >= inputs.max_steps) | (free_slot_count >= inputs.min_free_slots)

    state = decode(
        inputs.state._replace(cache=cache.decode),
        step_stream,
        distances,
        settings=inputs.settings,
        guide=functools.partial(apply_constrained_guide, guide, inputs.constraints) if inputs.constraints else guide,
        sample_tokens=sample_with_row_keys,
        end_ids=inputs.end_ids,
        backend=backend,
        prompts=PromptTokens(inputs.prompt_tokens, jnp.sign(distances[0]) - jnp.sign(distances[-1])),
        propose_draft=functools.partial(propose_draft, corpus, draft_length, draft_cost_ratio)
        if draft_length
        else None,
        should_yield=should_yield,
    )
    return state._replace(cache=None), kv_cache.shard_cache(cache._replace(decode=state.cache), backend)


class ModelRunner:
    """Holds the device state of one engine."""

    def __init__(
        self, model: Model, params: PyTree, end_ids: tuple[int, ...], costs: CostModel, pages: dict[PageKey, Page]
    ) -> None:
        self.model, self._params, self._backend, self._costs = model, params, model.block.backend, costs
        self._end_ids = np.array(end_ids, np.int32)
        self.prefill_runner, self._decode_thread = PrefillRunner(model, params, pages), ThreadPoolExecutor(1)
        self._batches_with_nan: weakref.WeakSet[DecodeBatch] = weakref.WeakSet()
        self._caches: dict[DecodeBatch, kv_cache.BatchKVCache] = {}

    def close(self) -> None:
        self.prefill_runner.close()
        self._decode_thread.shutdown(wait=False, cancel_futures=True)

    def run(self, plan: SchedulerOutput) -> list[SequenceOutput]:
        for prefill in plan.prefills:
            self.prefill_runner.submit(prefill)
        self._caches = {batch: cache for batch, cache in self._caches.items() if any(batch.slots)}
        for batch, kept_slots in plan.resizes.items():
            self._caches[batch] = kv_cache.resize_cache(self._caches[batch], kept_slots, batch.shape, self._backend)
        for batch in dict.fromkeys(batch for batch, _ in plan.admissions):
            self._insert(batch, [slot for other, slot in plan.admissions if other is batch])
        self.prefill_runner.release(plan.released_pages)
        concurrent = [self._decode_thread.submit(self._decode, *call) for call in plan.decodes[1:]]
        outputs = self._decode(*plan.decodes[0]) if plan.decodes else []
        return outputs + [output for future in concurrent for output in future.result()]

    def _insert(self, batch: DecodeBatch, slots: list[int]) -> None:
        groups: dict[int, Any] = {slot: batch.slots[slot] for slot in slots}
        stream_count, dtype = len(groups[slots[0]].prompts), self._params["embedding"].dtype
        cache = self._caches.get(batch) or kv_cache.allocate_cache(batch.shape, stream_count, dtype, self.model)
        for slot in slots if batch in self._batches_with_nan else ():
            cache = kv_cache.clear_slot(cache, np.int32(slot), self._backend)
        pages = {slot: self.prefill_runner.get_pages(group.page_offsets) for slot, group in groups.items()}
        self._caches[batch] = cache._replace(prompt=self.prefill_runner.copy_pages(pages, cache.prompt))

    def _decode(self, batch: DecodeBatch, max_steps: int, min_free_slots: int) -> list[SequenceOutput]:
        inputs = self.build_decode_inputs(batch, max_steps, min_free_slots)
        static: Any = {"model": self.model, "guide": batch.guide, "draft_length": batch.shape.draft_length}
        static["draft_cost_ratio"] = self._costs.estimate_draft_cost_ratio(batch.shape, len(inputs.prompt_distances))
        result, self._caches[batch] = run_decode_loop(self._params, self._caches[batch], inputs, **static)
        state = jax.device_get(result)
        if state.failed.any():
            self._batches_with_nan.add(batch)
        stats, outputs = np.array(state.stats, np.float32), []
        for row, _, sequence in iter_running_rows(batch):
            count = state.generated_count[row]
            token_ids = state.sequences[row, :count].tolist()
            outputs.append(SequenceOutput(sequence, token_ids, stats[:, row, :count].copy(), bool(state.failed[row])))
        return outputs

    def build_decode_inputs(self, batch: DecodeBatch, max_steps: int, min_free_slots: int) -> DecodeInputs:
        stream_count = get_guide_properties(batch.guide).stream_count  # type: ignore[arg-type]
        arrays: Any = (*build_loop_state(batch, stream_count), *build_prompt_arrays(batch, stream_count))
        limits = self._end_ids, np.int32(max_steps), np.int32(min_free_slots)
        return DecodeInputs._make([*arrays, build_sibling_tokens(batch), build_constraints(batch), *limits])
