"""Launch the kernel for one design and very many targets."""

from dataclasses import replace

import torch

from ....problem import Problem
from ....problem.solution import Solution
from ....problem.statistics import Projector
from ....runtime import threads
from ..simd.job import LayoutRecord
from ..simd.vector import LANES
from .describe import describe, direct_output
from .schedule import run


def project(problem: Problem, projector: Projector) -> Solution:
    from ..targets.projection import MAX_HEIGHT, ProjectionRecord, multiply_for

    lines, targets, in_place = problem.features + 1, problem.targets, problem.y.stride(-1) == 1
    passes = -(-lines // MAX_HEIGHT)
    height = -(-lines // passes)
    # Long runs of memory: across the targets if they are adjacent, and otherwise down the rows.
    # With many lines the sums of so wide a block would leave the cache, and reading y is not what takes the time.
    width, tile_rows = ((128, 16) if passes <= 2 else (32, 64)) if in_place else (16, 128)
    width = 2 * max(1, min(width, targets * problem.count // (4 * threads.available() * LANES), targets // LANES) // 2)
    job, solution = describe(replace(problem, X=problem.y), LayoutRecord()), Solution.empty(problem)
    job.x.column_step *= LANES
    direct_output(job, solution)
    solution.flat().centre.copy_(projector.centre)
    record = ProjectionRecord(job, lines=passes * height, height=height, width=width, in_place=in_place)
    record.allot(problem.features, targets, tile_rows)
    record.blocks = -(-targets // (width * LANES))
    record.multiply = multiply_for(problem.y.dtype if in_place else torch.float64, height).address
    arrays = dict(
        matrix=torch.nn.functional.pad(projector.matrix.mT, (0, record.lines - lines)).contiguous(),
        weights=projector.weights.contiguous(),
        centre=projector.centre.double().contiguous(),
        anchor_rank_rows=torch.stack([projector.anchor, projector.rank, projector.rows], 1),
    )
    for name, array in arrays.items():
        setattr(record, name, array.data_ptr())
    cost = width * (problem.rows + 8) * (lines + 8)
    run("targets.projection.project", record, job.count * record.blocks, cost, record.job.at.size * LANES)
    return solution
