"""Launch the kernels of the careful rungs."""

import torch
from torch import Tensor

from ....problem import Problem
from ....summaries import Elimination, Triangle
from ... import portable, routing
from ..schedule import new_doubles, run, run_groups, task_size
from ..simd import LANES
from .describe import describe
from .sizes import fit_cost, layout_for


def triangle(problem: Problem) -> Triangle:
    features, count = problem.features, problem.count
    at = layout_for(problem, problem.rows)
    cost = 4 * fit_cost(at, problem.rows)
    lanes_idle = count < LANES // 2 and cost > 10 * routing.LAUNCH_COST
    if features > routing.MAX_HOUSEHOLDER_FEATURES or lanes_idle:
        return portable.triangle(problem)
    job = describe(problem, at)
    out, totals = new_doubles(count, features + 2, at.columns - 1), new_doubles(count, 3)
    job.sums, job.estimates = out.data_ptr(), totals.data_ptr()
    run_groups("householder.reduce_batch", job, job, cost, job.at.size)
    weight, pair_weight, rows = totals.unbind(1)
    return Triangle(out[:, :-2], out[:, -2], out[:, -1], weight, pair_weight, rows.long())


def least_norm(small: Elimination) -> tuple[Tensor, Tensor]:
    from ..elimination import EliminationRecord

    small = Elimination(*(part.contiguous() for part in small))
    (count, rows, columns), features = small.factor.shape, small.floors.shape[1]
    coef = new_doubles(count, columns - features, features)
    ranks = torch.empty(count, dtype=torch.int64, device="cpu")
    job = EliminationRecord(count=count, rows=rows, features=features, targets=columns - features)
    job.slots, job.coef, job.ranks = min(rows, features), coef.data_ptr(), ranks.data_ptr()
    for name, part in small._asdict().items():
        setattr(job, name, part.data_ptr())
    job.allot()
    cost = 1000 + columns * job.slots * (rows + 50)
    job.task_size = task_size(count, cost)
    run("elimination.least_norm", job, -(-count // job.task_size), cost * job.task_size, job.size)
    return coef, ranks
