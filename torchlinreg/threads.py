"""Run a compiled kernel on torch's CPU threads.

Numba's own threading kills forked workers and changes global settings, and a pool of our own would
compete with torch's OpenMP threads, which spin for a while after every operation.
"""

import ctypes
import os
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .transforms import never_compiled

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# A thread is worth starting for this many numbers. LAPACK can use the whole team on a few wider matrices.
MIN_BATCH_NUMBERS, MAX_BATCH_COLUMNS = 4096, 128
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


@never_compiled
def map_batch(function: Callable[[Tensor], Tensor], matrices: Tensor) -> Tensor:
    """Share out a batch of matrices, which torch's own LAPACK calls take one after another."""
    team = min(available(), len(matrices), matrices.numel() // MIN_BATCH_NUMBERS)
    if team < 2 or (team < available() and matrices.shape[-1] > MAX_BATCH_COLUMNS) or not matrices.is_cpu:
        return function(matrices)
    if not (set_lapack_threads := _lapack_thread_setter()):
        return function(matrices)
    pieces = list(matrices.chunk(2 * team))
    waiting, errors = queue.SimpleQueue[int](), list[BaseException]()
    for number in range(len(pieces)):
        waiting.put(number)

    def work(_: int) -> None:
        torch.get_num_threads()  # a thread's first call of torch sets MKL's count, which must not come later
        before = set_lapack_threads(1)
        try:
            while True:
                number = waiting.get_nowait()
                pieces[number] = function(pieces[number])
        except queue.Empty:
            pass
        except BaseException as error:  # ctypes would only print it, Ctrl-C too
            errors.append(error)
        finally:
            set_lapack_threads(before)

    callback = _Kernel(work)
    run(ctypes.cast(callback, ctypes.c_void_p).value or 0, 0, team)
    if errors:
        raise errors[0]
    return torch.cat(pieces)


@cache
def _lapack_thread_setter() -> Callable[[int], int] | None:
    """Sets the calling thread's count of LAPACK threads, and returns the last.

    After `torch.set_num_threads`, MKL inside a team waits forever for threads that it does not get.
    OpenBLAS sees by itself that it is in one.
    """
    if not torch.backends.mkl.is_available():
        return lambda threads: threads
    return getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", None)


_callable = cache(_Kernel)


@cache
def _openmp_team() -> Any:
    """GOMP_parallel of the OpenMP library that torch is linked to; GNU's, LLVM's and Intel's have it."""
    team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if team:
        team.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        team.restype = None
    return team
