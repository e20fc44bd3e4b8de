"""Guidance for a model that klts does not ship: one sampling step, or a whole run over its prefill and step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree, UInt32

from klts.backend.config import BackendConfig
from klts.compat.streams import pad_to_common_shape
from klts.config import LIMITS, validate_integer
from klts.decoding.guides import Guide, find_guide, get_guide_properties, simplify_guide
from klts.decoding.loop import EMPTY_TOKEN_ID, LoopState, StreamState, create_loop_state, decode
from klts.decoding.random_keys import sample_with_row_keys
from klts.decoding.sampling import TokenStats, sample_step
from klts.decoding.settings import CONSTRAINTS, Settings, make_settings
from klts.decoding.token_masks import PromptTokens, compute_token_masks
from klts.defaults import DEFAULT_NEW_TOKENS, DEFAULTS
from klts.errors import KltsError, make_unknown_name_error
from klts.text.templates import Template

PrefillFn = Callable[[PyTree, Int[Array, "1 length"]], PyTree]
StepFn = Callable[[PyTree, Int[Array, "1 1"], Int[Array, "1 1"], PyTree], tuple[Float[Array, "1 1 vocab"], PyTree]]

_PADDING_TOLERANCE = {4: 1e-3, 2: 0.1}  # of the largest logit, by the smallest itemsize in the cache


class NextToken(NamedTuple):
    """Each field has the leading shape of the logits."""

    token: Int[Array, "..."]
    kl: Float[Array, "..."]
    temperature: Float[Array, "..."]
    rank: Int[Array, "..."]
    log_prob: Float[Array, "..."]  # under the model with the source, at temperature 1; NaN if the logits have one


class GeneratedTokens(NamedTuple):
    """One sample. Each list has a value per token, including the end token."""

    token_ids: list[int]
    kl: list[float]
    temperature: list[float]
    rank: list[int]
    log_prob: list[float]
    finish_reason: str  # eos, length or error


def sample_next_token(
    logits: Float[Array, "*batch vocab"],
    logits_without_source: Float[Array, "*batch vocab"],
    key: Array,
    **keywords: Any,
) -> NextToken:
    """Samples one token for each row, which the caller then feeds to both streams. It works under `jit`.

    Args:
      logits, logits_without_source: the two streams' raw logits for the next token.
      key: a JAX random key; use a new one at each step.
      **keywords: `guide`, `converter`, and the numbers of `klts.Setting`, each a scalar or one value per row.
    """
    if (shape := jnp.shape(logits)) != jnp.shape(logits_without_source) or not shape:
        raise KltsError(f"the logits must both be [..., vocab], not {shape} and {jnp.shape(logits_without_source)}")
    if "min_new_tokens" in keywords:
        raise KltsError("sample_next_token knows no end token; for min_new_tokens, mask its logit yourself")
    streams = jnp.stack([logits, logits_without_source]).reshape(2, -1, shape[-1])
    guide, settings = _resolve_keywords(keywords, streams.shape[1])
    result = _sample_rows(streams[: get_guide_properties(guide).stream_count], key, settings, guide)
    return jax.tree.map(lambda values: values.reshape(shape[:-1]), result)


def generate_tokens(
    prefill: PrefillFn,
    step: StepFn,
    params: PyTree,
    prompt: Sequence[int],
    prompt_without_source: Sequence[int],
    key: Array,
    *,
    eos_id: int | Sequence[int],
    decoder_start_id: int | None = None,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    num_samples: int = 1,
    **keywords: Any,
) -> list[GeneratedTokens]:
    """Returns `num_samples` guided samples for one pair of prompts.

    Args:
      prefill: `(params, tokens) -> cache`, for one unpadded row. An encoder-decoder gets the whole prompt. A
        decoder-only model gets all but its last token, which is the first input of `step`.
      step: `(params, tokens, positions, cache) -> (logits, cache)`, for one token of one row. It is mapped over the
        samples and both streams.
      params: passed to both functions.
      prompt, prompt_without_source: token ids, without padding.
      key: a JAX random key.
      eos_id: the tokens that end a sample.
      decoder_start_id: an encoder-decoder's first decoder input, at position 0. None is for a decoder-only model.
      **keywords: as for `sample_next_token`, and `min_new_tokens`.
    """
    length = validate_integer("max_new_tokens", max_new_tokens, *LIMITS["max_new_tokens"])
    guide, settings = _resolve_keywords(keywords, validate_integer("num_samples", num_samples, *LIMITS["num_samples"]))
    prompts = [_validate_prompt("prompt", prompt), _validate_prompt("prompt_without_source", prompt_without_source)]
    streams, is_decoder_only = prompts[: get_guide_properties(guide).stream_count], decoder_start_id is None
    tokens = jnp.array([ids[-1] if is_decoder_only else decoder_start_id for ids in streams], jnp.int32)
    starts = jnp.array([(len(ids) - 1) * is_decoder_only for ids in streams], jnp.int32)
    caches = [jax.tree.map(jnp.asarray, prefill(params, ids[None, : len(ids) - is_decoder_only])) for ids in streams]
    padded = pad_to_common_shape(caches)
    for token, start, *pair in zip(tokens, starts, caches, padded, strict=True):
        _verify_padding(functools.partial(jax.jit(step), params, token[None, None], start[None, None]), *pair)

    cache = jax.tree.map(lambda *leaves: jnp.repeat(jnp.stack(leaves)[:, None], num_samples, 1), *padded)
    sequences, keys = jnp.full((num_samples, length), EMPTY_TOKEN_ID, jnp.int32), _derive_row_keys(key, num_samples)
    state = create_loop_state(sequences, jnp.repeat(tokens[:, None], num_samples, 1), cache, keys)
    signs = jnp.repeat(jnp.array([1, -1]), np.array(list(map(len, prompts))))
    prompt_tokens, end_ids = PromptTokens(jnp.concatenate(prompts)[None], signs[None]), np.atleast_1d(eos_id)
    state = jax.device_get(_run_loop(params, state, starts, settings, prompt_tokens, end_ids, step, guide))
    return [_build_sample(state, row, end_ids) for row in range(num_samples)]


def _resolve_keywords(keywords: dict[str, Any], row_count: int) -> tuple[Guide, Settings]:
    for name in keywords.keys() - {*CONSTRAINTS, "guide", "converter"}:
        raise make_unknown_name_error("setting", name, [*CONSTRAINTS, "guide", "converter"])
    values: dict = DEFAULTS | {"sigma": Template.sigma} | {name: v for name, v in keywords.items() if v is not None}
    settings = make_settings(row_count, **{name: values[name] for name in CONSTRAINTS})
    return simplify_guide(find_guide(values["guide"], values.get("converter")), values["sigma"]), settings


def _derive_row_keys(key: Array, row_count: int) -> UInt32[Array, "rows 2"]:
    return jax.vmap(lambda row: jax.random.bits(jax.random.fold_in(key, row), (2,), jnp.uint32))(jnp.arange(row_count))


@functools.partial(jax.jit, static_argnames="guide")
def _sample_rows(logits: Float[Array, "streams rows vocab"], key: Array, settings: Settings, guide: Guide) -> NextToken:
    counts = jnp.zeros(logits.shape[1], jnp.int32)
    token, stats, _ = sample_step(
        logits,
        masks=compute_token_masks(None, jnp.zeros(logits.shape[-1], bool), counts),
        past_stats=TokenStats._make([jnp.zeros((len(counts), 0))] * len(TokenStats._fields)),
        generated_count=counts,
        settings=settings,
        guide=guide,
        sample_tokens=sample_with_row_keys,
        rng=_derive_row_keys(key, len(counts)),
        backend=BackendConfig.detect(),
    )
    return NextToken(token, stats.kl, stats.temperature, stats.rank, stats.log_prob)


def _validate_prompt(name: str, ids: Sequence[int]) -> Int[Array, " length"]:
    values = np.asarray(ids, object)
    if values.ndim != 1 or not len(values) or not all(isinstance(token, int | np.integer) for token in values):
        raise KltsError(f"{name} must be one list of token ids that is not empty; call once for each prompt")
    return jnp.asarray(values.astype(np.int32))


def _verify_padding(run_step: Callable[[PyTree], tuple[Array, PyTree]], cache: PyTree, padded: PyTree) -> None:
    """The streams step in one call, so the smaller cache is padded with zeros, which the model must mask."""
    leaves = jax.tree.leaves(cache)
    if all(leaf.shape == other.shape for leaf, other in zip(leaves, jax.tree.leaves(padded), strict=True)):
        return
    expected, actual = (np.asarray(run_step(tree)[0], np.float32) for tree in (cache, padded))
    itemsize = min([4, *(leaf.itemsize for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating))])
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    if not np.allclose(actual, expected, rtol=0, atol=_PADDING_TOLERANCE[max(itemsize, 2)] * scale, equal_nan=True):
        advice = "keep a mask in the cache that is 1 or True at each token of the prompt, and apply it in step"
        raise KltsError(f"the caches of the two prompts differ in shape, and zero padding changes the logits; {advice}")


@functools.partial(jax.jit, static_argnames=("step", "guide"))
def _run_loop(
    params: PyTree,
    state: LoopState,
    starts: Int[Array, " streams"],
    settings: Settings,
    prompts: PromptTokens,
    end_ids: Int[Array, " ends"],
    step: StepFn,
    guide: Guide,
) -> LoopState:
    def step_stream(stream: StreamState) -> tuple[Float[Array, "rows vocab"], PyTree]:
        tokens, positions = (x[:, None, None] for x in (stream.tokens, stream.context + stream.index))
        logits, cache = jax.vmap(step, (None, 0, 0, 0))(params, tokens, positions, stream.cache)
        return logits.reshape(-1, logits.shape[-1]), cache

    return decode(
        state,
        step_stream,
        starts,
        settings=settings,
        guide=guide,
        sample_tokens=sample_with_row_keys,
        end_ids=end_ids,
        backend=BackendConfig.detect(),
        prompts=prompts,
    )._replace(cache=None)


def _build_sample(state: LoopState, row: int, end_ids: np.ndarray) -> GeneratedTokens:
    columns = state.sequences, state.stats.kl, state.stats.temperature, state.stats.rank, state.stats.log_prob
    values: list = [column[row, : state.generated_count[row]].tolist() for column in columns]
    reason = "error" if state.failed[row] else "eos" if values[0][-1] in end_ids else "length"
    return GeneratedTokens._make([*values, reason])
