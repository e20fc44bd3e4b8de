"""The sizes and options of a transformer block."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax

from klts.backend.config import BackendConfig
from klts.errors import KltsError

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(["silu", "swish"], jax.nn.silu),
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], jax.nn.gelu),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockConfig:
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    activation: str
    is_gated: bool
    norm_epsilon: float
    query_scale: float
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False  # with no scale
    kv_projection_count: int = 2  # with 1, keys and values share a projection; with 0, they are an earlier layer's
    residual_scale: float = 1.0
    layer_input_size: int = 0  # of an embedding of the layer's own
    has_output_scale: bool = False
    post_norms: bool = False  # on the outputs of attention and the MLP
    softcap: float | None = None
    cross_attention: bool = False  # otherwise the prompt's keys are part of self-attention
    backend: BackendConfig = BackendConfig()  # noqa: RUF009

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise KltsError(f"the activation {self.activation!r} is not implemented")

    @property
    def qkv_sizes(self) -> tuple[int, ...]:
        return self.num_heads * self.head_dim, *[self.num_kv_heads * self.head_dim] * self.kv_projection_count

    def get_shard_count(self, size: int) -> int:
        """Returns how many shards a fused projection of `size` heads or units is interleaved for."""
        return 1 if size % self.backend.tensor_parallel_size else self.backend.tensor_parallel_size
