"""Go over a problem of one target in runs of rows, and fit a regression to rows that are made a run at a time.

An iterative fit computes a few numbers for each row. Taking a tall problem in runs bounds their memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..kernels.portable import cholesky
from ..problem import Omit, Problem, spans
from ..problem.solution import Predictor, Solution
from ..problem.statistics import Moments
from ..problem.triangle import Triangle, merge
from . import penalised
from .closed_form import orthogonal
from .penalised import small

# A run has at most one row for so many numbers of the work space. Where a CPU needs several runs, it takes shorter
# ones, which stay in its cache from one pass to the next.
ROW_NUMBERS, CACHED_ROW_NUMBERS = 4, 32
# A run whose sums of squares exceed the total's by more than this was summed about an outlier, and has lost digits.
MAX_CANCELLATION = 64.0


def chunks(problem: Problem, numbers_a_row: int) -> Iterator[tuple[slice, Problem]]:
    """As many problems at a time as fit into the work space. One that has several runs comes alone."""
    return problem.chunks(problem.rows * max(ROW_NUMBERS, numbers_a_row))


def is_one_run(problem: Problem) -> bool:
    return problem.rows * ROW_NUMBERS <= problem.work_space


def split(problem: Problem) -> list[Problem]:
    if is_one_run(problem):
        return [problem]
    numbers_a_row = ROW_NUMBERS if problem.on_gpu else CACHED_ROW_NUMBERS
    return [problem.row_range(rows) for rows in spans(problem.rows, numbers_a_row, problem.work_space)]


def row_weights(problem: Problem) -> Tensor | None:
    """The weights (b, n, 1) of `Problem.fetch`, which are 0 for an absent row, without a copy of X."""
    if not problem.is_weighted:
        return None
    if not problem.omit:  # then the data has no say
        problem = replace(problem.with_targets(problem.y[..., :0]), X=problem.X[..., :0], features=0)
    return torch.cat([weights for part in problem.row_chunks() if (weights := part.fetch()[2]) is not None], 1)


def gather(problem: Problem, encode: Callable[[Tensor], Tensor]) -> Problem:
    """The problems meant as a flat batch, with encoded targets and `row_weights`, both contiguous and float64.

    X keeps its dtype. It is a view wherever it may be larger than the work space.
    """
    if problem.count == 1:
        X = problem.only(problem.X)
    else:
        X = replace(problem.with_targets(problem.y[..., :0]), weights=None, omit=Omit.NOWHERE).fetch()[0]
    y = encode(problem.take(problem.y)).expand(problem.count, -1, -1).contiguous()
    return replace(
        problem, X=X if X.stride(0) else X[:1], y=y, weights=row_weights(problem),
        penalty=problem.penalty.map(problem.take), batch=(problem.count,), omit=Omit.NOWHERE, index=None,
    )  # fmt: skip


def select(gathered: Problem, positions: Tensor) -> Problem:
    """Some problems of a batch from `gather`, in the same form."""

    def pick(tensor: Tensor) -> Tensor:
        return tensor if len(tensor) == 1 else tensor.index_select(0, positions)

    weights = None if gathered.weights is None else pick(gathered.weights)
    X, y, penalty = pick(gathered.X), pick(gathered.y), gathered.penalty.map(pick)
    return replace(gathered, X=X, y=y, weights=weights, penalty=penalty, batch=(len(positions),))


def predict(gathered: Problem, predictor: Predictor) -> Tensor:
    """The scores (b, n, 1), in float64."""
    design = replace(gathered, y=gathered.y[..., :0], targets=0, weights=None, dtype=torch.float64)
    return kernels.backend_for(design).evaluate(design, predictor)


def fit(problem: Problem, runs: Callable[[], Iterable[Problem]], solver: str, start: Tensor | None = None) -> Solution:
    """The regression on all the rows that `runs` gives in place of `problem`'s. Only one run is alive at a time.

    The solver is "auto" or "cholesky". What has no answer is NaN. See `penalised.solve` for `start`.
    """
    solver = solver if problem.penalty.is_plain else "auto"
    if is_one_run(problem):
        (whole,) = runs()
        return penalised.solve(whole, solver, "propagate", start)
    backend = kernels.backend_for(problem)
    if solver == "cholesky":
        return cholesky.solve(
            problem,
            lambda _: reduce(_add_moments, map(backend.moments, runs())),
            lambda _, *fitted: reduce(torch.add, (backend.residual_products(run, *fitted) for run in runs())),
        )

    def triangle(some: Iterable[Problem]) -> Triangle:
        return reduce(lambda *both: merge(both, problem.count, problem.features), map(backend.triangle, some))

    evened = orthogonal.evened_rows(problem, lambda: triangle(map(Problem.evened, runs())))
    return small.solution_of(triangle(runs()), problem, backend, evened=evened)


def _add_moments(total: Moments, more: Moments) -> Moments:
    """About the shift of the first that has any rows."""
    terms, shift = total.products.shape[2], total.shift.where(total.rows[:, None] > 0, more.shift)
    move, sums = pad((more.shift - shift).where(more.rows[:, None] > 0, 0.0), (1, 0)), more.products[..., 0]
    moved_sums = sums + sums[:, :1] * move
    products = more.products + move[..., None] * sums[:, None, :terms] + moved_sums[..., None] * move[:, None, :terms]
    products, squares = total.products + products, more.squares + (move * (sums + moved_sums))[:, terms:]
    cancelled = more.products.diagonal(0, 1, 2) > MAX_CANCELLATION * products.diagonal(0, 1, 2)
    products.diagonal(0, 1, 2).masked_fill_(cancelled, math.nan)
    return Moments(products, total.squares + squares, shift, total.rows + more.rows, max(total.noise, more.noise))
