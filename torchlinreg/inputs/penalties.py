"""The arguments `lasso`, `penalty_weights` and `bounds`, checked and lined up as a `Penalty`."""

import math
import numbers
from dataclasses import replace

import torch
from torch import Tensor

from ..problem import Problem
from ..problem.penalty import Penalty
from ..runtime.devices import is_gpu
from ..runtime.transforms import can_read, needs_derivative
from .alignment import match_values
from .arguments import broadcast_batches, check_ridge, to_float64, to_strength
from .axes import Axes, batch_roles
from .containers import ArrayLike
from .tables import is_plain, shape_of

Bounds = tuple[ArrayLike, ArrayLike] | None
# What the caller calls each term of a `Penalty`.
NAMES = "ridge", "lasso", "penalty_weights", "bounds[0]", "bounds[1]"


def with_penalty(
    problem: Problem, many_targets: bool, axes: Axes, lasso: ArrayLike, penalty_weights: ArrayLike, bounds: Bounds
) -> Problem:
    """The result of `to_problem` with these terms beside its ridge. Like that, they may widen its batch."""
    if type(lasso) is float and lasso == 0 and penalty_weights is None and bounds is None:
        return problem
    batch, home, ridge = problem.batch, problem.X.device, problem.penalty.ridge
    lasso = to_strength("lasso", lasso, batch, problem.targets if many_targets else None, home, axes)
    if not isinstance(lasso, Tensor):
        lasso = _filled(lasso, problem) if lasso > 0 else None
    given = zip(NAMES[2:], (penalty_weights, *_unpack(bounds)), strict=True)
    terms = [None if value is None else _for_each_feature(name, value, problem, axes) for name, value in given]
    penalty = Penalty(ridge, lasso, *terms)
    named = {name: term for name, term in zip(NAMES, penalty, strict=True) if isinstance(term, Tensor)}
    batch = broadcast_batches(X=problem.X, y=problem.y, weights=problem.weights, **named)
    if can_read(problem.X):  # otherwise the operator checks them
        check_penalty(penalty)
    if not (penalty.has_ridge or penalty.lasso is not None or needs_derivative(penalty.weights)):
        penalty = penalty._replace(weights=None)
    return replace(problem, penalty=penalty, batch=batch)


def check_penalty(penalty: Penalty) -> None:
    """Raise for the first bad number. Valid ones cost a GPU one wait."""
    strengths = {name: term for name, term in zip(NAMES, penalty[:3], strict=False) if isinstance(term, Tensor)}
    valid = [((term >= 0) & (term < math.inf)).all() for term in strengths.values()]
    if bounds := [bound for bound in (penalty.lower, penalty.upper) if bound is not None]:
        lower = torch.full_like(bounds[0], -math.inf) if penalty.lower is None else penalty.lower
        upper = torch.full_like(bounds[0], math.inf) if penalty.upper is None else penalty.upper
        allowed = (lower <= upper) & (lower < math.inf) & (upper > -math.inf)
        valid.append(allowed.all())
    if not valid or torch.stack(valid).all():
        return
    for name, term in strengths.items():
        check_ridge(term, name)
    first = [bound.expand_as(allowed)[~allowed][0].item() for bound in (lower, upper)]
    raise ValueError(
        f"bounds leave no value for a coefficient, from {first[0]} to {first[1]}; pass (lower, upper) with "
        "lower <= upper, and -inf or inf, not NaN, where a side is open"
    )


def check_min_rows(min_rows: object) -> None:
    if type(min_rows) is not int and (isinstance(min_rows, bool) or not isinstance(min_rows, numbers.Real)):
        raise TypeError(f"min_rows must be a number, got {min_rows!r}")
    if not min_rows >= 0:  # type: ignore[operator]
        raise ValueError(f"min_rows must be at least 0, got {min_rows!r}")


def _unpack(bounds: Bounds) -> tuple[ArrayLike, ArrayLike]:
    if bounds is None:
        return None, None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2 or any(isinstance(side, tuple) for side in bounds):
        raise ValueError(
            "bounds must be a pair (lower, upper), each None, a number, or a list or array with an entry for each "
            "feature, such as (0, None); from a (lower, upper) for each feature, make it with tuple(np.array(pairs).T)"
        )
    return bounds[0], bounds[1]


def _for_each_feature(name: str, value: ArrayLike, problem: Problem, axes: Axes) -> Tensor:
    """(B, D, 1), or (B, 1, 1) for a number."""
    if isinstance(value, int | float):
        return _filled(value, problem)
    batch, features, home = problem.batch, problem.features, problem.X.device
    if not is_plain(value) and (dims := len(shape_of(value))):
        value = match_values(name, value, axes, (*batch_roles(dims - 1), "feature"))
    values = to_float64(name, value, home).to(home, non_blocking=is_gpu(home))
    if values.ndim and (values.ndim not in (1, len(batch) + 1) or values.shape[-1] not in (1, features)):
        for_batch = f", or for each problem and feature, {(*batch, features)}" if batch else ""
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; pass a number, or one for each feature, ({features},){for_batch}."
            " To try several on the same data, pass X[None] and y[None]"
        )
    return values[(None,) * (len(batch) + 1 - values.ndim)][..., None]


def _filled(number: float, problem: Problem) -> Tensor:
    return problem.X.new_ones([1] * (len(problem.batch) + 2), dtype=torch.float64) * number
