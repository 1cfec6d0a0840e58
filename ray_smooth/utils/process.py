"""Tunes Python's garbage collector and the C allocator, whose defaults suit small programs.

Only our own processes are tuned: the command and the actors. A program that imports ray-smooth
keeps its own settings.
"""

import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

# glibc gives each thread a heap of its own, which `return_freed_memory` cannot empty. It settles
# their number early, so this must be in the environment when the process starts.
ONE_HEAP = {"MALLOC_ARENA_MAX": "1"}

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BYTES, _ALL_KEPT_BYTES = 1 << 25, 1 << 30
_keeps_freed_memory = False


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which would scan a large import's objects again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # the pair moves them to the oldest generation, unscanned
        gc.enable()


def collect_garbage_rarely() -> None:
    """Speed up the imports of a process that holds no large tensors."""
    gc.set_threshold(200_000)


def keep_freed_memory() -> None:
    """Make glibc keep freed tensors' pages, which the next ones would have to fault in again."""
    global _keeps_freed_memory
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _ALL_KEPT_BYTES)
        _keeps_freed_memory = True


def return_freed_memory() -> None:
    """Give back what `keep_freed_memory` kept, which would otherwise add up from layer to layer."""
    if _keeps_freed_memory and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def use_huge_pages() -> None:
    """Give huge pages to the tensors that are too large to keep. Call it before importing torch."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
