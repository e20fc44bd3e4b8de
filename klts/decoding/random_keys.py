"""Samples one token per row, with random numbers that depend only on the row's key and position."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from klts.decoding.filters import TokenWeights

# (random state, each row's generated token count, weights) -> (tokens, next random state)
SampleFn = Callable[[Any, Int[Array, " rows"], TokenWeights], tuple[Int[Array, " rows"], Any]]

_BLOCK_SIZE = 128  # with the layout of the noise, it fixes which token a seed gives


def sample_with_row_keys(
    keys: UInt32[Array, "rows 2"], positions: Int[Array, " rows"], weights: TokenWeights
) -> tuple[Int[Array, " rows"], UInt32[Array, "rows 2"]]:
    """Samples a block of the vocabulary, and then a token within it, both by the Gumbel-max trick.

    That is exact, and takes a hundredth of the random numbers of one Gumbel sample over all tokens. Unlike an inverse
    CDF, in which a rounding error moves all later boundaries, it gives the same token if the logits' last bits change.
    """
    row_count, vocab_size = weights.shape
    blocks = jnp.pad(weights, ((0, 0), (0, -vocab_size % _BLOCK_SIZE))).reshape(row_count, -1, _BLOCK_SIZE)

    def generate_noise(key: UInt32[Array, " 2"], position: Int[Array, ""]) -> Float[Array, " noise"]:
        step_key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(step_key, (_BLOCK_SIZE + blocks.shape[1],), jnp.float32)

    noise = jax.vmap(generate_noise)(keys, positions)
    block = jnp.argmax(jnp.log(blocks.sum(-1)) + noise[:, _BLOCK_SIZE:], -1)
    block_weights = jnp.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0]
    return block * _BLOCK_SIZE + jnp.argmax(jnp.log(block_weights) + noise[:, :_BLOCK_SIZE], -1), keys
