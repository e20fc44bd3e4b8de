"""One step of the method: from the streams' logits to a token and its statistics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from klts.backend.config import BackendConfig
from klts.decoding.filters import apply_filters
from klts.decoding.guides import Guide, GuideInputs, Logits, RowValues, compute_kl, suppress_eos
from klts.decoding.random_keys import SampleFn
from klts.decoding.settings import Settings
from klts.decoding.token_masks import TokenMasks

# At this temperature, a rounding error in the logits would decide the token.
GREEDY_TEMPERATURE = 1e-4


class TokenStats(NamedTuple):
    """How tokens were sampled: `[rows]` for one step, `[rows, length]` for a run."""

    kl: Float[Array, "rows ..."]
    temperature: Float[Array, "rows ..."]
    rank: Int[Array, "rows ..."]
    log_prob: Float[Array, "rows ..."]  # under the model with the source, at temperature 1
    draw_log_prob: Float[Array, "rows ..."]  # under the guided and filtered distribution


def sample_step(
    logits: Float[Array, "streams rows vocab"],
    *,
    masks: TokenMasks,
    past_stats: TokenStats,
    generated_count: Int[Array, " rows"],
    settings: Settings,
    guide: Guide,
    sample_tokens: SampleFn,
    rng: Any,
    backend: BackendConfig,
) -> tuple[Int[Array, " rows"], TokenStats, Any]:
    """Guides, filters and samples. `past_stats` are those of the `generated_count` tokens before this one."""
    logits = logits.astype(jnp.float32)
    log_probs = jax.nn.log_softmax(logits)
    log_p, log_q = log_probs[0], log_probs[-1]
    kl = compute_kl(log_p, log_q) if len(logits) > 1 else jnp.zeros(len(log_p), jnp.float32)
    mean_kl, surprisal = (past_stats.kl.sum(-1) + kl) / (generated_count + 1), -past_stats.draw_log_prob.sum(-1)
    inputs = GuideInputs(log_p, log_q, kl, mean_kl, surprisal, generated_count, masks)
    guided, temperature = guide(inputs, settings)
    guided = suppress_eos(guided, inputs, settings)

    is_greedy = (temperature <= GREEDY_TEMPERATURE) | (settings.top_p == 0)
    top_k, top_p = jnp.where(is_greedy, 0, settings.top_k), jnp.where(is_greedy, 1.0, settings.top_p)
    filters = settings._replace(top_k=top_k, top_p=top_p)
    weights = apply_filters(guided, jnp.where(is_greedy, 1.0, temperature), filters, backend)
    token, rng = sample_tokens(rng, generated_count, weights)
    token = jnp.where(is_greedy, guided.argmax(-1), token).astype(jnp.int32)

    def take_at_token(values: Logits) -> RowValues:
        return jnp.take_along_axis(values, token[:, None], axis=-1, mode="clip")[:, 0]

    rank = jnp.where(logits[0] > take_at_token(logits[0])[:, None], 1.0, 0.0).sum(-1).astype(jnp.int32)
    draw_log_prob = jnp.log(take_at_token(weights) / weights.sum(-1))
    # A greedy token has probability 1. A NaN is kept, since the loop detects a failed row by it.
    draw_log_prob = jnp.where(is_greedy & ~jnp.isnan(draw_log_prob), 0.0, draw_log_prob)
    return token, TokenStats(kl, temperature, rank, take_at_token(log_p), draw_log_prob), rng
