"""A classifier's error and cross-entropy."""

import pytest
import torch

import torchlinreg as tlr
from tests.classification.test_classifiers import noisy
from tests.reference import NAN, assert_close, randn


@pytest.mark.parametrize("shape", [(11, 21), (1, 901)])
@pytest.mark.parametrize("negative", [0, -1])
def test_losses_of_runs_with_and_without_gaps(shape, negative, small_work_space):
    (X, positive), weights = noisy(*shape, 2), torch.rand(shape).double()
    y = torch.where(positive, 1.0, negative)
    model, X = tlr.fit_logistic(X, y, ridge=1.0), X * 10 ** (2 * randn(*shape, 1))
    margins = model.decision_function(X) * (2.0 * positive - 1)
    X[:, 3, 0], y[:, 4], y[:, 5], weights[:, 5] = NAN, NAN, 7, 0
    used = weights.index_fill(1, torch.tensor([3, 4]), 0)
    for method, losses in (model.error, margins < 0), (model.cross_entropy, torch.logaddexp(-margins, 0 * margins)):
        for labels in y, y.where(y != negative, -1.0 - negative):
            found = method(X, labels, weights=weights, nan_policy="omit")
            assert_close(found, (losses * used).sum(1) / used.sum(1), 1e-13)


@pytest.mark.parametrize("other, message", [(-1.0, "both -1 and 0"), (0.5, "the label 0.5"), (2.0, "the label 2")])
def test_labels_are_checked_across_runs(other, message, small_work_space):
    X, positive = noisy(1, 300, 2)
    model, y = tlr.fit_logistic(X, positive), positive.double()
    y[:, 100:] = 1
    y[:, -1] = other
    with pytest.raises(ValueError, match=message):
        model.error(X, y)
    assert model.error(X, y, weights=torch.arange(300) < 299).isfinite().all()
