"""The default KV cache budget."""

import contextlib
from pathlib import Path

import jax
import psutil

from klts.backend.config import BackendConfig

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def compute_kv_cache_budget(backend: BackendConfig, weight_bytes: int) -> int:
    """Returns a third of what the weights leave free. The rest is for prefill, and for resizing a batch."""
    available = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0) * jax.local_device_count()
    if backend.uses_host_memory or not available:
        available = psutil.virtual_memory().available
        with contextlib.suppress(OSError, ValueError):  # outside a container, or without a limit
            available = min(available, int(_CGROUP_LIMIT.read_text()))
    return max(available - weight_bytes * backend.data_parallel_size, 0) // 3
