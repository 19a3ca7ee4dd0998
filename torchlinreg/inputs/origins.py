"""Measure large integers from one of their own rows before they become float64, so that they stay exact.

Nanosecond times are near 2^61, where float64 has steps of 256. The solvers see only the distances from the origin,
and the fit is then moved back.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..problem import Integers, Problem
from ..problem.solution import Predictor, Solution
from ..runtime.transforms import can_read
from .columns import FAR, remainders

_WIDE = torch.int64, torch.uint64
# Without an intercept, a column is refused if its range is below this share of its size and the cast rounds it,
# or below the second even if it does not.
MIN_ROUNDED_RANGE, MIN_RANGE = 2.0**-20, 2.0**-40

# From the data (B, N, C) and its usable rows (B, N): the origin of each row, and that of each fit.
Choose = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Origin(NamedTuple):
    """What has been subtracted from the rows of each fit: (B, 1, D) and (B, 1, K), or None for nothing."""

    x: Tensor | None = None
    y: Tensor | None = None

    def restore(self, solution: Solution) -> Solution:
        """The same fits in the caller's coordinates. The offset makes up for the rounding of the centre and base."""
        if self.x is None and self.y is None:
            return solution
        coef, intercept, centre, level, counts = solution
        (base, offset), dtype = level.double().unbind(-1), coef.dtype
        if self.x is not None:
            moved = (self.x + centre).to(dtype)
            offset = offset + (((moved - self.x) - centre) * coef).sum(-1)
            intercept, centre = intercept - (self.x * coef).sum(-1), moved
        if self.y is not None:
            y = self.y.squeeze(-2)
            moved = (y + base).to(dtype).double()
            intercept, offset, base = intercept + y, offset + (base - (moved - y)), moved
        return Solution(coef, intercept.to(dtype), centre, torch.stack([base, offset], -1).to(dtype), counts)


NO_ORIGIN = Origin()


def first_rows(data: Tensor, usable: Tensor) -> tuple[Tensor, Tensor]:
    origin = data.take_along_dim(usable.to(torch.uint8).argmax(-1)[..., None, None], -2)
    return origin, origin


def first_rows_of_groups(data: Tensor, usable: Tensor, codes: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    last = len(data) - 1
    rows = torch.arange(len(data), device=data.device).where(usable, last)
    origins = data[rows.new_full((groups,), last).scatter_reduce(0, codes, rows, "amin")]
    return origins[codes], origins[:, None]


def subtract(problem: Problem, choose: Choose = first_rows, targets: bool = True) -> tuple[Problem, Origin]:
    """The problem in distances from its origin. Without `targets`, y stays as it is."""
    found = large_integers(problem, targets)
    if not any(found):
        return problem, NO_ORIGIN
    if not problem.intercept:
        _check_without_origin(problem, found)
        return problem, NO_ORIGIN
    (X, x_origin), (y, y_origin) = (
        _from_origin(problem, *pair, choose) for pair in zip((problem.X, problem.y), found, strict=True)
    )
    return replace(problem, X=X, y=y, integers=(None, None)), Origin(x_origin, y_origin)


def large_integers(problem: Problem, targets: bool = True) -> tuple[Integers | None, Integers | None]:
    """Those of X and y. Where looking would mean a wait, any 64-bit integers count."""
    x, y = problem.integers
    if problem.X.dtype in _WIDE:
        x = _of_tensor(problem.X)
    if problem.y.dtype in _WIDE and targets:
        y = _of_tensor(problem.y)
    return x, y if targets else None


def for_evaluation(
    problem: Problem, predictor: Predictor, found: tuple[Integers | None, Integers | None]
) -> tuple[Problem, Predictor]:
    """The same predictions and residuals from float64 data: the remainders of X become more columns."""
    coef, centre, level = (part.double() for part in predictor)
    if found[0]:
        X = torch.cat([problem.X.double(), found[0].remainders.reshape(problem.X.shape)], -1)
        coef, centre = torch.cat([coef, coef], -1), pad(centre, (0, problem.features))
        problem = replace(problem, X=X, features=2 * problem.features)
    y, origin = _from_origin(problem, problem.y, found[1], first_rows)
    if origin is not None:
        origin = origin.mT if level.ndim == origin.ndim else origin.mT.unsqueeze(-3)
        level = level - pad(origin, (0, 1))
        coef, centre = (part.expand(*level.shape[:-2], -1, -1) for part in (coef, centre))
    return replace(problem, y=y, integers=(None, None)), Predictor(coef, centre, level)


def usable_rows(problem: Problem, data: Tensor) -> Tensor:
    """(B, N) with the batch dimensions of `data`: the rows that any of the problems that share them uses."""
    usable = torch.ones_like(data[..., :1], dtype=torch.bool)
    if problem.weights is not None:
        usable = usable & (problem.weights != 0)
    if problem.omit:
        usable = usable & ~problem.X.isnan().any(-1, keepdim=True) & ~problem.y.isnan().all(-1, keepdim=True)
    return usable.sum_to_size(*data.shape[:-1], 1)[..., 0] != 0


def _of_tensor(data: Tensor) -> Integers | None:
    if data.numel() and data.is_cpu and can_read(data):
        lowest, highest = data.view(torch.int64).aminmax()
        if lowest > (-FAR if data.dtype.is_signed else -1) and highest < FAR:
            return None
    return Integers((True,) * data.shape[-1], remainders(data)) if data.numel() else None


def _from_origin(
    problem: Problem, data: Tensor, found: Integers | None, choose: Choose
) -> tuple[Tensor, Tensor | None]:
    if not found:
        return data, None
    nearest = data.double()
    far = nearest.abs() >= FAR
    if not all(found.columns):
        far &= torch.tensor(found.columns).to(far.device, non_blocking=True)
    of_rows, of_fits = choose(nearest.where(far, 0.0), usable_rows(problem, data))
    return (nearest - of_rows).add_(found.remainders.reshape(data.shape)), of_fits


def _check_without_origin(problem: Problem, found: tuple[Integers | None, Integers | None]) -> None:
    """Another column may take the place of the intercept. A slope then hangs on the digits that the cast rounds off."""
    for name, data, integers in zip("Xy", (problem.X, problem.y), found, strict=True):
        if integers and problem.features > 1 and can_read(data):
            usable, nearest, rest = (
                usable_rows(problem, data)[..., None],
                data.double(),
                integers.remainders.reshape(data.shape),
            )
            size = nearest.abs().where(usable, 0.0).amax(-2)
            distances = _from_origin(problem, data, integers, first_rows)[0].abs().where(usable, 0.0).amax(-2)
            least = torch.where(((rest != 0) & usable).any(-2), MIN_ROUNDED_RANGE, MIN_RANGE)
            lost = (distances > 0) & (distances < least * size)
            if lost.any():
                raise ValueError(
                    f"column {int(lost.nonzero()[0, -1])} of {name} holds integers that lie too close together for "
                    "their size, so float64 would lose their differences; subtract a start value from them, or fit "
                    "with intercept=True"
                )
