"""The interface of every architecture: prefill a prompt, then decode from it."""

import abc
import dataclasses
import functools
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from klts.backend.config import BackendConfig
from klts.backend.matmul import linear
from klts.layers.attention import apply_softcap
from klts.layers.block import Block, HiddenStates, Norm, apply_module
from klts.layers.config import BlockConfig
from klts.layers.kv_cache import KVCache
from klts.layers.positions import AttentionMetadata, PositionInfo, PromptDistances
from klts.models.weights import Weight

TokenIds = Int[Array, "b n t"]

jit_method = functools.partial(jax.jit, static_argnums=0)


class PastKV(NamedTuple):
    """The cached start of right-padded prompts."""

    layers: list[KVCache]
    lengths: Int[Array, " b"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model(abc.ABC):
    """An architecture with its sizes. It holds no weights, so it can be a static argument."""

    is_encoder_decoder: ClassVar[bool]
    accepts_chat_template: ClassVar[bool] = True
    max_prompt_tokens: ClassVar[int | None] = None  # a limit other than `max_positions`

    block: BlockConfig
    layer_count: int
    vocab_size: int
    is_tied: bool  # the embedding is also the output matrix
    max_positions: int
    output_scale: float = 1.0
    output_softcap: float | None = None

    @abc.abstractmethod
    def get_weights(self) -> dict[str, Weight]:
        """Returns every parameter by its path, with the checkpoint tensors that it consists of."""

    @abc.abstractmethod
    def get_default_input_tokens(self, max_new_tokens: int) -> int: ...

    @abc.abstractmethod
    def split_prompt(self, ids: list[int]) -> tuple[list[int], int]:
        """Returns the tokens to prefill, and the first token of the decode loop."""

    @abc.abstractmethod
    def prefill(
        self, params: PyTree, tokens: Int[Array, "b s"], lengths: Int[Array, " b"], past: PastKV | None = None
    ) -> list[KVCache]:
        """Returns each decoder layer's KV cache for right-padded `tokens`, which in a decoder may follow `past`."""

    @abc.abstractmethod
    def embed_inputs(
        self, params: PyTree, tokens: TokenIds, info: PositionInfo, prompt_distances: PromptDistances
    ) -> tuple[HiddenStates, list[AttentionMetadata]]:
        """Returns the decoder's input, and each layer's attention metadata."""

    @property
    def cached_blocks(self) -> list[BlockConfig]:
        """The config of each decoder layer that has a KV cache."""
        return [self.get_block(i) for i in range(self.layer_count) if self.get_kv_source(i) == i]

    def get_block(self, layer_index: int) -> BlockConfig:
        return self.block

    def get_kv_source(self, layer_index: int) -> int:
        """Returns the decoder layer whose KV cache this one reads. Layers without their own come last."""
        return layer_index

    def with_backend(self, backend: BackendConfig) -> Self:
        return dataclasses.replace(self, block=dataclasses.replace(self.block, backend=backend))

    def decode_step(
        self,
        params: PyTree,
        tokens: TokenIds,
        write_index: Int[Array, "b n"],
        decode_kv: list[KVCache],
        prompt_kv: list[KVCache],
        prompt_distances: PromptDistances,
    ) -> tuple[Float[Array, "b n t vocab"], list[KVCache]]:
        """Returns the logits after each of `tokens`, and `decode_kv` with them written from `write_index` on."""
        info = PositionInfo.create(tokens.shape[-1], decode_kv[0].capacity, write_index)
        return self._run_decoder(params, tokens, info, list(decode_kv), prompt_kv, prompt_distances)

    def forward(
        self, params: PyTree, prompt_kv: list[KVCache], lengths: Int[Array, " b"], tokens: Int[Array, "b t"]
    ) -> Float[Array, "b t vocab"]:
        """Returns the logits after each of `tokens` with no decode cache, for training and scoring."""
        distances = compute_prompt_distances(lengths, prompt_kv[0].capacity)
        info = PositionInfo.create(tokens.shape[1], tokens.shape[1])
        logits, _ = self._run_decoder(params, tokens[:, None], info, [None] * len(prompt_kv), prompt_kv, distances)
        return logits[:, 0]

    def _run_decoder(
        self,
        params: PyTree,
        tokens: TokenIds,
        info: PositionInfo,
        decode_kv: list[KVCache | None],
        prompt_kv: list[KVCache],
        prompt_distances: PromptDistances,
    ) -> tuple[Float[Array, "b n t vocab"], list[KVCache]]:
        x, metadata = self.embed_inputs(params, tokens, info, prompt_distances)
        layers: list = list(decode_kv)
        for i in range(self.layer_count):
            block, source = Block(self.get_block(i)), self.get_kv_source(i)
            inputs = x, metadata[i], prompt_kv[source], layers[source]
            x, layers[source] = apply_module(block, params["decoder"][str(i)], *inputs)
        return self._compute_logits(params["final_norm"], params.get("head", params["embedding"]), x), layers

    @jit_method
    def _compute_logits(self, norm: PyTree, head: Array, x: HiddenStates) -> Float[Array, "b n t vocab"]:
        x = apply_module(Norm(self.block), norm, x) * self.output_scale
        logits = linear(x.reshape(-1, x.shape[-1]), head, self.block.backend)
        return apply_softcap(logits.reshape(*x.shape[:-1], -1), self.output_softcap)


@functools.partial(jax.jit, static_argnums=1)
def compute_prompt_distances(lengths: Int[Array, " b"], capacity: int) -> PromptDistances:
    """For right-padded prompts."""
    return jnp.maximum(lengths[:, None] - jnp.arange(capacity), 0)


def embedding_lookup(table: Float[Array, "vocab size"], ids: Int[Array, "*shape"]) -> Float[Array, "*shape size"]:
    return jnp.take(table, ids, axis=0, mode="clip").astype(jnp.float32)
