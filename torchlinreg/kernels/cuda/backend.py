"""The primitives of `kernels.Backend` that have a kernel: allocate, and launch.

Nothing here waits for the GPU, once `guard` trusts a kernel. What it does not, and what the kernels do
not cover, goes to the portable back end.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ... import devices
from ...problem import Problem
from ...solution import Planes, Solution, solve_in_chunks
from ...summaries import Adjoint, Moments
from .. import portable
from ..portable import cholesky
from . import comparisons, guard, passes, shapes
from .fitting import Sums, residual_sums
from .guard import Unusable
from .operands import Lines, as_moments, describe, describe_data


def fused_cholesky(problem: Problem) -> tuple[Solution, bool] | None:
    if not _has_fit_kernel(problem):
        return None
    # Float64 keeps each problem's sums and its residuals' products, for the refinement.
    numbers_each = (
        0 if problem.dtype is torch.float32 else (problem.features + 2) * (problem.features + 2 * problem.targets + 1)
    )
    try:
        return solve_in_chunks(problem, numbers_each, lambda part: Sums(part).solution()), False
    except Unusable:
        return cholesky.solve(problem), False


def moments(problem: Problem) -> Moments:
    if _has_fit_kernel(problem):
        with suppress(Unusable):
            sums = Sums(problem)
            return as_moments(*sums.totals(), sums.noise)
    return portable.moments(problem)


def residual_products(problem: Problem, shift: Tensor, coef: Tensor) -> Tensor:
    if _has_fit_kernel(problem):
        with suppress(Unusable):
            return residual_sums(problem, Lines.of_tables(shift, coef))
    return portable.residual_products(problem, shift, coef)


def row_gradients(problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
    if _has_kernel(problem, shapes.MAX_PASS_FEATURES) and any(t is not None for t in out):
        (data, width), sizes = describe_data(problem), shapes.for_pass(problem.rows, problem.features)
        each = -(-problem.rows // sizes["T"])
        tables = Adjoint(*(part.expand(problem.count, *part.shape[1:]).contiguous() for part in adjoint))
        with suppress(Unusable):
            return guard.launch(
                partial(comparisons.row_gradients, problem, tables, out),
                passes.fill_gradients, problem.count * each, problem.device, *data, *tables, *out,
                problem.rows, each, problem.features // width, problem.targets, tables.fit.shape[1], V=width, **sizes,
            )  # fmt: skip
    portable.row_gradients(problem, adjoint, out)


def fused_evaluate(problem: Problem, planes: Planes, kind: str) -> tuple[Tensor, bool] | None:
    """Many models on one X are a matrix product, which torch does better."""
    targets, own_design = planes.coef.shape[-2], problem.X.shape[:-2] == problem.batch
    if kind in ("mse", "r2") or not (
        own_design and _has_kernel(replace(problem, targets=targets), shapes.MAX_PASS_FEATURES)
    ):
        return None
    out = torch.empty(problem.count, problem.rows, targets, dtype=problem.dtype, device=problem.device)
    ((x, y, _), width), sizes = describe_data(problem), shapes.for_pass(problem.rows, problem.features)
    lines, each = Lines.of_planes(*planes), -(-problem.rows // sizes["T"])
    with suppress(Unusable):
        guard.launch(
            partial(comparisons.values, problem, lines, out),
            passes.evaluate_rows, problem.count * each, problem.device, x, y if problem.targets else None,
            *(describe(problem, part) for part in lines), out, problem.rows, each, problem.features // width, targets,
            V=width, **sizes,
        )  # fmt: skip
        return out.reshape(*problem.shape, problem.rows, targets), False
    return None


def _has_fit_kernel(problem: Problem) -> bool:
    return _has_kernel(problem, shapes.max_features(devices.capability(problem.device)))


def _has_kernel(problem: Problem, max_features: int) -> bool:
    fits = 0 < problem.features <= max_features and 0 < problem.targets <= shapes.MAX_TARGETS
    return fits and problem.rows > 0 and problem.count > 0
