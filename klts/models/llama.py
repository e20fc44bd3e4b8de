"""Llama 2 and 3, SmolLM2, Mistral, Ministral, Qwen2 and Qwen3."""

import dataclasses
from typing import Any, ClassVar, Self

from klts.errors import KltsError
from klts.layers.config import BlockConfig
from klts.layers.positions import LayerAttentionConfig
from klts.layers.rope import RopeConfig
from klts.models.decoder_only import DecoderOnly
from klts.models.weights import Weight, map_embeddings, map_layer, map_norm

LINEAR_NAMES = {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
_TYPES_WITHOUT_BIAS_FIELD = ("mistral", "ministral", "ministral3", "phi3", "qwen2")
_TYPES_WITH_ONE_WINDOW = ("mistral", "ministral3", "phi3")
_TYPES_WITHOUT_WINDOW = ("llama", "granite")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama(DecoderOnly):
    """Rotary positions, RMS norms and a gated MLP."""

    linear_names: ClassVar = LINEAR_NAMES
    norm_names: ClassVar = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}

    @classmethod
    def from_config(cls, config: Any, raw_config: dict[str, Any], is_tied: bool) -> Self:
        block = cls.build_block_config(config)
        layer_types = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
        return cls(
            block=block,
            layer_count=config.num_hidden_layers,
            vocab_size=config.vocab_size,
            is_tied=is_tied,
            max_positions=_get_max_positions(config),
            layer_configs=tuple(cls._build_layer_config(config, kind, block.head_dim) for kind in layer_types),
        )

    @classmethod
    def build_block_config(cls, config: Any) -> BlockConfig:
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        # A config may have fields that its architecture never reads.
        has_bias = config.model_type not in _TYPES_WITHOUT_BIAS_FIELD and config.attention_bias
        return BlockConfig(
            hidden_size=config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            intermediate_size=config.intermediate_size,
            activation=config.hidden_activation if "gemma" in config.model_type else config.hidden_act,
            is_gated=True,
            norm_epsilon=config.rms_norm_eps,
            query_scale=head_dim**-0.5,
            qkv_bias=has_bias or config.model_type == "qwen2",
            out_bias=has_bias,
            mlp_bias=config.model_type in ("llama", "granite", "smollm3") and config.mlp_bias,
            qk_norm=config.model_type in ("qwen3", "gemma3_text"),
        )

    @classmethod
    def get_rotary_size(cls, rope_parameters: dict[str, Any], head_dim: int) -> int:
        if rope_parameters.get("partial_rotary_factor", 1) != 1 and rope_parameters["rope_type"] != "proportional":
            raise KltsError("partial_rotary_factor is not implemented")
        return head_dim

    def get_weights(self) -> dict[str, Weight]:
        weights = map_embeddings("model.embed_tokens.weight", self.vocab_size, self.block.hidden_size, self.is_tied)
        weights |= map_norm("final_norm", "model.norm", self.block)
        for i in range(self.layer_count):
            block, path, layer = self.get_block(i), f"decoder/{i}", f"model.layers.{i}"
            weights |= map_layer(path, layer, self.linear_names, self.norm_names, block)
            for name in ("q_norm", "k_norm")[: 1 + block.kv_projection_count] if block.qk_norm else ():
                weights |= map_norm(f"{path}/{name}", f"{layer}.self_attn.{name}", block, block.head_dim)
        return weights

    @classmethod
    def _build_layer_config(cls, config: Any, layer_type: str | None, head_dim: int) -> LayerAttentionConfig:
        if layer_type not in (None, "full_attention", "sliding_attention"):
            raise KltsError(f"the layer type {layer_type!r} is not implemented")
        is_sliding = layer_type == "sliding_attention" and config.model_type not in _TYPES_WITHOUT_WINDOW
        window = config.sliding_window if is_sliding or config.model_type in _TYPES_WITH_ONE_WINDOW else None
        parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
        size = cls.get_rotary_size(parameters, head_dim)
        return LayerAttentionConfig(
            window, RopeConfig.from_parameters(parameters, size, config.max_position_embeddings)
        )


def _get_max_positions(config: Any) -> int:
    """Beyond the original context, LongRoPE changes the rotation of all tokens, and Ministral 3 scales its queries."""
    rope = config.rope_parameters
    if rope.get("rope_type") == "longrope" or rope.get("llama_4_scaling_beta"):
        return min(rope["original_max_position_embeddings"], config.max_position_embeddings)
    return config.max_position_embeddings
