"""Launch and check the kernels for `residual_products` where a row is too long for one program's registers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...problem import Problem
from . import guard, shapes
from .device.long_rows import sum_columns, weigh_residuals
from .guard import Comparison
from .operands import describe_data
from .sampling import is_informative, sampled_runs, to_rounding

# Either side of a tile is at least a cache line of float32 long, so that X may lie by rows or by columns.
TILE = dict(T=16, P=64, num_warps=4)


def long_residual_sums(problem: Problem, shift: Tensor, coef: Tensor) -> Tensor:
    count, rows, features, targets = problem.count, problem.rows, problem.features, problem.targets
    shift, coef = shift.double().expand(count, -1).contiguous(), coef.contiguous()
    (data, width), tile = describe_data(problem), TILE["T"]
    tiles, blocks = -(-rows // tile), -(-features // TILE["P"])
    residuals = coef.new_empty(count, targets, rows)
    guard.launch(
        partial(_compare_residuals, problem, shift, coef, residuals),
        weigh_residuals, count * tiles * targets, problem.device, *data, shift, coef, residuals,
        rows, tiles, features // width, targets, V=width, OMIT=int(problem.omit), **TILE,
    )  # fmt: skip

    programs, most = count * blocks * targets, problem.work_space // coef.numel()
    run, segments = shapes.split_rows(rows, 0, programs * TILE["num_warps"], tile, tile, most)
    sums = coef.new_empty(count, segments, targets, 1 + features)
    guard.launch(
        partial(_compare_sums, problem, shift, residuals, sums, run),
        sum_columns, programs * segments, problem.device, data[0], shift, residuals, sums,
        rows, run, segments, blocks, features // width, targets, V=width, **TILE,
    )  # fmt: skip
    return sums.sum(1) if segments > 1 else sums[:, 0]


def _compare_residuals(problem: Problem, shift: Tensor, coef: Tensor, residuals: Tensor) -> Iterator[Comparison]:
    tile = TILE["T"]
    promising = pad(is_informative(residuals).any(1), (0, -problem.rows % tile)).unflatten(1, (-1, tile)).any(2)
    for at, run, part in sampled_runs(problem, promising, tile):
        data, weights = part.load()
        X, y = (data - shift[at, None]).tensor_split([problem.features], 2)
        A, found = pad(X, (1, 0), value=1.0), residuals[at, :, run * tile : (run + 1) * tile].mT
        wanted, terms = y - A @ coef[at].mT, y.abs() + A.abs() @ coef[at].abs().mT
        yield to_rounding("residuals", found, weights * wanted, weights * terms)


def _compare_sums(
    problem: Problem, shift: Tensor, residuals: Tensor, sums: Tensor, length: int
) -> Iterator[Comparison]:
    """The sums of the residuals, and their products with the last columns."""
    last = slice(max(0, problem.features - 2 * TILE["P"]), problem.features)
    narrow = replace(problem, X=problem.X[..., last])
    for at, run, part in sampled_runs(narrow, is_informative(sums).flatten(2).any(2), length):
        lines = residuals[at, :, run * length : (run + 1) * length]
        X = (part.take(part.X) - shift[at, None, last]).where((lines != 0).any(1)[..., None], 0.0)
        A, found = pad(X, (1, 0), value=1.0), torch.cat([sums[at, run, :, :1], sums[at, run, :, 1:][..., last]], 2)
        yield to_rounding("products with the residuals", found, lines @ A, lines.abs() @ A.abs())
