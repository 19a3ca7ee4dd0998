"""Run a compiled kernel on torch's CPU threads.

Numba's own threading kills forked workers and changes global settings, and a pool of our own would
compete with torch's OpenMP threads, which spin for a while after every operation.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_forked = False


def _note_fork() -> None:
    global _forked  # a child has none of the threads that OpenMP would wait for
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def available() -> int:
    return 1 if _forked else torch.get_num_threads()


def run(kernel: int, job: int, threads: int) -> None:
    """Call `void kernel(void *job)` once on each of up to `threads` threads, without the GIL."""
    if threads == 1:
        _callable(kernel)(job)
    elif team := _openmp_team():
        team(kernel, job, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(_callable(kernel), [job] * threads))


_callable = cache(_Kernel)


@cache
def _openmp_team() -> Any:
    """GOMP_parallel of the OpenMP library that torch is linked to; GNU's, LLVM's and Intel's have it."""
    team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if team:
        team.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        team.restype = None
    return team
