import pytest
import torch

from torchlinreg import kernels


@pytest.fixture(params=["cpu", "portable", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.param == "portable":
        monkeypatch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
    return "cuda" if request.param == "cuda" else "cpu"
