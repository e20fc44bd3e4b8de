"""Finding a model's files: a directory, or a name on the Hugging Face hub."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub import errors, utils

from klts.errors import KltsError, get_first_line

# Everything but the weights. Code and pickles are never fetched.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "spiece.model",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
]
FINETUNE_MANIFEST, _ADAPTER_CONFIG = "finetune.json", "adapter_config.json"
_HASHED_BLOCK_BYTES = 2**24
_SINGLE_FILE, _SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
PROCESSOR_CHAT_TEMPLATE = "chat_template.json"
_TEXT_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")  # as safetensors names them

TensorReader = Callable[[], np.ndarray]


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """A model whose small files are local. The weights are downloaded on demand."""

    name: str
    directory: Path
    commit: str | None  # None for a directory of the user's

    @classmethod
    def find(cls, model: str | Path, revision: str | None = None) -> Self:
        name, directory = str(model), Path(model).expanduser()
        if directory.is_dir():
            if revision is not None:
                raise KltsError(f"model {name}: a directory has no revisions")
            files = cls(name, directory, None)
        elif directory.exists() or directory.is_absolute() or name.startswith(".") or name.count("/") > 1:
            raise KltsError(f"model {name}: no such directory")
        else:
            others = _SHARD_INDEX, FINETUNE_MANIFEST, _ADAPTER_CONFIG, PROCESSOR_CHAT_TEMPLATE
            directory = _download(name, revision, [*SMALL_FILES, *others])
            files = cls(name, directory, directory.name)
        if (directory / _ADAPTER_CONFIG).is_file():
            advice = "merge the adapter into the weights (PEFT's merge_and_unload), and save them to a new directory"
            raise KltsError(f"model {name}: {_ADAPTER_CONFIG} is not supported; {advice}")
        if not (directory / "config.json").is_file():
            raise KltsError(f"model {name}: there is no config.json")
        return files

    @property
    def is_finetuned(self) -> bool:
        """Whether `klts finetune` wrote it."""
        return (self.directory / FINETUNE_MANIFEST).is_file()

    def read_config(self) -> dict[str, Any]:
        """Returns `config.json`, with the decoder's start token as `generate` of transformers chooses it."""
        config, generation = self.read_json("config.json"), self.read_json("generation_config.json")
        start_id = generation.get("decoder_start_token_id")
        return config if start_id is None else config | {"decoder_start_token_id": start_id}

    def read_json(self, file: str) -> dict[str, Any]:
        """A JSON file of the model, or nothing if it has none of that name."""
        path = self.directory / file
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise KltsError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise KltsError(f"{path} must hold a JSON object")
        return content

    def fetch_weight_files(self) -> list[Path]:
        shards = sorted(set(self.read_json(_SHARD_INDEX).get("weight_map", {}).values()))
        if (self.directory / _SINGLE_FILE).is_file():  # transformers prefers it too
            shards = []
        paths = [self.directory / name for name in (shards or [_SINGLE_FILE])]
        if self.commit and not all(path.is_file() for path in paths):
            _download(self.name, self.commit, shards or [_SINGLE_FILE])
        for path in paths:
            if not path.is_file():
                raise KltsError(f"model {self.name}: {path.name} is missing; klts reads only safetensors")
        return paths

    def get_tensor_readers(self) -> dict[str, TensorReader]:
        """Returns a function for each tensor, by its name. A text model's names lose any multimodal prefix."""
        readers: dict[str, TensorReader] = {}
        for path in self.fetch_weight_files():
            with open_tensors(path) as file:
                names = file.keys()
            readers |= {_TEXT_PREFIX.sub("", n): functools.partial(self._read_tensor, path, n) for n in names}
        return readers

    def _read_tensor(self, path: Path, name: str) -> np.ndarray:
        # Opened each time: the pages of a file that stays mapped would count as a second copy.
        with open_tensors(path) as file:
            if (dtype := file.get_slice(name).get_dtype()) not in _FLOAT_DTYPES:
                raise KltsError(f"model {self.name}: {name} is {dtype}; quantized checkpoints are not supported")
            return file.get_tensor(name)

    def compute_revision(self) -> str:
        """Returns the hub's commit, or `local-SAMPLED+FULL` for a directory.

        FULL is a digest of all weights. SAMPLED covers the small files and 512 pages of each weight file, and is the
        part that format 1 stored.
        """
        if self.commit:
            return self.commit
        small = [self.directory / name for name in SMALL_FILES]
        sampled = hashlib.sha256(b"".join(path.read_bytes() for path in small if path.is_file()))
        for path in (paths := self.fetch_weight_files()):
            size = path.stat().st_size
            sampled.update(b"".join(_read_block(path, at, 4096) for at in range(0, size, max(size // 512, 4096))))
        return f"local-{sampled.hexdigest()[:16]}+{digest_files(paths)}"

    def get_end_ids(self) -> tuple[int, ...]:
        """Returns every token that ends a response."""
        listed = [self.read_json(file).get("eos_token_id") for file in SMALL_FILES[:2]]
        ids = [i for entry in listed for i in (entry if isinstance(entry, list) else [entry]) if i is not None]
        return tuple(dict.fromkeys(ids))


def open_tensors(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        reason = f"is truncated or damaged ({get_first_line(error)}); delete it and fetch it again"
        raise KltsError(f"{path} {reason}") from error


def digest_files(paths: list[Path]) -> str:
    blocks = [
        (p, offset, _HASHED_BLOCK_BYTES) for p in paths for offset in range(0, p.stat().st_size, _HASHED_BLOCK_BYTES)
    ]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads:
        digests = threads.map(lambda block: hashlib.sha256(_read_block(*block)).digest(), blocks)
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def _read_block(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


class _DisabledProgressBar(utils.tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    # Only weights take long enough to deserve a progress bar.
    bar = _DisabledProgressBar if files[0] == SMALL_FILES[0] else None
    fetch = functools.partial(huggingface_hub.snapshot_download, name, revision=revision, allow_patterns=files)
    try:
        return Path(fetch(tqdm_class=bar))
    except errors.GatedRepoError as error:
        reason = "it is gated: accept its terms on huggingface.co, then run `hf auth login`"
        raise KltsError(f"model {name}: {reason}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise KltsError(f"model {name}: no such directory, and the hub shows no such model") from error
    except errors.RevisionNotFoundError as error:
        raise KltsError(f"model {name}: the hub has no revision {revision}") from error
    except Exception as error:  # a proxy, a time-out, a full disk: each transport has errors of its own
        with contextlib.suppress(OSError):
            return Path(fetch(local_files_only=True))
        cause = get_first_line(error.__cause__ or error)
        raise KltsError(
            f"model {name}: no such directory, not cached, and not available from the hub ({cause})"
        ) from error
