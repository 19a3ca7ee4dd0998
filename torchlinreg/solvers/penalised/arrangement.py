"""Arrange a batch so that problems with the same design share its triangle, even if their penalties differ."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ...problem import Omit, Problem
from ...problem.penalty import NO_PENALTY
from ..closed_form import regrouping


def with_gaps_apart(problem: Problem) -> tuple[Problem, bool]:
    """A batch in which all targets of a problem use the same rows, and whether that is `Problem.target_by_target`."""
    if problem.omit is not Omit.IN_X_OR_Y:
        return problem, False
    if not (problem.y.is_floating_point() and problem.y.amax(-2).isnan().any()):
        return replace(problem, omit=Omit.IN_X), False
    return (problem.target_by_target(), True) if problem.targets > 1 else (problem, False)


def shared_axes(problem: Problem) -> list[int]:
    """The batch dimensions along which the design is the same. Those along which y is the same too come last."""
    if problem.omit is Omit.IN_X_OR_Y or problem.index is not None:
        return []
    return sorted(regrouping.shared_axes(replace(problem, penalty=NO_PENALTY)), key=lambda a: problem.y.shape[a] == 1)


def joining(problem: Problem, shared: list[int]) -> Callable[[Tensor], Tensor]:
    """What `regrouping.join_targets` does to y, for a (B, n, 1 or K) tensor. One for all targets stays one."""

    def join(tensor: Tensor) -> Tensor:
        is_common = tensor.shape[-1] == 1 and all(tensor.shape[axis] == 1 for axis in shared)
        if is_common:
            return tensor.squeeze(shared)
        batch = tuple(problem.batch[axis] if axis in shared else size for axis, size in enumerate(tensor.shape[:-2]))
        widened = tensor.expand(*batch, -1, problem.targets)
        return regrouping.join_targets(replace(problem, y=widened, penalty=NO_PENALTY, batch=batch), shared).y

    return join
