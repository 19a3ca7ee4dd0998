"""Torch's OpenMP runtime, called as the code from a C compiler would call it."""

import ctypes
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ctypes import c_char_p, c_int32, c_uint, c_void_p
from typing import Any

import torch

# Where torch finds its runtime. Linux looks in the whole process first, so a preloaded one wins. Windows does not
# look into the libraries that a module needs, so there they are named.
_PLACES: dict[str, list[str | None]] = {"linux": [None, torch._C.__file__], "win32": ["libiomp5md.dll", "libomp.dll"]}
_OMP_PAUSE_SOFT, _KMP_IDENT_KMPC = 1, 2


class Runtime:
    """No runtime at all, and what the others have in common."""

    # How many pointers a kernel gets before its `void *job`. It may ignore them.
    leading_arguments = 0
    has_threads = False

    def __init__(self, library: Any = None) -> None:
        self._pause = getattr(library, "omp_pause_resource_all", None)  # from OpenMP 5.0 on
        self.kernel_type = ctypes.CFUNCTYPE(None, *[c_void_p] * (self.leading_arguments + 1))

    def run(self, kernel: int, job: int, threads: int) -> None:
        """Call the C function at `kernel` once on each of up to `threads` threads, without the GIL."""
        if threads == 1:
            self.kernel_type(kernel)(*[None] * self.leading_arguments, job)
        else:
            self._run_team(kernel, job, threads)

    def release_threads(self) -> None:
        """End the idle threads, or put them to sleep, until the next parallel region. No setting changes."""
        if self._pause:
            self._pause(_OMP_PAUSE_SOFT)

    def _run_team(self, kernel: int, job: int, threads: int) -> None:
        self.run(kernel, job, 1)


class Gomp(Runtime):
    """GNU's interface. LLVM's and Intel's runtimes have it too, except on Windows."""

    has_threads = True

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        self._parallel = _function(library, "GOMP_parallel", None, c_void_p, c_void_p, c_uint, c_uint)

    def _run_team(self, kernel: int, job: int, threads: int) -> None:
        self._parallel(kernel, job, threads, 0)


class _SourceLocation(ctypes.Structure):
    """`ident_t` of LLVM's kmp.h."""

    _fields_ = [*((name, c_int32) for name in ("reserved_1", "flags", "reserved_2", "reserved_3")), ("text", c_char_p)]


class Kmp(Runtime):
    """The interface of LLVM's and Intel's runtimes. A kernel first gets two pointers to its thread's numbers."""

    leading_arguments, has_threads = 2, True
    _HERE = ctypes.pointer(_SourceLocation(flags=_KMP_IDENT_KMPC, text=b";torchlinreg;kernel;0;0;;"))

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        self._thread_number = _function(library, "__kmpc_global_thread_num", c_int32, c_void_p)
        self._ask_for_threads = _function(library, "__kmpc_push_num_threads", None, c_void_p, c_int32, c_int32)
        self._fork = _function(library, "__kmpc_fork_call", None, c_void_p, c_int32, c_void_p)  # then `...`

    def _run_team(self, kernel: int, job: int, threads: int) -> None:
        self._ask_for_threads(self._HERE, self._thread_number(self._HERE), threads)
        self._fork(self._HERE, 1, kernel, c_void_p(job))


def runtime_in(libraries: Iterable[Any]) -> Runtime:
    """That of the first library that has one."""
    for library in libraries:
        if hasattr(library, "GOMP_parallel"):
            return Gomp(library)
        if hasattr(library, "__kmpc_fork_call"):
            return Kmp(library)
    return Runtime()


def _libraries() -> Iterator[ctypes.CDLL]:
    for place in _PLACES.get(sys.platform, [torch._C.__file__]):
        with suppress(OSError):
            yield ctypes.CDLL(place)


def _function(library: Any, name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(library, name)
    function.restype, function.argtypes = result, arguments
    return function


runtime = runtime_in(_libraries())
