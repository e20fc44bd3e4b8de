"""Reading and writing Hugging Face safetensors checkpoints."""

import errno
import re
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util
from jaxtyping import PyTree

from klts.backend.config import BackendConfig
from klts.errors import KltsError, get_first_line, make_unknown_name_error
from klts.models.base import Model
from klts.models.hub import SMALL_FILES, ModelFiles
from klts.models.registry import build_model, get_text_config
from klts.models.weights import Weight
from klts.storage.files import stage_file, write_json

_HEAD_NAMES = ("lm_head.weight", "lm_head.out_proj.weight")
_EMBEDDING_NAME = re.compile(r"shared\.weight|.*(embed_tokens|wte)\.weight")


def resolve_dtype(dtype: Any) -> np.dtype:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name == "float16":
        raise KltsError("float16 is refused: T5 and Gemma overflow in it and give NaN; use bfloat16")
    if name not in ("float32", "bfloat16"):
        raise make_unknown_name_error("dtype", name, ["float32", "bfloat16"])
    return jnp.dtype(name)


class Checkpoint:
    """The tensors of a model's files, read one at a time."""

    def __init__(self, files: ModelFiles, backend: BackendConfig = BackendConfig()) -> None:  # noqa: B008
        self._name, raw_config = files.name, files.read_config()
        self._build_model(raw_config, has_own_head=False)  # refuses before the weights are downloaded
        self._readers = files.get_tensor_readers()
        embedding_names = list(filter(_EMBEDDING_NAME.fullmatch, self._readers))
        has_own_head = bool(embedding_names) and any(name in self._readers for name in _HEAD_NAMES)
        self.model = self._build_model(raw_config, has_own_head).with_backend(backend)
        # The names under which the one input embedding may be stored.
        self._embedding_names = [] if "encoder_embedding" in self.model.get_weights() else embedding_names

    def _build_model(self, raw_config: dict[str, Any], has_own_head: bool) -> Model:
        try:
            return build_model(raw_config, has_own_head)
        except KltsError as error:
            raise KltsError(f"model {self._name}: {error}") from error

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns one tensor, checked against the `shape` that the config implies."""
        # Files differ in whether they keep the outer module's prefix, and in which of the tied names they keep.
        aliases = [name, name.removeprefix("transformer."), name.removeprefix("model.")]
        is_embedding = _EMBEDDING_NAME.fullmatch(name)
        aliases += [*self._embedding_names, *_HEAD_NAMES[:1] * self.model.is_tied] if is_embedding else []
        stored = next((alias for alias in aliases if alias in self._readers), None)
        if stored is None:
            raise KltsError(f"model {self._name}: the checkpoint has no tensor {name}")
        tensor = self._readers[stored]()
        if tensor.shape != shape:
            actual = f"{tensor.dtype}{list(tensor.shape)}"
            raise KltsError(f"model {self._name}: {name} is {actual}, but config.json implies {list(shape)}")
        for other in self._embedding_names if is_embedding else ():
            if other != stored and not np.array_equal(self._readers[other](), tensor, equal_nan=True):
                raise KltsError(f"model {self._name}: {other} differs from {stored}; klts has one input embedding")
        return tensor

    def load_params(self, dtype: np.dtype) -> PyTree:
        """Moves the parameters to their devices one by one, so that the host never holds a second copy."""

        def load_weight(weight: Weight) -> jax.Array:
            parts = [self.read_tensor(name, shape) for name, shape in weight.tensors.items()]
            array = (parts[0] if len(parts) == 1 else np.concatenate(parts)).astype(dtype, copy=False)
            array = weight.reorder_shards(array.T if weight.is_transposed else array)
            axes = [] if weight.shard_axis is None else [None] * weight.shard_axis + ["model"]
            return self.model.block.backend.shard(array, *axes).block_until_ready()

        return traverse_util.unflatten_dict({k: load_weight(w) for k, w in self.model.get_weights().items()}, sep="/")


def export_tensors(model: Model, params: PyTree) -> dict[str, np.ndarray]:
    """The parameters under their Hugging Face names and shapes."""
    flat = traverse_util.flatten_dict(params, sep="/")
    tensors: dict[str, np.ndarray] = {}
    for path, weight in model.get_weights().items():
        array = weight.reorder_shards(np.asarray(flat[path]), inverse=True)
        parts = np.split(
            array.T if weight.is_transposed else array, np.cumsum([s[0] for s in weight.tensors.values()])[:-1]
        )
        tensors |= dict(zip(weight.tensors, map(np.ascontiguousarray, parts), strict=True))
    return tensors


def save_model(model: Model, params: PyTree, original: ModelFiles, directory: Path) -> None:
    """Writes float32 `params` with the config and tokenizer of `original`, for klts and transformers."""
    for name in SMALL_FILES:
        if (original.directory / name).is_file():
            shutil.copyfile(original.directory / name, directory / name)
    config = get_text_config(original.read_json("config.json"))
    config |= {name: "float32" for name in ("dtype", "torch_dtype") if name == "dtype" or name in config}
    config["tie_word_embeddings"] = model.is_tied
    if config["model_type"] in ("t5", "umt5"):  # otherwise the scaling is inferred from the tying
        config["scale_decoder_outputs"] = model.output_scale != 1
    write_json(directory / "config.json", config)
    save_tensors(export_tensors(model, params), directory / "model.safetensors", {"format": "pt"})


def save_tensors(tensors: dict[str, np.ndarray], path: Path, metadata: dict[str, str]) -> None:
    """Replaces `path` atomically, so that a crash or a full disk leaves the old file intact."""
    with stage_file(path) as staged:
        try:
            safetensors.numpy.save_file(tensors, staged, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, get_first_line(error)) from error
