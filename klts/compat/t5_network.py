"""Maps the parameters and sizes of T5X's T5 networks to those of Hugging Face's T5 and umT5. Needs no T5X."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from klts.compat.checkpoint_store import StoredParameters
from klts.errors import KltsError
from klts.models.loader import Checkpoint
from klts.models.t5 import T5

_EMBEDDING, _HEAD = "token_embedder/embedding", "decoder/logits_dense/kernel"
# Flax's `gelu` is the tanh approximation.
_FLAX_ACTIVATIONS = {"relu": "relu", "silu": "silu", "swish": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
_LAYER_PATH = re.compile(r"(\w+)/layers_(\d+)/(.+)")
_SCAN_AXIS = 1


class T5XNetwork:
    """The `stored` parameters of `examples/t5`, or of `examples/scalable_t5`, which has a position bias per layer."""

    def __init__(self, stored: StoredParameters) -> None:
        self.stored, self._is_scanned = stored, "encoder/encoder/relpos_bias/rel_embedding" in stored
        self._is_scalable = self._is_scanned or "encoder/layers_0/relpos_bias/rel_embedding" in stored
        self._read = functools.lru_cache(maxsize=16)(stored.read) if self._is_scanned else stored.read
        if not self._is_scalable and "encoder/relpos_bias/rel_embedding" not in stored:
            raise KltsError(f"{stored.label}: klts reads only the networks in t5x/examples/t5 and scalable_t5")

    def read_tensor(self, name: str) -> np.ndarray:
        """Returns the Hugging Face tensor `name`."""
        path, is_transposed = get_t5x_path(name, self._is_scalable)
        stored_path, layer_index = self._locate(path)
        array = self._read(stored_path)
        array = array if layer_index is None else array.take(layer_index, _SCAN_AXIS)
        if array.ndim == 3:  # with an axis for the heads
            array = array.reshape(-1, array.shape[-1]) if "/out/" in path else array.reshape(len(array), -1)
        return np.ascontiguousarray(array.T if is_transposed else array)

    def build_config(self, activations: list[str]) -> dict[str, Any]:
        """Infers `config.json` from the shapes, which determine all of it but the activation."""
        is_gated = self._locate("encoder/layers_0/mlp/wi_1/kernel")[0] in self.stored
        activation, *gates = activations or (["gelu", "linear"] if is_gated else ["relu"])
        name = {"relu": "relu", "silu": "silu", "swish": "silu", "gelu": "gelu_new"}.get(activation)
        if name is None or gates != ["linear"] * is_gated:
            raise KltsError(f"{self.stored.label}: mlp_activations {tuple(activations)} has no Hugging Face equivalent")
        vocab_size, hidden_size = self.stored.shape(_EMBEDDING)
        heads, buckets = self._get_shape(f"encoder/{'layers_0/' * self._is_scalable}relpos_bias/rel_embedding")
        return {
            "architectures": [f"{'UM' * self._is_scalable}T5ForConditionalGeneration"],
            "model_type": "umt5" if self._is_scalable else "t5",
            "vocab_size": vocab_size,
            "d_model": hidden_size,
            "num_heads": heads,
            "d_kv": int(np.prod(self._get_shape("encoder/layers_0/attention/query/kernel")[1:])) // heads,
            "d_ff": self._get_shape("encoder/layers_0/mlp/wo/kernel")[0],
            "num_layers": self._count_layers("encoder"),
            "num_decoder_layers": self._count_layers("decoder"),
            "relative_attention_num_buckets": buckets,
            "feed_forward_proj": f"gated-{name.removesuffix('_new')}" if is_gated else name,
            "tie_word_embeddings": _HEAD not in self.stored,
            "decoder_start_token_id": 0,
            "pad_token_id": 0,
            "eos_token_id": 1,
        }

    def _locate(self, path: str) -> tuple[str, int | None]:
        """Returns the stored path of a parameter and, if that holds all layers, the layer's index."""
        match = _LAYER_PATH.fullmatch(path) if self._is_scanned else None
        return (f"{match[1]}/{match[1]}/{match[3]}", int(match[2])) if match else (path, None)

    def _get_shape(self, path: str) -> list[int]:
        shape = self.stored.shape(self._locate(path)[0])
        return [size for axis, size in enumerate(shape) if axis != _SCAN_AXIS or not self._is_scanned]

    def _count_layers(self, stack: str) -> int:
        if self._is_scanned:
            return self.stored.shape(f"{stack}/{stack}/mlp/wo/kernel")[_SCAN_AXIS]
        return next(i for i in range(10**4) if f"{stack}/layers_{i}/mlp/wo/kernel" not in self.stored)


