"""What encoder-decoder architectures share."""

import abc
import dataclasses
from collections.abc import Iterable
from typing import Self

from jaxtyping import Array, Int, PyTree

from klts.backend.config import BackendConfig
from klts.layers.block import Block, HiddenStates, Linear, Norm, apply_module, split_fused, split_heads
from klts.layers.config import BlockConfig
from klts.layers.kv_cache import KVCache
from klts.layers.positions import AttentionMetadata
from klts.models.base import Model, PastKV, jit_method


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderDecoder(Model):
    """Prefill runs the encoder, and the prompt KV cache is that of cross-attention."""

    is_encoder_decoder = True
    max_prompt_tokens = 8192  # the encoder's attention takes 4 bytes per head and pair of tokens

    encoder_block: BlockConfig
    encoder_layer_count: int
    start_id: int
    default_input_tokens: int

    @abc.abstractmethod
    def embed_encoder_inputs(
        self, params: PyTree, tokens: Int[Array, "b s"], lengths: Int[Array, " b"]
    ) -> tuple[HiddenStates, Iterable[AttentionMetadata]]:
        """Returns the encoder's input, and each layer's attention metadata."""

    def with_backend(self, backend: BackendConfig) -> Self:
        encoder_block = dataclasses.replace(self.encoder_block, backend=backend)
        return dataclasses.replace(super().with_backend(backend), encoder_block=encoder_block)

    def get_default_input_tokens(self, max_new_tokens: int) -> int:
        return self.default_input_tokens

    def split_prompt(self, ids: list[int]) -> tuple[list[int], int]:
        return ids, self.start_id

    def prefill(
        self, params: PyTree, tokens: Int[Array, "b s"], lengths: Int[Array, " b"], past: PastKV | None = None
    ) -> list[KVCache]:
        x, by_layer = self.embed_encoder_inputs(params, tokens, lengths)
        for i, metadata in enumerate(by_layer):
            x = self._apply_encoder_layer(params["encoder"][str(i)], x, metadata)
        x = apply_module(Norm(self.encoder_block), params["encoder_norm"], x)
        return [self._project_cross_kv(params["memory"][str(i)]["kv"], x) for i in range(self.layer_count)]

    @jit_method
    def _apply_encoder_layer(self, layer: PyTree, x: HiddenStates, metadata: AttentionMetadata) -> HiddenStates:
        return apply_module(Block(self.encoder_block), layer, x, metadata, None, None)[0]

    @jit_method
    def _project_cross_kv(self, projection: PyTree, encoded: HiddenStates) -> KVCache:
        block, fused = self.block, apply_module(Linear(self.block), projection, encoded)
        parts = split_fused(fused, [fused.shape[-1] // 2] * 2, block.get_shard_count(block.num_kv_heads))
        keys, values = (split_heads(part, block) for part in parts)
        return KVCache.from_projections(keys, values, projection["kernel"].dtype)
