"""The decode loop. The built-in models and T5X, guided or not, all run on it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from klts.backend.config import BackendConfig
from klts.decoding.guides import Guide
from klts.decoding.random_keys import SampleFn
from klts.decoding.sampling import TokenStats, sample_step
from klts.decoding.settings import Settings
from klts.decoding.token_masks import PromptTokens, compute_token_masks

EMPTY_TOKEN_ID = -1  # a position of `sequences` that holds no token yet; 0 is a valid token


class LoopState(NamedTuple):
    """Everything that changes from step to step. A loop that has yielded continues from it."""

    step: Int[Array, ""]  # counts forward passes
    index: Int[Array, " rows"]  # type: ignore[assignment]  # the position that each row writes next
    limit: Int[Array, " rows"]  # a row finishes when its index reaches this
    generated_count: Int[Array, " rows"]  # tokens that were sampled, not forced
    sequences: Int[Array, "rows length"]  # a token that is here before its step is forced
    tokens: Int[Array, "streams rows"]  # each stream's next input; they can differ only at the start
    cache: PyTree  # every leaf has a leading stream axis
    rng: Any
    finished: Bool[Array, " rows"]
    failed: Bool[Array, " rows"]  # finished by NaN logits
    stats: TokenStats  # 0 wherever no token was sampled


class StreamState(NamedTuple):
    """What the model gets for one stream."""

    index: Int[Array, " rows"]  # type: ignore[assignment]
    sequences: Int[Array, "rows length"]
    tokens: Int[Array, " rows"]
    cache: PyTree
    context: PyTree  # this stream's slice of `contexts`, such as its mask over the shared prompt KV cache
    draft: Int[Array, "rows drafts"]  # guesses of the tokens after `tokens`, shared by the streams


class Draft(NamedTuple):
    tokens: Int[Array, "rows drafts"]
    is_worthwhile: Bool[Array, ""] | bool  # if not, the step reads no draft; True compiles no such step


_STREAM_AXES = StreamState._make([None, None, 0, 0, 0, None])
# Returns the logits after `tokens` and after each token of `draft`, and the cache with all of them.
StepFn = Callable[[StreamState], tuple[Float[Array, "rows *positions vocab"], PyTree]]
StreamLogits = Float[Array, "streams rows vocab"]
RowMask = Bool[Array, " rows"]


def create_loop_state(
    sequences: Int[Array, "rows length"], tokens: Int[Array, "streams rows"], cache: PyTree, rng: Any
) -> LoopState:
    """Returns rows that start at position 0 and may fill all of `sequences`."""
    counts, flags = jnp.zeros(len(sequences), jnp.int32), jnp.zeros(len(sequences), bool)
    zeros = jnp.zeros(sequences.shape, jnp.float32)
    return LoopState(
        step=jnp.int32(0),
        index=counts,
        limit=counts + sequences.shape[1],
        generated_count=counts,
        sequences=sequences,
        tokens=tokens,
        cache=cache,
        rng=rng,
        finished=flags,
        failed=flags,
        stats=TokenStats(
            kl=zeros, temperature=zeros, rank=zeros.astype(jnp.int32), log_prob=zeros, draw_log_prob=zeros
        ),
    )


def decode(
    state: LoopState,
    model_step: StepFn,
    contexts: PyTree,
    *,
    settings: Settings,
    guide: Guide,
    sample_tokens: SampleFn,
    end_ids: Int[Array, " ends"],
    backend: BackendConfig,
    prompts: PromptTokens | None = None,
    propose_draft: Callable[[LoopState], Draft] | None = None,
    should_yield: Callable[[LoopState], Bool[Array, ""]] = lambda state: jnp.array(False),
    edit_state: Callable[[LoopState], LoopState] = lambda state: state,
    edit_logits: Callable[[StreamLogits, LoopState], StreamLogits] = lambda logits, state: logits,
) -> LoopState:
    """Decodes until every row has finished, or until `should_yield`.

    `model_step` is written for one stream, and mapped over the leading axis of the tokens, the cache and `contexts`.
    What it closes over, such as the weights and the prompt KV cache, is not mapped, so it is read once per step.

    `propose_draft` guesses each row's next tokens, which the model reads in the same forward pass. Each position is
    then sampled as usual, with its own random numbers, and a row goes on while its tokens equal the draft. So a draft
    changes no sample, provided that `sample_tokens` keeps no state.
    """

    def sample_position(state: LoopState, logits: StreamLogits, is_active: RowMask) -> LoopState:
        logits = edit_logits(logits, state)
        is_end = jnp.isin(jnp.arange(logits.shape[-1]), end_ids)
        token, stats, rng = sample_step(
            logits,
            masks=compute_token_masks(prompts, is_end, state.generated_count),  # XLA drops unused ones
            past_stats=state.stats,
            generated_count=state.generated_count,
            settings=settings,
            guide=guide,
            sample_tokens=sample_tokens,
            rng=state.rng,
            backend=backend,
        )
        return _append_token(state._replace(rng=rng), token, stats, end_ids, is_active)

    def run_forward_pass(draft: Int[Array, "rows drafts"], carry: LoopState) -> LoopState:
        state = edit_state(restore_cache(carry))
        streams = StreamState(state.index, state.sequences, state.tokens, state.cache, contexts, draft)
        logits, cache = _step_streams(model_step, streams)
        state = _verify_draft(state._replace(cache=None), logits, draft, sample_position)
        return squeeze_cache(state._replace(cache=cache, step=state.step + 1))

    def run_step(carry: LoopState) -> LoopState:
        run_without_draft = functools.partial(run_forward_pass, carry.sequences[:, :0])
        if propose_draft is None:
            return run_without_draft(carry)
        draft = propose_draft(carry)
        run_with_draft = functools.partial(run_forward_pass, draft.tokens)
        if draft.is_worthwhile is True:
            return run_with_draft(carry)
        return jax.lax.cond(draft.is_worthwhile, run_with_draft, run_without_draft, carry)

    # XLA drops axes of size 1 from a matrix product. A carried cache that still has them is copied at every step.
    def squeeze_cache(full: LoopState) -> LoopState:
        return full._replace(cache=jax.tree.map(jnp.squeeze, full.cache))

    def restore_cache(carry: LoopState) -> LoopState:
        return carry._replace(cache=jax.tree.map(lambda x, like: x.reshape(like.shape), carry.cache, state.cache))

    def should_continue(carry: LoopState) -> Bool[Array, ""]:
        return ~(carry.finished.all() | should_yield(carry))

    return restore_cache(jax.lax.while_loop(should_continue, run_step, squeeze_cache(state)))


def _step_streams(model_step: StepFn, streams: StreamState) -> tuple[StreamLogits, PyTree]:
    """One vmapped call, or a plain one for a single stream, which would be an axis of size 1."""
    if len(streams.tokens) > 1:
        return jax.vmap(model_step, in_axes=(_STREAM_AXES,))(streams)
    tokens, cache, context = jax.tree.map(lambda x: x[0], (streams.tokens, streams.cache, streams.context))
    return jax.tree.map(lambda x: x[None], model_step(streams._replace(tokens=tokens, cache=cache, context=context)))


def _verify_draft(
    state: LoopState,
    logits: Float[Array, "streams rows *positions vocab"],
    draft: Int[Array, "rows drafts"],
    sample_position: Callable[[LoopState, StreamLogits, RowMask], LoopState],
) -> LoopState:
    """Samples the positions in order, since a guide may read the statistics of earlier tokens."""
    predicted = jnp.pad(draft, ((0, 0), (0, 1)), constant_values=EMPTY_TOKEN_ID)
    position_count = predicted.shape[1]
    logits = logits.reshape(len(logits), *predicted.shape, -1)

    def advance(carry: tuple[LoopState, Any, RowMask]) -> tuple[LoopState, Any, RowMask]:
        before, offset, is_active = carry
        after = sample_position(before, logits[:, :, offset], is_active)
        is_hit = (after.generated_count > before.generated_count) & (after.tokens[0] == predicted[:, offset])
        return after, offset + 1, is_hit & ~after.finished & (after.index < after.sequences.shape[1])

    initial = state, 0, jnp.ones_like(state.finished)
    if position_count == 1:
        return advance(initial)[0]
    return jax.lax.while_loop(lambda carry: (carry[1] < position_count) & carry[2].any(), advance, initial)[0]


def _append_token(
    state: LoopState, token: Int[Array, " rows"], stats: TokenStats, end_ids: Int[Array, " ends"], is_active: RowMask
) -> LoopState:
    """Advances the active rows, and writes their tokens, except where one is forced or the row has finished."""
    is_current = jnp.arange(state.sequences.shape[1]) == state.index[:, None]
    forced_token = jnp.where(is_current, state.sequences, EMPTY_TOKEN_ID).max(-1)
    is_open = is_active & ~state.finished & (forced_token == EMPTY_TOKEN_ID) & (state.index < state.limit)
    has_failed = is_open & jnp.isnan(stats.draw_log_prob + stats.temperature)
    is_sampled = is_open & ~has_failed

    def write(array: Array, value: Array) -> Array:
        return jnp.where(is_current & is_sampled[:, None], value[:, None], array)

    is_end = is_sampled & jnp.isin(token, end_ids)  # a forced end token is part of the prompt
    next_token = jnp.where(is_sampled, token, jnp.where(state.finished, 0, jnp.maximum(forced_token, 0)))
    return state._replace(
        index=jnp.minimum(state.index, state.limit) + is_active,
        generated_count=state.generated_count + is_sampled,
        sequences=write(state.sequences, token),
        tokens=jnp.where(is_active, next_token, state.tokens),
        finished=state.finished | has_failed | is_end | (state.index + is_active >= state.limit),
        failed=state.failed | has_failed,
        stats=jax.tree.map(write, state.stats, stats),
    )
