"""Constraints on each row's tokens, which apply after its guide and before the filters."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from klts.decoding.guides import Guide, GuideInputs, Logits, RowValues
from klts.decoding.settings import Settings


class Constraints(NamedTuple):
    """A negative token id is padding."""

    prefixes: Int[Array, "rows length"]  # the tokens that a response must start with
    excluded_tokens: Int[Array, "rows n"]  # those that must not follow its prefix
    source_bias: Float[Array, " rows"]  # added to the logits of the source's tokens and of the end tokens


def apply_constrained_guide(
    guide: Guide, constraints: Constraints, inputs: GuideInputs, settings: Settings
) -> tuple[Logits, RowValues]:
    """Leaves `inputs` as they are, so a token's `kl`, `temperature` and `log_prob` are those without constraints."""
    logits, temperature = guide(inputs, settings)
    logits += constraints.source_bias[:, None] * (inputs.marks.in_source | inputs.marks.is_end)
    token_ids, position = jnp.arange(logits.shape[-1]), inputs.drawn[:, None]
    required = jnp.take_along_axis(constraints.prefixes, position, axis=1, mode="clip")
    follows_prefix = position == (constraints.prefixes >= 0).sum(-1, keepdims=True)
    is_excluded = follows_prefix & (constraints.excluded_tokens >= 0)
    excluded = jnp.where(is_excluded, constraints.excluded_tokens, len(token_ids))
    logits = logits.at[jnp.arange(len(logits))[:, None], excluded].set(-jnp.inf, mode="drop")
    return jnp.where(required < 0, logits, jnp.where(token_ids == required, 0.0, -jnp.inf)), temperature
