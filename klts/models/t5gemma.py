"""T5Gemma."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from klts.layers.attention import mask_to_bias
from klts.layers.block import HiddenStates
from klts.layers.positions import AttentionMetadata, LayerAttentionConfig, PositionInfo, PromptDistances
from klts.models.base import TokenIds, embedding_lookup, jit_method
from klts.models.encoder_decoder import EncoderDecoder
from klts.models.gemma import Gemma
from klts.models.llama import LINEAR_NAMES
from klts.models.weights import Weight, map_embeddings, map_layer, map_linear, map_norm

_NORM_NAMES = {
    "attention_norm": "pre_self_attn_layernorm",
    "out_norm": "post_self_attn_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "down_norm": "post_feedforward_layernorm",
}
_CROSS_NORM_NAMES = {"cross_norm": "pre_cross_attn_layernorm", "cross_out_norm": "post_cross_attn_layernorm"}
_CROSS_LINEAR_NAMES = {"cross_q": ["cross_attn.q_proj"], "cross_out": ["cross_attn.o_proj"]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Gemma(EncoderDecoder):
    """An encoder and a decoder of Gemma 2's layers, each with its own sizes and embedding."""

    encoder_vocab_size: int
    encoder_layer_configs: tuple[LayerAttentionConfig, ...]
    layer_configs: tuple[LayerAttentionConfig, ...]

    @classmethod
    def from_config(cls, config: Any, raw_config: dict[str, Any], is_tied: bool) -> Self:
        encoder, decoder = (Gemma.from_config(part, {}, is_tied) for part in (config.encoder, config.decoder))
        start_id = raw_config.get("decoder_start_token_id")
        return cls(
            block=dataclasses.replace(decoder.block, cross_attention=True),
            layer_count=decoder.layer_count,
            layer_configs=decoder.layer_configs,
            vocab_size=decoder.vocab_size,
            is_tied=is_tied,
            max_positions=encoder.max_positions,
            default_input_tokens=min(encoder.max_positions, cls.max_prompt_tokens or 0),
            output_softcap=decoder.output_softcap,
            encoder_block=encoder.block,
            encoder_layer_count=encoder.layer_count,
            encoder_layer_configs=encoder.layer_configs,
            encoder_vocab_size=encoder.vocab_size,
            start_id=config.decoder.bos_token_id if start_id is None else start_id,
        )

    def embed_encoder_inputs(
        self, params: PyTree, tokens: Int[Array, "b s"], lengths: Int[Array, " b"]
    ) -> tuple[HiddenStates, Iterable[AttentionMetadata]]:
        x, configs = self._embed(params["encoder_embedding"], tokens[:, None]), self.encoder_layer_configs
        metadata = {config: self._build_encoder_metadata(config, tokens.shape[1], lengths) for config in set(configs)}
        return x, [metadata[config] for config in configs]

    def embed_inputs(
        self, params: PyTree, tokens: TokenIds, info: PositionInfo, prompt_distances: PromptDistances
    ) -> tuple[HiddenStates, list[AttentionMetadata]]:
        metadata = {c: c.build_metadata(info, prompt_distances, False) for c in dict.fromkeys(self.layer_configs)}
        return self._embed(params["embedding"], tokens), [metadata[config] for config in self.layer_configs]

    @jit_method
    def _embed(self, table: Array, tokens: TokenIds) -> HiddenStates:
        return embedding_lookup(table, tokens) * table.shape[1] ** 0.5

    @staticmethod
    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _build_encoder_metadata(config: Any, length: int, lengths: Int[Array, " b"]) -> AttentionMetadata:
        info, is_visible = PositionInfo.create(length, length), (jnp.arange(length) < lengths[:, None])[:, None, None]
        if config.sliding_window is not None:
            is_visible &= jnp.abs(info.key_distances) <= config.sliding_window
        return AttentionMetadata(mask_to_bias(is_visible), rope=config.rope.compute_rotations(info.positions))

    def get_weights(self) -> dict[str, Weight]:
        block, encoder = self.block, self.encoder_block
        sizes = self.vocab_size, block.hidden_size
        weights = map_embeddings("model.decoder.embed_tokens.weight", *sizes, self.is_tied, "lm_head.out_proj.weight")
        encoder_embedding: dict = {"model.encoder.embed_tokens.weight": (self.encoder_vocab_size, encoder.hidden_size)}
        weights["encoder_embedding"] = Weight(encoder_embedding, shard_axis=0)
        weights |= map_norm("encoder_norm", "model.encoder.norm", encoder)
        weights |= map_norm("final_norm", "model.decoder.norm", block)
        for i in range(self.encoder_layer_count):
            weights |= map_layer(f"encoder/{i}", f"model.encoder.layers.{i}", LINEAR_NAMES, _NORM_NAMES, encoder)
        for i in range(self.layer_count):
            name = f"model.decoder.layers.{i}"
            linear_names, norm_names = LINEAR_NAMES | _CROSS_LINEAR_NAMES, _NORM_NAMES | _CROSS_NORM_NAMES
            weights |= map_layer(f"decoder/{i}", name, linear_names, norm_names, block)
            names = [f"{name}.cross_attn.{part}_proj" for part in "kv"]
            weights |= map_linear(f"memory/{i}/kv", names, dataclasses.replace(block, hidden_size=encoder.hidden_size))
        return weights
