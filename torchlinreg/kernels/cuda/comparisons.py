"""A few of each kernel's results beside the portable back end's, for `guard`.

Each reads a bounded number of rows: a few whole problems where one program took them whole, and
otherwise a few runs of rows. The allowed error of a sum is a share of the sum of its terms' magnitudes.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.solution import UNSETTLED, Solution
from ...problem.tolerances import RANGE
from .. import portable
from ..portable.cholesky import Iterate, NormalEquations
from .guard import Comparison
from .operands import Totals, as_moments
from .sampling import ROUNDING, SAMPLE_ROWS, choose, is_informative, magnitudes, sampled_runs, to_rounding

# How far two fits may differ, in the units of `docs/accuracy.md`: its promise, in float64 ten times over.
PROMISED = {torch.float32: 1e-6, torch.float64: 1e-12}
# Before its refinement a fit may be off by this many times the certificate's estimate.
ESTIMATES = 4
# A refinement is tried with a step of this share of the slopes.
SMALL_STEP = 1e-9


def solutions(problem: Problem, solution: Solution, noise: float, totals: Totals | None = None) -> Iterator[Comparison]:
    """Fits before any refinement, from the rows or from the kernel's own `totals`."""
    flat = solution.flat()
    normal, chosen = _normal_equations(problem, flat, noise, totals)
    return _fits(normal, normal.first(), Solution(*(t[chosen] for t in flat)), problem.dtype is torch.float32)


def refinements(
    problem: Problem,
    solution: Solution,
    noise: float,
    totals: Totals,
    refine: Callable[[Tensor, Tensor, Solution], None],
) -> Iterator[Comparison]:
    """A true step may be too small to see. So `refine` a copy of some fits, by products that ask for a larger one."""
    normal, chosen = _normal_equations(problem, solution, noise, totals)
    found = Solution(*(t[chosen] for t in solution))
    products = SMALL_STEP * torch.cat([(normal.weight * normal.centred[1]).sqrt()[..., None], normal.right], 2)
    if normal.ridge is not None:
        products[..., 1:] += normal.ridge[..., None] * found.coef
    wanted = normal.refined(found.coef, found.level[..., 1].clone(), products)
    found.rank.fill_(UNSETTLED)
    refine(chosen, products, found)
    return _fits(normal, wanted, found, True)


def _normal_equations(
    problem: Problem, found: Solution, noise: float, totals: Totals | None
) -> tuple[NormalEquations, Tensor]:
    """Of some problems for which the kernel has numbers, and their positions."""
    chosen = torch.tensor(choose(found.intercept.isfinite().any(1)), device=problem.device)
    part = problem.select(chosen)
    moments = as_moments(totals[0][chosen], totals[1][chosen], noise) if totals else portable.moments(part)
    return NormalEquations(part, moments._replace(noise=noise)), chosen


def _fits(normal: NormalEquations, iterate: Iterate, found: Solution, final: bool) -> Iterator[Comparison]:
    promised = PROMISED[normal.problem.dtype] * iterate.size.sqrt()
    error = promised.maximum(ESTIMATES * normal.contraction * iterate.step.sqrt())
    wanted = normal.solution(iterate, normal.usable & (iterate.size < RANGE) & (iterate.size > 1 / RANGE))
    return fits(found, wanted, error, normal.centred[0], normal.scales, normal.weight, final)


