"""The text model of dense Gemma 4."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from klts.errors import KltsError
from klts.layers.block import HiddenStates, Linear, Norm, apply_module
from klts.layers.config import BlockConfig
from klts.layers.positions import AttentionMetadata, PositionInfo, PromptDistances
from klts.models.base import TokenIds, embedding_lookup, jit_method
from klts.models.gemma import Gemma
from klts.models.llama import Llama
from klts.models.weights import Weight, map_layer, map_norm

_LAYER_INPUT_NAMES = {"layer_input_gate": ["per_layer_input_gate"], "layer_input_out": ["per_layer_projection"]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4(Gemma):
    """Layers differ in their sizes, the last ones may reuse earlier KV caches, and each may have its own embedding."""

    layer_blocks: tuple[BlockConfig, ...] = ()
    kv_sources: tuple[int, ...] = ()
    layer_input_vocab_size: int = 0

    @classmethod
    def from_config(cls, config: Any, raw_config: dict[str, Any], is_tied: bool) -> Self:
        if config.enable_moe_block:
            raise KltsError("enable_moe_block: a mixture of experts is not supported")
        for name in {name for values in (raw_config.get("per_layer_config") or {}).values() for name in values}:
            if name not in ("head_dim", "num_key_value_heads"):
                raise KltsError(f"{name} in per_layer_config is not implemented")
        types, own_count = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
        last_own = {layer_type: i for i, layer_type in enumerate(types[:own_count])}
        if last_own.keys() != set(types):
            raise KltsError("num_kv_shared_layers leaves a layer type with no keys and values")
        build, blocks = super().from_config, []  # of a model whose layers are all like one
        layers = [build(config.per_layer_config[i], {}, is_tied) for i in range(len(types))]
        for i, layer in enumerate(layers):
            is_shared, has_one_projection = i >= own_count, config.attention_k_eq_v and types[i] == "full_attention"
            size = layer.block.intermediate_size * (1 + (is_shared and config.use_double_wide_mlp))
            count = 0 if is_shared else 2 - has_one_projection
            blocks.append(dataclasses.replace(layer.block, intermediate_size=size, kv_projection_count=count))
        return dataclasses.replace(
            layers[0],
            layer_configs=tuple(layer.layer_configs[i] for i, layer in enumerate(layers)),
            layer_blocks=tuple(blocks),
            kv_sources=tuple(i if i < own_count else last_own[layer_type] for i, layer_type in enumerate(types)),
            layer_input_vocab_size=config.vocab_size_per_layer_input,
        )

    @classmethod
    def build_block_config(cls, config: Any) -> BlockConfig:
        changes: dict = {"qk_norm": True, "value_norm": True, "post_norms": True, "has_output_scale": True}
        block = Llama.build_block_config(config)
        return dataclasses.replace(
            block, **changes, query_scale=1.0, layer_input_size=config.hidden_size_per_layer_input or 0
        )

    def get_block(self, layer_index: int) -> BlockConfig:
        return dataclasses.replace(self.layer_blocks[layer_index], backend=self.block.backend)

    def get_kv_source(self, layer_index: int) -> int:
        return self.kv_sources[layer_index]

    def embed_inputs(
        self, params: PyTree, tokens: TokenIds, info: PositionInfo, prompt_distances: PromptDistances
    ) -> tuple[HiddenStates, list[AttentionMetadata]]:
        x, by_layer = super().embed_inputs(params, tokens, info, prompt_distances)
        if not self.block.layer_input_size:
            return x, by_layer
        inputs = self._embed_layer_inputs(params["layer_inputs"], tokens, x)
        return x, [metadata._replace(layer_input=own) for metadata, own in zip(by_layer, inputs, strict=True)]

    @jit_method
    def _embed_layer_inputs(self, params: PyTree, tokens: TokenIds, x: HiddenStates) -> tuple[Array, ...]:
        block, shape = self.block, (*tokens.shape, self.layer_count, -1)
        projected = apply_module(Linear(block), params["projection"], x).reshape(shape) * block.hidden_size**-0.5
        embedded = embedding_lookup(params["embedding"], tokens).reshape(shape) * block.layer_input_size**0.5
        return jnp.unstack((apply_module(Norm(block), params["norm"], projected) + embedded) * 0.5**0.5, axis=-2)

    def get_weights(self) -> dict[str, Weight]:
        weights, block, size = super().get_weights(), self.block, self.layer_count * self.block.layer_input_size
        for i in range(self.layer_count):
            weights[f"decoder/{i}/output_scale"] = Weight({f"model.layers.{i}.layer_scalar": (1,)})
            names = _LAYER_INPUT_NAMES, {"layer_input_out_norm": "post_per_layer_input_norm"}
            weights |= map_layer(f"decoder/{i}", f"model.layers.{i}", *names, block) if size else {}
        if size:
            embedding: dict = {"model.embed_tokens_per_layer.weight": (self.layer_input_vocab_size, size)}
            projection: dict = {"model.per_layer_model_projection.weight": (size, block.hidden_size)}
            weights["layer_inputs/embedding"] = Weight(embedding, shard_axis=0)
            weights["layer_inputs/projection/kernel"] = Weight(projection)
            weights |= map_norm("layer_inputs/norm", "model.per_layer_projection_norm", block, block.layer_input_size)
        return weights
