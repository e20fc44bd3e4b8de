"""Faster, equivalent computations for the layers of T5X's example networks.

They use Flax's method interception, for the duration of one prediction, and affect no other module.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Int, PyTree

from klts.backend.config import BackendConfig
from klts.compat.streams import EncoderOutputs

_EXAMPLES = ("t5x.examples.t5.", "t5x.examples.scalable_t5.", "t5x.examples.decoder_only.")
_CROSS_ATTENTION = "encoder_decoder_attention"
_PROJECTED = "projected_kv"


def is_example_network(module: Any) -> bool:
    """Whether a module is one of T5X's own. Gin's wrapper classes keep the name of the Python module."""
    return type(module).__module__.startswith(_EXAMPLES)


def enable_fast_paths() -> contextlib.AbstractContextManager:
    """Enables embedding lookups, the KV from `add_cross_attention_kv`, and one encoder output for all samples."""
    return nn.intercept_methods(_intercept)


def add_cross_attention_kv(module: Any, params: PyTree, encoder_outputs: EncoderOutputs) -> PyTree:
    """Returns `params` with the projection of `encoder_outputs` beside each cross-attention kernel.

    Otherwise the networks transpose these keys and values at every step, and scanned ones recompute them.
    """
    config = module.config
    flat = traverse_util.flatten_dict(params)

    def project(kernel: Array) -> Array:
        product = encoder_outputs.astype(config.dtype) @ kernel.reshape(len(kernel), -1).astype(config.dtype)
        return jnp.einsum("bshd->bhds", product.reshape(*encoder_outputs.shape[:2], config.num_heads, -1))

    if getattr(config, "scan_layers", False):
        project = jax.vmap(project, config.param_scan_axis, config.param_scan_axis)
    for path, kernel in list(flat.items()):
        if path[-3:] in [(_CROSS_ATTENTION, name, "kernel") for name in ("key", "value")]:
            # Without the barrier, XLA moves the transpose back into the loop.
            flat[*path[:-1], _PROJECTED] = jax.lax.optimization_barrier(project(kernel))
    return traverse_util.unflatten_dict(flat)


def encode_in_batches(encode: Callable[[Array], EncoderOutputs], tokens: Int[Array, "batch length"]) -> EncoderOutputs:
    """On a single CPU, encodes as few prompts at a time as keep the activations in its cache."""
    (batch, length), backend = tokens.shape, BackendConfig.detect()
    if not backend.use_cpu_kernels or jax.device_count() > 1:
        return encode(tokens)
    rows = max(
        n for n in range(1, batch + 1) if batch % n == 0 and (n == 1 or n * length <= backend.max_prefill_tokens)
    )
    return jax.lax.collapse(jax.lax.map(encode, tokens.reshape(-1, rows, length)), 0, 2)


def _intercept(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    layer = context.module
    if context.method_name != "__call__" or not is_example_network(layer) or not args:
        return call(*args, **kwargs)
    # T5X multiplies a one-hot vector by the whole table, which is faster only if the table is sharded.
    if type(layer).__name__ == "Embed" and jax.device_count() == 1:
        return jnp.asarray(layer.embedding)[args[0].astype(jnp.int32)].astype(layer.dtype)
    if layer.has_variable("params", _PROJECTED):
        return jnp.einsum("bhds->bshd", layer.get_variable("params", _PROJECTED))
    if layer.name == _CROSS_ATTENTION and len(args) == 3 and len(args[0]) != len(args[1]):
        # The samples of a prompt become the queries of one row.
        queries, encoder_outputs, mask = args
        grouped = queries.reshape(len(encoder_outputs), -1, queries.shape[-1])
        return call(grouped, encoder_outputs, mask[:: grouped.shape[1]], **kwargs).reshape(queries.shape)
    return call(*args, **kwargs)
