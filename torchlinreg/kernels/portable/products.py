"""The primitives that sum products of the columns [1, X - shift, y - shift] over the rows.

Each run of rows is written once in float64, and then multiplied in blocks: BLAS may add a block's
rows one by one, but `sum` adds the blocks in a tree.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...problem import Problem, spans
from ...problem import double_double as dd
from ...problem.statistics import Moments
from ...problem.tolerances import summation_noise
from ...runtime.pages import on_huge_pages

# Shorter blocks round less, but their products take as much memory as their rows.
MIN_BLOCK_ROWS = 64
# Double-double arithmetic has about so many arrays alive for each one of plain float64.
LIVE_ARRAYS = 4
# Float32 results have digits to spare. Past this many columns their blocks are so many times as long.
MANY_COLUMNS, LONGER_BLOCKS = 128, 4


def moments(problem: Problem, shift: Tensor | None = None) -> Moments:
    """About `shift` (b, D + K), or else about one from the first rows that have any weight."""
    terms, total = problem.features + 1, None
    noise = summation_noise(min(problem.rows, _block_rows(problem)) ** 2 / 64)
    may_move = shift is None and problem.intercept and problem.is_weighted
    for part in problem.row_chunks() if problem.rows else [problem]:
        X, y, weights = part.fetch()
        if shift is None:
            shift = _choose_shift(problem, X, y, weights)
        elif may_move and total:
            shift = shift.where(total.rows[:, None] > 0, _choose_shift(problem, X, y, weights))
        blocks = _shifted_blocks(problem, X, y, weights, shift)
        if problem.targets == 1:  # one more column of products costs less than a pass for the squares
            products = _products(blocks, blocks)
            products, squares = products[..., :terms], products[:, terms:, terms]
        else:
            products, squares = _products(blocks, blocks[..., :terms]), blocks[..., terms:].square().sum((1, 2))
        rows = X.new_full((len(X),), part.rows, dtype=torch.int64) if weights is None else weights.count_nonzero((1, 2))
        if total:
            products, squares, rows = total.products + products, total.squares + squares, total.rows + rows
        total = Moments(products, squares, shift, rows, noise)
    assert total
    return total


def residual_products(problem: Problem, shift: Tensor, coef: Tensor, compensated: bool = False) -> Tensor:
    if compensated:
        return compensated_products(problem, shift, coef)[0]
    products = torch.zeros_like(coef)
    for part in problem.row_chunks():
        blocks = _shifted_blocks(problem, *part.fetch(), shift)
        design, targets = blocks.split([problem.features + 1, problem.targets], -1)
        residuals = targets.flatten(1, 2).baddbmm(design.flatten(1, 2), coef.mT, alpha=-1)
        products += _products(residuals.view(targets.shape), design)
    return products


def compensated_products(problem: Problem, shift: Tensor, coef: Tensor) -> tuple[Tensor, Tensor]:
    """The high and low parts. The arrays of a run of rows are (b, rows, K, 1 + D)."""
    features, total = problem.features, (torch.zeros_like(coef), torch.zeros_like(coef))
    for rows in spans(problem.rows, LIVE_ARRAYS * coef.numel(), problem.work_space):
        data, weights = problem.row_range(rows).load()
        high, low = (t[:, :, None] for t in dd.two_sum(data, -shift[:, None]))
        terms = pad(high[..., :features], (1, 0), value=1.0), pad(low[..., :features], (1, 0))
        fitted = dd.total(*dd.multiply(terms, (-coef[:, None], 0.0)), 3)
        residuals = dd.two_sum(*dd.add((high[..., 0, features:], low[..., 0, features:]), fitted))
        weighted = [t[..., None] for t in dd.multiply(residuals, (weights, 0.0))]
        total = dd.two_sum(*dd.add(total, dd.total(*dd.multiply(weighted, terms), 1)))
    return total


def _choose_shift(problem: Problem, X: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
    """The heaviest row, so that a constant column becomes exactly 0. Float64 results are worth a pass for the mean."""
    shift = X.new_empty(len(X), 1, problem.features + problem.targets, dtype=torch.float64)
    if not (problem.intercept and problem.rows):
        return shift[:, 0].zero_()
    if weights is None:
        shift[..., : problem.features], shift[..., problem.features :] = X[:, :1], y[:, :1]
    else:
        heaviest, row = weights[..., 0].max(1)
        each = torch.arange(len(X), device=X.device)
        shift[:, 0, : problem.features], shift[:, 0, problem.features :] = X[each, row], y[each, row]
        shift.masked_fill_(heaviest[:, None, None] == 0, 0.0)
    if problem.dtype is torch.float64:
        rows = _shifted_blocks(problem, X, y, weights, shift[:, 0]).flatten(1, 2)
        weight, sums = (rows[..., :1].mT @ rows).tensor_split([1], 2)
        shift += (sums / weight).nan_to_num_(0.0, 0.0, 0.0)
    return shift[:, 0]


def _block_rows(problem: Problem) -> int:
    terms = problem.features + 1
    is_longer = terms > MANY_COLUMNS and problem.dtype is torch.float32
    return max(MIN_BLOCK_ROWS, terms * (LONGER_BLOCKS if is_longer else 1))


def _shifted_blocks(problem: Problem, X: Tensor, y: Tensor, weights: Tensor | None, shift: Tensor) -> Tensor:
    """sqrt(w) [1, X - shift, y - shift] as (b, blocks, rows of a block, 1 + D + K), with zeros for absent rows."""
    (count, rows, features), targets = X.shape, y.shape[2]
    blocks = max(1, -(-rows // _block_rows(problem)))
    out = on_huge_pages(shift.new_empty(count, blocks, -(-rows // blocks), 1 + features + targets, dtype=torch.float64))
    data, padding = out.flatten(1, 2).tensor_split([rows], 1)
    padding.zero_()
    constant, *places = data.split([1, features, targets], 2)
    constant.fill_(1.0)
    origins = shift[:, None].double().split([features, targets], 2)
    for values, origin, place in zip((X, y), origins, places, strict=True):
        torch.sub(values if values.is_floating_point() else values.double(), origin, out=place)
    if weights is not None:
        data.masked_fill_(weights == 0, 0.0).mul_(weights.sqrt())
    return out


def _products(left: Tensor, right: Tensor) -> Tensor:
    """left^T right for each problem, from its blocks."""
    products = left.mT @ right
    return products[:, 0] if products.shape[1] == 1 else products.sum(1)
