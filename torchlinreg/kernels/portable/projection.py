"""Apply a solved design to its targets."""

import torch

from ...problem import Problem, spans
from ...problem.solution import UNSETTLED, Solution
from ...problem.statistics import Projector


def project(problem: Problem, projector: Projector) -> tuple[Solution, bool]:
    solution, features = Solution.empty(problem), problem.features
    flat, centre = solution.flat(), projector.centre[:, 0].double()
    flat.centre.copy_(projector.centre)
    for targets in spans(problem.targets, problem.count * (problem.rows + features), problem.work_space):
        y = problem.take(problem.y[..., targets]).expand(problem.count, -1, -1)
        anchor = y.take_along_dim(projector.anchor[:, None, None], 1)
        anchor = anchor if problem.intercept else torch.zeros_like(anchor)
        results = (y - anchor).masked_fill_(projector.weights[..., None] == 0, 0.0).mT @ projector.matrix.mT
        rank = projector.rank[:, None].where(results.isfinite().all(-1), UNSETTLED)
        offset = results[..., features]
        level = anchor[:, 0] + offset
        origin, rest = torch.cat([centre, level], 1), anchor[:, 0] - level + offset
        part = Solution.through(problem, results[..., :features], origin, rest, rank, projector.rows)
        flat.put_targets(targets, part)
    return solution, False
