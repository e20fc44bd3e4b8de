"""The transformer block. Its parameter names are stored in training checkpoints."""

import functools
import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from klts.backend.matmul import linear
from klts.layers.attention import Bias, Queries, attend
from klts.layers.config import ACTIVATIONS, BlockConfig
from klts.layers.kv_cache import KVCache
from klts.layers.positions import AttentionMetadata
from klts.layers.rope import Rope, apply_rope

HiddenStates = Float[Array, "b n t hidden"]


class Linear(nn.Module):
    config: BlockConfig

    def __call__(self, x: Float[Array, "*rows in"]) -> Float[Array, "*rows out"]:
        params = self.variables["params"]
        y = linear(x.reshape(-1, x.shape[-1]), params["kernel"], self.config.backend).reshape(*x.shape[:-1], -1)
        return y + params["bias"] if "bias" in params else y


class Norm(nn.Module):
    config: BlockConfig

    def __call__(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        kind, params = self.config.norm, self.variables["params"]
        if kind == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = normalize_rms(x, self.config.norm_epsilon)
        scale = params["scale"].astype(jnp.float32)
        x = x * (scale + 1 if kind == "rms_plus_one" else scale)
        return x + params["bias"] if kind == "layer" else x


class Block(nn.Module):
    """Self-attention, cross-attention if the model has it, and an MLP. Activations are float32."""

    config: BlockConfig

    @nn.compact
    def __call__(
        self, x: HiddenStates, metadata: AttentionMetadata, prompt_kv: KVCache | None, decode_kv: KVCache | None
    ) -> tuple[HiddenStates, KVCache]:
        """Returns the new hidden states, and the new keys and values, written into `decode_kv` if it is given.

        A layer that projects no keys and values gets an earlier layer's as `decode_kv`.
        """
        config = self.config
        queries, kv = self._project_qkv(Norm(config, name="attention_norm")(x), metadata.rope)
        if decode_kv is not None:
            kv = decode_kv.update(kv, metadata.cache_write_index) if kv else decode_kv  # type: ignore[arg-type]
        prompt_parts: list[Any] = [] if prompt_kv is None else [(prompt_kv, metadata.prompt_bias)]
        parts = [(kv, metadata.self_bias), *([] if config.cross_attention else prompt_parts)]
        x += self._project_output(self._attend(queries, parts, metadata), "out")
        if config.cross_attention:
            queries = split_heads(Linear(config, name="cross_q")(Norm(config, name="cross_norm")(x)), config)
            x += self._project_output(self._attend(queries, prompt_parts, metadata), "cross_out")
        x += self._apply_mlp(Norm(config, name="mlp_norm")(x))
        if metadata.layer_input is not None:
            gate = ACTIVATIONS[config.activation](Linear(config, name="layer_input_gate")(x))
            x += self._project_output(gate * metadata.layer_input, "layer_input_out")
        return x * self.variables["params"]["output_scale"] if config.has_output_scale else x, kv

    def _project_qkv(self, x: HiddenStates, rope: Rope | None) -> tuple[Queries, Any]:
        """Returns the queries, and a `KVCache` or None."""
        config, projection = self.config, Linear(self.config, name="qkv")
        parts = split_fused(projection(x), list(config.qkv_sizes), config.get_shard_count(config.num_kv_heads))
        queries, *kv = (split_heads(part, config) for part in parts)
        queries = apply_rope(Norm(config, name="q_norm")(queries) if config.qk_norm else queries, rope)
        if not kv:
            return queries, None
        keys = apply_rope(Norm(config, name="k_norm")(kv[0]) if config.qk_norm else kv[0], rope)
        values = normalize_rms(kv[-1], config.norm_epsilon) if config.value_norm else kv[-1]
        return queries, KVCache.from_projections(keys, values, projection.variables["params"]["kernel"].dtype)

    def _attend(self, queries: Queries, parts: list[tuple[KVCache, Bias]], metadata: AttentionMetadata) -> HiddenStates:
        config, is_decode = self.config, metadata.cache_write_index is not None
        outputs = attend(queries * config.query_scale, parts, config.softcap, is_decode, config.backend)
        return jax.lax.collapse(jnp.einsum("bgnrtd->bntgrd", outputs), 3)

    def _apply_mlp(self, x: HiddenStates) -> HiddenStates:
        config, size = self.config, self.config.intermediate_size
        parts = split_fused(Linear(config, name="up")(x), [size] * (1 + config.is_gated), config.get_shard_count(size))
        activated = ACTIVATIONS[config.activation](parts[0])
        return self._project_output(activated * parts[1] if config.is_gated else activated, "down")

    def _project_output(self, x: HiddenStates, name: str) -> HiddenStates:
        y = Linear(self.config, name=name)(x)
        return (Norm(self.config, name=f"{name}_norm")(y) if self.config.post_norms else y) * self.config.residual_scale


def split_fused(x: Float[Array, "*rows fused"], sizes: list[int], shard_count: int) -> list[Array]:
    """Splits the output of a fused projection, in which each of `shard_count` shards has a slice of every part."""
    cuts = list(itertools.accumulate(size // shard_count for size in sizes[:-1]))
    return [part.reshape(*x.shape[:-1], -1) for part in jnp.split(x.reshape(*x.shape[:-1], shard_count, -1), cuts, -1)]


def split_heads(x: Float[Array, "b n t features"], config: BlockConfig) -> Queries:
    return jnp.einsum("bntgrd->bgnrtd", x.reshape(*x.shape[:3], config.num_kv_heads, -1, config.head_dim))


def normalize_rms(x: Float[Array, "*rows size"], epsilon: float) -> Float[Array, "*rows size"]:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


@functools.partial(jax.jit, static_argnums=0)
def apply_module(module: nn.Module, params: PyTree, *inputs: Any) -> Any:
    """Traced once for all layers of one config. Outside any other `jit`, as in prefill, only one layer is compiled."""
    return module.apply({"params": params}, *inputs)
