"""Launch and check the kernel for the squared errors of a ridge path."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.ridge_path import LeaveOneOut, RidgePath
from ...runtime import devices
from ..portable import held_out as portable
from . import guard, shapes
from .device.held_out import sum_held_out_errors
from .guard import Comparison, Unusable
from .operands import describe_data
from .sampling import ROUNDING, is_informative, magnitudes, sampled_runs

# A program keeps the basis in shared memory, where a wider one would not fit. There cuBLAS takes over.
MAX_FEATURES = 64
# Cards without float64 tensor cores multiply in registers, which a wider basis would overflow.
CARDS_WITHOUT_TENSOR_CORES, MAX_FEATURES_IN_REGISTERS = ((8, 6), (8, 7), (8, 9), (12, 0), (12, 1)), 16
# The ridges of a program: no side of a tensor-core product is shorter.
RIDGES = 16
# Padded features -> (rows of a tile, warps).
TILES = {16: (32, 2), 32: (64, 4), 64: (32, 4)}


def held_out_errors(problem: Problem, path: RidgePath, one_out: LeaveOneOut | None = None) -> Tensor:
    card = devices.capability(problem.device)
    widest = MAX_FEATURES_IN_REGISTERS if card in CARDS_WITHOUT_TENSOR_CORES else MAX_FEATURES
    if 0 < problem.features <= min(widest, shapes.max_features(card)):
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
    for at, segment, part in sampled_runs(problem, is_informative(sums[..., -1, 0]), run):
        own, own_one_out = RidgePath(*(t[at] for t in path)), one_out and LeaveOneOut(*(t[at] for t in one_out))
        wanted = portable.held_out_errors(part, own, own_one_out)
        yield Comparison("held-out errors", sums[at, segment], wanted, _rounding(part, own, own_one_out, wanted))


def _rounding(single: Problem, path: RidgePath, one_out: LeaveOneOut | None, errors: Tensor) -> Tensor:
    """How far two computations of `errors` may differ, from the sizes of the terms of residuals and leverages."""
    zeros = torch.zeros_like(path.shift)
    same_signs = RidgePath(zeros, -path.drift.abs(), path.basis.abs(), path.filters, -path.cross.abs())
    positive = magnitudes(single, path.shift), same_signs
    terms, allowed = portable.held_out_errors(*positive), torch.zeros_like(errors)
    if one_out:
        complements = portable.leverage_complements(single, path, one_out)
        least = complements.abs().amin(2, keepdim=True)
        leverage = (1 - portable.leverage_complements(*positive, one_out)).amax(2, keepdim=True)
        terms, allowed = terms / least.square(), ROUNDING * errors * leverage / least
        # Close to the limit, one side may be NaN and the other not.
        allowed.masked_fill_(complements.amin(2, keepdim=True) < 2 * one_out.min_complement[..., None], torch.inf)
    return allowed + ROUNDING * (errors.sqrt() * terms.sqrt() + ROUNDING * terms)
