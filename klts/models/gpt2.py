"""GPT-2."""

import dataclasses
from typing import Any, Self

from klts.errors import KltsError
from klts.layers.config import BlockConfig
from klts.layers.positions import LayerAttentionConfig
from klts.models.decoder_only import DecoderOnly
from klts.models.weights import Weight, map_embeddings, map_linear, map_norm

_LINEAR_NAMES = {"qkv": "attn.c_attn", "out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpt2(DecoderOnly):
    """Learned positions, layer norms, and a bias on every projection."""

    @classmethod
    def from_config(cls, config: Any, raw_config: dict[str, Any], is_tied: bool) -> Self:
        for option in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
            if getattr(config, option):
                raise KltsError(f"{option} is not implemented")
        head_dim = config.n_embd // config.n_head
        block = BlockConfig(
            hidden_size=config.n_embd,
            num_heads=config.n_head,
            num_kv_heads=config.n_head,
            head_dim=head_dim,
            intermediate_size=config.n_inner or 4 * config.n_embd,
            activation=config.activation_function,
            is_gated=False,
            norm_epsilon=config.layer_norm_epsilon,
            query_scale=head_dim**-0.5 if config.scale_attn_weights else 1.0,
            norm="layer",
            qkv_bias=True,
            out_bias=True,
            mlp_bias=True,
        )
        return cls(
            block=block,
            layer_count=config.n_layer,
            vocab_size=config.vocab_size,
            is_tied=is_tied,
            max_positions=config.n_positions,
            layer_configs=(LayerAttentionConfig(),) * config.n_layer,
        )

    def get_weights(self) -> dict[str, Weight]:
        block = self.block
        weights = map_embeddings("transformer.wte.weight", self.vocab_size, block.hidden_size, self.is_tied)
        weights["positions"] = Weight({"transformer.wpe.weight": (self.max_positions, block.hidden_size)}, shard_axis=0)
        weights |= map_norm("final_norm", "transformer.ln_f", block)
        for i in range(self.layer_count):
            weights |= map_norm(f"decoder/{i}/attention_norm", f"transformer.h.{i}.ln_1", block)
            weights |= map_norm(f"decoder/{i}/mlp_norm", f"transformer.h.{i}.ln_2", block)
            for path, name in _LINEAR_NAMES.items():
                weights |= map_linear(f"decoder/{i}/{path}", [f"transformer.h.{i}.{name}"], block, is_transposed=True)
        return weights
