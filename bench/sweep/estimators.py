"""The estimators of `torchlinreg.sklearn`, beside scikit-learn's own."""

import warnings
from functools import partial

import numpy as np
import torch
from sklearn import linear_model

from torchlinreg import sklearn as ours

from .cases import TENSORS, build, draw
from .fit import RIGHT
from .timing import race

SETTINGS = [("LinearRegression", {}), ("Ridge", {}), ("RidgeCV", {}), ("RidgeCV", dict(cv=5))]


def suits(case):
    return case.batch == 1 and case.rows >= 10 and case.holder not in TENSORS and case.option in ("plain", "weights")


def is_close(ours, theirs):
    ours, theirs = (getattr(found, "coef_", found) for found in (ours, theirs))
    return np.linalg.norm(ours - theirs) <= RIGHT[torch.from_numpy(theirs).dtype] * (1 + np.linalg.norm(ours))


def measure(rng, numbers):
    name, options = rng.choice(SETTINGS)
    case = draw(rng, numbers // (10 if options else 1), lambda case: suits(case) and case.dtype in RIGHT)
    X, y, weights = build(case)
    data = case.held(X), case.held(y), None if weights is None else weights.numpy()
    mine, theirs = (getattr(module, name)(**options) for module in (ours, linear_model))
    with warnings.catch_warnings(action="ignore"):
        call = name + "(cv=5)" * bool(options)
        yield from race(call, case, partial(mine.fit, *data), {"scikit-learn": partial(theirs.fit, *data)}, is_close)
        peers = {"scikit-learn": partial(theirs.predict, data[0])}
        yield from race("estimator.predict", case, partial(mine.predict, data[0]), peers, is_close)
