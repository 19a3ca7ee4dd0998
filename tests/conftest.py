import pytest
import torch

import torchlinreg as tlr
from torchlinreg import kernels
from torchlinreg.kernels import routing, threads


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """Seed torch, and have it fill new tensors with NaN, so that reading unwritten memory shows."""
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture(params=["auto", "lstsq", "pinv"])
def solver(request):
    return request.param


@pytest.fixture(params=["cpu", "generated", "portable", "cuda"])
def fit(request, monkeypatch):
    """`tlr.fit` on each back end. It takes host data, and returns the model on the host.

    "generated" is the CPU back end with the stages that it otherwise generates for large jobs only.
    """
    if request.param == "generated":
        monkeypatch.setattr(routing, "NARROW_COST", 0)
    elif request.param == "portable":
        monkeypatch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
    elif request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        return _fit_on_cuda
    return tlr.fit


def _fit_on_cuda(*data, **options):
    def moved(value):
        return value.cuda() if torch.is_tensor(value) else value

    return tlr.fit(*map(moved, data), **{name: moved(value) for name, value in options.items()}).to("cpu")


@pytest.fixture
def launched(monkeypatch):
    """The names of the CPU kernels that have run, with "narrow" for a generated row pass."""
    from torchlinreg.kernels.cpu import describe, schedule

    monkeypatch.setattr(threads, "available", lambda: 2)  # the choice of kernel depends on it
    names, load, narrow_for = set(), schedule._load, describe.narrow_for
    monkeypatch.setattr(schedule, "_load", lambda name: names.add(name.partition(".")[2]) or load(name))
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
