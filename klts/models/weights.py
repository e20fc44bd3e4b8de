"""Maps a checkpoint's tensors to a model's parameters."""

import math
from typing import NamedTuple

import numpy as np

from klts.layers.config import BlockConfig


class Weight(NamedTuple):
    """A parameter: `tensors` concatenated along their first axis."""

    tensors: dict[str, tuple[int, ...]]  # shapes by name
    is_transposed: bool = False  # the checkpoint has [in, out]
    shard_axis: int | None = None  # of the parameter, under tensor parallelism
    fused_sizes: tuple[int, ...] = ()  # of the projections in a fused one, such as q, k and v
    shard_count: int = 1  # each shard holds a slice of each of those projections, so that none is resharded

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.tensors.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])[:: -1 if self.is_transposed else 1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reorder_shards(self, array: np.ndarray, inverse: bool = False) -> np.ndarray:
        """Interleaves the fused projections of a parameter by shard, or with `inverse` restores their order."""
        if self.shard_count == 1:
            return array
        parts = np.split(np.arange(len(array)), np.cumsum(self.fused_sizes)[:-1])
        order = np.concatenate([part.reshape(self.shard_count, -1) for part in parts], axis=1).ravel()
        return array[np.argsort(order) if inverse else order]


def map_embeddings(
    name: str, vocab_size: int, hidden_size: int, is_tied: bool, head_name: str = "lm_head.weight"
) -> dict[str, Weight]:
    names = {"embedding": name} | ({} if is_tied else {"head": head_name})
    return {path: Weight({name: (vocab_size, hidden_size)}, shard_axis=0) for path, name in names.items()}


def map_norm(path: str, name: str, config: BlockConfig, size: int | None = None) -> dict[str, Weight]:
    suffixes = {"scale": "weight"} | ({"bias": "bias"} if config.norm == "layer" else {})
    return {f"{path}/{k}": Weight({f"{name}.{v}": (size or config.hidden_size,)}) for k, v in suffixes.items()}


def map_layer(
    path: str, name: str, linear_names: dict[str, list[str]], norm_names: dict[str, str], config: BlockConfig
) -> dict[str, Weight]:
    """Maps the checkpoint's layer `name`, whose modules' names are given by those of the parameters under `path`."""
    weights: dict[str, Weight] = {}
    for module, names in linear_names.items():
        weights |= map_linear(f"{path}/{module}", [f"{name}.{part}" for part in names], config)
    for module, part in norm_names.items():
        weights |= map_norm(f"{path}/{module}", f"{name}.{part}", config)
    return weights


def map_linear(path: str, names: list[str], config: BlockConfig, is_transposed: bool = False) -> dict[str, Weight]:
    """Maps the checkpoint's layers `names` to a `Linear`, whose sizes follow from the last part of `path`."""
    hidden, mlp = config.hidden_size, config.intermediate_size
    q, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    # An output projection is sharded by its inputs, so that each pair of projections takes one all-reduce.
    input_size, sizes, has_bias, shard_axis, shardable_size = {
        "qkv": (hidden, config.qkv_sizes, config.qkv_bias, 0, config.num_kv_heads),
        "kv": (hidden, (kv, kv), config.qkv_bias, 0, config.num_kv_heads),
        "cross_q": (hidden, (q,), config.qkv_bias, 0, 1),
        "up": (hidden, (mlp,) * (1 + config.is_gated), config.mlp_bias, 0, mlp),
        "out": (q, (hidden,), config.out_bias, 1, 1),
        "cross_out": (q, (hidden,), config.out_bias, 1, 1),
        "down": (mlp, (hidden,), config.mlp_bias, 1, 1),
        "layer_input_gate": (hidden, (config.layer_input_size,), False, None, 1),
        "layer_input_out": (config.layer_input_size, (hidden,), False, None, 1),
    }[path.rpartition("/")[2]]
    outputs = dict(zip(names[: len(sizes)], sizes if len(names) > 1 else [sum(sizes)], strict=True))
    kernels = {f"{name}.weight": (size, input_size)[:: -1 if is_transposed else 1] for name, size in outputs.items()}
    kernel = Weight(kernels, is_transposed, shard_axis, sizes, config.get_shard_count(shardable_size))
    biases: dict = {f"{name}.bias": (size,) for name, size in outputs.items()}
    bias = kernel._replace(tensors=biases, is_transposed=False, shard_axis=None)
    return {f"{path}/kernel": kernel} | ({f"{path}/bias": bias} if has_bias else {})
