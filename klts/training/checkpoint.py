"""Saves and restores the state of an unfinished fine-tuning run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from klts.models.base import Model
from klts.models.hub import open_tensors
from klts.models.loader import save_tensors
from klts.models.weights import Weight
from klts.training.step import TrainState

History = list[dict[str, Any]]


@dataclasses.dataclass
class TrainingProgress:
    """Everything that a run continues from."""

    state: TrainState
    history: History  # an entry for each validation
    losses: list[float]  # of each step since the last validation

    @property
    def step(self) -> int:
        return self.history[-1]["step"] + len(self.losses)


def save_checkpoint(progress: TrainingProgress, model: Model, path: Path) -> None:
    weights, tensors = model.get_weights(), {}
    for key, tensor in jax.tree.leaves_with_path(progress.state):
        name, array = jax.tree_util.keystr(key), _reorder_shards(weights, key, np.asarray(tensor), inverse=True)
        tensors[name] = _transpose_kernel(name, array)
    save_tensors(tensors, path, {"history": json.dumps(progress.history), "losses": json.dumps(progress.losses)})


def restore_checkpoint(initial_state: TrainState, model: Model, path: Path) -> TrainingProgress:
    """Restores tensors with the structure and sharding of `initial_state`."""
    weights = model.get_weights()
    with open_tensors(path) as file:

        def load_tensor(key: Any, initial: jax.Array) -> jax.Array:
            name = jax.tree_util.keystr(key)
            sharding = initial.sharding if initial.committed else None
            return jax.device_put(
                _reorder_shards(weights, key, _transpose_kernel(name, file.get_tensor(name))), sharding
            )

        state, metadata = jax.tree.map_with_path(load_tensor, initial_state), file.metadata()
    # Format 1 saved only after a validation, and has no losses.
    return TrainingProgress(state, json.loads(metadata["history"]), json.loads(metadata.get("losses", "[]")))


def _transpose_kernel(name: str, tensor: np.ndarray) -> np.ndarray:
    """The file has each layer's kernels and their moments as [in, out], and the model as [out, in]."""
    return np.ascontiguousarray(tensor.T) if name.endswith("['kernel']") else tensor


def _reorder_shards(weights: dict[str, Weight], key: Any, array: np.ndarray, inverse: bool = False) -> np.ndarray:
    """The file's layout is that of one device. `key` ends in the path of a parameter, except for a step count."""
    path = "/".join(part.key for part in key if hasattr(part, "key"))
    return weights[path].reorder_shards(array, inverse) if path else array
