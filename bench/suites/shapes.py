"""Groups, windows, streams and cross-validation on the CPU. Errors are the largest in some sampled coefficients."""

from functools import partial

import numpy as np
import torch

import torchlinreg as tlr

from ..cases import Case, Floor, Job
from .tables import SUMS, by_bincount, by_cumulative_sums, grouped, ours, series, windowed

F32, F64 = torch.float32, torch.float64
ROWS, FEATURES, GROUPS, WINDOW, CHUNK_ROWS = 2_000_000, 4, 20_000, 250, 65_536
RIDGES = np.logspace(-1, 4, 10)


def polars_frame(X, y, **more):
    import polars
    import polars_ols  # noqa: F401  (it adds `least_squares` to polars' expressions)

    columns = {f"x{j}": X[:, j].contiguous().numpy() for j in range(FEATURES)}
    frame = polars.DataFrame(columns | {"y": y.numpy()} | more)
    return frame, polars.col("y").least_squares, [polars.col(name) for name in columns]


def polars_groups(data):
    """By Cholesky, which is quicker than its default."""
    frame, y, features = polars_frame(*data[:2], group=data[2]["groups"].numpy())
    fit = y.ols(*features, add_intercept=True, mode="coefficients", solve_method="chol")
    return lambda: frame.group_by("group").agg(fit)


def polars_rolling(data):
    frame, y, features = polars_frame(*data[:2])
    fit = y.rolling_ols(*features, window_size=data[2]["window"], add_intercept=True, mode="coefficients")
    return lambda: frame.select(fit)


def streamed(features):
    X, y = series(32 * CHUNK_ROWS, features, F32)
    want = tlr.fit(X, y, solver="lstsq").coef
    return Job([X, y], lambda model: (model.coef - want).abs().max().item(), (X, y))


def accumulate(data):
    chunks = list(zip(*(t.split(CHUNK_ROWS) for t in data), strict=True))

    def fit():
        accumulator = tlr.Accumulator()
        for X, y in chunks:
            accumulator.update(X, y)
        return accumulator.fit()

    return fit


def many_targets(folds, dtype):
    """The reference refits each sampled target with the ridge that the contender chose for it."""
    X = torch.randn(3000, 500, dtype=dtype)
    y = X @ torch.randn(500, 4000, dtype=dtype) * torch.logspace(-3, 0, 4000) + torch.randn(3000, 4000, dtype=dtype)
    centred, some = X.double() - X.double().mean(0), slice(None, None, 400)
    gram, right = centred.T @ centred, centred.T @ y[:, some].double()

    def error(result):
        if isinstance(result, tlr.LinearModel):
            coef, ridges = result.coef, result.ridge
        elif hasattr(result, "best_alphas_"):
            coef, ridges = result.coef_, result.best_alphas_
        else:
            coef, ridges = result.coef_.T, result.alpha_
        penalties = torch.as_tensor(ridges)[some, None, None].double() * torch.eye(500)
        return (torch.as_tensor(coef)[:, some].T - torch.linalg.solve(gram + penalties, right.T)).abs().max().item()

    return Job([X, y], error, (X, y, folds))


def scikit_learn(data):
    from sklearn.linear_model import RidgeCV

    return partial(RidgeCV(RIDGES, alpha_per_target=True).fit, data[0].numpy(), data[1].numpy())


def himalaya(data):
    from himalaya.ridge import RidgeCV

    return partial(RidgeCV(RIDGES, fit_intercept=True, cv=data[2]).fit, data[0].numpy(), data[1].numpy())


def ridge_cv(data):
    return partial(tlr.ridge_cv, data[0], data[1], RIDGES, folds=data[2])


def floor(label, peer, ratio):
    return [Floor(label, "tlr", (peer,), ratio)]


ROLLING = {"tlr": ours(tlr.fit_rolling), SUMS: by_cumulative_sums}
CASES = [
    Case(
        "2,000,000×4 in 20,000 groups, float64",
        partial(grouped, ROWS, FEATURES, GROUPS),
        {"tlr": ours(tlr.fit_groups), "bincount": by_bincount, "polars-ols": polars_groups},
        1e-12,
        [Floor("2 million rows in 20,000 groups", "tlr", ("bincount", "polars-ols"), 4)],
    ),
    *(
        Case(
            f"2,000,000×4, {label}, float64",
            partial(windowed, ROWS, FEATURES, window),
            ROLLING | ({"polars-ols": polars_rolling} if window == WINDOW else {}),
            1e-12,
            [Floor("2 million rolling windows", "tlr", (SUMS, "polars-ols"), 5)],
        )
        for label, window in [(f"windows of {WINDOW}", WINDOW), ("windows of 100,000", 100_000), ("expanding", None)]
    ),
    *(
        Case(
            f"32 chunks of 65,536×{features}, float32",
            partial(streamed, features),
            {"tlr": accumulate, "one fit": lambda data: partial(tlr.fit, *data)},
            1e-6,
            floor(f"a stream, D = {features}", "one fit", 0.5),
        )
        for features in (8, 16, 32)
    ),
    *(
        Case(
            f"3000×500, 4,000 targets, {label}, {str(dtype).removeprefix('torch.')}",
            partial(many_targets, folds, dtype),
            {"tlr": ridge_cv, name: peer},
            1e-6 if dtype is F32 else 1e-12,
            floor(f"10 ridges, {label}", name, 2),
        )
        for label, folds, name, peer, dtypes in [
            ("leave-one-out", None, "scikit-learn", scikit_learn, (F32, F64)),
            ("five folds", 5, "himalaya", himalaya, (F32,)),
        ]
        for dtype in dtypes
    ),
]
