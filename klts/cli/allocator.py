"""Tunes glibc's allocator, for a process that is klts's own."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # from glibc's malloc.h


def configure_malloc() -> None:
    """Makes glibc reuse large blocks and not unmap them, unless the user has configured it.

    On a CPU, XLA allocates a program's scratch memory at each call. Above 32 MB, every page of it would fault again.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith(("MALLOC_", "GLIBC_TUN")) for name in os.environ):
        for option, value in [(_M_MMAP_MAX, 0), (_M_TOP_PAD, 2**27), (_M_TRIM_THRESHOLD, 2**28)]:
            ctypes.CDLL(None).mallopt(option, value)
