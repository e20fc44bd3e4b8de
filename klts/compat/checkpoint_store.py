"""T5X's checkpoint files: its own layout, read and written, and the newer Orbax layout, read."""

import errno
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import tensorstore
from flax import serialization, traverse_util

from klts.errors import KltsError, get_first_line

_INDEX, _ORBAX_INDEX = "checkpoint", "_METADATA"


def find_checkpoint(path: Path) -> Path | None:
    """The directory with a checkpoint's arrays: `path` itself, or the latest `checkpoint_N` within it."""
    if path.is_file():
        return path.parent if path.name == _INDEX else None
    steps = [step for step in path.glob("checkpoint_*") if re.fullmatch(r"checkpoint_\d+", step.name)]
    path = max(steps, key=lambda step: int(step.name.partition("_")[2]), default=path)
    directories = (path / "state", path)
    return next((f for f in directories if (f / _INDEX).is_file() or (f / _ORBAX_INDEX).is_file()), None)


class StoredParameters:
    """A checkpoint's parameters by path, such as `encoder/encoder_norm/scale`, read one at a time."""

    def __init__(self, directory: Path, label: str) -> None:
        self.directory, self.label = directory.resolve(), label
        self._driver = "zarr"
        self._entries: dict[str, Any] = {}
        try:
            self._read_index()
        except Exception as error:  # msgpack has many ways to fail
            raise KltsError(f"{label} is not a readable T5X checkpoint: {get_first_line(error)}") from error

    def _read_index(self) -> None:
        if (self.directory / _ORBAX_INDEX).is_file():
            index = json.loads((self.directory / _ORBAX_INDEX).read_bytes())
            self._driver = "zarr3" if index.get("use_zarr3") else "zarr"
            paths = [[part["key"] for part in leaf["key_metadata"]] for leaf in index["tree_metadata"].values()]
            self._entries = {"/".join(path[1:]): None for path in paths if path[0] == "target"}
        if (self.directory / _INDEX).is_file():
            tree = serialization.msgpack_restore((self.directory / _INDEX).read_bytes())
            target = tree.get("optimizer", tree)["target"]
            self._entries |= traverse_util.flatten_dict(target, is_leaf=lambda _, x: "driver" in x, sep="/")

    def __contains__(self, path: str) -> bool:
        return path in self._entries

    def shape(self, path: str) -> tuple[int, ...]:
        return tuple(self._open(path).shape)

    def read(self, path: str) -> np.ndarray:
        stored = self._open(path)
        try:
            array = stored if isinstance(stored, np.ndarray) else stored.read().result()
        except ValueError as error:
            raise KltsError(f"{self.label}: {path} is damaged or incomplete") from error
        # Early checkpoints kept bfloat16 under the name of uint16.
        return array.view(jnp.bfloat16) if array.dtype == np.uint16 else array

    def _open(self, path: str) -> Any:
        if path not in self._entries:
            raise KltsError(f"{self.label}: the checkpoint has no parameter {path}")
        if isinstance(self._entries[path], np.ndarray):
            return self._entries[path]
        # The index also says where an array is, but may name a bucket. Only this directory is ever read.
        store: dict[str, Any] = {"driver": "file", "path": f"{self.directory}/"}
        if (self.directory / "manifest.ocdbt").is_file():
            store = {"driver": "ocdbt", "base": store}
        spec = {"driver": self._driver, "kvstore": store, "path": _get_array_name(path)}
        try:
            # By default a chunk whose file is missing would read as zeros.
            return tensorstore.open({**spec, "fill_missing_data_reads": False}, read=True).result()
        except ValueError as error:
            raise KltsError(f"{self.label}: the files of {path} are missing or damaged") from error


def write_checkpoint(parameters: Iterable[tuple[str, np.ndarray]], directory: Path) -> None:
    """Writes parameters, one at a time, as step 0 with no optimizer state."""
    specs = {}
    for path, array in parameters:
        shape = list(array.shape)
        chunks = [min(shape[0], 8192), *shape[1:]]
        metadata = {"shape": shape, "chunks": chunks, "compressor": None, "dtype": "<f4"}
        spec = {"driver": "zarr", "dtype": "float32", "metadata": metadata}
        specs[path] = {**spec, "kvstore": {"driver": "file", "path": _get_array_name(path)}}
        store = {"driver": "file", "path": str(directory.resolve() / _get_array_name(path))}
        try:
            created = tensorstore.open({**spec, "kvstore": store}, create=True).result()
            created.write(array.astype(np.float32)).result()
        except ValueError as error:
            raise OSError(errno.EIO, get_first_line(error)[:200], path) from error
    state = {"step": np.zeros((), np.int32), "param_states": {}}
    optimizer = {"target": traverse_util.unflatten_dict(specs, sep="/"), "state": state}
    (directory / _INDEX).write_bytes(serialization.msgpack_serialize({"version": 3, "optimizer": optimizer}))


def _get_array_name(path: str) -> str:
    return "target." + path.replace("/", ".")
