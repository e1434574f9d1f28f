"""Stops glibc from returning freed memory, so a CPU does not page-fault its scratch memory in every step."""

import ctypes
import importlib.util
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # glibc's malloc.h


def disable_malloc_trim() -> None:
    """For the whole process. Call it before JAX starts its threads, which would each take an arena of their own."""
    # An accelerator's scratch memory is its own, and its host's many threads should not share one arena.
    if platform.libc_ver()[0] != "glibc" or any(map(importlib.util.find_spec, ("libtpu", "jax_plugins"))):
        return
    # Only the first arena can hold a block above 64 MB.
    for setting, value in (_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1):
        ctypes.CDLL(None).mallopt(setting, value)
