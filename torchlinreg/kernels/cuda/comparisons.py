"""A few of each kernel's results beside the portable back end's, for `guard`.

Each reads a bounded number of rows: a few whole problems where one program took them whole, and
otherwise a few runs of rows. The allowed error of a sum is a share of the sum of its terms' magnitudes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...problem import Problem
from ...solution import UNSETTLED, Solution
from ...summaries import Adjoint
from ...tolerances import RANGE
from .. import portable
from ..portable.cholesky import Iterate, NormalEquations
from .guard import Comparison
from .operands import Lines, Totals, as_moments

# So many problems, or runs of rows, are compared. A run of results for each row is this long.
SAMPLES, SAMPLE_ROWS = 8, 1024
# Two float64 sums of a few thousand terms agree to this, even if all terms round the same way.
ROUNDING = 1e-12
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
    chosen = torch.tensor(_choose(found.intercept.isfinite().any(1)), device=problem.device)
    part = problem.select(chosen)
    moments = as_moments(totals[0][chosen], totals[1][chosen], noise) if totals else portable.moments(part)
    return NormalEquations(part, moments._replace(noise=noise)), chosen


def _fits(normal: NormalEquations, iterate: Iterate, found: Solution, final: bool) -> Iterator[Comparison]:
    """The targets whose design has a certificate. If the kernel's fits are `final`, it must have certified them too."""
    dtype, size = normal.problem.dtype, iterate.size.sqrt()
    error = (PROMISED[dtype] * size).maximum(ESTIMATES * normal.contraction * iterate.step.sqrt())
    in_range = (iterate.size < RANGE) & (iterate.size > 1 / RANGE)
    wanted = Solution(*(t.double() for t in normal.solution(iterate, normal.usable & in_range)))
    found, tiny, eps = Solution(*(t.double() for t in found)), torch.finfo(dtype).tiny, torch.finfo(dtype).eps

    in_coef = error[..., None] / normal.centred[0][:, None].sqrt() + tiny
    in_centre, in_mean = (norm / normal.weight.sqrt() + tiny for norm in (PROMISED[dtype] * normal.scales, error))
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
    for at, segment, part in _runs(problem, _is_informative(squares).any(2), run):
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
    for position in _choose(found < problem.rows - 1):
        stop = min(max(int(found[position]) + 1, 1), problem.rows)
        start = max(0, stop - SAMPLE_ROWS)
        weights = problem.select(range(position, position + 1)).row_range(slice(start, stop)).load()[1].flatten()
        first = (start + (weights == 0).cumprod(0).sum()).clamp(max=problem.rows - 1)
        yield Comparison("first rows", 1 + found[position], 1 + first, 0.0)


def residual_sums(problem: Problem, shift: Tensor, coef: Tensor, partial: Tensor, run: int) -> Iterator[Comparison]:
    """`partial` (b, segments, K, 1 + D) has `Backend.residual_products` of each `run` rows."""
    for at, segment, part in _runs(problem, _is_informative(partial).flatten(2).any(2), run):
        wanted = portable.residual_products(part, shift[at], coef[at])
        terms = portable.residual_products(_magnitudes(part, shift[at]), torch.zeros_like(shift[at]), -coef[at].abs())
        yield _to_rounding("products with the residuals", partial[at, segment], wanted, terms)


def row_gradients(problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> Iterator[Comparison]:
    given = next(t for t in out if t is not None)
    for at, rows, part in _rows(problem, given):
        origin, fit, response = (t[at] for t in adjoint)
        found = [None if t is None else t[at, rows] for t in out]
        wanted = [None if t is None else torch.empty_like(t) for t in found]
        terms = [None if t is None else torch.empty_like(t, dtype=torch.float64) for t in found]
        portable.row_gradients(part, Adjoint(origin, fit, response), wanted)
        positive = Adjoint(torch.zeros_like(origin), -fit.abs(), response.abs())
        portable.row_gradients(_magnitudes(part, origin), positive, terms)
        for name, ours, theirs, bound in zip(("X", "y", "the weights"), found, wanted, terms, strict=True):
            if ours is not None and theirs is not None and bound is not None:
                yield _to_rounding(f"gradients of {name}", ours, theirs, bound)


def values(problem: Problem, lines: Lines, out: Tensor) -> Iterator[Comparison]:
    """The residuals, or without targets the predictions."""
    for at, rows, part in _rows(problem, out):
        slopes, centre, base, offset = (part.take(t)[:, None] for t in lines)
        terms, base, offset = (part.take(part.X)[:, :, None] - centre) * slopes, base[..., 0], offset[..., 0]
        start, sign = (part.take(part.y) - base, -1) if problem.targets else (base, 1)
        wanted = start + sign * (offset + terms.sum(3))
        yield _to_rounding("values", out[at, rows], wanted, start.abs() + offset.abs() + terms.abs().sum(3))


def _choose(promising: Tensor) -> list[int]:
    """Positions in the flattened mask, from its first to its last, each moved on to the next that is True."""
    mask = promising.flatten().view(torch.uint8)
    starts = {(len(mask) - 1) * i // (SAMPLES - 1) for i in range(SAMPLES)}
    return sorted(set(torch.stack([start + mask[start:].argmax() for start in starts]).tolist()))


def _is_informative(results: Tensor) -> Tensor:
    return results.isfinite() & (results != 0)


def _runs(problem: Problem, promising: Tensor, length: int) -> Iterator[tuple[slice, int, Problem]]:
    """Some of the runs (b, runs) of `length` rows: the problem's place, the run's number, and the run as a problem."""
    for position in _choose(promising):
        at, run = divmod(position, promising.shape[1])
        yield (
            slice(at, at + 1),
            run,
            problem.select(range(at, at + 1)).row_range(slice(run * length, (run + 1) * length)),
        )


def _rows(problem: Problem, results: Tensor) -> Iterator[tuple[slice, slice, Problem]]:
    """The same where each row has results (b, N, n), with the rows in place of the run's number."""
    length = min(problem.rows, SAMPLE_ROWS)
    promising = torch.nn.functional.pad(_is_informative(results[..., 0]), (0, -problem.rows % length))
    for at, run, part in _runs(problem, promising.unflatten(1, (-1, length)).any(2), length):
        yield at, slice(run * length, (run + 1) * length), part


def _magnitudes(single: Problem, origin: Tensor) -> Problem:
    """With |data - origin| as its data. Given lines of one sign, a primitive then sums its terms' magnitudes."""
    x_origin, y_origin = origin[:, None].tensor_split([single.features], 2)
    X, y = (single.take(single.X) - x_origin).abs(), (single.take(single.y) - y_origin).abs()
    weights = None if single.weights is None else single.take(single.weights)
    return replace(single, X=X, y=y, weights=weights, ridge=0.0, batch=(1,), index=None)


def _to_rounding(name: str, found: Tensor, wanted: Tensor, terms: Tensor) -> Comparison:
    """`terms` is the sum of the magnitudes. Where that has overflowed, a gradient's is 0."""
    dtype, wanted, terms = torch.finfo(found.dtype), wanted.to(found.dtype).double(), terms.abs()
    allowed = ROUNDING * terms + 2 * dtype.eps * wanted.abs() + max(dtype.tiny, 1 / RANGE)
    return Comparison(name, found, wanted, allowed.where(2 * terms >= wanted.abs(), torch.inf))
