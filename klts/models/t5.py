"""T5 v1.0, T5 v1.1, Flan-T5, mT5 and ByT5."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from klts.layers.attention import Bias, mask_to_bias
from klts.layers.block import HiddenStates
from klts.layers.config import BlockConfig
from klts.layers.positions import AttentionMetadata, LayerAttentionConfig, PositionInfo, PromptDistances
from klts.models.base import TokenIds, embedding_lookup, jit_method
from klts.models.encoder_decoder import EncoderDecoder
from klts.models.weights import Weight, map_embeddings, map_linear, map_norm

# Positions are relative, so T5 reads beyond its training length. docs/models.md has the measurements.
DEFAULT_INPUT_TOKENS = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5(EncoderDecoder):
    """Attention has a learned bias for each bucket of relative positions."""

    accepts_chat_template = False

    bucket_count: int
    max_distance: int

    @classmethod
    def from_config(cls, config: Any, raw_config: dict[str, Any], is_tied: bool) -> Self:
        block = BlockConfig(
            hidden_size=config.d_model,
            num_heads=config.num_heads,
            num_kv_heads=config.num_heads,
            head_dim=config.d_kv,
            intermediate_size=config.d_ff,
            activation=config.dense_act_fn,
            is_gated=config.is_gated_act,
            norm_epsilon=config.layer_norm_epsilon,
            query_scale=1.0,
            cross_attention=True,
        )
        # Only T5 v1.0 scales its output. Older configs imply it by the tying.
        is_scaled = raw_config.get("scale_decoder_outputs", raw_config.get("tie_word_embeddings") is not False)
        trained_length = raw_config.get("n_positions", 512 if config.model_type == "t5" else 1024)
        return cls(
            block=block,
            layer_count=config.num_decoder_layers,
            vocab_size=config.vocab_size,
            is_tied=is_tied,
            max_positions=trained_length,
            default_input_tokens=max(trained_length, DEFAULT_INPUT_TOKENS * (config.model_type == "t5")),
            output_scale=config.d_model**-0.5 if is_scaled and config.model_type != "mt5" else 1.0,
            encoder_block=dataclasses.replace(block, cross_attention=False),
            encoder_layer_count=config.num_layers,
            bucket_count=config.relative_attention_num_buckets,
            max_distance=config.relative_attention_max_distance,
            start_id=raw_config.get("decoder_start_token_id") or 0,
        )

    def get_bias_path(self, stack: str, layer_index: int) -> str:
        return f"{stack}_bias"

    def embed_encoder_inputs(
        self, params: PyTree, tokens: Int[Array, "b s"], lengths: Int[Array, " b"]
    ) -> tuple[HiddenStates, Iterable[AttentionMetadata]]:
        build = functools.lru_cache(1)(lambda path: self._build_encoder_metadata(params[path], tokens, lengths))
        by_layer = (build(self.get_bias_path("encoder", i)) for i in range(self.encoder_layer_count))  # each is large
        return self._embed(params["embedding"], tokens[:, None]), by_layer

    def embed_inputs(
        self, params: PyTree, tokens: TokenIds, info: PositionInfo, prompt_distances: PromptDistances
    ) -> tuple[HiddenStates, list[AttentionMetadata]]:
        build = functools.cache(lambda path: self._build_decoder_metadata(params[path], info, prompt_distances))
        by_layer = [build(self.get_bias_path("decoder", i)) for i in range(self.layer_count)]
        return self._embed(params["embedding"], tokens), by_layer

    @jit_method
    def _embed(self, table: Array, tokens: TokenIds) -> HiddenStates:
        return embedding_lookup(table, tokens)

    @jit_method
    def _build_encoder_metadata(
        self, biases: Array, tokens: Int[Array, "b s"], lengths: Int[Array, " b"]
    ) -> AttentionMetadata:
        length = tokens.shape[1]
        bias = self._compute_position_bias(biases, PositionInfo.create(length, length), is_bidirectional=True)
        return AttentionMetadata(bias + mask_to_bias((jnp.arange(length) < lengths[:, None])[:, None, None]))

    @jit_method
    def _build_decoder_metadata(
        self, biases: Array, info: PositionInfo, distances: PromptDistances
    ) -> AttentionMetadata:
        metadata = LayerAttentionConfig().build_metadata(info, distances, follows_prompt=False)
        bias = self._compute_position_bias(biases, info, is_bidirectional=False)
        return metadata._replace(self_bias=bias + metadata.self_bias)

    def _compute_position_bias(
        self, biases: Float[Array, "buckets g"], info: PositionInfo, is_bidirectional: bool
    ) -> Bias:
        buckets = compute_distance_buckets(self.bucket_count, self.max_distance, is_bidirectional)
        indices = jnp.clip(info.key_distances, -self.max_distance, self.max_distance) + self.max_distance
        by_head = jnp.take(embedding_lookup(biases, jnp.asarray(buckets)).T, indices, axis=1, mode="clip")
        return by_head.swapaxes(0, 1)[:, :, :, None]

    def get_weights(self) -> dict[str, Weight]:
        block = self.block
        weights = map_embeddings("shared.weight", self.vocab_size, block.hidden_size, self.is_tied)
        weights |= map_norm("encoder_norm", "encoder.final_layer_norm", block)
        weights |= map_norm("final_norm", "decoder.final_layer_norm", block)
        for stack, layer_count in [("encoder", self.encoder_layer_count), ("decoder", self.layer_count)]:
            for i in range(layer_count):
                path, layer = f"{stack}/{i}", f"{stack}.block.{i}.layer"
                name = f"{layer}.0.SelfAttention.relative_attention_bias.weight"
                weights.setdefault(self.get_bias_path(stack, i), Weight({name: (self.bucket_count, block.num_heads)}))
                mlp, ups = f"{layer}.{1 + (stack == 'decoder')}", ["wi_0", "wi_1"] if block.is_gated else ["wi"]
                weights |= map_norm(f"{path}/attention_norm", f"{layer}.0.layer_norm", block)
                weights |= map_linear(f"{path}/qkv", [f"{layer}.0.SelfAttention.{part}" for part in "qkv"], block)
                weights |= map_linear(f"{path}/out", [f"{layer}.0.SelfAttention.o"], block)
                weights |= map_norm(f"{path}/mlp_norm", f"{mlp}.layer_norm", block)
                weights |= map_linear(f"{path}/up", [f"{mlp}.DenseReluDense.{up}" for up in ups], block)
                weights |= map_linear(f"{path}/down", [f"{mlp}.DenseReluDense.wo"], block)
                if stack == "decoder":
                    weights |= map_norm(f"{path}/cross_norm", f"{layer}.1.layer_norm", block)
                    weights |= map_linear(f"{path}/cross_q", [f"{layer}.1.EncDecAttention.q"], block)
                    weights |= map_linear(f"{path}/cross_out", [f"{layer}.1.EncDecAttention.o"], block)
                    weights |= map_linear(f"memory/{i}/kv", [f"{layer}.1.EncDecAttention.{p}" for p in "kv"], block)
        return weights


@functools.cache
def compute_distance_buckets(count: int, max_distance: int, is_bidirectional: bool) -> Int[np.ndarray, " distances"]:
    """Returns the bucket of each distance from `-max_distance` to `max_distance`: linear, and then logarithmic."""
    distance = np.arange(-max_distance, max_distance + 1)
    side_count = count // 2 if is_bidirectional else count
    exact_count, gap = side_count // 2, np.abs(distance) if is_bidirectional else np.maximum(distance, 0)
    fraction = np.log(np.maximum(gap, exact_count) / exact_count) / np.log(max_distance / exact_count)
    # The epsilon keeps a gap that is exactly on a boundary from rounding into the previous bucket.
    log_bucket = np.minimum(exact_count + (fraction * (side_count - exact_count) + 1e-9).astype(int), side_count - 1)
    return np.where(gap < exact_count, gap, log_bucket) + side_count * (is_bidirectional & (distance < 0))
