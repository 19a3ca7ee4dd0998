"""Kernels give the same bits through each interface to OpenMP, and without any."""

import ctypes
import ctypes.util
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import torchlinreg as tlr
from tests.reference import randn
from tests.runtime.test_process import run_python
from torchlinreg.runtime import openmp, threads

LIBOMP = ctypes.util.find_library("omp")


def kmp_library(teams):
    """What a runtime without `GOMP_parallel` exports, behind C's calling convention. It notes each team's size."""
    pointer, integer = ctypes.c_void_p, ctypes.c_int32

    def fork_call(location, count, microtask, job):
        numbers = [ctypes.pointer(integer(number)) for number in range(teams[-1])]
        call = ctypes.CFUNCTYPE(None, *[pointer] * (2 + count))(microtask)
        with ThreadPoolExecutor(teams[-1]) as pool:
            list(pool.map(lambda number: call(number, number, job), numbers))

    def exported(function, result, *arguments):
        return ctypes.CFUNCTYPE(result, *arguments)(function)

    return SimpleNamespace(
        __kmpc_global_thread_num=exported(lambda location: 7, integer, pointer),
        __kmpc_push_num_threads=exported(lambda _, __, size: teams.append(size), None, pointer, integer, integer),
        __kmpc_fork_call=exported(fork_call, None, pointer, integer, pointer, pointer),
    )


def fits():
    torch.manual_seed(0)
    X, y = randn(5000, 20, 3), randn(5000, 20)
    return tlr.fit(X, y).coef, tlr.fit(X[:30], y[:30]).coef, tlr.fit(X, y, solver="pinv").coef


def test_a_runtime_with_only_the_kmp_interface(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    want, teams = fits(), []
    monkeypatch.setattr(openmp, "runtime", openmp.runtime_in([SimpleNamespace(), kmp_library(teams)]))
    assert all(map(torch.equal, fits(), want)) and set(teams) == {2}


def test_without_a_runtime_kernels_take_one_thread(monkeypatch):
    want = fits()
    monkeypatch.setattr(openmp, "runtime", openmp.runtime_in([]))
    assert threads.available() == 1
    torch.testing.assert_close(fits(), want, rtol=1e-12, atol=1e-14)


@pytest.mark.skipif(not LIBOMP, reason="LLVM's OpenMP runtime is not installed")
def test_llvms_own_runtime_when_it_is_preloaded():
    assert run_python("""
        import ctypes, os
        from tests.runtime.test_openmp import fits
        from torchlinreg import openmp
        torch.set_num_threads(3)
        torch.ones(10**6).sum()
        team, want = len(os.listdir("/proc/self/task")), fits()
        openmp.runtime = openmp.Kmp(ctypes.CDLL(None))
        print(all(map(torch.equal, fits(), want)), len(os.listdir("/proc/self/task")) - team)
    """, LD_PRELOAD=LIBOMP, OPENBLAS_NUM_THREADS="1") == "True 0"  # fmt: skip
