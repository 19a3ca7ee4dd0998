"""Apply a solved design to its targets."""

import torch

from ...problem import Problem, spans
from ...problem.solution import UNSETTLED, Solution
from ...problem.statistics import Projector


def project(problem: Problem, projector: Projector) -> Solution:
    solution, features = Solution.empty(problem), problem.features
    flat, centre = solution.flat(), projector.centre[:, 0].double()
    flat.centre.copy_(projector.centre)
    for targets in spans(problem.targets, problem.count * (problem.rows + features), problem.work_space):
        y = problem.take(problem.y[..., targets]).expand(problem.count, -1, -1)
        shift = y.take_along_dim(projector.anchor[:, None, None], 1)
        shift = shift if problem.intercept else torch.zeros_like(shift)
        results = (y - shift).masked_fill_(projector.weights[..., None] == 0, 0.0).mT @ projector.matrix.mT
        rank = projector.rank[:, None].where(results.isfinite().all(-1), UNSETTLED)
        offset = results[..., features]
        level = shift[:, 0] + offset
        origin, rest = torch.cat([centre, level], 1), shift[:, 0] - level + offset
        flat.put_targets(
            targets, Solution.through(problem, results[..., :features], origin, rest, rank, projector.rows)
        )
    return solution
