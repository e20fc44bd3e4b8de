"""JAX's persistent compilation cache, bounded in size and cleared of damaged entries."""

import contextlib
from pathlib import Path

import filelock
import jax
import platformdirs
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache import compilation_cache

MAX_CACHE_BYTES = 2**30


def enable_compilation_cache() -> None:
    """Enables the cache in the user's cache directory, unless the user has configured one."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    directory = platformdirs.user_cache_path("klts") / "compiled"
    with contextlib.suppress(OSError):  # including a lock timeout; JAX warns if it cannot use the directory
        remove_damaged_entries(directory)
    compilation_cache.set_cache_dir(str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.jax_compilation_cache_max_size == -1:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
    compilation_cache.reset_cache()  # JAX remembers that it had no cache, if it has compiled before


def remove_damaged_entries(directory: Path) -> None:
    """Verifies the entries modified since the last call. JAX never replaces one that a full disk truncated."""
    if not directory.is_dir():
        return
    stamp = directory / ".verified"
    with filelock.FileLock(directory / ".lockfile", timeout=10):  # the lock that JAX holds while it writes
        verified_until = stamp.stat().st_mtime_ns if stamp.exists() else 0
        for entry in directory.glob("*-cache"):
            if entry.stat().st_mtime_ns >= verified_until and not _is_intact(entry):
                entry.unlink()
        stamp.touch()


def _is_intact(entry: Path) -> bool:
    try:
        # JAX writes the access time last, and some versions cannot evict an entry that has none.
        has_access_time = entry.with_name(entry.name.removesuffix("-cache") + "-atime").exists()
        return has_access_time and bool(decompress_executable(entry.read_bytes()))
    except Exception:  # zlib and zstd have their own exception types
        return False
