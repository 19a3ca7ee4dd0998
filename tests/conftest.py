import os
from contextlib import suppress

import numpy as np
import pytest
import torch

import torchlinreg as tlr
from torchlinreg import kernels
from torchlinreg.kernels import fallback, routing
from torchlinreg.kernels.cpu.launch import cache
from torchlinreg.runtime import devices, threads

# Triton reads this when it is imported. The tests that compile start a process without it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

CUDA_BACK_ENDS = {"cuda": "portable", "cuda-triton": "triton"}


def pytest_addoption(parser):
    parser.addoption("--no-deterministic", action="store_true", help="leave torch's deterministic mode off")


def pytest_configure(config):
    # `seeded_and_poisoned` turns on torch's deterministic mode for its NaN, not for its warnings on CUDA.
    config.addinivalue_line("filterwarnings", "ignore:.*[Dd]eterministic:UserWarning")


@pytest.fixture(autouse=True)
def seeded_and_poisoned(pytestconfig):
    """Seed torch, and have it fill new tensors with NaN, so that reading unwritten memory shows.

    That takes its deterministic mode, in which a GPU runs other kernels for some operations than it does for users.
    """
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(not pytestconfig.getoption("no_deterministic"), warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def monkeypatch(monkeypatch):
    """The CPU's launches are cached as they are for users, but none outlives a change of a threshold or a route."""
    setattr = monkeypatch.setattr
    monkeypatch.setattr = lambda *arguments, **options: cache.launches.clear() or setattr(*arguments, **options)
    # Each launch gets a new work space, full of NaN. `test_launch_cache` undoes this.
    monkeypatch.setattr("torchlinreg.kernels.cpu.launch.schedule.KEPT_WORK", 0)
    return monkeypatch


@pytest.fixture(params=["auto", "lstsq", "pinv"])
def solver(request):
    return request.param


@pytest.fixture(params=["cpu", "lanes", "generated", "portable", *CUDA_BACK_ENDS])
def fit(request, monkeypatch):
    """`tlr.fit` on each back end. It takes host data, and returns the model on the host.

    "cpu" takes one problem at a time, and "lanes" has one in each lane wherever that can be. "generated" is
    the same with the stages that are otherwise generated for large jobs only.
    """
    if request.param in ("cpu", "lanes", "generated"):
        from torchlinreg.kernels.cpu.launch import normal_equations

        monkeypatch.setattr(normal_equations, "fills_lanes", lambda *_: request.param != "cpu")
    if request.param == "generated":
        monkeypatch.setattr(routing, "NARROW_COST", 0)
    elif request.param == "portable":
        monkeypatch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
    elif request.param in CUDA_BACK_ENDS:
        _use_cuda(request.param, monkeypatch)
        return _fit_on_cuda
    return tlr.fit


@pytest.fixture(params=list(CUDA_BACK_ENDS))
def cuda(request, monkeypatch):
    """The GPU, with each of its back ends."""
    _use_cuda(request.param, monkeypatch)
    return torch.device("cuda", torch.cuda.current_device())


def _use_cuda(name, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setenv(kernels.CUDA_SWITCH, CUDA_BACK_ENDS[name])


@pytest.fixture
def stand_in(monkeypatch):
    """A function that makes the solvers treat the CPU as a GPU, with the back end of that name."""

    def use(name):
        monkeypatch.setattr(devices, "GPU_TYPES", {"cpu"})
        monkeypatch.setattr(kernels, "backend_for", lambda problem: kernels.load(name))

    return use


@pytest.fixture
def guarded_device(stand_in, monkeypatch):
    """Where the Triton kernels serve a fit: on the GPU, or without one in Triton's interpreter. None is trusted yet."""
    pytest.importorskip("triton")
    monkeypatch.setattr("torchlinreg.kernels.cuda.guard._verdicts", {})
    monkeypatch.setattr(fallback, "_told", set())
    if torch.cuda.is_available():
        _use_cuda("cuda-triton", monkeypatch)
    else:
        stand_in("cuda")
    with np.errstate(all="ignore"):  # the interpreter computes with NumPy, which warns of every NaN
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def triton_launched(guarded_device, monkeypatch):
    """The names of the Triton kernels that have run, in order.

    A test gets their own results, also where the guard finds nothing to compare. Its warnings are errors.
    """
    from torchlinreg.kernels.cuda import guard

    names, launch = [], guard.launch

    def recorded(compare, kernel, *arguments, **constants):
        names.append(kernel.__name__)
        with suppress(guard.Unusable):
            launch(compare, kernel, *arguments, **constants)

    monkeypatch.setattr(guard, "launch", recorded)
    return names


@pytest.fixture
def triton_device(guarded_device, triton_launched):
    """`guarded_device` with the kernels' own results."""
    return guarded_device


def _fit_on_cuda(*data, **options):
    def moved(value):
        return value.cuda() if torch.is_tensor(value) else value

    return tlr.fit(*map(moved, data), **{name: moved(value) for name, value in options.items()}).to("cpu")


@pytest.fixture
def launched(monkeypatch):
    """The names of the CPU kernels and their phases that have been launched, with "narrow" for a generated row pass."""
    from torchlinreg.kernels.cpu.launch import describe, schedule

    monkeypatch.setattr(threads, "available", lambda: 2)  # the choice of kernel depends on it
    names, load, narrow_for = set(), schedule._load, describe.narrow_for
    monkeypatch.setattr(schedule, "_load", lambda name: names.add(name.rpartition(".")[2]) or load(name))
    monkeypatch.setattr(describe, "narrow_for", lambda shape: names.add("narrow") or narrow_for(shape))
    return names


@pytest.fixture
def small_work_space(monkeypatch):
    """Make small inputs go through every loop over chunks."""
    import sys

    kernels.load("cpu")
    for name, module in list(sys.modules.items()):
        if name.startswith("torchlinreg") and hasattr(module, "CHUNK"):
            monkeypatch.setattr(module, "CHUNK", 600)


@pytest.fixture
def launches(guarded_device, monkeypatch):
    """The names of the kernels that have really been launched."""
    from torchlinreg.kernels.cuda import guard

    names, launch = [], guard.launch_unchecked
    monkeypatch.setattr(guard, "launch_unchecked", lambda k, *a, **c: names.append(k.__name__) or launch(k, *a, **c))
    return names


@pytest.fixture(params=["cpu", "portable", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.param == "portable":
        monkeypatch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
    return "cuda" if request.param == "cuda" else "cpu"
