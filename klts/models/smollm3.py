"""SmolLM3."""

import dataclasses
from typing import Any, Self

from klts.models.llama import Llama


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmolLm3(Llama):
    """Llama without rotary positions in some layers."""

    @classmethod
    def from_config(cls, config: Any, raw_config: dict[str, Any], is_tied: bool) -> Self:
        model = super().from_config(config, raw_config, is_tied)
        layers = zip(model.layer_configs, config.no_rope_layers, strict=False)  # a 1 there means that it has them
        configs = tuple(layer if has_rope else layer._replace(rope=None) for layer, has_rope in layers)
        return dataclasses.replace(model, layer_configs=configs)
