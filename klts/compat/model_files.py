"""Presents a T5X checkpoint, local or remote, as a model's files. Its weights are read in place."""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from klts.compat.checkpoint_store import StoredParameters, find_checkpoint
from klts.compat.t5_network import T5XNetwork, get_tensor_shapes
from klts.errors import KltsError, get_first_line
from klts.models.hub import SMALL_FILES, ModelFiles, TensorReader, digest_files
from klts.models.registry import build_model
from klts.models.tokenizer_loader import SENTENCEPIECE_FILE
from klts.presets import GinConfig
from klts.text.files import find_files, find_relative_files, is_url, open_binary
from klts.text.sentencepiece_tokenizer import count_extra_ids, read_model

_GIN_FILES, _VOCABULARY_FILES = ("model.gin", "config.gin"), (SENTENCEPIECE_FILE, "sentencepiece.model")
_OPTIMIZER_STATE = "state.param_states."


@dataclasses.dataclass(frozen=True)
class TemporaryModelFiles(ModelFiles):
    scratch: Any = None  # the `TemporaryDirectory` that holds `directory`, and is deleted with this object


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5XModelFiles(TemporaryModelFiles):
    """`directory` has the config and the tokenizer that the checkpoint implies."""

    network: T5XNetwork

    def get_tensor_readers(self) -> dict[str, TensorReader]:
        names = get_tensor_shapes(build_model(self.read_config()))
        return {name: functools.partial(self.network.read_tensor, name) for name in names}

    def compute_revision(self) -> str:
        arrays = sorted(self.network.stored.directory.rglob("*"))
        paths = [self.directory / "config.json", self.directory / SENTENCEPIECE_FILE]
        return f"t5x-{digest_files(paths + [p for p in arrays if p.is_file() and _OPTIMIZER_STATE not in str(p)])}"


def find_model_files(
    model: str | Path, revision: str | None = None, vocabulary: str | Path | None = None
) -> ModelFiles:
    """Finds a hub name, or a Hugging Face directory or T5X checkpoint by its path or URL."""
    name, path = str(model), Path(model).expanduser()
    if not is_url(name) and ((path / "config.json").is_file() or not find_checkpoint(path)):
        return ModelFiles.find(model, revision)
    if revision is not None:
        raise KltsError(f"model {name}: only a model on the hub has revisions")
    scratch = tempfile.TemporaryDirectory(prefix="klts-")
    path = _download(name.rstrip("/"), Path(scratch.name, "download")) if is_url(name) else path
    if (path / "config.json").is_file():
        return TemporaryModelFiles(name, ModelFiles.find(path).directory, None, scratch)
    if not (checkpoint := find_checkpoint(path)):
        raise KltsError(f"model {name}: there is no config.json and no T5X checkpoint")
    network, directory = T5XNetwork(StoredParameters(checkpoint, name)), Path(scratch.name, "model")
    directory.mkdir()
    _write_small_files(network, vocabulary, directory)
    return T5XModelFiles(name, directory, None, scratch, network=network)


def copy_file(source: str | Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as output, open_binary(source, str(source), decompress=False) as file:
        shutil.copyfileobj(file, output)
    return target


def count_sentinels(vocabulary: Path, vocab_size: int) -> int:
    model = read_model(vocabulary)
    if len(model.pieces) > vocab_size:
        raise KltsError(f"the vocabulary has {len(model.pieces)} pieces, but the model only {vocab_size} tokens")
    return count_extra_ids(model, vocab_size)


def _download(url: str, directory: Path) -> Path:
    """Copies a model, or a run's latest checkpoint without its optimizer state. Returns the copy of `url`."""
    run, step = match.groups() if (match := re.fullmatch(r"(.+)/(checkpoint_\d+)(?:/.*)?", url)) else (url, "")
    entries = {entry.rpartition("/")[2]: entry for entry in find_files(run, "*")}
    steps = [name for name in entries if re.fullmatch(r"checkpoint_\d+", name)]
    step = step or max(steps, key=lambda name: int(name.partition("_")[2]), default="")
    is_hugging_face = "config.json" in entries and not match
    for name, entry in entries.items():
        is_model_file = is_hugging_face and (name in SMALL_FILES or name.endswith((".json", ".safetensors")))
        if is_model_file or name in (*_GIN_FILES, *_VOCABULARY_FILES):
            copy_file(entry, directory / name)
    root = f"{run}/{step}".rstrip("/")
    for relative in () if is_hugging_face else find_relative_files(root):
        if _OPTIMIZER_STATE not in relative and ".." not in relative.split("/"):
            copy_file(f"{root}/{relative}", directory / step / relative)
    return directory


def _write_small_files(network: T5XNetwork, vocabulary: str | Path | None, directory: Path) -> None:
    from transformers import T5Tokenizer  # slow to import

    # A run's directory holds checkpoint_N, which under Orbax holds state.
    stored, gin_config = network.stored, GinConfig(macros_only=False)
    nearby = [stored.directory, *stored.directory.parents[: 1 + (stored.directory.name == "state")]]
    for gin_file in filter(Path.is_file, (parent / name for parent in nearby for name in _GIN_FILES)):
        gin_config.parse_file(gin_file)
    try:
        activations = list(gin_config.resolve(gin_config.parameters.get("mlp_activations", ())))
    except KltsError as error:
        raise KltsError(f"{stored.label}: cannot read mlp_activations from its gin file: {error}") from error
    config = network.build_config(activations)
    (directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    candidates: list = [parent / name for parent in nearby for name in _VOCABULARY_FILES]
    with contextlib.suppress(KltsError, KeyError):  # --vocabulary is then required
        candidates.append(gin_config.resolve(gin_config.parameters["sentencepiece_model_file"]))
    vocabulary = vocabulary or next((path for path in candidates if is_url(path) or Path(path).is_file()), None)
    if vocabulary is None:
        raise KltsError("a T5X checkpoint holds no vocabulary; pass its SentencePiece model as --vocabulary")
    try:
        extra_ids = count_sentinels(copy_file(vocabulary, directory / SENTENCEPIECE_FILE), config["vocab_size"])
        T5Tokenizer.from_pretrained(directory, extra_ids=extra_ids).save_pretrained(directory)
    except Exception as error:  # the Rust library raises plain Exception
        raise KltsError(f"--vocabulary {vocabulary}: {get_first_line(error)}") from error
