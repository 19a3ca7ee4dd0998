"""The Triton kernel for the rows' scores, and summaries that are made with it."""

import pytest
import torch

import torchlinreg as tlr
from tests.inference.test_scores import assert_sums_scores
from tests.inference.test_summary import assert_matches, options, peer
from tests.kernels.cuda.test_guard import assert_falls_back, data, spoil
from tests.reference import F32, F64, NAN, randn


@pytest.mark.parametrize(
    "sizes, intercept, power, dtype",
    [((2, 19, 4, 2), True, 2, F32), ((1, 530, 2, 1), True, 0, F64), ((1, 21, 16, 1), False, 1, F64),
     ((1, 17, 33, 1), True, 2, torch.float16)],
)  # fmt: skip
def test_scores_and_their_sums(triton_device, triton_launched, sizes, intercept, power, dtype):
    assert_sums_scores("cuda", triton_device, *sizes, intercept, power, dtype)
    assert triton_launched == ["add_scores"] * 2


@pytest.mark.parametrize("cov", ["HC2", "cluster", "HAC"])
def test_a_summary_with_missing_data(triton_device, triton_launched, cov):
    X, y = randn(2, 30, 3) + 100, randn(2, 30)
    X[1, 4, 0], y[1, 7] = NAN, NAN
    s = tlr.summarize(X.to(triton_device), y.to(triton_device), nan_policy="omit", **options(cov, 30))
    assert_matches(s[1], peer(X[1], y[1], **options(cov, 30)))
    assert {"factor_sums", "add_scores"} <= set(triton_launched)


def test_a_fit_that_is_all_but_exact_is_no_fault_of_the_kernel(guarded_device, launches):
    X = randn(2, 20, 3).to(guarded_device)
    assert tlr.summarize(X, X.sum(2), cov="HC3").r2.eq(1).all() and "add_scores" in launches


# The kernel's last tensors are the scores, if they are asked for, and the sums: errors, meat and blind directions.
@pytest.mark.parametrize("cov, position, part", [("HC3", -1, 0), ("HC3", -1, 5), ("HC3", -1, -1), ("HAC", -2, 1)])
def test_each_result_is_compared(guarded_device, launches, monkeypatch, cov, position, part):
    def summarize(X, y):
        s = tlr.summarize(X, y, **options(cov, 20))
        return s.stderr, s.r2

    spoil(monkeypatch, "add_scores", position, lambda result: result[-1, ..., part].add_(1e-6))
    assert_falls_back(launches, "add_scores", "kernel add_scores with", summarize, *data(guarded_device))
