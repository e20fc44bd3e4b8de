"""Rotary position embedding, and its scalings for long contexts."""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from klts.errors import KltsError

Rope = tuple[Float[Array, "b 1 n 1 t half"], Float[Array, "b 1 n 1 t half"]]  # cosines and sines


class RopeConfig(NamedTuple):
    frequencies: tuple[float, ...]  # radians per position, for each rotated pair of a head's features
    scale: float = 1.0  # of the rotated features

    @classmethod
    def from_parameters(cls, parameters: dict[str, Any], size: int, max_positions: int) -> Self:
        """`parameters` are a config's `rope_parameters`, and `size` is the number of features to rotate."""
        kind, scale = parameters["rope_type"], 1.0
        frequencies = parameters["rope_theta"] ** -(np.arange(0, size, 2) / size)
        original_length = parameters.get("original_max_position_embeddings", max_positions)
        factor = parameters.get("factor") or max_positions / original_length
        if kind in ("linear", "proportional"):
            frequencies /= factor
            frequencies[int(parameters.get("partial_rotary_factor", 1) * size // 2) :] = 0
        elif kind == "llama3":  # scales only the frequencies with few periods in the original context
            limits = parameters["low_freq_factor"], parameters["high_freq_factor"]
            frequencies *= np.interp(original_length * frequencies / (2 * np.pi), limits, [1 / factor, 1])
        elif kind == "yarn":
            limits = _compute_yarn_limits(parameters, size, original_length)
            frequencies *= np.interp(np.arange(size // 2), limits, [1, 1 / factor])
            scale = parameters.get("attention_factor") or _compute_yarn_scale(parameters, factor)
        elif kind == "longrope":  # for sequences within the original context
            frequencies /= parameters["short_factor"]
            scale = parameters.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), original_length))
        elif kind != "default":
            raise KltsError(f"the RoPE scaling {kind!r} is not implemented")
        return cls(tuple(frequencies.tolist()), scale)

    def compute_rotations(self, positions: Int[Array, "b n t"]) -> Rope:
        angles = positions[:, None, :, None, :, None] * jnp.asarray(self.frequencies, jnp.float32)
        return jnp.cos(angles) * self.scale, jnp.sin(angles) * self.scale


def apply_rope(x: Float[Array, "b g n r t d"], rope: Rope | None) -> Float[Array, "b g n r t d"]:
    """Pairs the two halves of a head's leading features, as Hugging Face checkpoints do."""
    if rope is None:
        return x
    cos, sin = rope
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _compute_yarn_limits(parameters: dict[str, Any], size: int, original_length: int) -> tuple[float, float]:
    """Returns the indices of the pairs that have `beta_fast` and `beta_slow` periods in the original context."""
    low, high = (
        size / 2 * math.log(original_length / (2 * math.pi * period_count), parameters["rope_theta"])
        for period_count in (parameters.get("beta_fast") or 32, parameters.get("beta_slow") or 1)
    )
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    return low, high + 1e-3 * (low == high)


def _compute_yarn_scale(parameters: dict[str, Any], factor: float) -> float:
    weights: Any = parameters.get("mscale"), parameters.get("mscale_all_dim")
    numerator, denominator = weights if all(weights) else (1, 0)
    step = 0.1 * math.log(max(factor, 1))
    return (1 + numerator * step) / (1 + denominator * step)
