"""Find and name the non-finite number or bad weight behind a NaN result."""

import math

import torch
from torch import Tensor

from ..problem import Problem, spans, unravel


def raise_first_fault(problem: Problem, suspects: Tensor, nan_policy: str, certain: bool) -> None:
    """Raise for the first number that `nan_policy` forbids among the `suspects` (B, K).

    With `certain`, nothing else can explain the suspects but an overflow.
    """
    if nan_policy == "propagate" and (problem.weights is None or problem.weights.dtype is torch.bool):
        return
    index = suspects.any(-1).flatten().nonzero()[:, 0]
    width = problem.features + problem.targets
    for some in spans(len(index), problem.rows * width, problem.work_space):
        for rows in spans(problem.rows, width, problem.work_space):
            _check_rows(problem.select(index[some]).row_range(rows), index[some], rows.start, nan_policy)
    if certain and nan_policy != "propagate":
        raise ValueError(
            f"X, y and weights{_in_problem(problem, index[0])} are finite, but their sums "
            "overflow float64; divide them by a constant"
        )


def spoilt_targets(problem: Problem) -> Tensor:
    """(b, K): which targets are not finite in a row that is used. No solver has an answer for those."""
    spoilt = torch.zeros(problem.count, problem.targets, dtype=torch.bool, device=problem.device)
    for part in problem.row_chunks():
        _, y, weights = part.fetch()
        spoilt |= (~y.isfinite() if weights is None else ~y.isfinite() & (weights != 0)).any(1)
    return spoilt


def _check_rows(part: Problem, index: Tensor, first_row: int, nan_policy: str) -> None:
    X, y = (part.take(t).expand(part.count, -1, -1) for t in (part.X, part.y))
    weights = torch.ones_like(y[..., :1])
    if part.weights is not None:
        weights = part.take(part.weights).expand_as(weights)
    used = (weights != 0).expand_as(y) & (nan_policy != "propagate")
    if nan_policy == "omit":
        used = used & ~y.isnan() & ~X.isnan().any(-1, keepdim=True)
    faults = torch.cat(
        [~((weights >= 0) & (weights < math.inf)), ~X.isfinite() & used.any(-1, keepdim=True), ~y.isfinite() & used], -1
    )
    if not faults.any():
        return
    first = faults.flatten().to(torch.uint8).argmax()
    which, row, column = map(int, unravel(first, faults.shape))
    value = torch.cat([weights[which, row], X[which, row], y[which, row]])[column].item()
    place = f"{_in_problem(part, index[which])} at row {first_row + row}"
    if column == 0:
        raise ValueError(f"weights holds {value}{place}; weights must be finite and at least 0")
    if column <= part.features:
        name, place = "X", f"{place}, column {column - 1}"
    else:
        name, place = ("y", f"{place}, target {column - 1 - part.features}" if part.targets > 1 else place)
    what, cure = (
        ("NaN", 'pass nan_policy="omit" to drop such rows')
        if math.isnan(value)
        else (f"infinity ({value})", "give the row weight 0")
    )
    raise ValueError(f'{name} holds {what}{place}; {cure}, or pass nan_policy="propagate" to get NaN results')


def _in_problem(problem: Problem, position: Tensor) -> str:
    return f" in problem {name_problem(position, problem.batch)}" if problem.batch else ""


def name_problem(position: Tensor, batch: tuple[int, ...]) -> str:
    """How the caller would index a position of the flattened batch."""
    coordinates = tuple(map(int, unravel(position, batch)))
    return str(coordinates[0] if len(batch) == 1 else coordinates)
