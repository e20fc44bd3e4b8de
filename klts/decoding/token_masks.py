"""Masks that relate each token of the vocabulary to the source, computed from the two prompts alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class PromptTokens(NamedTuple):
    """The tokens of both prompts, concatenated. Each example's samples are neighbouring rows of the loop."""

    tokens: Int[Array, "examples length"]
    segment_signs: Int[Array, "examples length"]  # 1 in the prompt with the source, -1 in the other, and 0 on padding
    has_forced_prefix: Bool[Array, " examples"] | bool = False  # the response starts with forced tokens


class TokenMasks(NamedTuple):
    """What a guide can know of the tokens and the step, apart from probabilities."""

    in_source: Bool[Array, "rows vocab"]  # the prompt has the token more often with the source than without
    is_end: Bool[Array, " vocab"]
    is_opening: Bool[Array, " rows"]  # nothing of the response has been sampled or forced yet


def compute_token_masks(
    prompts: PromptTokens | None, is_end: Bool[Array, " vocab"], generated_count: Int[Array, " rows"]
) -> TokenMasks:
    row_count, vocab_size = len(generated_count), len(is_end)
    if prompts is None:
        return TokenMasks(jnp.zeros((row_count, vocab_size), bool), is_end, generated_count == 0)
    example_count = len(prompts.tokens)
    counts = jnp.zeros((example_count, vocab_size), jnp.int32)
    counts = counts.at[jnp.arange(example_count)[:, None], prompts.tokens].add(prompts.segment_signs, mode="drop")
    by_example = counts > 0, jnp.broadcast_to(prompts.has_forced_prefix, example_count)
    in_source, has_forced_prefix = (jnp.repeat(x, row_count // example_count, axis=0) for x in by_example)
    return TokenMasks(in_source, is_end, (generated_count == 0) & ~has_forced_prefix)
