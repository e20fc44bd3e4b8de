"""Validates the start of two streams, and feeds each the part of its own prompt that its cache lacks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from klts.compat.adapter import Stream, StreamFn
from klts.compat.states import DecodingState, get_leaf_name, get_t5x_class, map_batched
from klts.decoding.guides import Logits
from klts.errors import KltsError

_RULE = "prefill all but the prompt's last token, and pass the index of that token"


def complete_prefill(
    streams: list[Stream], step: StreamFn, has_own_prompt: bool, num_decodes: int, cache_offset: int
) -> tuple[list[Stream], StreamFn]:
    """Returns streams that start at the last token of their prompts, and a step for them.

    An invalid start raises if its values are concrete. If they are traced, the step gives NaN, so its samples fail.
    """
    batch = len(streams[0].inputs)
    with jax.ensure_compile_time_eval():
        starts = [_get_start(stream) for stream in streams]
        is_invalid = _validate_start(streams[0], "") | _validate_start(streams[1], "_without_source" * has_own_prompt)
        ends = [jnp.maximum(_find_last_token(s.inputs), start) for s, start in zip(streams, starts, strict=True)]
        is_forced_response = (starts[0] > 0) & (ends[1] == starts[1])
        ends[0] = jnp.where(is_forced_response, starts[0], ends[0])
        is_complete = [(end == start).all() for start, end in zip(starts, ends, strict=True)]
    if has_own_prompt:
        if not any(map(_is_traced, [*starts, *ends])) and any(
            np.ptp(np.asarray(e) - np.asarray(s)) for s, e in zip(starts, ends, strict=True)
        ):
            streams = [s._replace(cache=_index_per_row(s.cache, batch, cache_offset)) for s in streams]
        streams = list(streams)
        for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
            if _is_traced(is_complete[index]) or not is_complete[index]:
                streams[index], is_corrupt = _feed_prompt(streams[index], start, end, step, num_decodes, cache_offset)
                is_invalid |= is_corrupt

    def checked_step(state: Any, context: PyTree) -> tuple[Logits, PyTree]:
        logits, cache = step(state, context)
        return jnp.where(jnp.repeat(jnp.broadcast_to(is_invalid, batch), num_decodes)[:, None], jnp.nan, logits), cache

    return streams, checked_step if _is_traced(is_invalid) or np.asarray(is_invalid).any() else step


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _get_start(stream: Stream) -> Int[Array, " batch"]:
    index = 0 if stream.initial_index is None else stream.initial_index
    return jnp.broadcast_to(jnp.asarray(index, jnp.int32), len(stream.inputs))


def _find_last_token(inputs: Int[Array, "batch length"]) -> Int[Array, " batch"]:
    """Returns the index of the last token before the first free position. The start token may be 0."""
    return jnp.cumprod(jnp.asarray(inputs)[:, 1:] != 0, axis=1).sum(1).astype(jnp.int32)


def _validate_start(stream: Stream, suffix: str) -> Bool[Array, " batch"]:
    start = _get_start(stream)
    tokens = jnp.take_along_axis(jnp.asarray(stream.inputs), start[:, None], axis=1, mode="fill", fill_value=0)[:, 0]
    is_past_prompt = (start > 0) & (tokens == 0)
    if not _is_traced(is_past_prompt) and is_past_prompt.any():
        raise KltsError(f"initial_index{suffix} {start.tolist()} points past the prompt; {_RULE}")
    for path, leaf in jax.tree.leaves_with_path(stream.cache) if stream.initial_index is not None else ():
        is_comparable = get_leaf_name(path) == "cache_index" and np.shape(leaf)[-1:] in [(), start.shape]
        if is_comparable and not _is_traced(is_ahead := (leaf == start + 1).all()) and is_ahead:
            raise KltsError(f"cache{suffix} already holds the token at initial_index{suffix}; {_RULE}")
    return is_past_prompt


def _index_per_row(cache: PyTree, batch: int, cache_offset: int) -> PyTree:
    """Gives `cache_index` a batch axis, as T5X's own prefill does, so that rows can advance by different counts."""

    def add_batch_axis(path: Any, leaf: Array) -> Array:
        is_shared_index = get_leaf_name(path) == "cache_index" and jnp.ndim(leaf) == cache_offset
        return jnp.repeat(jnp.asarray(leaf)[..., None], batch, -1) if is_shared_index else leaf

    return jax.tree.map_with_path(add_batch_axis, cache)


def _feed_prompt(
    stream: Stream,
    start: Int[Array, " batch"],
    end: Int[Array, " batch"],
    step: StreamFn,
    num_decodes: int,
    cache_offset: int,
) -> tuple[Stream, Bool[Array, ""]]:
    """Steps each row from `start` to `end`. Also returns whether a leaf that rows share advanced for only some."""

    def repeat_rows(values: Array, axis: int = 0) -> Array:
        return jnp.repeat(jnp.asarray(values), num_decodes, axis)

    cache = jax.tree.map(jnp.asarray, stream.cache)
    is_batched = map_batched(lambda _: True, cache, cache_offset, lambda _: False)
    inputs, row_starts, row_ends = map(repeat_rows, (stream.inputs, start, end))

    def feed_token(offset: Array, carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        old_cache, is_corrupt = carry
        index, is_active = jnp.minimum(row_starts + offset, row_ends), row_starts + offset < row_ends
        token = jnp.take_along_axis(inputs, index[:, None], axis=1)
        new_leaves = jax.tree.leaves(
            step(get_t5x_class(DecodingState)(index, inputs, token, old_cache), stream.context)[1]
        )
        (old_leaves, structure), merged = jax.tree.flatten(old_cache), []
        for old, new, has_rows in zip(old_leaves, new_leaves, jax.tree.leaves(is_batched), strict=True):
            merged.append(
                jnp.where(is_active.reshape(-1, *[1] * (new.ndim - cache_offset - 1)), new, old) if has_rows else new
            )
            is_corrupt |= False if has_rows else ~is_active.all() & (new != old).any()
        return jax.tree.unflatten(structure, merged), is_corrupt

    repeated = map_batched(lambda leaf: repeat_rows(leaf, cache_offset), cache, cache_offset)
    repeated, is_corrupt = jax.lax.fori_loop(0, (end - start).max(), feed_token, (repeated, jnp.array(False)))
    if not _is_traced(is_corrupt) and is_corrupt:
        raise KltsError(f"the prompts differ in length, but the cache has state that all rows share; {_RULE}")
    cache = map_batched(lambda x: jax.lax.slice_in_dim(x, 0, None, num_decodes, cache_offset), repeated, cache_offset)
    return stream._replace(cache=cache, initial_index=end), is_corrupt
