"""cuDNN's fused attention, which never writes the scores to memory. It is used for prefill on an NVIDIA GPU."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# The kernel rounds when it subtracts the maximum logit. With a lower bias, that error would overflow.
_MIN_BIAS = -(2.0**15)


def supports_cudnn_attention(queries: Float[Array, "*b t d"], dtype: jnp.dtype) -> bool:
    query_count, head_dim = queries.shape[-2:]
    return dtype == jnp.bfloat16 and query_count % 32 == 0 and head_dim % 8 == 0 and head_dim <= 128


def cudnn_attention(
    queries: Float[Array, "b heads t d"],
    keys: Float[Array, "b g s d"],
    values: Float[Array, "b g s d"],
    bias: Float[Array, "#b #heads t s"],
) -> Float[Array, "b heads t d"]:
    q, k, v = (x.astype(keys.dtype).swapaxes(1, 2) for x in (queries, keys, values))
    bias = jnp.maximum(bias, _MIN_BIAS).astype(keys.dtype)
    return jax.nn.dot_product_attention(q, k, v, bias=bias, scale=1.0, implementation="cudnn").swapaxes(1, 2)
