"""The positions of new tokens, and the masks and rotations that follow from them."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from klts.layers.attention import Bias, mask_to_bias
from klts.layers.rope import Rope, RopeConfig

# For each token in the prompt KV cache, its distance to the first generated position. 0 masks it.
PromptDistances = Int[Array, "b s"]


class AttentionMetadata(NamedTuple):
    """What a layer knows of the new tokens, apart from their hidden states."""

    self_bias: Bias
    prompt_bias: Bias | None = None
    rope: Rope | None = None
    cache_write_index: Int[Array, "b n"] | None = None  # None outside a decode step
    layer_input: Float[Array, "b n t size"] | None = None  # Gemma 4's embedding for this layer


class PositionInfo(NamedTuple):
    positions: Int[Array, "#b #n t"]  # from the first token after the prefill
    key_distances: Int[Array, "#b #n t s"]  # back to each key of the same sample; a negative one is masked
    cache_write_index: Int[Array, "b n"] | None

    @classmethod
    def create(cls, token_count: int, key_count: int, write_index: Int[Array, "b n"] | None = None) -> "PositionInfo":
        """For `token_count` tokens from each row's `write_index` on, or else from 0."""
        start = jnp.zeros((1, 1), int) if write_index is None else write_index
        positions = start[..., None] + jnp.arange(token_count)
        return cls(positions, positions[..., None] - jnp.arange(key_count), write_index)


class LayerAttentionConfig(NamedTuple):
    sliding_window: int | None = None
    rope: RopeConfig | None = None

    def build_metadata(self, info: PositionInfo, distances: PromptDistances, follows_prompt: bool) -> AttentionMetadata:
        """For a decoder. With `follows_prompt`, the prompt counts toward the positions and the window."""
        self_mask, prompt_mask = info.key_distances >= 0, (distances > 0)[:, None, None]
        if self.sliding_window is not None:
            self_mask &= info.key_distances < self.sliding_window
        if self.sliding_window is not None and follows_prompt:
            prompt_mask &= distances[:, None, None] + info.positions[..., None] < self.sliding_window
        positions = compute_absolute_positions(info, distances) if follows_prompt else info.positions
        rope = self.rope.compute_rotations(positions) if self.rope else None
        return AttentionMetadata(mask_to_bias(self_mask), mask_to_bias(prompt_mask), rope, info.cache_write_index)


def compute_absolute_positions(info: PositionInfo, distances: PromptDistances) -> Int[Array, "b #n t"]:
    return info.positions + distances.max(-1, initial=0)[:, None, None]
