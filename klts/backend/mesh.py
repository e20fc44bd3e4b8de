"""The mesh of this process's devices."""

import dataclasses
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from klts.errors import KltsError


@dataclasses.dataclass(frozen=True)
class DeviceMesh:
    """Prompts are sharded over the axis `data`, and weights and attention heads over the axis `model`."""

    devices: Mesh

    @classmethod
    def create(cls, shard_weights: bool | int = False) -> Self | None:
        """Returns None for one device. True shards the weights over all devices, and a number over that many."""
        devices = np.array(jax.local_devices())
        shard_count = len(devices) if shard_weights is True else int(shard_weights) or 1
        if shard_count < 1 or len(devices) % shard_count:
            raise KltsError(f"shard_weights must divide the number of devices, {len(devices)}; it is {shard_count}")
        return cls(Mesh(devices.reshape(-1, shard_count), ("data", "model"))) if len(devices) > 1 else None

    def get_sharding(self, shape: tuple[int, ...], *axes: str | None) -> NamedSharding:
        """Shards the leading dimensions of `shape` over `axes`. One that is not divisible is replicated."""
        sizes = self.devices.shape
        divisible = [
            axis if axis and size % sizes[axis] == 0 else None for axis, size in zip(axes, shape, strict=False)
        ]
        return NamedSharding(self.devices, PartitionSpec(*divisible))
