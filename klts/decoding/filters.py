"""Temperature, top-k, top-p and min-p, in that order, exact and without sorting the vocabulary.

Searching the bits of a float for the threshold is also how T5X's `binary_search` module avoids the sort.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from klts.backend.config import BackendConfig
from klts.decoding.guides import Logits, RowValues
from klts.decoding.settings import Settings

TokenWeights = Float[Array, "rows vocab"]  # unnormalized probabilities


class Interval(NamedTuple):
    """Bounds on the threshold as float bits, and the sum over the tokens at or above each."""

    low: Int[Array, " rows"]
    high: Int[Array, " rows"]
    sum_at_low: RowValues
    sum_at_high: RowValues


def apply_filters(logits: Logits, temperature: RowValues, settings: Settings, backend: BackendConfig) -> TokenWeights:
    """Returns 1 for the most likely token, and 0 for each that is filtered out. Ties at a threshold are kept."""
    weights = jnp.exp((logits - logits.max(-1, keepdims=True)) / temperature[:, None])
    zero, vocab_size = jnp.zeros_like(temperature), weights.shape[-1]
    search = functools.partial(_search_threshold, weights, *backend.threshold_search)
    has_top_k = (settings.top_k > 0) & (settings.top_k < vocab_size)
    threshold = search(jnp.ones_like, zero, zero + vocab_size, settings.top_k, has_top_k)
    total = _sum_above_threshold(weights, lambda w: w, threshold[:, None])[:, 0]
    # The tokens below this sum to at most half of what top-p drops, so the search can start here.
    threshold = jnp.maximum(threshold, (1 - settings.top_p) * total / (2 * vocab_size))
    threshold = search(lambda w: w, threshold, total, settings.top_p * total, settings.top_p < 1)
    return jnp.where(weights < jnp.maximum(threshold, settings.min_p)[:, None], 0.0, weights)


def _search_threshold(
    weights: TokenWeights,
    branch_count: int,
    passes_per_round: int,
    get_value: Callable[[Array], Array],
    threshold: RowValues,
    total: RowValues,
    target: RowValues,
    is_active: Bool[Array, " rows"],
) -> RowValues:
    """Returns the highest threshold, from `threshold` up, at which the kept tokens' values still sum to `target`.

    Positive floats are ordered like their bits, so searching the bits is exact. Bisection takes at most 30 passes,
    and about half as many until the interval holds one token.
    """

    def as_float(bits: Array) -> Array:
        return jax.lax.bitcast_convert_type(bits, jnp.float32)

    def is_unresolved(interval: Interval) -> Bool[Array, " rows"]:
        has_several_tokens = interval.sum_at_low - interval.sum_at_high >= 1.5 * get_value(as_float(interval.low))
        return is_active & (interval.high - interval.low > 1) & has_several_tokens

    def narrow(_: int, interval: Interval) -> Interval:
        low, high, sum_at_low, sum_at_high = (x[:, None] for x in interval)
        cuts = low + jnp.arange(1, branch_count) * jax.lax.div(high - low + branch_count - 1, branch_count)
        sums, is_open = _sum_above_threshold(weights, get_value, as_float(cuts)), is_unresolved(interval)[:, None]
        is_enough, is_too_little = is_open & (sums >= target[:, None]), is_open & (sums < target[:, None])
        return Interval(
            low=jnp.where(is_enough, cuts, low).max(-1),
            high=jnp.where(is_too_little, jnp.minimum(cuts, high), high).min(-1),
            sum_at_low=jnp.where(is_enough, sums, sum_at_low).min(-1),
            sum_at_high=jnp.where(is_too_little, sums, sum_at_high).max(-1),
        )

    low, one = (jax.lax.bitcast_convert_type(x, jnp.int32) for x in (threshold, jnp.ones_like(threshold)))
    run_round = functools.partial(jax.lax.fori_loop, 0, passes_per_round, narrow, unroll=True)
    initial = Interval(low, one + 1, total, jnp.zeros_like(total))
    return as_float(jax.lax.while_loop(lambda interval: is_unresolved(interval).any(), run_round, initial).low)


def _sum_above_threshold(
    weights: TokenWeights, get_value: Callable[[Array], Array], thresholds: Float[Array, "rows n"]
) -> Float[Array, "rows n"]:
    return jnp.where(weights[:, None] >= thresholds[..., None], get_value(weights)[:, None], 0.0).sum(-1)
