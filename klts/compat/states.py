"""T5X's conventions for decoding state and caches, which klts follows without importing T5X."""

import sys
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

# Cache leaves that have no batch axis, whatever their shape looks like.
_SHARED_LEAVES = ("cached_bias", "position_embedder_index")


@flax.struct.dataclass
class DecodingState:
    """What `tokens_to_logits` is given."""

    cur_index: Int[Array, " rows"]
    sequences: Int[Array, "rows length"]
    cur_token: Int[Array, "rows 1"]
    cache: PyTree


@flax.struct.dataclass
class SamplingLoopState:
    """What the two callbacks are given."""

    step: Int[Array, ""]
    cur_index: Int[Array, " rows"]
    sequences: Int[Array, "rows length+2"]
    cache: PyTree
    cur_token: Int[Array, "rows 1"]
    ended: Bool[Array, "rows 1"]
    rng: Array
    log_prob: Float[Array, " rows"]


def get_t5x_class(own: type) -> Any:
    """T5X's class of the same name if the program has loaded T5X, so that `isinstance` holds there."""
    return getattr(sys.modules.get("t5x.decoding"), own.__name__, own)


def get_leaf_name(path: tuple[Any, ...]) -> str:
    """The variable that a cache leaf belongs to."""
    return next((str(part.key) for part in reversed(path) if hasattr(part, "key")), "")


def map_batched(fn: Callable[[Array], Any], cache: PyTree, offset: int, otherwise: Callable = lambda x: x) -> PyTree:
    """Applies `fn` to the leaves that have a batch axis, which is axis `offset`: 1 under scanned layers."""

    def apply(path: tuple[Any, ...], leaf: Array) -> Any:
        # `cache_index` gains its batch axis only when a prompt is prefilled.
        batched = get_leaf_name(path) not in _SHARED_LEAVES and jnp.ndim(leaf) > offset
        return fn(leaf) if batched else otherwise(leaf)

    return jax.tree_util.tree_map_with_path(apply, cache)
