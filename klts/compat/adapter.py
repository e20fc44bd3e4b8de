"""Adapts the decode loop to T5X: its token layout, key schedule, callbacks and order of results."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.core
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from klts.backend.config import BackendConfig
from klts.compat.states import DecodingState, SamplingLoopState, get_t5x_class, map_batched
from klts.decoding import loop
from klts.decoding.filters import TokenWeights
from klts.decoding.guides import Guide, Logits
from klts.decoding.loop import EMPTY_TOKEN_ID, LoopState, StreamLogits, StreamState
from klts.decoding.sampling import TokenStats
from klts.decoding.settings import Settings, make_settings
from klts.decoding.token_masks import PromptTokens
from klts.errors import KltsError

# (T5X's DecodingState, one stream's context) -> (logits, cache)
StreamFn = Callable[[Any, PyTree], tuple[Logits, PyTree]]

_T5X_MASKED = -1e7


class Stream(NamedTuple):
    """Where one stream starts. Forced tokens beyond `initial_index` are read from the first stream alone."""

    inputs: Int[Array, "batch length"]
    cache: PyTree
    initial_index: Int[Array, " batch"] | None = None
    context: PyTree = None
    prompt: Int[Array, "batch any"] | None = None  # what an encoder has read; else the prompt is `inputs`


class Decodes(NamedTuple):
    """The samples of each prompt, best last. `stats` is 0 wherever no token was sampled."""

    tokens: Int[Array, "batch decodes length"]
    scores: Float[Array, "batch decodes"]  # -inf where the sample failed
    stats: TokenStats
    failed: Bool[Array, "batch decodes"]


def sample_streams(
    streams: Sequence[Stream],
    step: StreamFn,
    guide: Guide,
    settings: Mapping[str, Any],
    *,
    eos_id: int | Sequence[int],
    decode_rng: Array | None = None,
    num_decodes: int = 1,
    cache_offset: int = 0,
    max_decode_steps: int | Array | None = None,
    max_decode_steps_hard_limit: int | None = None,
    rescale_log_probs: bool = True,
    state_callback_fn: Callable | None = None,
    logit_callback_fn: Callable | None = None,
) -> Decodes:
    """Samples `num_decodes` sequences per prompt. `settings` are klts's: scalars, or one value per prompt."""
    if not isinstance(num_decodes, int | np.integer) or num_decodes < 1:
        raise KltsError(f"num_decodes must be an integer, 1 or more, not {num_decodes!r}")
    inputs = jnp.asarray(streams[0].inputs)
    batch, length = inputs.shape
    for name, value in settings.items():
        if np.shape(value) not in ((), (1,), (batch,)):
            raise KltsError(f"{name} must be one number or one per prompt ({batch}), not {np.shape(value)}")

    def repeat_per_decode(values: Array, axis: int = 0) -> Array:
        return jnp.repeat(jnp.asarray(values), num_decodes, axis) if num_decodes > 1 else jnp.asarray(values)

    # T5X's buffer: the start token, `length` outputs and a spare column. So the loop's index is its index plus 1.
    prompts = jnp.stack([repeat_per_decode(_pad_to_width(stream.inputs, length + 2)) for stream in streams])
    starts, tokens = (
        jnp.stack([*map(repeat_per_decode, part)]) for part in zip(*map(_get_start, streams), strict=True)
    )
    caches = [map_batched(lambda x: repeat_per_decode(x, cache_offset), s.cache, cache_offset) for s in streams]
    key = jax.random.PRNGKey(0) if decode_rng is None else decode_rng
    rng_state = RngState(key, jnp.zeros(batch * num_decodes, jnp.float32))
    state = loop.create_loop_state(_mark_empty(prompts[0]), tokens, _stack_trees(caches), rng_state)._replace(
        index=starts[0] + 1,
        limit=repeat_per_decode(_compute_limit(inputs, max_decode_steps, max_decode_steps_hard_limit)) + 1,
    )

    end_ids = jnp.asarray(eos_id).reshape(-1)
    row_settings = jax.tree.map(repeat_per_decode, make_settings(batch, **settings))
    adapter = T5XAdapter(
        step, row_settings, end_ids, prompts[0], rescale_log_probs, state_callback_fn, logit_callback_fn
    )
    state = loop.decode(
        state,
        adapter.model_step,
        (prompts, starts, starts[:1] - starts, _stack_trees([stream.context for stream in streams])),
        settings=row_settings,
        guide=guide,
        sample_tokens=adapter.sample_tokens,
        backend=BackendConfig.detect(),
        end_ids=end_ids,
        prompts=_build_prompt_tokens(streams),
        edit_state=adapter.edit_state,
        edit_logits=adapter.edit_logits,
    )
    state = adapter.apply_state_callback(state)

    sequences = jnp.maximum(state.sequences, 0)
    is_sampled_end = jnp.isin(sequences, end_ids) & (prompts[0] == 0)
    sequences = jnp.where(jnp.cumsum(is_sampled_end, -1) > is_sampled_end, 0, sequences).astype(inputs.dtype)
    scores = jnp.where(state.failed, -jnp.inf, adapter.scores(state))
    order = jnp.argsort(scores.reshape(batch, num_decodes), axis=-1)

    def sort_by_score(values: Array) -> Array:
        grouped = (values if values.ndim == 1 else values[:, 1:-1]).reshape(batch, num_decodes, -1)
        ordered = jnp.take_along_axis(grouped, order[..., None], axis=1)
        return ordered[..., 0] if values.ndim == 1 else ordered

    return jax.tree.map(sort_by_score, Decodes(sequences, scores, state.stats, state.failed))


