"""Fits with a ridge for each target.

The targets are solved one by one, in groups with the same ridge, or all from one eigendecomposition
of the Gram matrix. Groups suit a few distinct values, as a grid search leaves them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from ...kernels import routing
from ...problem import Problem, spans
from ...problem.solution import UNSETTLED, Solution
from ..cross_validation import by_gram
from ..cross_validation.folds import flattened
from .regrouping import Solve, by_targets


def solve(problem: Problem, together: Solve, alone: Solve, may_decompose: bool) -> Solution:
    """`together` solves targets that share a ridge, and `alone` problems of one target; see `regrouping`."""
    values, labels = _distinct(problem)
    route = routing.route_of_ridges(problem, values.shape[1], may_decompose)
    if route == "apart":
        return alone(problem.target_by_target())[0].targets_rejoined()
    if route == "spectrum":
        rest = partial(solve, together=together, alone=alone, may_decompose=False)
        runs = spans(problem.targets, problem.features + 5, problem.work_space)
        return by_targets(problem, runs, lambda part: (complete(_by_spectrum(part), part, rest), False))
    members = labels.argsort(stable=True).split(labels.bincount().tolist())
    groups = (same[run] for same in members for run in spans(len(same), problem.y[..., 0].numel(), problem.work_space))
    return by_targets(
        problem, groups, lambda part: together(replace(part, penalty=part.penalty.map(lambda t: t[..., :1])))
    )


def complete(solution: Solution, problem: Problem, solve: Callable[[Problem], Solution]) -> Solution:
    """Give `solve` the targets of a single problem that are UNSETTLED, or all if those are most."""
    pending = (solution.rank == UNSETTLED).flatten().nonzero()[:, 0]
    if 2 * len(pending) > problem.targets:
        return solve(problem)
    for some in spans(len(pending), problem.rows, problem.work_space):
        solution.put_targets(pending[some], solve(problem.some_targets(pending[some])))
    return solution


def _by_spectrum(problem: Problem) -> Solution:
    """A single problem, UNSETTLED for the targets that this cannot certify."""
    values, labels = _distinct(problem)
    decomposition = by_gram.of_all_rows(flattened(problem), values[0].to(problem.device).double())
    return decomposition.fit(labels.to(problem.device)).reshaped(*problem.batch)


def _distinct(problem: Problem) -> tuple[Tensor, Tensor]:
    """The distinct ridges (b or 1, A), and which of them each target has."""
    lines = _ridge(problem).flatten(0, -2)
    values, labels = lines.unique(dim=1 if len(lines) > 1 else None, return_inverse=True)  # `dim` is slow
    return values.reshape(len(lines), -1), labels.flatten().to(problem.y.device)


def _ridge(problem: Problem) -> Tensor:
    assert isinstance(problem.penalty.ridge, Tensor)
    return problem.penalty.ridge
