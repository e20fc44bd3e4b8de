"""Every choice that depends on the hardware. No other module tests the platform."""

import dataclasses
from typing import Self

import jax

from klts.backend.mesh import DeviceMesh


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackendConfig:
    """Resolved once, and passed to traced code as a static argument. The defaults are an accelerator's."""

    mesh: DeviceMesh | None = None  # None is one device
    default_dtype: str = "bfloat16"
    uses_host_memory: bool = False
    float32_precision: str | None = "highest"  # an accelerator would round float32 operands
    use_cpu_kernels: bool = False  # on several CPU devices, their layouts would make the devices exchange rows
    use_cudnn_attention: bool = False
    # Branches per pass and passes per round of the top-k and top-p search. A round synchronizes with the host.
    threshold_search: tuple[int, int] = (16, 8)
    max_prefill_tokens: int = 8192  # per batch and data-parallel replica
    min_prefill_tokens: int = 512  # padding up to here is free, since the host takes as long to dispatch the layers
    min_shared_tokens: int = 512  # a shorter cached prefix is prefilled again, which is cheaper than a further batch
    prefill_buckets_per_octave: int = 2
    thread_count: int = 0  # for concurrent programs; several devices must get theirs in one order, so from one thread
    max_decode_rows: int = 512  # per data-parallel replica
    max_decode_steps: int = 128  # per call, which Ctrl-C cannot interrupt
    max_window_examples: int = 3072  # per data-parallel replica; they are sorted by length together
    rows_per_weight_read: int = 200  # multiplying this many rows by the weights takes as long as reading them
    bytes_per_second: float = 1e12

    @classmethod
    def for_platform(cls, platform: str, mesh: DeviceMesh | None = None, has_cudnn: bool = False) -> Self:
        if platform != "cpu":
            return cls(mesh=mesh, use_cudnn_attention=has_cudnn and mesh is None)
        return cls(
            mesh=mesh,
            default_dtype="float32",
            uses_host_memory=True,
            float32_precision=None,  # "highest" keeps XLA from vectorizing the product of a single row
            use_cpu_kernels=mesh is None,
            threshold_search=(2, 1),
            max_prefill_tokens=512,  # so that the activations stay in the CPU's cache
            min_prefill_tokens=0,
            min_shared_tokens=64,
            prefill_buckets_per_octave=8,
            thread_count=2 if mesh is None else 0,
            max_decode_rows=64,
            max_decode_steps=32,
            max_window_examples=384,
            rows_per_weight_read=12,
            bytes_per_second=25e9,
        )

    @classmethod
    def detect(cls, shard_weights: bool | int = False) -> Self:
        """Returns the configuration of this process's devices. `shard_weights` is as for `DeviceMesh.create`."""
        device = jax.local_devices()[0]
        has_cudnn = "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
        return cls.for_platform(device.platform, DeviceMesh.create(shard_weights), has_cudnn)

    @property
    def data_parallel_size(self) -> int:
        return self.mesh.devices.shape["data"] if self.mesh else 1

    @property
    def tensor_parallel_size(self) -> int:
        return self.mesh.devices.shape["model"] if self.mesh else 1

    def get_sharding(self, shape: tuple[int, ...], *axes: str | None) -> jax.NamedSharding | None:
        return self.mesh.get_sharding(shape, *axes) if self.mesh else None

    def shard(self, array: jax.typing.ArrayLike, *axes: str | None) -> jax.Array:
        """Shards the leading dimensions of `array` over the mesh axes `axes`, inside or outside `jit`."""
        sharding = self.get_sharding(jax.numpy.shape(array), *axes)
        if isinstance(array, jax.core.Tracer):
            return jax.lax.with_sharding_constraint(array, sharding) if sharding else array
        return jax.device_put(array, sharding)
