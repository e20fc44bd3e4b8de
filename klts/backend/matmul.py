"""Matrix products of activations with weights, keys or values, and their variants for a CPU."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from klts.backend.config import BackendConfig
from klts.buckets import next_power_of_two

_MAX_TRANSPOSED_ROWS = 128
_VECTOR_WIDTH = 16
_MIN_SIZE_FOR_DOUBLED_ROW = 2**16

Inputs = Float[Array, "rows in"]
Kernel = Float[Array, "out in"]
Outputs = Float[Array, "rows out"]


def einsum_float32(spec: str, activations: Array, stored: Array, precision: str | None = None) -> Array:
    """An einsum in the dtype of `stored`, accumulated in float32. `precision` applies to float32 operands."""
    precision = precision if stored.dtype == jnp.float32 else None
    operands = activations.astype(stored.dtype), stored
    return jnp.einsum(spec, *operands, precision=precision, preferred_element_type=jnp.float32)


def batched_matmul(
    rows: Float[Array, "*b rows in"], stored: Float[Array, "*b in out"], backend: BackendConfig
) -> Float[Array, "*b rows out"]:
    """XLA's CPU kernel for a single row is slow, so that row is doubled for a large product."""
    matmul = functools.partial(einsum_float32, "...ri,...io->...ro", precision=backend.float32_precision)
    if rows.shape[-2] > 1 or stored.size < _MIN_SIZE_FOR_DOUBLED_ROW or not backend.use_cpu_kernels:
        return matmul(rows, stored)
    doubled = jax.lax.optimization_barrier(jnp.repeat(rows, 2, axis=-2))
    return jax.lax.optimization_barrier(matmul(doubled, stored))[..., :1, :]


def linear(rows: Inputs, kernel: Kernel, backend: BackendConfig) -> Outputs:
    """Returns `rows @ kernel.T`."""
    if backend.use_cpu_kernels and len(rows) <= _MAX_TRANSPOSED_ROWS:
        return _differentiable_linear_transposed(rows, kernel)
    return _linear(rows, kernel, backend.float32_precision)


def _linear(rows: Inputs, kernel: Kernel, precision: str | None = None) -> Outputs:
    return einsum_float32("ri,oi->ro", rows, kernel, precision)


@jax.custom_batching.custom_vmap
def _linear_transposed(rows: Inputs, kernel: Kernel) -> Outputs:
    """A CPU repacks the right operand of a product, but streams the left one, so the kernel goes on the left."""
    count = len(rows)
    padding = next_power_of_two(count) - count if count < _VECTOR_WIDTH else 0  # part of a vector is slow
    # The barriers keep XLA from swapping the operands back, and from fusing a transpose into other work.
    padded = jax.lax.optimization_barrier(jnp.pad(rows.astype(kernel.dtype), ((0, padding), (0, 0))))
    columns = jax.lax.optimization_barrier(einsum_float32("oi,ri->or", kernel, padded))
    return jax.lax.optimization_barrier(columns.T[:count])


@_linear_transposed.def_vmap
def _map_streams_as_rows(stream_count: int, is_mapped: list[bool], rows: Array, kernel: Kernel) -> tuple[Array, bool]:
    if is_mapped != [True, False]:
        return jax.vmap(_linear, [0 if mapped else None for mapped in is_mapped])(rows, kernel), True
    return _linear_transposed(jax.lax.collapse(rows, 0, 2), kernel).reshape(*rows.shape[:2], -1), True


# Reverse-mode differentiation does not support `custom_vmap`, so the derivative is that of the plain product.
_differentiable_linear_transposed = jax.custom_jvp(_linear_transposed.__call__)
_differentiable_linear_transposed.defjvp(lambda primals, tangents: jax.jvp(_linear, primals, tangents))
