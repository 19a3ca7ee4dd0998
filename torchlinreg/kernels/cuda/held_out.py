"""Launch and check the kernel for the squared errors of a ridge path."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ...problem import Omit, Problem
from ...problem.ridge_path import LeaveOneOut, RidgePath
from ...runtime import devices
from ..portable import held_out as portable
from . import guard, shapes
from .device.held_out import sum_held_out_errors
from .guard import Comparison, Unusable
from .operands import describe_data
from .sampling import is_informative, sampled_runs

# A program keeps the basis in shared memory, where a wider one would not fit. There cuBLAS takes over.
MAX_FEATURES = 64
# The ridges of a program: no side of a tensor-core product is shorter.
RIDGES = 16
# Padded features -> (rows of a tile, warps). Each warp has 16 rows of the products.
TILES = {16: (32, 2), 32: (64, 4), 64: (32, 4)}
# The kernel agrees with plain torch to this. It leaves room for a division by 1 - leverage, and for a condition number.
AGREEMENT = 1e-8


def held_out_errors(problem: Problem, path: RidgePath, one_out: LeaveOneOut | None = None) -> Tensor:
    widest = min(MAX_FEATURES, shapes.max_features(devices.capability(problem.device)))
    if 0 < problem.features <= widest and problem.omit is not Omit.IN_X_OR_Y:
        with suppress(Unusable):
            sums = _by_segment(problem, path, one_out)
            return sums.sum(1) if sums.shape[1] > 1 else sums[:, 0]
    return portable.held_out_errors(problem, path, one_out)


def _by_segment(problem: Problem, path: RidgePath, one_out: LeaveOneOut | None) -> Tensor:
    (count, ridges, rank), targets, (data, width) = path.filters.shape, problem.targets, describe_data(problem)
    padded, at_once = max(16, shapes.padded(problem.features)), 1 if targets == 1 else shapes.MAX_TARGETS
    (tile, warps), programs = TILES[padded], count * -(-ridges // RIDGES) * -(-targets // at_once)
    most = problem.work_space // (count * ridges * targets)
    run, segments = shapes.split_rows(problem.rows, problem.features, programs * warps, tile, tile, most)
    out = path.filters.new_empty(count, segments, ridges, targets)
    tables = [None if t is None else t.contiguous() for t in (*path, *(one_out or (None, None)))]
    guard.launch(
        partial(_compare, problem, path, one_out, out, run),
        sum_held_out_errors, programs * segments, problem.device, *data, *tables, out,
        problem.rows, run, segments, problem.features // width, targets, rank, ridges,
        P=padded, Q=at_once, R=RIDGES, T=tile, V=width, OMIT=int(problem.omit), num_warps=warps, num_stages=2,
    )  # fmt: skip
    return out


def _compare(
    problem: Problem, path: RidgePath, one_out: LeaveOneOut | None, sums: Tensor, run: int
) -> Iterator[Comparison]:
    """A residual is a difference, so its rounding is relative to y: to the residual of slopes of 0."""
    for at, segment, part in sampled_runs(problem, is_informative(sums[..., -1, 0]), run):
        own, own_one_out = RidgePath(*(t[at] for t in path)), one_out and LeaveOneOut(*(t[at] for t in one_out))
        wanted = portable.held_out_errors(part, own, own_one_out)
        # A ridge whose least 1 - leverage lies at the limit may be NaN on one side only.
        limit = own_one_out and own_one_out._replace(min_complement=own_one_out.min_complement * 1.01)
        terms = portable.held_out_errors(part, own._replace(cross=torch.zeros_like(own.cross)), limit)
        allowed = AGREEMENT * (wanted + (wanted * terms).sqrt()) + AGREEMENT**2 * terms
        yield Comparison("held-out errors", sums[at, segment], wanted, allowed)
