"""What the tests of groups, windows, streams and cross-validation share."""

import io
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.reference import assert_close
from torchlinreg import kernels


@pytest.fixture(params=["cpu", "portable", "cuda", "cuda-triton"], name="on")
def on_each_back_end(request, monkeypatch, stand_in):
    """`on(call)` is `call` with its tensor arguments moved to the device of one back end."""
    if request.param == "portable":
        stand_in("portable")
    device = "cuda" if request.param.startswith("cuda") else "cpu"
    if device == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        monkeypatch.setenv(kernels.CUDA_SWITCH, "triton" if request.param == "cuda-triton" else "portable")

    def on(call):
        def moved(*data, **options):
            data, options = pytree.tree_map_only(torch.Tensor, lambda t: t.to(device), (data, options))
            result = call(*data, **options)
            return result.to("cpu") if hasattr(result, "to") else result

        return moved

    return on


def assert_same_fit(got, want, tol=1e-9):
    assert_close(got.coef, want.coef, tol)
    assert_close(got.intercept, want.intercept, tol)
    assert torch.equal(got.rank, want.rank) and torch.equal(got.n_rows, want.n_rows)


def copies(model):
    """The model after each way of copying it."""
    file = io.BytesIO()
    torch.save(model, file)
    leaves, spec = pytree.tree_flatten(model)
    assert hash(spec) == hash(spec) and spec == pytree.tree_structure(model.to(torch.float32))
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    return loaded, pickle.loads(pickle.dumps(model)), pytree.tree_unflatten(leaves, spec), model.to("cpu"), model[:]
