"""The device memory of a decode batch, and copying prefilled prompts into it."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from klts.backend.config import BackendConfig
from klts.engine.cost_model import BatchShape
from klts.engine.pages import BLOCK_SIZE, PAGE_SIZE
from klts.layers.kv_cache import TOKEN_AXES, KVCache, resize_axis
from klts.models.base import Model

PageBlock = list[KVCache]  # each layer's keys and values, with a page in place of a prompt
PAGES_PER_BLOCK = BLOCK_SIZE // PAGE_SIZE


class BatchKVCache(NamedTuple):
    prompt: list[KVCache]  # [slots, key heads, ...]; a slot has its streams' prompts in consecutive pages
    decode: list[KVCache]  # [streams, slots, key heads * samples, ...]; each row has its own write index


def shard_cache[T](cache: T, backend: BackendConfig) -> T:
    """Shards each `[..., slots, heads, _, _]` array by slot over the replicas, and by head like the weights."""
    return jax.tree.map(lambda x: backend.shard(x, *[None] * (x.ndim - 4), "data", "model"), cache)


def allocate_cache(shape: BatchShape, stream_count: int, dtype: Any, model: Model) -> BatchKVCache:
    prompt = allocate_layers((shape.slot_count,), 1, shape.prompt_capacity, dtype, model)
    sizes = (stream_count, shape.slot_count), shape.samples_per_slot, shape.decode_cache_capacity
    return BatchKVCache(prompt, allocate_layers(*sizes, dtype, model))


@functools.partial(jax.jit, static_argnums=range(5))
def allocate_layers(rows: tuple[int, ...], sample_count: int, capacity: int, dtype: Any, model: Model) -> list[KVCache]:
    """`rows` are the leading dimensions."""
    shapes = [(*rows, block.num_kv_heads * sample_count, capacity, block.head_dim) for block in model.cached_blocks]
    layers = [KVCache(jnp.zeros(shape, dtype).mT, jnp.zeros(shape, dtype)) for shape in shapes]
    return shard_cache(layers, model.block.backend)


def resize_cache(cache: BatchKVCache, kept_slots: list[int], shape: BatchShape, backend: BackendConfig) -> BatchKVCache:
    """Moves `kept_slots` to the first slots of `shape`. Host memory is copied by NumPy, which compiles nothing."""
    xp: Any = np if backend.uses_host_memory else jnp

    def resize(array: Array, token_axis: int, capacity: int) -> Array:
        kept = xp.take(xp.asarray(array), xp.asarray(kept_slots, dtype="int32"), axis=-4).swapaxes(token_axis, -1)
        kept, widths = kept[..., :capacity].swapaxes(token_axis, -1), [(0, 0)] * array.ndim
        widths[-4], widths[token_axis] = (0, shape.slot_count - len(kept_slots)), (0, capacity - kept.shape[token_axis])
        return xp.pad(kept, widths)

    capacities = shape.prompt_capacity, shape.decode_cache_capacity
    resized = (
        [jax.tree.map(functools.partial(resize, capacity=capacity), layer, TOKEN_AXES) for layer in layers]
        for layers, capacity in zip(cache, capacities, strict=True)
    )
    return shard_cache(BatchKVCache(*resized), backend)


@functools.partial(jax.jit, donate_argnums=0, static_argnums=2)
def clear_slot(cache: BatchKVCache, slot: Int[Array, ""], backend: BackendConfig) -> BatchKVCache:
    """Removes a failed sequence's NaN, which a mask would not hide from the next one in its slot."""
    return shard_cache(jax.tree.map(lambda x: x.at[..., slot, :, :, :].set(0), cache), backend)


@functools.partial(jax.jit, static_argnums=1)
def split_into_blocks(layer: KVCache, backend: BackendConfig) -> list[KVCache]:
    """Splits one layer of a prefill batch into pages, row by row, and groups them into blocks."""

    def split_into_pages(array: Array, axis: int) -> Array:
        pages = jnp.moveaxis(array.reshape(*array.shape[:axis], -1, PAGE_SIZE, *array.shape[axis:][1:]), axis - 1, 1)
        pages = jax.lax.collapse(pages, 0, 2)
        return resize_axis(pages, 0, -(-len(pages) // PAGES_PER_BLOCK) * PAGES_PER_BLOCK)

    pages = jax.tree.map(split_into_pages, layer, TOKEN_AXES)
    starts = range(0, len(pages.keys), PAGES_PER_BLOCK)
    blocks = [jax.tree.map(operator.itemgetter(slice(start, start + PAGES_PER_BLOCK)), pages) for start in starts]
    return jax.tree.map(lambda x: backend.shard(x, None, "model"), blocks)


@functools.partial(jax.jit, donate_argnums=0, static_argnums=3)
def insert_pages(
    layers: list[KVCache], block: PageBlock, targets: Int[Array, "pages 2"], backend: BackendConfig
) -> list[KVCache]:
    """Copies each page of `block` to its target: a row and a token offset. A row past the last is skipped."""
    # All four dimensions are indexed, in order, since XLA would transpose the cache to put indexed ones first.
    dimensions = jax.lax.ScatterDimensionNumbers((1, 2, 3), (0,), (0, 1, 2, 3))

    def insert(array: Array, pages: Array, axis: int) -> Array:
        indices = jnp.zeros((len(targets), 4), jnp.int32).at[:, 0].set(targets[:, 0]).at[:, axis].set(targets[:, 1])
        return jax.lax.scatter(array, indices, pages, dimensions, mode="drop")

    return shard_cache(jax.tree.map(insert, layers, block, [TOKEN_AXES] * len(block)), backend)
