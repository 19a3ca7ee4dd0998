"""Problems that share a design become its targets; targets that cannot share one become problems.

`together` solves a batch in which all targets use the same rows, and may regroup it further.
`alone` solves a batch as it is.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from ...problem import Omit, Problem, spans
from ...problem.solution import Solution

Solve = Callable[[Problem], tuple[Solution, bool]]


def shared_axes(problem: Problem) -> list[int]:
    """The batch dimensions along which only y varies."""
    design = [t for t in (problem.X, problem.weights, *problem.penalty.tensors) if isinstance(t, Tensor)]
    return [
        axis
        for axis, size in enumerate(problem.batch)
        if size > 1 and all(t.shape[axis] == 1 or t.stride(axis) == 0 for t in design)
    ]


def join_targets(problem: Problem, shared: list[int]) -> Problem:
    """The batch without its `shared` axes. Their problems become more targets of the design that they share."""
    batch = problem.batch
    own = [axis for axis in range(len(batch)) if axis not in shared]

    def design(tensor: Tensor) -> Tensor:
        return tensor[tuple(0 if axis in shared else slice(None) for axis in range(len(batch)))]

    y = problem.y.expand(*batch, -1, -1).permute(*own, -2, *shared, -1).flatten(len(own) + 1)
    return replace(
        problem.with_targets(y),
        X=design(problem.X),
        weights=None if problem.weights is None else design(problem.weights),
        penalty=problem.penalty.map(design),
        batch=tuple(batch[axis] for axis in own),
    )


def split_targets(result: Tensor, problem: Problem, shared: list[int], axis: int) -> Tensor:
    """Give a result of `join_targets` the batch of `problem` again, as a view. Its targets lie along `axis`.

    A size of 1 there stands for all targets, and stays 1.
    """
    sizes, axis = [problem.batch[each] for each in shared], axis % result.ndim
    if result.shape[axis] == 1:
        result = result.expand(*result.shape[:axis], math.prod(sizes), *result.shape[axis + 1 :])
    result = result.unflatten(axis, (*sizes, result.shape[axis] // math.prod(sizes)))
    return result.movedim(list(range(axis, axis + len(shared))), shared)


def as_targets(problem: Problem, shared: list[int], together: Solve) -> tuple[Solution, bool]:
    """Solve the batch of `join_targets`."""
    batch, y = problem.batch, problem.y.expand(*problem.batch, -1, -1)
    dims = [(y.shape[axis], y.stride(axis)) for axis in (*shared, -1) if y.shape[axis] > 1]
    lined_up = all(outer == size * step for (_, outer), (size, step) in pairwise(dims))
    if y.numel() <= 2 * problem.work_space or lined_up:
        solution, settled = together(join_targets(problem, shared))
        return Solution(*(split_targets(part, problem, shared, len(batch) - len(shared)) for part in solution)), settled
    # The targets cannot be lined up without a copy, so copy a few at a time.
    axis, settled = max(shared, key=batch.__getitem__), True
    solution = Solution.empty(problem, problem.targets if problem.omit is Omit.IN_X_OR_Y else 1)
    for run in spans(batch[axis], y.numel() // batch[axis] // 2, problem.work_space):
        place = (*[slice(None)] * axis, run)
        part = replace(problem, y=y[place], batch=tuple(y[place].shape[:-2]))
        found, all_settled = together(part)
        solution.put(place, found)
        settled &= all_settled
    return solution, settled


def by_targets(
    problem: Problem, groups: Iterable[slice | Tensor], solve: Solve, first: Solution | None = None
) -> Solution:
    """Solve for one group of targets at a time, but for the `first` if that is given."""
    solution = Solution.empty(problem)
    for number, group in enumerate(groups):
        fitted = solve(problem.some_targets(group))[0] if number or first is None else first
        if number == 0:
            solution.centre.copy_(fitted.centre[..., :1, :])
        solution.put_targets(group, fitted)
    return solution


def find_gaps(y: Tensor) -> Tensor:
    """(B, K): which targets hold a NaN. On the CPU one sum shows much sooner that none does."""
    if not y.is_floating_point() or (y.is_cpu and not y.sum().isnan()):
        return y.new_zeros(*y.shape[:-2], y.shape[-1], dtype=torch.bool)
    return y.amax(-2).isnan()


def by_gaps(problem: Problem, together: Solve, alone: Solve) -> Solution:
    """Under nan_policy="omit", a target that holds a NaN has rows of its own."""
    gaps = find_gaps(problem.y).expand(*problem.batch, -1)
    apart = problem.target_by_target()
    if 2 * gaps.sum() > gaps.numel():
        return alone(apart)[0].targets_rejoined()
    solution = together(replace(problem, omit=Omit.IN_X))[0]
    if not gaps.any():
        return solution
    single = Solution(*(part.contiguous() for part in solution.targets_apart())).flat()
    pending = gaps.flatten().nonzero()[:, 0]
    for some in spans(len(pending), 2 * problem.features + 5, problem.work_space):
        single.put(pending[some], alone(apart.select(pending[some]))[0])
    return single.reshaped(*apart.batch).targets_rejoined()
