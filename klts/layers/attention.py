"""Attention over a prompt's KV cache, which its samples share, and over each sample's own.

Axes: b prompts, n samples of a prompt, t queries, s keys, g key heads, r query heads per key head, d head dimension.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from klts.backend.config import BackendConfig
from klts.backend.cudnn import cudnn_attention, supports_cudnn_attention
from klts.backend.matmul import batched_matmul
from klts.layers.kv_cache import TOKEN_AXES, KVCache

MASK_VALUE = -1e30  # finite, so that a fully masked row gives no NaN

Queries = Float[Array, "b g n r t d"]
Bias = Float[Array, "#b #g #n 1 #t s"]


class SoftmaxState(NamedTuple):
    """An online softmax over some of the keys."""

    max_logit: Float[Array, "b g n r t 1"]
    denominator: Float[Array, "b g n r t 1"]
    numerator: Queries


def mask_to_bias(is_visible: Bool[Array, "#b #n #t s"]) -> Bias:
    return jnp.where(is_visible, 0.0, MASK_VALUE)[:, None, :, None]


def apply_softcap(x: Array, limit: float | None) -> Array:
    return x if limit is None else jnp.tanh(x / limit) * limit


def attend(
    queries: Queries, parts: list[tuple[KVCache, Bias]], softcap: float | None, is_decode: bool, backend: BackendConfig
) -> Queries:
    """One softmax over the keys of all `parts`. Outside a decode step there is one sample per prompt."""
    attend_part = functools.partial(_attend_part, softcap=softcap, backend=backend)
    if is_decode:  # concatenation would copy the prompt's cache at every step
        state = functools.reduce(_merge_states, (_map_streams_as_samples(attend_part)(queries, *p) for p in parts))
    else:
        # On a CPU, XLA fuses a single softmax with both products, so the logits are never written to memory.
        # The streams are not mapped here, since reverse-mode differentiation does not support `custom_vmap`.
        kv, bias = _concatenate_parts(parts)
        if backend.use_cudnn_attention and softcap is None and supports_cudnn_attention(queries, kv.values.dtype):
            return _attend_with_cudnn(queries, kv, bias)
        if backend.use_cpu_kernels and queries.shape[-2] > 1:  # the fused kernel is slow if query heads are its rows
            kv = KVCache(*(jnp.broadcast_to(x[:, :, None, None], (*queries.shape[:4], *x.shape[2:])) for x in kv))
        state = attend_part(queries, kv, bias)
    return state.numerator / state.denominator


def _attend_part(
    queries: Queries, kv: KVCache, bias: Bias, softcap: float | None, backend: BackendConfig
) -> SoftmaxState:
    # Only the queries are reshaped, since XLA would copy a reshaped cache.
    logits = batched_matmul(queries.reshape(*kv.keys.shape[:-2], -1, queries.shape[-1]), kv.keys, backend)
    bias = jnp.broadcast_to(bias, (*queries.shape[:-1], bias.shape[-1])).reshape(logits.shape)
    logits = apply_softcap(logits, softcap) + bias
    max_logit = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    weights = jnp.exp(logits - max_logit)
    results = max_logit, weights.sum(-1, keepdims=True), batched_matmul(weights, kv.values, backend)
    return SoftmaxState(*(x.reshape(*queries.shape[:-1], -1) for x in results))


def _merge_states(first: SoftmaxState, second: SoftmaxState) -> SoftmaxState:
    max_logit = jnp.maximum(first.max_logit, second.max_logit)
    a, b = jnp.exp(first.max_logit - max_logit), jnp.exp(second.max_logit - max_logit)
    denominator = a * first.denominator + b * second.denominator
    return SoftmaxState(max_logit, denominator, a * first.numerator + b * second.numerator)


def _concatenate_parts(parts: list[tuple[KVCache, Bias]]) -> tuple[KVCache, Bias]:
    kv = jax.tree.map(lambda axis, *xs: jnp.concatenate(xs, axis), TOKEN_AXES, *(kv for kv, _ in parts))
    leading = jnp.broadcast_shapes(*(bias.shape[:-1] for _, bias in parts))
    return kv, jnp.concatenate([jnp.broadcast_to(bias, (*leading, part.capacity)) for part, bias in parts], -1)


def _attend_with_cudnn(queries: Queries, kv: KVCache, bias: Bias) -> Queries:
    """A bias that differs by head requires one query head per key head."""
    bias = jnp.broadcast_to(bias, (*bias.shape[:-2], queries.shape[-2], kv.capacity))
    by_head = jax.lax.collapse(queries, 1, 4)
    return cudnn_attention(by_head, kv.keys.mT, kv.values, jax.lax.collapse(bias, 1, 4)).reshape(queries.shape)


def _map_streams_as_samples(attend_part: Callable[..., SoftmaxState]) -> Any:
    """Under `vmap`, streams that share a cache become more samples. The default rule transposes the logits twice."""
    mappable = jax.custom_batching.custom_vmap(attend_part)

    @mappable.def_vmap
    def map_streams(stream_count: int, is_mapped: list[Any], queries: Array, kv: KVCache, bias: Array) -> Any:
        out_is_mapped = SoftmaxState(True, True, True)  # type: ignore[arg-type]
        if is_mapped != [True, KVCache(False, False), True]:  # type: ignore[arg-type]
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(is_mapped))
            return jax.vmap(attend_part, axes)(queries, kv, bias), out_is_mapped
        bias = jnp.broadcast_to(bias, (*bias.shape[:3], queries.shape[3], *bias.shape[4:]))
        queries, bias = (jax.lax.collapse(jnp.moveaxis(x, 0, 2), 2, 4) for x in (queries, bias))
        results = (x.reshape(*x.shape[:2], stream_count, -1, *x.shape[3:]) for x in attend_part(queries, kv, bias))
        return SoftmaxState(*(jnp.moveaxis(x, 2, 0) for x in results)), out_is_mapped

    return mappable