def get_t5x_path(name: str, has_bias_per_layer: bool = False) -> tuple[str, bool]:
    """Where T5X keeps a Hugging Face tensor, and whether it keeps it transposed."""
    if name in ("shared.weight", "lm_head.weight"):
        return (_EMBEDDING, False) if name == "shared.weight" else (_HEAD, True)
    stack, *parts, _ = name.split(".")
    if parts == ["final_layer_norm"]:
        return f"{stack}/{stack}_norm/scale", False
    if parts[-1] == "relative_attention_bias":
        return f"{stack}/{f'layers_{parts[1]}/' * has_bias_per_layer}relpos_bias/rel_embedding", True
    sublayers = ["attention", "mlp"] if stack == "encoder" else ["self_attention", "cross_attention", "mlp"]
    layer, sublayer = f"{stack}/layers_{parts[1]}", sublayers[int(parts[3])]
    if parts[-1] == "layer_norm":
        return f"{layer}/pre_{sublayer}_layer_norm/scale", False
    matrix = {"q": "query", "k": "key", "v": "value", "o": "out"}.get(parts[-1], parts[-1])
    return f"{layer}/{sublayer.replace('cross', 'encoder_decoder')}/{matrix}/kernel", True


def get_tensor_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    return {name: shape for weight in model.get_weights().values() for name, shape in weight.tensors.items()}


def build_network_config(model: Any) -> dict[str, Any]:
    """The fields of T5X's `T5Config`. What that network cannot express is refused."""
    if type(model) is not T5:
        raise KltsError("only T5, Flan-T5 and mT5 models have a T5X network to convert to")
    block = model.block
    if (model.bucket_count, model.max_distance, block.norm_epsilon, model.start_id) != (32, 128, 1e-6, 0):
        raise KltsError("T5X's T5 has 32 position buckets up to 128, a norm epsilon of 1e-6 and start token 0")
    if block.activation not in _FLAX_ACTIVATIONS:
        raise KltsError(f"T5X's T5 has no activation like {block.activation!r}")
    return {
        "vocab_size": model.vocab_size,
        "emb_dim": block.hidden_size,
        "num_heads": block.num_heads,
        "head_dim": block.head_dim,
        "mlp_dim": block.intermediate_size,
        "mlp_activations": (_FLAX_ACTIVATIONS[block.activation], *["linear"] * block.is_gated),
        "num_encoder_layers": model.encoder_layer_count,
        "num_decoder_layers": model.layer_count,
        # T5X scales the logits if and only if it takes them from the embedding.
        "logits_via_embedding": model.is_tied and model.output_scale != 1,
    }


def iter_t5x_parameters(checkpoint: Checkpoint) -> Iterator[tuple[str, np.ndarray]]:
    """Each parameter of the network that `build_network_config` describes, with its path."""
    model = checkpoint.model
    shapes = get_tensor_shapes(model)
    for name, shape in shapes.items():
        path, transposed = get_t5x_path(name)
        if path != _HEAD:
            yield path, checkpoint.read_tensor(name, shape).T if transposed else checkpoint.read_tensor(name, shape)
    if not build_network_config(model)["logits_via_embedding"]:
        name = "shared.weight" if model.is_tied else "lm_head.weight"
        yield _HEAD, checkpoint.read_tensor(name, shapes[name]).T.astype(np.float32) * model.output_scale
