"""What the fits under all losses share: from a checked problem and a first regression to the planes of least loss."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..inputs.faults import name_problem
from ..inputs.memory import check_room
from ..inputs.penalties import check_penalty
from ..model import ConvergenceError, LinearModel
from ..problem import Problem
from ..problem.loss import Loss
from ..problem.penalty import Penalty
from ..problem.solution import Predictor, Solution
from ..solvers import penalised, reweighting
from ..solvers.reweighting import Outcome, Result
from .derivative import detached, newton_regression, with_gradients


class Planes(NamedTuple):
    """A plane for each target of each problem, as a flat batch of single targets, in float64."""

    predictor: Predictor
    counts: Tensor  # (b, 2), the ranks and the rows

    @staticmethod
    def of_regression(problem: Problem, nan_policy: str) -> "Planes":
        """Least squares with the ridge alone, to start from.

        It finds whatever `nan_policy` forbids, and is NaN where there is no answer.
        """
        size = 8 * problem.count * problem.targets * (2 * problem.features + 8)
        check_room("the model", size, problem.device, X=problem.X, y=problem.y, weights=problem.weights)
        if problem.on_gpu:  # where the terms have not been checked yet
            check_penalty(problem.penalty)
        smooth = Penalty(problem.penalty.ridge, weights=problem.penalty.weights if problem.penalty.has_ridge else None)
        regression = replace(problem, penalty=smooth, dtype=torch.float64, compensated=False)
        found = penalised.solve(regression, "auto", nan_policy).targets_apart().flat()
        return Planes(Predictor(found.coef, found.centre, found.level), found.counts[:, 0])

    def to_start(self) -> Result:
        return Result.start(self.predictor, self.counts[:, 0])

    def solution(self, problem: Problem) -> Solution:
        """With the batch, targets and dtype of the caller's problem."""
        (coef, centre, level), (rank, rows) = self.predictor, self.counts.unbind(1)
        origin = torch.cat([centre[:, 0], level[..., 0]], 1)
        solution = Solution.through(apart(problem), coef, origin, level[..., 1], rank[:, None], rows)
        return solution.reshaped(*problem.batch, problem.targets).targets_rejoined()


def apart(problem: Problem) -> Problem:
    """With one target: each of several becomes a problem of its own."""
    return problem if problem.targets == 1 else problem.target_by_target()


class Minimum(NamedTuple):
    """The planes of least loss, or where there are none the last that were tried."""

    problem: Problem
    loss: Loss
    planes: Planes
    outcomes: Tensor  # (B, K)

    @staticmethod
    def find(problem: Problem, loss: Loss, start: Planes) -> "Minimum":
        data, own = detached(problem, loss)
        result = reweighting.solve(apart(data), own if data.targets == 1 else own.target_by_target(), start.to_start())
        return Minimum.of(problem, loss, start, result)

    @staticmethod
    def of(problem: Problem, loss: Loss, start: Planes, result: Result) -> "Minimum":
        counts, flat = start.counts, apart(problem)
        if not problem.penalty.is_smooth:  # the rank is that of the free columns, which are independent
            coef, penalty = result.predictor.coef.mT, flat.penalty.map(flat.take)
            free = coef.nan_to_num(0.0) != 0
            for bound in penalty.lower, penalty.upper:
                free = free if bound is None else free & (coef != bound)
            counts = torch.stack([free.sum((1, 2)), counts[:, 1]], 1)
        planes = Planes(result.predictor, counts)
        return Minimum(problem, loss, planes, result.outcomes.view(*problem.batch, problem.targets))

    @property
    def converged(self) -> Tensor:
        """(B, K). A problem that is NaN for lack of usable data counts."""
        return self.outcomes == Outcome.CONVERGED

    @property
    def predictor(self) -> Predictor:
        """With the problem's batch and targets, in float64."""
        shape = *self.problem.batch, self.problem.targets
        return Predictor(*(part.reshape(*shape, part.shape[-1]) for part in self.planes.predictor))

    def solution(self) -> Solution:
        """Autograd follows it."""
        return with_gradients(self.planes.solution(self.problem), self.problem, self.loss, self.predictor)

    def regression(self) -> Problem:
        """See `derivative.newton_regression`."""
        return newton_regression(self.problem, self.loss, self.predictor)

    def check(self, model: LinearModel, reasons: Mapping[Outcome, str], many_targets: bool) -> None:
        """Raise a `ConvergenceError` with this `model` unless all have converged."""
        check_outcomes(self.outcomes, model, reasons, many_targets)


def check_outcomes(outcomes: Tensor, model: LinearModel, reasons: Mapping[Outcome, str], many_targets: bool) -> None:
    """Explain the first of the `outcomes` (B, K) that is a failure. Each reason has a place for `{where}`."""
    (*batch, targets), outcomes = outcomes.shape, outcomes.flatten()
    if len(failed := (outcomes != Outcome.CONVERGED).nonzero()[:, 0]):
        where = f" in problem {name_problem(failed[0] // targets, tuple(batch))}" if batch else ""
        where += f" for target {int(failed[0]) % targets}" * many_targets
        message = reasons[Outcome(int(outcomes[failed[0]]))].format(where=where)
        if len(outcomes) > 1:
            message += f". {len(failed)} of {len(outcomes)} fits failed; see this error's model.converged"
        raise ConvergenceError(message, model)
