"""Look for cliffs: time random calls beside the fastest peer that gets them right.

Usage: python -m bench.sweep SEED [CASES] [MEGABYTES]. It prints the worst ratios last.
"""

import math
import random
import sys
import time

import numpy as np
import pandas as pd
import torch

import torchlinreg as tlr

RIGHT = {torch.float32: 1e-3, torch.float64: 1e-8}  # how far a peer's fitted values may be from ours


def best_time(call, budget=0.04):
    time.sleep(0.02)
    best, deadline = math.inf, time.perf_counter() + budget
    while best == math.inf or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - start)
    return best


def draw(rng, numbers):
    """A description of one call, whose data has at most about this many numbers."""

    def size(most):
        return round(most ** rng.random())

    while True:
        batch, rows, features = rng.choice([1, size(10**6)]), 1 + size(2 * 10**7), size(2000)
        targets = rng.choice([1, 1, 1, size(10), size(10**5)])
        data = (
            batch * (rows + features) * (features + targets) if rows > features else batch * (rows + targets) * features
        )
        if numbers / 10**4 < data < numbers and data * min(rows, features) < 300 * numbers:
            break
    return dict(
        shape=(batch, rows, features, targets),
        dtype=rng.choice([torch.float32, torch.float64]),
        holder=rng.choice(["tensor"] * 3 + ["transposed", "sliced", "numpy", "pandas" if batch == 1 else "tensor"]),
        option=rng.choice(["plain"] * 3 + ["weights", "mask", "omit", "ridge"]),
        design=rng.choice(["random"] * 4 + ["far", "ill", "low rank"]),
        threads=rng.choice([1, THREADS, THREADS]),
    )


def build(shape, dtype, holder, option, design, threads):
    batch, rows, features, targets = shape
    X = torch.randn(batch, rows, features, dtype=dtype) + 100 * (design == "far")
    if design in ("ill", "low rank") and features > 1:
        X[..., -1] = X[..., 0] + (design == "ill") * (1e-3 if dtype is torch.float32 else 1e-7) * X[..., -1]
    y = X @ torch.randn(batch, features, targets, dtype=dtype) + torch.randn(batch, rows, targets, dtype=dtype)
    weights = dict(weights=torch.rand(batch, rows, dtype=dtype), mask=torch.rand(batch, rows) > 0.1).get(option)
    if option == "omit":
        X[..., 0][torch.rand(batch, rows) < 0.05] = math.nan
    if holder == "transposed":
        X = X.mT.contiguous().mT
    elif holder == "sliced":
        X, y = torch.cat([X, y], -1).tensor_split([features], -1)
    return X, y, weights


def peers(X, y, weights, option):
    """What a user would write. Each returns (coef, intercept), and centres the data itself."""
    ridge, (rows, features) = float(option == "ridge"), X.shape[-2:]

    def centred(solve):
        def call():
            w, A = weights, X
            if option == "omit":
                w, A = ~X.isnan().any(-1), X.nan_to_num()
            if w is None:
                x_mean, y_mean = A.mean(-2, keepdim=True), y.mean(-2, keepdim=True)
                coef = solve(A - x_mean, y - y_mean)
            else:
                share, root = (w / w.sum(-1, keepdim=True)).to(X.dtype)[:, None], w.to(X.dtype).sqrt()[..., None]
                x_mean, y_mean = share @ A, share @ y
                coef = solve((A - x_mean) * root, (y - y_mean) * root)
            return coef, y_mean - x_mean @ coef

        return call

    def normal(A, b, solve):
        if rows > features:
            return solve(A.mT @ A + ridge * torch.eye(features), A.mT @ b)
        return A.mT @ solve(A @ A.mT + (ridge * torch.eye(rows) + 1), b)

    def by_numpy(A, b):
        return torch.from_numpy(
            np.linalg.solve(A.numpy().mT @ A.numpy() + ridge * np.eye(features, dtype="f"), A.numpy().mT @ b.numpy())
        )

    yield "normal equations", centred(lambda A, b: normal(A, b, torch.linalg.solve))
    if rows > features:
        yield "numpy normal equations", centred(by_numpy)
    for driver in () if ridge else ("gels", "gelsd"):
        yield (
            driver,
            centred(
                lambda A, b, driver=driver: (
                    torch.linalg.lstsq(A, b, 1e-5 if X.itemsize == 4 else 1e-12, driver=driver).solution
                )
            ),
        )


def measure(case):
    """(ratio, what was timed, our seconds, the peer's name) for the fit and the model's methods."""
    torch.set_num_threads(case["threads"])
    X, y, weights = build(**case)
    held = dict(numpy=lambda t: t.numpy(), pandas=lambda t: pd.DataFrame(t[0].numpy())).get(case["holder"], lambda t: t)
    given, policy = (held(X), held(y)), dict(nan_policy="omit" if case["option"] == "omit" else "raise")

    def fit():
        return tlr.fit(*given, weights=weights, ridge=float(case["option"] == "ridge"), **policy)

    model, found = fit(), []
    coef, intercept = model.coef.reshape(len(X), X.shape[-1], -1), model.intercept.reshape(len(X), 1, -1)
    for name, call in peers(X, y, weights, case["option"]):
        if name.startswith("gels") and found:  # slower than the normal equations, if those are right
            break
        try:
            slopes, _ = call()
        except (RuntimeError, np.linalg.LinAlgError):
            continue
        if ((slopes - coef).norm(dim=-2) <= RIGHT[X.dtype] * (1 + coef.norm(dim=-2))).all():
            found.append((best_time(call), name))
    if found:
        ours = best_time(fit)
        yield min(found)[0] / ours, "fit", ours, min(found)[1]

    def mse():
        squares = (y - X @ coef - intercept).square()
        return (
            squares.nanmean(-2)
            if weights is None
            else (squares * weights[..., None]).sum(-2) / weights.sum(-1)[:, None]
        )

    for name, call, peer in (
        ("predict", lambda: model.predict(given[0]), lambda: torch.baddbmm(intercept, X, coef)),
        ("mse", lambda: model.mse(*given, weights=weights, **policy), mse),
        ("r2", lambda: model.r2(*given, weights=weights, **policy), lambda: 1 - mse() / y.var(-2)),
    ):
        call()
        ours = best_time(call)
        yield best_time(peer) / ours, name, ours, "by hand"


THREADS = torch.get_num_threads()


def main(seed, cases=60, megabytes=100):
    rng, lines = random.Random(seed), []
    torch.manual_seed(seed)
    for _ in range(cases):
        case = draw(rng, megabytes * 250_000)
        described = " ".join(str(value).removeprefix("torch.") for value in case.values())
        lines += [
            (ratio, f"{ratio:6.2f}× {name:8}{1e3 * ours:9.3f} ms  {described}  [{peer}]")
            for ratio, name, ours, peer in measure(case)
        ]
    print(*(line for _, line in sorted(lines, reverse=True)), sep="\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
