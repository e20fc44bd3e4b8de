"""The text models of Gemma 2 and Gemma 3."""

import dataclasses
from typing import Any, ClassVar, Self

from klts.errors import KltsError
from klts.layers.config import BlockConfig
from klts.models.llama import Llama


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma(Llama):
    """Llama with scaled embeddings, norms after attention and the MLP, and soft-capped logits."""

    norm_names: ClassVar = {
        "attention_norm": "input_layernorm",
        "out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "down_norm": "post_feedforward_layernorm",
    }

    @classmethod
    def from_config(cls, config: Any, raw_config: dict[str, Any], is_tied: bool) -> Self:
        if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
            raise KltsError("use_bidirectional_attention is not implemented")
        model = super().from_config(config, raw_config, is_tied)
        return dataclasses.replace(
            model, input_scale=config.hidden_size**0.5, output_softcap=config.final_logit_softcapping
        )

    @classmethod
    def build_block_config(cls, config: Any) -> BlockConfig:
        if config.model_type == "gemma3_text" and config.attn_logit_softcapping is not None:
            raise KltsError("attn_logit_softcapping is not implemented for Gemma 3")
        return dataclasses.replace(
            super().build_block_config(config),
            norm="rms_plus_one",
            post_norms=True,
            query_scale=config.query_pre_attn_scalar**-0.5,
            softcap=config.attn_logit_softcapping,
        )
