"""The regression on labels of -1 and +1, from which both classifiers start."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..derivatives import refuse
from ..inputs.memory import check_room
from ..problem import Problem
from ..problem.loss import label_signs
from ..problem.solution import Predictor, Solution
from ..solvers import runs
from ..solvers.closed_form import ladder
from .labels import negative_label


class Start(NamedTuple):
    problem: Problem  # with one target: each of several has become a problem of its own
    predictor: Predictor  # a flat batch, in float64
    counts: Tensor  # (b, 2), the ranks and the rows
    negative: int  # the caller's negative label

    def solution(self, predictor: Predictor, original: Problem) -> Solution:
        """A classifier's final planes, with the batch, targets and dtype of the caller's problem."""
        (coef, centre, level), (rank, rows) = predictor, self.counts.unbind(1)
        origin = torch.cat([centre[:, 0], level[..., 0]], 1)
        solution = Solution.through(self.problem, coef, origin, level[..., 1], rank[:, None], rows)
        return solution.reshaped(*original.batch, original.targets).targets_rejoined()


def check_fit(problem: Problem, name: str) -> None:
    """Refuse what the public function of this name cannot return."""
    refuse(problem, name)
    size = 8 * problem.count * problem.targets * (2 * problem.features + 8)
    check_room("the model", size, problem.device, X=problem.X, y=problem.y, weights=problem.weights)


def regress(problem: Problem, nan_policy: str, ridge_factor: float = 1.0) -> Start:
    """This also finds whatever `nan_policy` forbids, and leaves NaN where a problem has no answer."""
    penalty = problem.penalty._replace(ridge=problem.penalty.ridge * ridge_factor)
    regression = replace(problem, penalty=penalty, dtype=torch.float64)
    solution = ladder.solve(regression, "auto", nan_policy).targets_apart().flat()
    if problem.targets != 1:
        problem, regression = problem.target_by_target(), regression.target_by_target()
    coef, level, negative = solution.coef, solution.level, negative_label(problem)
    if negative == 0 and problem.intercept:  # the signs are 2 y - 1
        coef, level = 2 * coef, 2 * level
        level[..., 0].sub_(1)
    elif negative == 0:  # no intercept takes up the shift
        answered = (~level[:, 0, 1].isnan()).nonzero()[:, 0]
        for place, part in runs.chunks(regression.select(answered), problem.features):
            signed = partial(map, partial(runs.gather, encode=label_signs), runs.split(part))
            coef[answered[place]] = runs.fit(part, signed, "auto").coef
    return Start(problem, Predictor(coef, solution.centre, level), solution.counts[:, 0], negative)
