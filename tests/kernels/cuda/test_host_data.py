"""The switch between the back ends, and host data on its way to a GPU, with streams that only take notes."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import torchlinreg as tlr
from tests.reference import F32, assert_close, constructed, randn
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.problem import Problem
from torchlinreg.runtime import devices


@pytest.mark.parametrize(
    "value, capability, wanted",
    [(None, (9, 0), "triton"), (None, (8, 0), "triton"), ("triton", (8, 9), "triton"), (None, (7, 5), "portable"),
     ("portable", (9, 0), "portable")],
)  # fmt: skip
def test_the_cuda_switch(monkeypatch, value, capability, wanted):
    pytest.importorskip("triton")
    monkeypatch.setattr(devices, "GPU_TYPES", {"meta"})
    monkeypatch.setattr(kernels, "_name_for_gpu", kernels._name_for_gpu.__wrapped__)
    monkeypatch.setattr(devices, "capability", lambda device: capability)
    monkeypatch.delenv(kernels.CUDA_SWITCH, raising=False)
    if value:
        monkeypatch.setenv(kernels.CUDA_SWITCH, value)
    on_host, _ = to_problem(randn(5, 2), randn(5), device="meta")
    there = replace(on_host, X=on_host.X.to("meta"))
    assert kernels.backend_for(there) is kernels.load("cuda" if wanted == "triton" else wanted)
    assert kernels.backend_for(on_host) is kernels.load("portable")
    monkeypatch.setattr(kernels.importlib.util, "find_spec", lambda name: None)
    assert kernels.backend_for(there) is kernels.load("portable")
    monkeypatch.setenv(kernels.CUDA_SWITCH, "1")
    with pytest.raises(ValueError, match="TORCHLINREG_CUDA must be 'portable' or 'triton', got '1'"):
        kernels.backend_for(there)


@pytest.fixture
def notes(monkeypatch, stand_in, small_work_space):
    """What the streams were asked to do. A tensor counts as uploaded once it has been staged."""
    notes, staged = [], []

    class Stream:
        def synchronize(self):
            notes.append("host waits")

        def wait_stream(self, other):
            notes.append("compute waits for the copy")

    @contextmanager
    def on_stream(stream):
        notes.append("copy")
        yield

    def pinned(tensor):
        staged.append(tensor.clone())
        return staged[-1]

    stand_in("portable")
    monkeypatch.setattr(kernels.routing, "SEGMENT_ROWS", 500)  # QR takes at least one segment at a time
    monkeypatch.setattr(devices, "pinned", pinned)
    monkeypatch.setattr(devices, "_copy_stream", lambda device: Stream())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream())
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    is_host = property(lambda p: all(p.X.untyped_storage() is not t.untyped_storage() for t in staged))
    monkeypatch.setattr(Problem, "needs_upload", is_host)
    yield notes
    assert max(t.numel() for t in staged) <= 600 * 8 and {t.dtype for t in staged} <= {F32, torch.bool}


@pytest.mark.parametrize("solver", ["auto", "lstsq"])
@pytest.mark.parametrize("batch, rows", [((9, 20), 21), ((), 5001)], ids=["many", "tall"])
def test_host_data_reaches_cuda_in_chunks(notes, solver, batch, rows):
    X, y, coef, intercept = constructed(batch, rows, 3, 1, F32)
    model = tlr.fit(X, y, weights=torch.ones(rows, dtype=torch.bool), solver=solver)
    assert_close(model.coef, coef, 1e-6)
    assert_close(model.intercept, intercept, 1e-6)
    # A copy starts before the host waits for the work on the last chunk, so that the two overlap.
    chunks = notes.count("copy")
    assert chunks > 2 and notes[: 3 * chunks] == ["copy", "host waits", "compute waits for the copy"] * chunks


def test_host_data_that_climbs_on_cuda(notes):
    X, y, coef, _ = constructed((200,), 21, 3, 1, F32)
    X[150, :, 2] = 7
    model = tlr.fit(X, y)
    assert model.rank[:, 0].tolist() == [3] * 150 + [2] + [3] * 49
    assert_close(model.coef[151:], coef[151:], 1e-6)
