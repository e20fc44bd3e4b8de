"""Dense Granite."""

import dataclasses
from typing import Any, Self

from klts.models.llama import Llama


@dataclasses.dataclass(frozen=True, kw_only=True)
class Granite(Llama):
    """Llama with four multipliers."""

    @classmethod
    def from_config(cls, config: Any, raw_config: dict[str, Any], is_tied: bool) -> Self:
        model = super().from_config(config, raw_config, is_tied)
        scales = {"query_scale": config.attention_multiplier, "residual_scale": config.residual_multiplier}
        return dataclasses.replace(
            model,
            block=dataclasses.replace(model.block, **scales),
            input_scale=config.embedding_multiplier,
            output_scale=1 / config.logits_scaling,
        )
