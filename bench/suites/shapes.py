"""Groups, windows, streams and cross-validation on the CPU. Errors are the largest in some sampled coefficients."""

from functools import partial

import numpy as np
import torch

import torchlinreg as tlr

from ..cases import Case, Floor, Job

F32, F64 = torch.float32, torch.float64
ROWS, FEATURES, GROUPS, WINDOW, CHUNK_ROWS = 2_000_000, 4, 20_000, 250, 65_536
RIDGES = np.logspace(-1, 4, 10)


def series(rows=ROWS, features=FEATURES, dtype=F64):
    X = torch.randn(rows, features, dtype=dtype)
    return X, X.sum(1) + 1 + torch.randn(rows, dtype=dtype)


def slopes(X, y):
    design = torch.cat([X, torch.ones_like(X[:, :1])], 1).double()
    return torch.linalg.lstsq(design, y[:, None].double(), driver="gelsd").solution[:-1, 0]


def sampled_error(places, rows, X, y):
    """The error of a model or of a polars frame of coefficients, at these places of its batch."""
    want = torch.stack([slopes(X[some], y[some]) for some in rows])

    def error(result):
        if isinstance(result, tlr.LinearModel):
            return (result.coef[places] - want).abs().max().item()
        frame = (result.sort("group") if "group" in result.columns else result)[places].unnest("coefficients")
        return np.abs(frame.select(f"x{j}" for j in range(FEATURES)).to_numpy() - want.numpy()).max()

    return error


def grouped():
    (X, y), groups, places = series(), torch.randint(GROUPS, (ROWS,)), list(range(0, GROUPS, 1000))
    return Job([X, y, groups], sampled_error(places, [groups == g for g in places], X, y), (X, y, groups))


def windowed(window):
    (X, y), places = series(), list(range(ROWS - 1, ROWS // 2, -300_000))
    rows = [slice(t + 1 - window if window else 0, t + 1) for t in places]
    return Job([X, y], sampled_error(places, rows, X, y), (X, y, window))


def polars_frame(X, y, **more):
    import polars
    import polars_ols  # noqa: F401  (it adds `least_squares` to polars' expressions)

    columns = {f"x{j}": X[:, j].contiguous().numpy() for j in range(FEATURES)}
    frame = polars.DataFrame(columns | {"y": y.numpy()} | more)
    return frame, polars.col("y").least_squares, [polars.col(name) for name in columns]


def polars_groups(data):
    """By Cholesky, which is quicker than its default."""
    frame, y, features = polars_frame(*data[:2], group=data[2].numpy())
    fit = y.ols(*features, add_intercept=True, mode="coefficients", solve_method="chol")
    return lambda: frame.group_by("group").agg(fit)


def polars_rolling(data):
    frame, y, features = polars_frame(*data[:2])
    return lambda: frame.select(y.rolling_ols(*features, window_size=data[2], add_intercept=True, mode="coefficients"))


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


ROLLING = {"tlr": lambda data: partial(tlr.fit_rolling, *data)}
CASES = [
    Case(
        "2,000,000×4 in 20,000 groups, float64",
        grouped,
        {"tlr": lambda data: partial(tlr.fit_groups, *data), "polars-ols": polars_groups},
        1e-12,
        floor("2 million rows in 20,000 groups", "polars-ols", 10),
    ),
    Case(
        f"2,000,000×4, windows of {WINDOW}, float64",
        partial(windowed, WINDOW),
        ROLLING | {"polars-ols": polars_rolling},
        1e-12,
        floor("2 million rolling windows", "polars-ols", 5),
    ),
    Case("2,000,000×4, windows of 100,000, float64", partial(windowed, 100_000), ROLLING, 1e-12),
    Case("2,000,000×4, expanding, float64", partial(windowed, None), ROLLING, 1e-12),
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