def fits(
    found: Solution, wanted: Solution, error: Tensor, squares: Tensor, scales: Tensor, weight: Tensor, final: bool
) -> Iterator[Comparison]:
    """The targets that `wanted` has settled. If the kernel's fits are `final`, only those that it has settled too.

    error: (b, K), allowed in the fitted values' norm.
    squares, scales: (b, D), the columns' centred squares and their norms about zero.
    """
    dtype = found.coef.dtype
    found, wanted = (Solution(*(t.double() for t in solution)) for solution in (found, wanted))
    tiny, eps = torch.finfo(dtype).tiny, torch.finfo(dtype).eps
    in_coef = error[..., None] / squares[:, None].sqrt() + tiny
    in_centre, in_mean = (norm / weight.sqrt() + tiny for norm in (PROMISED[dtype] * scales, error))
    in_intercept = in_mean + PROMISED[dtype] * wanted.level[..., 0].abs() + (in_coef * wanted.centre.abs()).sum(-1)
    # The centres may round apart, so the levels are compared as predictions at the wanted one.
    rise = ((wanted.centre - found.centre) * found.coef).sum(-1)
    offset = (found.level[..., 0] - wanted.level[..., 0]) + found.level[..., 1] + rise

    settled, rest = (wanted.rank > 0) & (found.rank > 0), "intercepts, centres or counts"
    both = (settled if final else wanted.rank > 0) & wanted.coef.isfinite().all(2)  # float32 may overflow
    yield Comparison("coefficients", found.coef[both], wanted.coef[both], in_coef[both])
    yield Comparison(rest, found.intercept[both], wanted.intercept[both], in_intercept[both])
    yield Comparison(rest, offset[both], wanted.level[both][:, 1], (in_mean + 4 * eps * in_intercept)[both])
    yield Comparison(rest, found.centre[both.any(1), 0], wanted.centre[both.any(1), 0], in_centre[both.any(1)])
    yield Comparison(rest, found.rank[settled], wanted.rank[settled], 0.0)
    yield Comparison(rest, found.counts[..., 1], wanted.counts[..., 1], 0.0)


def partial_moments(problem: Problem, blocks: Tensor, shift: Tensor, run: int, noise: float) -> Iterator[Comparison]:
    """`blocks` (b, segments, ...) are the sums of each `run` rows, about the kernel's own `shift`."""
    terms, squares = 1 + problem.features, blocks[:, :, 1 + problem.features :, -1]
    for at, segment, part in sampled_runs(problem, is_informative(squares).any(2), run):
        found = as_moments(blocks[at, segment], shift[at], noise)
        wanted = portable.moments(part, shift[at] * problem.intercept)
        norms = torch.cat([wanted.products.diagonal(0, 1, 2), wanted.squares], 1)
        norms = (norms + 1 / RANGE).sqrt().where(norms < RANGE, torch.inf)
        allowed = max(ROUNDING, 16 * noise) * norms[:, :, None] * norms[:, None]
        lower = found.products.tril(), wanted.products.tril(), allowed[..., :terms]
        by_lines = (t.tensor_split([1, terms], 1) for t in lower)
        yield from map(Comparison, ("weights", "products of X", "products of y"), *by_lines)
        yield Comparison("products of y", found.squares, wanted.squares, allowed.diagonal(0, 1, 2)[:, terms:])
        yield Comparison("weights", found.rows, wanted.rows, 0.0)
        if not problem.intercept:
            yield Comparison("weights", found.shift, torch.zeros_like(found.shift), 0.0)


def anchors(problem: Problem, found: Tensor) -> Iterator[Comparison]:
    """Each is the first row that is not absent, or else the last row. Only the rows just before it are read."""
    for position in choose(found < problem.rows - 1):
        stop = min(max(int(found[position]) + 1, 1), problem.rows)
        start = max(0, stop - SAMPLE_ROWS)
        weights = problem.select(range(position, position + 1)).row_range(slice(start, stop)).load()[1].flatten()
        first = (start + (weights == 0).cumprod(0).sum()).clamp(max=problem.rows - 1)
        yield Comparison("first rows", 1 + found[position], 1 + first, 0.0)


def residual_sums(problem: Problem, shift: Tensor, coef: Tensor, partial: Tensor, run: int) -> Iterator[Comparison]:
    """`partial` (b, segments, K, 1 + D) has `Backend.residual_products` of each `run` rows."""
    for at, segment, part in sampled_runs(problem, is_informative(partial).flatten(2).any(2), run):
        wanted = portable.residual_products(part, shift[at], coef[at])
        terms = portable.residual_products(magnitudes(part, shift[at]), torch.zeros_like(shift[at]), -coef[at].abs())
        yield to_rounding("products with the residuals", partial[at, segment], wanted, terms)
