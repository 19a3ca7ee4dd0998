"""Launch and check the kernel for `residual_products` in double-double arithmetic."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...problem import Problem, double_double
from ...problem.tolerances import EPS64, RANGE
from ..portable.products import compensated_products, residual_products
from . import guard, sampling, shapes
from .device.compensated import sum_compensated
from .operands import describe_data

# Two such sums agree to this share of their terms' magnitudes.
ROUNDING = 1e-26


def compensated_sums(problem: Problem, shift: Tensor, fit: Tensor) -> Tensor:
    (data, width), sizes = describe_data(problem), shapes.for_pass(problem.rows, problem.features)
    programs, step = problem.count * problem.targets, sizes["T"]
    most = problem.work_space // (2 * fit.numel())
    run, segments = shapes.split_rows(problem.rows, problem.features, programs * sizes["num_warps"], step, step, most)
    shift, fit = shift.expand(problem.count, -1).contiguous(), fit.contiguous()
    highs, lows = (fit.new_empty(problem.count, segments, *fit.shape[1:]) for _ in range(2))
    guard.launch(
        partial(_compare, problem, shift, fit, highs, lows, run),
        sum_compensated, programs * segments, problem.device, *data, shift, fit, highs, lows,
        problem.rows, run, segments, problem.features // width, problem.targets,
        V=width, OMIT=int(problem.omit), **sizes,
    )  # fmt: skip
    return highs[:, 0] if segments == 1 else double_double.total(highs, lows, 1)[0]


def _compare(
    problem: Problem, shift: Tensor, fit: Tensor, highs: Tensor, lows: Tensor, run: int
) -> Iterator[guard.Comparison]:
    for at, segment, part in sampling.sampled_runs(problem, sampling.is_informative(highs).flatten(2).any(2), run):
        wanted, wanted_low = compensated_products(part, shift[at], fit[at])
        terms = residual_products(sampling.magnitudes(part, shift[at]), torch.zeros_like(shift[at]), -fit[at].abs())
        gap = (highs[at, segment] - wanted) + (lows[at, segment] - wanted_low)
        # Near the solution the products are all but 0. What shows that the kernel works is how well they cancel.
        ulp = terms.abs() * EPS64
        allowed = (ROUNDING * terms.abs() + 1 / RANGE).where(wanted.isfinite() & (terms.abs() < RANGE), torch.inf)
        yield guard.Comparison("compensated products", ulp + gap, ulp, allowed)
