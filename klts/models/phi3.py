"""Phi-3, Phi-3.5 and Phi-4."""

import dataclasses
from typing import Any, ClassVar

from klts.models.llama import LINEAR_NAMES, Llama


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phi3(Llama):
    """Llama with fused tensors, which may rotate only a part of each head."""

    linear_names: ClassVar = LINEAR_NAMES | {"qkv": ["self_attn.qkv_proj"], "up": ["mlp.gate_up_proj"]}

    @classmethod
    def get_rotary_size(cls, rope_parameters: dict[str, Any], head_dim: int) -> int:
        return int(head_dim * rope_parameters.get("partial_rotary_factor", 1))
