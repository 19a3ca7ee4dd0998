"""Large results ask for huge pages, and are ordinary tensors all the same."""

import re
from pathlib import Path

import pytest
import torch

import torchlinreg as tlr
from tests.reference import assert_close, randn
from torchlinreg.runtime import pages


def test_results_and_gradients_ask(monkeypatch):
    asked = []
    monkeypatch.setattr(pages, "LARGE", 8 * 1003)
    monkeypatch.setattr(pages, "_advise", lambda address, size: asked.append(address))
    X, y = randn(1003, 7, 2).requires_grad_(), randn(1003, 7)
    model = tlr.fit(X.detach(), y)
    for result in (
        lambda: tlr.fit(X.detach(), y).coef,
        lambda: model.predict(X),
        lambda: tlr.fit_rolling(X.detach(), y, 4).coef,
        lambda: torch.autograd.grad(tlr.fit(X, y).coef.sum(), X)[0],
        lambda: torch.autograd.grad(model.mse(X, y).sum(), X)[0],
    ):
        asked.clear()
        assert result().data_ptr() in asked
    asked.clear()
    assert model[:5].predict(X[:5]).data_ptr() not in asked


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no transparent huge pages")
def test_the_system_takes_the_request():
    X = randn(pages.LARGE // 8, 1)
    result = tlr.fit(X, 2 * X[:, 0]).predict(X)
    assert_close(result, 2 * X[:, 0], 1e-12)
    regions = re.findall(r"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    [flags] = [flags for low, high, flags in regions if int(low, 16) <= result.data_ptr() < int(high, 16)]
    assert "hg" in flags.split()
