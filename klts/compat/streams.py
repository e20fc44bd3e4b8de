"""Fits two streams of unequal length, and many samples, into one call of a module with T5X's conventions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from klts.compat.states import get_leaf_name, map_batched
from klts.decoding.guides import Logits

EncoderOutputs = Float[Array, "batch length features"]
TokenBatch = Int[Array, "batch length"]


def concatenate_encodings(
    encoder_outputs: list[EncoderOutputs], tokens: list[TokenBatch]
) -> tuple[EncoderOutputs, list[TokenBatch]]:
    """Returns the concatenated encoder outputs, and each stream's tokens with padding over the others' parts.

    T5X's decoders derive their cross-attention mask from these tokens, so they are all that is mapped.
    """
    masks = [
        jnp.concatenate([part if i == stream else jnp.zeros_like(part) for i, part in enumerate(tokens)], 1)
        for stream in range(len(tokens))
    ]
    return jnp.concatenate(encoder_outputs, 1), masks


def pad_to_common_shape(trees: list[PyTree]) -> list[PyTree]:
    """Appends zeros to the leaves of the trees until their shapes are equal."""

    def pad_leaves(leaf: Array, *all_leaves: Array) -> Array:
        sizes = map(max, zip(leaf.shape, *(other.shape for other in all_leaves), strict=True))
        widths = [(0, size - own) for size, own in zip(sizes, leaf.shape, strict=True)]
        return jnp.pad(leaf, widths) if widths else leaf

    return [jax.tree.map(pad_leaves, tree, *trees) for tree in trees]


def grow_cache(short: PyTree, full: PyTree) -> PyTree:
    """Pads a cache that was prefilled at a short length to the capacity of `full`."""

    def pad_leaf(path: tuple[Any, ...], leaf: Array, like: Array) -> Array:
        # The position bias depends on the cache's length and not on the prompt.
        return like if get_leaf_name(path) == "cached_bias" else pad_to_common_shape([leaf, like])[0]

    return jax.tree_util.tree_map_with_path(pad_leaf, short, full)


def vmap_over_samples(
    step: Callable[[Any], tuple[Logits, PyTree]], state: Any, num_decodes: int, cache_offset: int
) -> tuple[Logits, PyTree]:
    """Runs a step made for `batch` rows on `batch * num_decodes`, without copying the encoder outputs."""
    if num_decodes == 1:
        return step(state)

    def split(rows: Array, axis: int = 0) -> Array:
        return rows.reshape(*rows.shape[:axis], -1, num_decodes, *rows.shape[axis + 1 :])

    def join(rows: Array, axis: int | None) -> Array:
        return rows if axis is None else jax.lax.collapse(rows, axis - 1, axis + 1)

    cache = map_batched(lambda leaf: split(leaf, cache_offset), state.cache, cache_offset)
    cache_axes = map_batched(lambda _: cache_offset + 1, state.cache, cache_offset, lambda _: None)
    rows = jax.tree.map(split, state.replace(cache=None))
    logits, cache = jax.vmap(lambda rows, cache: step(rows.replace(cache=cache)), (1, cache_axes), (1, cache_axes))(
        rows, cache
    )
    return join(logits, 1), jax.tree.map(join, cache, cache_axes)
