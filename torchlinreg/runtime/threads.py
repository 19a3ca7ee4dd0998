"""How many of torch's CPU threads a call may use, and a batch of LAPACK calls on all of them.

Numba's own threading kills forked workers and changes global settings, and a pool of our own would
compete with torch's OpenMP threads, which spin for a while after every operation.
"""

import ctypes
import queue
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from . import forks, openmp
from .transforms import never_compiled

# A thread is worth starting for this many numbers. LAPACK can use the whole team on a few wider matrices.
MIN_BATCH_NUMBERS, MAX_BATCH_COLUMNS = 4096, 128


def available() -> int:
    """Forked workers come in numbers, so each takes one thread."""
    return torch.get_num_threads() if openmp.runtime.has_threads and not forks.is_child else 1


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

    def work(*_: int) -> None:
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

    callback = openmp.runtime.kernel_type(work)
    openmp.runtime.run(ctypes.cast(callback, ctypes.c_void_p).value or 0, 0, team)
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
