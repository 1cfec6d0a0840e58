"""Tunes Python's garbage collector and the C allocator, whose defaults suit small programs."""

import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BYTES, _ALL_KEPT_BYTES = 1 << 25, 1 << 30
_FROZEN_BY_PYTHON = 2000  # objects, at most


@contextmanager
def gc_paused() -> Iterator[None]:
    """For importing torch and transformers, whose objects would be scanned again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_freeze_count() < _FROZEN_BY_PYTHON:  # more would be the program's own choice
            gc.freeze()
            gc.unfreeze()  # the pair moves them to the oldest generation, unscanned
        if enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """glibc unmaps a large tensor once it is freed, so the next one would fault in every page."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _ALL_KEPT_BYTES)


def return_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def use_huge_pages() -> None:
    """For the tensors that are too large to keep. Call it before torch is imported."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
