"""Launch and check the kernel for the rows' gradients."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.statistics import Adjoint
from .. import portable
from . import guard, shapes
from .device.gradients import fill_gradients
from .guard import Comparison, Unusable
from .operands import describe_data
from .sampling import magnitudes, sampled_rows, to_rounding


def row_gradients(problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
    if shapes.has_kernel(problem, shapes.MAX_PASS_FEATURES) and any(t is not None for t in out):
        (data, width), sizes = describe_data(problem), shapes.for_pass(problem.rows, problem.features)
        each = -(-problem.rows // sizes["T"])
        tables = Adjoint(*(part.expand(problem.count, *part.shape[1:]).contiguous() for part in adjoint))
        with suppress(Unusable):
            return guard.launch(
                partial(_compare, problem, tables, out),
                fill_gradients, problem.count * each, problem.device, *data, *tables, *out,
                problem.rows, each, problem.features // width, problem.targets, tables.fit.shape[1], V=width, **sizes,
            )  # fmt: skip
    portable.row_gradients(problem, adjoint, out)


def _compare(problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> Iterator[Comparison]:
    given = next(t for t in out if t is not None)
    for at, rows, part in sampled_rows(problem, given):
        origin, fit, response = (t[at] for t in adjoint)
        found = [None if t is None else t[at, rows] for t in out]
        wanted = [None if t is None else torch.empty_like(t) for t in found]
        terms = [None if t is None else torch.empty_like(t, dtype=torch.float64) for t in found]
        portable.row_gradients(part, Adjoint(origin, fit, response), wanted)
        positive = Adjoint(torch.zeros_like(origin), -fit.abs(), response.abs())
        portable.row_gradients(magnitudes(part, origin), positive, terms)
        for name, ours, theirs, bound in zip(("X", "y", "the weights"), found, wanted, terms, strict=True):
            if ours is not None and theirs is not None and bound is not None:
                yield to_rounding(f"gradients of {name}", ours, theirs, bound)
