"""What decoder-only architectures share."""

import dataclasses
import functools
from typing import Any

import jax
from jaxtyping import Array, Int, PyTree

from klts.layers.block import Block, HiddenStates, apply_module
from klts.layers.config import BlockConfig
from klts.layers.kv_cache import KVCache
from klts.layers.positions import (
    AttentionMetadata,
    LayerAttentionConfig,
    PositionInfo,
    PromptDistances,
    compute_absolute_positions,
)
from klts.models.base import (
    Model,
    PastKV,
    TokenIds,
    compute_prompt_distances,
    embedding_lookup,
    jit_method,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderOnly(Model):
    """A subclass adds its config and the names of its tensors."""

    is_encoder_decoder = False

    layer_configs: tuple[LayerAttentionConfig, ...]
    input_scale: float = 1.0

    def get_default_input_tokens(self, max_new_tokens: int) -> int:
        return self.max_positions - max_new_tokens

    def split_prompt(self, ids: list[int]) -> tuple[list[int], int]:
        return ids[:-1], ids[-1]  # so prefill computes no logits

    def prefill(
        self, params: PyTree, tokens: Int[Array, "b s"], lengths: Int[Array, " b"], past: PastKV | None = None
    ) -> list[KVCache]:
        *blocks, last_block = self.cached_blocks
        past_layers: list[Any] = past.layers if past else [None] * len(blocks)
        distances = compute_prompt_distances(past.lengths if past else lengths, past.layers[0].capacity if past else 0)
        x, metadata = self.embed_inputs(params, tokens[:, None], None, distances)  # type: ignore[arg-type]
        layers = []
        for i, block in enumerate(blocks):
            x, kv = apply_module(Block(block), params["decoder"][str(i)], x, metadata[i], past_layers[i], None)
            layers.append(kv)
        return [*layers, _compute_kv(last_block, params["decoder"][str(len(blocks))], x, metadata[len(blocks)])]

    def embed_inputs(
        self, params: PyTree, tokens: TokenIds, info: PositionInfo, prompt_distances: PromptDistances
    ) -> tuple[HiddenStates, list[AttentionMetadata]]:
        x, metadata = self._embed(params["embedding"], params.get("positions"), tokens, info, prompt_distances)
        return x, [metadata[self.layer_configs.index(config)] for config in self.layer_configs]

    @jit_method
    def _embed(
        self, table: Array, position_table: Array | None, tokens: TokenIds, info: PositionInfo | None, distances: Array
    ) -> tuple[HiddenStates, dict[int, AttentionMetadata]]:
        """Returns the metadata of each distinct layer config, by its first index. No `info` is a prefill chunk."""
        info = info or PositionInfo.create(tokens.shape[-1], tokens.shape[-1])
        x = embedding_lookup(table, tokens) * self.input_scale
        if position_table is not None:
            x += embedding_lookup(position_table, compute_absolute_positions(info, distances))
        configs = self.layer_configs
        return x, {configs.index(c): c.build_metadata(info, distances, True) for c in dict.fromkeys(configs)}


@functools.partial(jax.jit, static_argnums=0)
def _compute_kv(block: BlockConfig, layer: PyTree, x: HiddenStates, metadata: AttentionMetadata) -> KVCache:
    """Prefill needs only this of the last layer, so XLA drops its attention and its MLP."""
    return apply_module(Block(block), layer, x, metadata, None, None)[1]