def _build_prompt_tokens(streams: Sequence[Stream]) -> PromptTokens:
    first, last = (
        jnp.asarray(s.inputs if s.prompt is None else s.prompt, jnp.int32) for s in (streams[0], streams[-1])
    )
    signs = jnp.concatenate([jnp.sign(first), -jnp.sign(last)], 1)
    # Beside an encoder's prompt, the decoder's inputs are the start of the response.
    has_forced_prefix = streams[0].prompt is not None and jnp.any(streams[0].inputs, -1)
    return PromptTokens(jnp.concatenate([first, last], 1), signs, has_forced_prefix)


def _pad_to_width(tokens: Int[Array, "batch any"], width: int) -> Int[Array, "batch width"]:
    tokens = jnp.asarray(tokens, jnp.int32)[:, :width]
    return jnp.pad(tokens, ((0, 0), (0, width - tokens.shape[1])))


def _mark_empty(sequences: Int[Array, "rows length"]) -> Int[Array, "rows length"]:
    return jnp.where(sequences == 0, EMPTY_TOKEN_ID, sequences).astype(jnp.int32)


def _stack_trees(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _get_start(stream: Stream) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """The index and the token that a stream starts from."""
    batch, length = stream.inputs.shape
    if stream.initial_index is None:
        return jnp.zeros(batch, jnp.int32), jnp.zeros(batch, jnp.int32)
    index = jnp.asarray(stream.initial_index, jnp.int32)
    return index, jnp.take_along_axis(_pad_to_width(stream.inputs, length + 2), index[:, None], axis=1)[:, 0]


def _compute_limit(inputs: Int[Array, "batch length"], steps: Any, hard_limit: int | None) -> Int[Array, " batch"]:
    """How many tokens each output may hold, its prompt included."""
    batch, length = inputs.shape
    if steps is None:
        return jnp.full(batch, length, jnp.int32)
    is_traced = isinstance(steps, jax.core.Tracer)
    if hard_limit is not None and hard_limit > 0:
        steps = (jnp if is_traced else np).minimum(steps, hard_limit)
    if not is_traced and not 0 <= np.min(steps) <= np.max(steps) <= length:
        raise KltsError(f"max_decode_steps must be between 0 and the sequence length {length}, not {steps}")
    return jnp.minimum((inputs != 0).sum(-1) + steps, length).astype(jnp.int32)


class RngState(NamedTuple):
    """The loop's random state."""

    key: Array
    score_edits: Float[Array, " rows"]  # what the state callback has added to the scores


@dataclasses.dataclass
class T5XAdapter:
    """The loop's hooks. Tracing a step calls them in the order below, so each can pass a value to the next."""

    step: StreamFn
    settings: Settings
    end_ids: Int[Array, " ends"]
    prompts: Int[Array, "rows length+2"]
    rescale: bool
    state_callback: Callable | None
    logit_callback: Callable | None
    _pending: dict[str, Any] = dataclasses.field(default_factory=dict)

    def edit_state(self, state: LoopState) -> LoopState:
        self._pending["state"] = state = self.apply_state_callback(state)
        return state

    def model_step(self, stream: StreamState) -> tuple[Logits, PyTree]:
        prompt, start, lag, context = stream.context
        # A stream whose prompt is `lag` tokens shorter sees the shared tokens that much earlier.
        positions = jnp.arange(prompt.shape[1] - 2)
        shared = jnp.take_along_axis(stream.sequences, positions + lag[:, None], axis=1, mode="clip")
        own = (positions <= start[:, None]) & (prompt != self.prompts).any(-1, keepdims=True)
        sequences = jnp.where(own, prompt[:, :-2], jnp.maximum(shared, 0))
        decoding_state = get_t5x_class(DecodingState)(
            stream.index - 1 - lag, sequences, stream.tokens[:, None], stream.cache
        )
        logits, cache = self.step(decoding_state, context)

        state = self._pending.pop("state")
        if self.logit_callback is not None:
            view = self._to_t5x_state(state).replace(cache=stream.cache, cur_token=decoding_state.cur_token)
            logits = self.logit_callback(logits, view)
        return logits, flax.core.freeze(cache) if isinstance(stream.cache, flax.core.FrozenDict) else cache

    def edit_logits(self, logits: StreamLogits, state: LoopState) -> StreamLogits:
        self._pending["max_logit"] = logits[0].astype(jnp.float32).max(-1) / self.settings.temperature
        return logits

    def sample_tokens(
        self, rng_state: RngState, positions: Array, weights: TokenWeights
    ) -> tuple[Int[Array, " rows"], RngState]:
        """Samples as T5X does, on its scale of logits, unless that would round away the noise or the mask."""
        max_logit = self._pending.pop("max_logit")
        max_logit = jnp.where(jnp.abs(max_logit) < 1e3, max_logit, 0.0)
        key, next_key = jax.random.split(rng_state.key)
        scaled = jnp.where(weights > 0, jnp.log(weights) + max_logit[:, None], _T5X_MASKED)
        return jax.random.categorical(key, scaled), rng_state._replace(key=next_key)

    def scores(self, state: LoopState) -> Float[Array, " rows"]:
        per_token = state.stats.draw_log_prob if self.rescale else state.stats.log_prob
        return per_token.sum(-1) + state.rng.score_edits

    def apply_state_callback(self, state: LoopState) -> LoopState:
        """Calls the state callback with the first stream, and applies its edits."""
        if self.state_callback is None:
            return state
        before = self._to_t5x_state(state)
        after = self.state_callback(before)
        # An end token that the callback wrote ends its row with this step.
        has_new_end = jnp.isin(after.sequences, self.end_ids).sum(-1) > jnp.isin(self.prompts, self.end_ids).sum(-1)
        index, token = after.cur_index + 1, after.cur_token[:, 0]
        return state._replace(
            step=after.step,
            index=index,
            limit=jnp.where(has_new_end, jnp.minimum(state.limit, index + 1), state.limit),
            sequences=_mark_empty(after.sequences),
            tokens=jnp.where(token == state.tokens[0], state.tokens, token),
            cache=jax.tree.map(lambda both, first: both.at[0].set(first), state.cache, after.cache),
            rng=RngState(after.rng, state.rng.score_edits + after.log_prob - before.log_prob),
            finished=after.ended[:, 0],
        )

    def _to_t5x_state(self, state: LoopState) -> Any:
        return get_t5x_class(SamplingLoopState)(
            step=state.step,
            cur_index=state.index - 1,
            sequences=jnp.maximum(state.sequences, 0),
            cache=jax.tree.map(lambda leaf: leaf[0], state.cache),
            cur_token=state.tokens[0][:, None],
            ended=state.finished[:, None],
            rng=state.rng.key,
            log_prob=self.scores(state),
        )
