"""The primitives of `kernels.Backend`: choose a kernel and its sizes, allocate, and launch."""

from dataclasses import replace

import torch
from torch import Tensor

from ... import threads
from ...problem import CHUNK, Problem
from ...solution import Solution
from ...summaries import Elimination, Moments, Projector, Triangle
from ...tolerances import summation_noise
from .. import portable, routing
from .describe import describe, direct_output, specialise
from .job import JobRecord, LayoutRecord
from .row_passes import SEGMENT_ROWS, RowPasses
from .schedule import new_doubles, run, run_groups, task_size
from .simd import LANES
from .sizes import fills_lanes, fit_cost, layout_for
from .unrolled import unrolled_for, unrolled_write_for


def fused_cholesky(problem: Problem) -> tuple[Solution, bool] | None:
    count, features = problem.count, problem.features
    at = layout_for(problem, problem.rows)
    cost = fit_cost(at, problem.rows)
    if fills_lanes(problem, at, cost):
        return _fit_batch(problem, at, cost)
    if features > (routing.MAX_LONE_FEATURES if count < LANES else routing.MAX_LANE_FEATURES):
        return None
    numbers_each = at.tables + at.gram_rows * at.gram_step * -(-problem.rows // SEGMENT_ROWS)
    if count == 1 or count * numbers_each <= CHUNK:
        return _fit_tall(problem)
    solution, settled = Solution.empty(problem), True
    for place, part in problem.chunks(numbers_each):
        fitted, all_settled = _fit_tall(part)
        solution.flat().put(place, fitted)
        settled &= all_settled
    return solution, settled


def _fit_batch(problem: Problem, at: LayoutRecord, cost: int) -> tuple[Solution, bool]:
    job, solution = describe(problem, at), Solution.empty(problem)
    direct_output(job, solution)
    job.noise = summation_noise(problem.rows / at.tile_rows)
    if cost * job.count > routing.NARROW_COST * LANES:
        specialise(job, problem, down_rows=False)
    if job.narrow:
        job.unrolled = unrolled_for(at.features, at.targets, problem.intercept, bool(job.single)).address
    if job.narrow and at.targets == 1:
        job.unrolled_write = unrolled_write_for(at.features, bool(job.single)).address
    _refine_if_free(job, cost * -(-job.count // LANES))
    run_groups("batch.fit_batch", job, job, cost, job.at.size)
    return solution, not job.unsettled


def _fit_tall(problem: Problem) -> tuple[Solution, bool]:
    passes, solution = RowPasses(problem), Solution.empty(problem)
    job, at = passes.job, passes.job.at
    direct_output(job, solution)
    _refine_if_free(job, fit_cost(at, problem.rows // LANES) * job.count)
    groups = -(-job.count // LANES)
    states = new_doubles(groups * at.tables * LANES)
    job.states = states.data_ptr()
    passes.find_shifts()
    while not job.refinement or job.hopeful:
        job.unsettled = job.hopeful = 0
        passes.sum_rows()
        run("tall_solve.solve_sums", job, groups, fit_cost(at, job.segments * LANES), 0)
        job.refinement += 1
    return solution, not job.unsettled


def fused_dual(problem: Problem) -> tuple[Solution, bool] | None:
    rows, features, targets = problem.rows, problem.features, problem.targets
    cost = (rows * (rows // 2 + 12 + 2 * targets) + 50) * (features + rows)
    lanes_idle = problem.count < LANES // 2 and cost > routing.TORCH_COST
    if rows * (features + targets) + targets * features > routing.MAX_WIDE_NUMBERS or lanes_idle:
        return None
    from .wide import WideRecord

    job, solution = describe(replace(problem, X=problem.X.mT, y=problem.y.mT), LayoutRecord()), Solution.empty(problem)
    direct_output(job, solution)
    job.noise = summation_noise(features / 32)
    record = WideRecord(job)
    record.allot(features, targets)
    run_groups("wide.fit_wide", record, record.job, cost, record.job.at.size)
    return solution, not record.job.unsettled


def moments(problem: Problem) -> Moments:
    passes = RowPasses(problem)
    passes.find_shifts()
    passes.sum_rows()
    at, (products, rows) = passes.job.at, passes.totals()
    targets = torch.arange(at.terms, at.columns, device="cpu")
    squares = products[:, targets, targets.clamp(max=at.gram_columns)]
    shift = passes.estimates[:, 1 : at.columns]
    return Moments(products[:, : at.columns, : at.terms], squares, shift, rows, passes.job.noise)


def residual_products(problem: Problem, shift: Tensor, coef: Tensor) -> Tensor:
    passes = RowPasses(problem)
    at = passes.job.at
    passes.estimates[:, 1:] = torch.cat([shift, coef.flatten(1)], 1)
    passes.job.refinement = 1
    passes.sum_rows()
    return passes.totals(at.terms)[0][:, : at.targets, : at.terms]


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
    from .elimination import EliminationRecord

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


def project(problem: Problem, projector: Projector) -> tuple[Solution, bool]:
    from .projection import MAX_HEIGHT, ProjectionRecord, multiply_for

    lines, targets, in_place = problem.features + 1, problem.targets, problem.y.stride(-1) == 1
    blocks = -(-lines // MAX_HEIGHT)
    height = -(-lines // blocks)
    # Long runs of memory: across the targets if they are adjacent, and otherwise down the rows.
    width, tile_rows = (128, 16) if in_place else (16, 128)
    width = 2 * max(1, min(width, targets * problem.count // (4 * threads.available() * LANES), targets // LANES) // 2)
    job, solution = describe(replace(problem, X=problem.y), LayoutRecord()), Solution.empty(problem)
    job.x.column_step *= LANES
    direct_output(job, solution)
    solution.flat().centre.copy_(projector.centre)
    record = ProjectionRecord(job, lines=blocks * height, height=height, width=width, in_place=in_place)
    record.allot(problem.features, targets, tile_rows)
    record.strips = -(-targets // (width * LANES))
    record.multiply = multiply_for(problem.y.dtype if in_place else torch.float64, height).address
    arrays = dict(
        matrix=torch.nn.functional.pad(projector.matrix.mT, (0, record.lines - lines)).contiguous(),
        weights=projector.weights.contiguous(),
        centre=projector.centre.double().contiguous(),
        facts=torch.stack([projector.anchor, projector.rank, projector.rows], 1),
    )
    for name, array in arrays.items():
        setattr(record, name, array.data_ptr())
    cost = width * (problem.rows + 8) * (lines + 8)
    run("projection.project", record, job.count * record.strips, cost, record.job.at.size * LANES)
    return solution, not record.job.unsettled


def _refine_if_free(job: JobRecord, cost: int) -> None:
    if cost <= routing.FREE_REFINEMENT and not job.single:
        job.first_accuracy = 0.0
