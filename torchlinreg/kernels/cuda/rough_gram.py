"""Launch and check the kernel for `Backend.rough_gram`.

It never merges rows: on a GPU the passes that this would add take longer than the products that it saves.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...problem import Omit, Problem
from ...problem.statistics import RoughMoments
from ...problem.tolerances import EPS32, EPS64, summation_noise
from ..portable.rough_gram import rough_gram as portable
from . import guard, sampling, shapes
from .device.rough import dither, sum_rough_products
from .operands import describe_data, describe_flat

# The columns of a block, those of the targets' tile, and the rows of a tile.
SIZES = dict(P=64, Q=16, T=16, num_warps=4)
# The split into TF32 parts leaves out so much of a product, and the tensor cores cut off its last digit.
SPLIT_NOISE = 4 * EPS32
# The square of the largest factor of `dither`.
EXCESS = (1 + 2.0**-10) ** 2


def rough_gram(problem: Problem, shift: Tensor, may_merge: bool) -> RoughMoments:
    count, features, targets = problem.count, problem.features, problem.targets
    if not (features and 0 < targets < SIZES["Q"] and problem.rows and count):
        return portable(problem, shift, may_merge)
    (x, y, w), width = describe_data(problem)
    if problem.omit:  # a program sees only a part of each row
        w = describe_flat(torch.cat([_weights(part) for part in problem.row_chunks()], 1))
    blocks, columns = -(-features // SIZES["P"]), 1 + features + targets
    pairs, most = blocks * (blocks + 1) // 2, 2 * problem.work_space // (count * columns * (1 + features))
    run, segments = shapes.split_rows(problem.rows, 0, count * pairs * SIZES["num_warps"], SIZES["T"], 1, most)
    shift, noise = shift.contiguous(), summation_noise(run / SIZES["T"]) * EPS32 / EPS64 + SPLIT_NOISE
    products = shift.new_zeros(count, segments, columns, 1 + features, dtype=torch.float32)
    totals = shift.new_empty(count, segments, 2 * columns + 1)
    try:
        guard.launch(
            partial(_compare, problem, shift, products, totals, run, noise),
            sum_rough_products, count * segments * pairs, problem.device, x, y, w, shift, products, totals,
            problem.rows, run, segments, pairs, features // width, targets,
            V=width, SINGLE=problem.dtype is torch.float32, **SIZES,
        )  # fmt: skip
    except guard.Unusable:
        return portable(problem, shift, may_merge)
    sums, squares, rows = totals.sum(1).split(columns, 1)
    # In float64 the factorisation does not depend on torch's TF32 setting.
    return RoughMoments(products.sum(1, dtype=torch.float64), sums, squares, rows[:, 0].long(), EXCESS, noise)


def _weights(problem: Problem) -> Tensor:
    weights = problem.fetch()[2]
    return problem.y.new_ones(problem.count, problem.rows, 1, dtype=torch.float64) if weights is None else weights


def _compare(
    problem: Problem, shift: Tensor, products: Tensor, totals: Tensor, run: int, noise: float
) -> Iterator[guard.Comparison]:
    columns = products.shape[2]
    for at, segment, part in sampling.sampled_runs(problem, sampling.is_informative(totals[..., -2]), run):
        X, y, _ = part.fetch()
        plain = replace(part, X=X, y=y, weights=(weights := _weights(part)), omit=Omit.NOWHERE, batch=(1,), index=None)
        factors = dither(torch.arange(part.rows, device=X.device) + segment * run).double()[:, None]
        dithered = portable(replace(plain, weights=weights * factors.square()), shift[at], False)
        wanted = portable(plain, shift[at], False)
        sums, squares, rows = totals[at, segment].split(columns, 1)
        norms = wanted.squares.sqrt()
        # Outside float32's range the products may be anything, and the solver knows.
        in_range = norms.where((norms > 1e-14) & (norms < 1e14) & (weights[weights > 0] > 1e-37).all(), torch.inf)
        allowed = 2 * noise * in_range[:, :, None] * in_range[:, None, : 1 + problem.features]
        yield guard.Comparison("float32 products", products[at, segment], dithered.products, allowed)
        yield sampling.to_rounding("sums", sums, wanted.sums, norms * norms[:, :1])
        yield sampling.to_rounding("squares", squares, wanted.squares, wanted.squares)
        yield guard.Comparison("rows", rows[:, 0], wanted.rows, 0.0)
