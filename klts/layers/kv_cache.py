"""One layer's keys and values."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class KVCache(NamedTuple):
    """`heads` is the key heads for a prompt, and key heads times samples for generated tokens.

    Each array is the right operand of its matrix product as it is, so that a CPU does not transpose it.
    """

    keys: Float[Array, "b heads d s"]
    values: Float[Array, "b heads s d"]

    @classmethod
    def from_projections(
        cls, keys: Float[Array, "b g n 1 t d"], values: Float[Array, "b g n 1 t d"], dtype: Any
    ) -> Self:
        keys, values = (x.reshape(len(x), -1, *x.shape[-2:]).astype(dtype) for x in (keys, values))
        return cls(keys.swapaxes(2, 3), values)

    @property
    def capacity(self) -> int:
        return self.values.shape[-2]

    def update(self, new: Self, write_index: Int[Array, "b n"]) -> Self:
        """Writes each row's `new` tokens from its own `write_index` on."""
        index = jnp.tile(write_index, (1, self.values.shape[1] // write_index.shape[1]))

        def write(old: Array, tokens: Array, axis: int) -> Array:
            def write_head(array: Array, update: Array, start: Array) -> Array:
                return jax.lax.dynamic_update_slice_in_dim(array, update, start, axis, allow_negative_indices=False)

            return jax.vmap(jax.vmap(write_head))(old, tokens, index)

        return jax.tree.map(write, self, new, TOKEN_AXES)


# For `jax.tree.map`: the token axis of each array.
TOKEN_AXES = KVCache(-1, -2)  # type: ignore[arg-type]


def resize_axis(x: Array, axis: int, size: int) -> Array:
    """Truncates an axis to `size`, or pads it with zeros."""
    edges = [(0, size - length if i == axis % x.ndim else 0, 0) for i, length in enumerate(x.shape)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), edges)
