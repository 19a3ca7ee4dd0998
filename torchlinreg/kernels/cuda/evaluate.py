"""Launch and check the kernel for predictions and residuals."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.solution import Predictor
from . import guard, shapes
from .device.evaluate import evaluate_rows
from .guard import Comparison, Unusable
from .operands import Lines, describe, describe_data
from .sampling import sampled_rows, to_rounding


def fused_evaluate(problem: Problem, predictor: Predictor, kind: str) -> tuple[Tensor, bool] | None:
    """Many models on one X are a matrix product, which torch does better."""
    targets, own_design = predictor.coef.shape[-2], problem.X.shape[:-2] == problem.batch
    if kind in ("mse", "r2") or not (
        own_design and shapes.has_kernel(replace(problem, targets=targets), shapes.MAX_PASS_FEATURES)
    ):
        return None
    out = torch.empty(problem.count, problem.rows, targets, dtype=problem.dtype, device=problem.device)
    ((x, y, _), width), sizes = describe_data(problem), shapes.for_pass(problem.rows, problem.features)
    lines, each = Lines.of_predictor(*predictor), -(-problem.rows // sizes["T"])
    with suppress(Unusable):
        guard.launch(
            partial(_compare, problem, lines, out),
            evaluate_rows, problem.count * each, problem.device, x, y if problem.targets else None,
            *(describe(problem, part) for part in lines), out, problem.rows, each, problem.features // width, targets,
            V=width, **sizes,
        )  # fmt: skip
        return out.reshape(*problem.shape, problem.rows, targets), False
    return None


def _compare(problem: Problem, lines: Lines, out: Tensor) -> Iterator[Comparison]:
    """The residuals, or without targets the predictions."""
    for at, rows, part in sampled_rows(problem, out):
        slopes, centre, base, offset = (part.take(t)[:, None] for t in lines)
        terms, base, offset = (part.take(part.X)[:, :, None] - centre) * slopes, base[..., 0], offset[..., 0]
        start, sign = (part.take(part.y) - base, -1) if problem.targets else (base, 1)
        wanted = start + sign * (offset + terms.sum(3))
        yield to_rounding("values", out[at, rows], wanted, start.abs() + offset.abs() + terms.abs().sum(3))
