"""`fit_groups`, its model's methods and `summarize_groups`, beside polars-ols, scattered sums and loops."""

from functools import partial

import torch

import torchlinreg as tlr

from . import by_hand
from .by_hand import design, has_same_slopes, in_each_dtype, polars_frame, polars_slopes, solve, suits_polars
from .cases import build, draw, size
from .fit import is_close, tensor_of
from .timing import race

MAX_LOOP, MAX_OUTER_NUMBERS = 3000, 10**8


def scattered(case, X, y, weights, groups, dtype):
    A, weighted, y = design(case, X, y, weights, dtype)
    outer = weighted[:, :, None] * torch.cat([A, y], 1)[:, None]
    sums = outer.new_zeros(int(groups.max()) + 1, *outer.shape[1:]).index_add_(0, groups, outer)
    return solve(case, *sums.tensor_split([A.shape[1]], 2))


def looped(case, X, y, weights, groups, dtype):
    A, weighted, y = design(case, X, y, weights, dtype)
    order, sizes = groups.argsort(), groups.bincount().tolist()
    left, right = (t.index_select(0, order) for t in (weighted, torch.cat([A, y], 1)))
    sums = torch.stack(list(map(torch.mm, left.T.split(sizes, 1), right.split(sizes))))
    return solve(case, *sums.tensor_split([A.shape[1]], 2))


def scattered_errors(case, X, y, groups, dtype):
    outer = by_hand.products(case, X, y, dtype)
    sums = outer.new_zeros(int(groups.max()) + 1, *outer.shape[1:]).index_add_(0, groups, outer)
    return by_hand.standard_errors(sums)


def with_polars(X, y, groups):
    frame, target, features = polars_frame(X, y, group=groups.numpy())
    fit = target.ols(*features, add_intercept=True, mode="coefficients", solve_method="chol")
    return lambda: polars_slopes(frame.group_by("group").agg(fit).sort("group"))


def methods(case, model, X, y, weights, groups):
    """A gather and a dot product for each row. The labels are 0 to G - 1, so these need not look them up."""
    coef, intercept = model.coef.contiguous(), model.intercept

    def predict():
        rows = tensor_of(X) if case.targets == 1 else tensor_of(X)[..., None]
        return torch.linalg.vecdot(rows, coef.index_select(0, groups), dim=1) + intercept.index_select(0, groups)

    def mse():
        squares, counted = (tensor_of(y) - predict()).square_(), weights
        if case.option == "omit":
            counted, squares = ~tensor_of(X).isnan().any(1), squares.nan_to_num_()
        total = groups.bincount(None if counted is None else counted.to(coef.dtype)).to(coef.dtype)
        if case.targets > 1:
            total, counted = total[:, None], None if counted is None else counted[:, None]
        squares = squares if counted is None else squares * counted
        return torch.zeros_like(intercept).index_add_(0, groups, squares) / total

    return dict(predict=predict, mse=mse)


def measure(rng, numbers):
    case = draw(rng, numbers, lambda case: case.batch == 1 and case.rows >= 8 * (case.features + 3))
    X, y, weights = build(case)
    count = max(2, size(rng, case.rows // (2 * case.features + 6)))
    order = rng.choice(["sorted", "shuffled", "skewed"])
    groups = torch.arange(case.rows) % count
    if order == "skewed":
        groups[case.rows // 2 :] = (count ** torch.rand(case.rows - case.rows // 2)).long() - 1
    groups = groups.sort().values if order == "sorted" else groups[torch.randperm(case.rows)]
    peers = {"polars-ols": with_polars(X, y, groups)} if suits_polars(case) else {}
    X, y, options = case.held(X), case.held(y), dict(weights=weights, nan_policy=case.nan_policy)
    if case.rows * case.features * (case.features + case.targets) < MAX_OUTER_NUMBERS:
        peers |= in_each_dtype("torch index_add", case, partial(scattered, case, X, y, weights, groups))
    if count < MAX_LOOP:
        peers |= in_each_dtype("torch loop", case, partial(looped, case, X, y, weights, groups))
    fit = partial(tlr.fit_groups, X, y, groups, ridge=float(case.option == "ridge"), **options)
    label = f"{case} {count} {order} groups"
    yield from race("fit_groups", label, fit, peers, has_same_slopes)
    if by_hand.suits_errors(case) and case.rows * case.features**2 < MAX_OUTER_NUMBERS:
        peers = in_each_dtype("torch index_add", case, partial(scattered_errors, case, X, y, groups))
        summarize = partial(tlr.summarize_groups, X, y, groups)
        yield from race("summarize_groups", label, lambda: summarize().stderr, peers, by_hand.has_same_errors)
    model = fit()
    if case.rows * case.features * case.targets < MAX_OUTER_NUMBERS:
        ours = dict(predict=partial(model.predict, X, groups), mse=partial(model.mse, X, y, groups, **options))
        for name, peer in methods(case, model, X, y, weights, groups).items():
            yield from race(f"group {name}", label, ours[name], {"torch by hand": peer}, is_close)
