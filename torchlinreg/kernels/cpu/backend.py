"""The primitives of `kernels.Backend`: choose a kernel and its sizes, allocate, and launch."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...problem import CHUNK, Problem
from ...solution import Solution
from ...summaries import Elimination, Moments, Projector, Triangle
from ...tolerances import summation_noise
from .. import portable, routing, threads
from .describe import describe, direct_output, specialise
from .job import JobRecord, LayoutRecord, layout, round_up
from .schedule import run, task_size
from .simd import BLOCK, LANES

# A tile this large (32 KB with 8 lanes) stays in the first-level cache.
TILE_VECTORS = 256
# With many columns it cannot; then long tiles make up for loading and storing the sums.
LONG_TILE = 64
# One task sums at most this many rows, where memory allows, to bound the rounding.
_SEGMENT_ROWS = 64 * LONG_TILE * LANES


def fused_cholesky(problem: Problem) -> tuple[Solution, bool] | None:
    count, features = problem.count, problem.features
    at = _layout(problem, problem.rows)
    cost = _cost(at, problem.rows)
    if problem.rows <= routing.MAX_LANE_ROWS and features <= routing.MAX_LANE_FEATURES:
        if cost <= routing.LAUNCH_COST:
            return _fit_batch(problem, at, cost)
        # Idle lanes and threads cost as much as busy ones.
        team = threads.available()
        in_batch = math.ceil(count / LANES / team) * cost
        if in_batch <= 1.25 * count / LANES / team * cost + routing.LAUNCH_COST:
            return _fit_batch(problem, at, cost)
    if features > (routing.MAX_LONE_FEATURES if count < LANES else routing.MAX_LANE_FEATURES):
        return None
    numbers_each = at.tables + at.gram_rows * at.gram_step * -(-problem.rows // _SEGMENT_ROWS)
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
    _refine_if_free(job, cost * -(-job.count // LANES))
    _run_groups("batch.fit_batch", job, cost)
    return solution, not job.unsettled


def _fit_tall(problem: Problem) -> tuple[Solution, bool]:
    passes, solution = _RowPasses(problem), Solution.empty(problem)
    job, at = passes.job, passes.job.at
    direct_output(job, solution)
    _refine_if_free(job, _cost(at, problem.rows // LANES) * job.count)
    groups = -(-job.count // LANES)
    states = _doubles(groups * at.tables * LANES)
    job.states = states.data_ptr()
    passes.find_shifts()
    while not job.refinement or job.hopeful:
        job.unsettled = job.hopeful = 0
        passes.sum_rows()
        run("tall_solve.solve_sums", job, groups, _cost(at, job.segments * LANES), 0)
        job.refinement += 1
    return solution, not job.unsettled


def moments(problem: Problem) -> Moments:
    passes = _RowPasses(problem)
    passes.find_shifts()
    passes.sum_rows()
    at, (products, rows) = passes.job.at, passes.totals()
    targets = torch.arange(at.terms, at.columns, device="cpu")
    squares = products[:, targets, targets.clamp(max=at.gram_columns)]
    shift = passes.estimates[:, 1 : at.columns]
    return Moments(products[:, : at.columns, : at.terms], squares, shift, rows, passes.job.noise)


def residual_products(problem: Problem, shift: Tensor, coef: Tensor) -> Tensor:
    passes = _RowPasses(problem)
    at = passes.job.at
    passes.estimates[:, 1:] = torch.cat([shift, coef.flatten(1)], 1)
    passes.job.refinement = 1
    passes.sum_rows()
    return passes.totals(at.terms)[0][:, : at.targets, : at.terms]


def triangle(problem: Problem) -> Triangle:
    features, count = problem.features, problem.count
    at = _layout(problem, problem.rows)
    cost = 4 * _cost(at, problem.rows)
    lanes_idle = count < LANES // 2 and cost > 10 * routing.LAUNCH_COST
    if features > routing.MAX_HOUSEHOLDER_FEATURES or lanes_idle:
        return portable.triangle(problem)
    job = describe(problem, at)
    out, totals = _doubles(count, features + 2, at.columns - 1), _doubles(count, 3)
    job.sums, job.estimates = out.data_ptr(), totals.data_ptr()
    _run_groups("householder.reduce_batch", job, cost)
    weight, pair_weight, rows = totals.unbind(1)
    return Triangle(out[:, :-2], out[:, -2], out[:, -1], weight, pair_weight, rows.long())


def least_norm(small: Elimination) -> tuple[Tensor, Tensor]:
    from .elimination import EliminationRecord

    small = Elimination(*(part.contiguous() for part in small))
    (count, rows, columns), features = small.factor.shape, small.floors.shape[1]
    coef = _doubles(count, columns - features, features)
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
    from .projection import strip_layout

    # Long runs of memory: across the targets if they are adjacent, and otherwise down the rows.
    vectors, tile_rows = (30, 16) if problem.y.stride(-1) == 1 else (BLOCK, 128)
    at = strip_layout(problem.features, problem.targets, vectors, tile_rows)
    job, solution = describe(replace(problem, X=problem.y), at), Solution.empty(problem)
    job.x.column_step *= LANES
    direct_output(job, solution)
    solution.flat().centre.copy_(projector.centre)
    matrix, weights = projector.matrix.contiguous(), projector.weights.contiguous()
    facts = torch.stack([projector.anchor, projector.rank, projector.rows], 1)
    job.estimates, job.sums, job.states = matrix.data_ptr(), weights.data_ptr(), facts.data_ptr()
    job.segments = -(-problem.targets // (vectors * LANES))
    run(
        "projection.project",
        job,
        job.count * job.segments,
        vectors * (problem.rows + 8) * (at.terms + 8),
        at.size * LANES,
    )
    return solution, not job.unsettled


class _RowPasses:
    """The launches of `tall`, and the arrays that they share."""

    def __init__(self, problem: Problem) -> None:
        count, rows, team = problem.count, problem.rows, threads.available()
        at = _layout(problem, -(-rows // LANES))
        self.job = job = describe(problem, at)
        size, tile = at.gram_rows * at.gram_step + 1, at.tile_rows * LANES
        self.cost = _cost(at, -(-rows // LANES), solve=False)
        if self.cost * count > routing.NARROW_COST:
            specialise(job, problem, down_rows=True)
        # Enough tasks to keep the team busy, each short enough to sum accurately, as memory allows.
        wanted = -(-min(4 * team, self.cost * count // routing.THREAD_COST) // count) if team > 1 else 1
        segments = max(min(wanted, rows // (2 * tile)), -(-rows // _SEGMENT_ROWS))
        segments = max(1, min(round_up(segments, team) if segments > 1 else 1, 2 * CHUNK // (count * size)))
        job.segment_rows = round_up(max(1, -(-rows // segments)), LANES)
        job.segments = max(1, -(-rows // job.segment_rows))
        job.bands = max(1, min(-(-team // (count * job.segments)), at.terms // 32))
        job.noise = summation_noise(job.segment_rows / tile + job.segments)
        self.sums = _doubles(count, job.segments, size)
        self.estimates = _doubles(count, at.columns + at.targets * at.terms)
        job.sums, job.estimates = self.sums.data_ptr(), self.estimates.data_ptr()

    def find_shifts(self) -> None:
        run(
            "tall.find_shifts",
            self.job,
            self.job.count,
            16 * self.job.shift_rows * self.job.at.columns,
            self.job.at.size * LANES,
        )

    def sum_rows(self) -> None:
        job = self.job
        if job.refinement:
            job.bands = 1
        parts = job.segments * job.bands
        run("tall.sum_rows", job, job.count * parts, self.cost / parts, job.at.size * LANES)

    def totals(self, first: int = 0) -> tuple[Tensor, Tensor]:
        """The lines of products from `first` on, and the counts of rows."""
        step = self.job.at.gram_step
        sums = self.sums[..., first * step :].sum(1)
        return sums[:, :-1].unflatten(1, (-1, step)), sums[:, -1].long()


def _layout(problem: Problem, rows: int) -> LayoutRecord:
    columns = problem.features + 1 + problem.targets
    longest = TILE_VECTORS // columns // 8 * 8 if columns <= 16 else LONG_TILE
    return layout(problem.features, problem.targets, max(8, min(longest, LONG_TILE, round_up(rows, 8))))


def _cost(at: LayoutRecord, rows: int, solve: bool = True) -> int:
    """The work on `rows` rows in each lane, in the units of `routing`."""
    products = (at.terms // 2 + at.targets) * at.terms + 8 * at.columns
    return products * (rows + solve * (at.terms + 16)) + 1


def _run_groups(name: str, job: JobRecord, cost: int) -> None:
    job.task_size = size = task_size(job.count, cost / LANES, LANES) if job.count > LANES else LANES
    run(name, job, -(-job.count // size), cost * size // LANES, job.at.size * LANES)


def _refine_if_free(job: JobRecord, cost: int) -> None:
    if cost <= routing.FREE_REFINEMENT and not job.single:
        job.first_accuracy = 0.0


def _doubles(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float64, device="cpu")
