"""A classifier's error and cross-entropy."""

import pytest
import torch

import torchlinreg as tlr
from tests.classification.test_classifiers import noisy
from tests.reference import NAN, assert_close, randn


@pytest.mark.parametrize("shape", [(11, 21), (1, 9001)])
@pytest.mark.parametrize("negative", [0, -1])
def test_losses_in_the_kernel_and_in_torch(shape, negative, launched, small_work_space):
    (X, positive), weights = noisy(*shape, 2), torch.rand(shape).double()
    y = torch.where(positive, 1.0, negative)
    model, X = tlr.fit_logistic(X, y, ridge=1.0), X * 10 ** (2 * randn(*shape, 1))
    margins = model.decision_function(X) * (2.0 * positive - 1)
    X[:, 3, 0], y[:, 4], y[:, 5], weights[:, 5] = NAN, NAN, 7, 0
    used = weights.index_fill(1, torch.tensor([3, 4]), 0)
    for method, losses in (model.error, margins < 0), (model.cross_entropy, torch.logaddexp(-margins, 0 * margins)):
        for labels in y, y.where(y != negative, -1.0 - negative):  # the kernel takes only the model's own
            found = method(X, labels, weights=weights, nan_policy="omit")
            assert_close(found, (losses * used).sum(1) / used.sum(1), 1e-13)
    assert "lose_tile" in launched
