"""The primitives of `kernels.Backend` that have a kernel: allocate, and launch.

Nothing here waits for the GPU, once `guard` trusts a kernel. What it does not, and what the kernels do
not cover, goes to the portable back end.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ... import devices
from ...problem import Problem
from ...solution import Planes, Solution
from ...summaries import Adjoint, Moments
from ...tolerances import summation_noise
from .. import portable
from ..portable import cholesky
from . import comparisons, guard, lanes, passes, shapes, tiles
from .guard import Unusable
from .operands import Operand, as_moments, describe, describe_data, describe_each


def fused_cholesky(problem: Problem) -> tuple[Solution, bool] | None:
    """One launch, or three where the rows are split. Float64 needs a refinement, and is not fused."""
    if problem.dtype is not torch.float32 or not _has_fit_kernel(problem):
        return None
    try:
        return _Sums(problem).solution(), False
    except Unusable:
        return cholesky.solve(problem), False


def moments(problem: Problem) -> Moments:
    if _has_fit_kernel(problem):
        with suppress(Unusable):
            sums = _Sums(problem)
            return as_moments(*sums.totals(), sums.noise)
    return portable.moments(problem)


def residual_products(problem: Problem, shift: Tensor, coef: Tensor) -> Tensor:
    if _has_fit_kernel(problem):
        with suppress(Unusable):
            return _sum_residuals(problem, shift.contiguous(), coef.contiguous())
    return portable.residual_products(problem, shift, coef)


def _sum_residuals(problem: Problem, shift: Tensor, coef: Tensor) -> Tensor:
    (data, width), sizes = describe_data(problem), shapes.for_pass(problem.rows, problem.features)
    programs, step, most = problem.count * problem.targets, sizes["T"], problem.work_space // coef.numel()
    run, segments = shapes.split_rows(problem.rows, problem.features, programs * sizes["num_warps"], step, step, most)

    def by_segment(launch: Callable[..., None], coef: Tensor) -> Tensor:
        sums = coef.new_empty(problem.count, segments, *coef.shape[1:])
        launch(
            passes.sum_residuals, programs * segments, problem.device, *data, shift, coef, sums,
            problem.rows, run, segments, problem.features // width, problem.targets,
            V=width, OMIT=int(problem.omit), **sizes,
        )  # fmt: skip
        return sums

    def compare() -> guard.Comparisons:
        """At the solution the products are all but 0, which would show nothing. So this takes half of it."""
        return comparisons.residual_sums(problem, shift, coef / 2, by_segment(guard.launch_unchecked, coef / 2), run)

    return by_segment(partial(guard.launch, compare), coef).sum(1)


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
    lines, own_design = planes.coef.shape[-2], problem.X.shape[:-2] == problem.batch and planes.centre.shape[-2] == 1
    if (
        kind in ("mse", "r2")
        or not own_design
        or not _has_kernel(replace(problem, targets=lines), shapes.MAX_PASS_FEATURES)
    ):
        return None
    out = torch.empty(problem.count, problem.rows, lines, dtype=problem.dtype, device=problem.device)
    for place, part in problem.chunks(8 * lines * (problem.features + 2)):
        coef, centre, level = (part.take(t).expand(part.count, -1, -1) for t in planes)
        origin, fit = torch.cat([centre[:, 0], level[..., 0]], 1), torch.cat([level[..., 1:], coef], -1)
        ((x, y, _), width), sizes = describe_data(part), shapes.for_pass(part.rows, part.features)
        each = -(-part.rows // sizes["T"])
        try:
            guard.launch(
                partial(comparisons.values, part, origin, fit, out[place]),
                passes.evaluate_rows, part.count * each, part.device, x, y if part.targets else None,
                origin.contiguous(), fit.contiguous(), out[place], part.rows, each, part.features // width, lines,
                V=width, **sizes,
            )  # fmt: skip
        except Unusable:
            return None
    return out.reshape(*problem.shape, problem.rows, lines), False


def _has_fit_kernel(problem: Problem) -> bool:
    return _has_kernel(problem, shapes.max_features(devices.capability(problem.device)))


def _has_kernel(problem: Problem, max_features: int) -> bool:
    fits = 0 < problem.features <= max_features and 0 < problem.targets <= shapes.MAX_TARGETS
    return fits and problem.rows > 0 and problem.count > 0


class _Sums:
    """The pass that sums the moments, with each problem's rows split into segments."""

    def __init__(self, problem: Problem) -> None:
        self.problem, (self.data, self.width) = problem, describe_data(problem)
        self.shape = shape = shapes.for_moments(problem.rows, problem.features, problem.targets)
        self.groups = -(-problem.count // shape.problems)
        self.block = 1 + problem.features + problem.targets, problem.features + 2
        most = problem.work_space // (problem.count * self.block[0] * self.block[1])
        warps = self.groups * shape.constants["num_warps"]
        self.run, self.segments = shapes.split_rows(
            problem.rows, problem.features, warps, shape.step, shape.chains, most
        )
        # As in the portable back end: terms added one by one may all round the same way.
        self.noise = summation_noise((self.run / shape.chains) ** 2 / 64)

    def solution(self) -> Solution:
        problem, solution = self.problem, Solution.empty(self.problem)
        ridges = describe_each(problem.ridges()) if problem.has_ridge else None
        if self.segments == 1:
            self._launch(partial(comparisons.solutions, problem, solution), ridges, tuple(solution), None)
            return solution
        totals, shift = self.totals()
        guard.launch(
            partial(comparisons.solutions, problem, solution, (totals, shift, self.noise)),
            tiles.solve_sums, problem.count, problem.device, totals, shift, ridges, tuple(solution),
            problem.features, problem.targets, self.noise, problem.cutoff,
            INTERCEPT=problem.intercept, **shapes.for_solve(problem.features, problem.targets),
        )  # fmt: skip
        return solution

    def totals(self) -> tuple[Tensor, Tensor]:
        """Each problem's block of sums, and its shift. Torch adds the segments in a fixed tree."""
        problem = self.problem
        blocks = torch.empty(problem.count, self.segments, *self.block, dtype=torch.float64, device=problem.device)
        shift = blocks.new_empty(problem.count, problem.features + problem.targets)
        compare = partial(comparisons.partial_moments, problem, blocks, shift, self.run, self.noise)
        self._launch(compare, None, None, (blocks, shift))
        return blocks.sum(1) if self.segments > 1 else blocks[:, 0], shift

    def _launch(
        self, compare: guard.Compare, ridges: Operand | None, out: Operand | None, sums: Operand | None
    ) -> None:
        problem, rows = self.problem, (self.problem.rows, self.run, self.segments)
        if self.shape.in_lanes:
            kernel, sizes, constants = lanes.fit_lanes, [problem.count, *rows], self.shape.constants
        else:
            kernel, sizes = tiles.fit_tiles, [*rows, problem.features // self.width, problem.targets]
            constants = self.shape.constants | {"SHORT": any(t and t[0].element_size() < 4 for t in self.data)}
        guard.launch(
            compare, kernel, self.groups * self.segments, problem.device,
            *self.data, self._anchors(), ridges, out, sums, *sizes, self.noise, problem.cutoff,
            V=self.width, INTERCEPT=problem.intercept, OMIT=int(problem.omit), **constants,
        )  # fmt: skip

    def _anchors(self) -> Operand | None:
        """The row to shift by: the heaviest, or where NaN drops rows the first that is left."""
        problem = self.problem
        if not problem.intercept or (problem.weights is None and not problem.omit):
            return None
        if problem.weights is not None and not problem.omit:
            weights = problem.weights.view(torch.uint8) if problem.weights.dtype is torch.bool else problem.weights
            # argmax has no kernel for the wider unsigned types.
            if problem.index is None and (weights.dtype.is_signed or weights.dtype is torch.uint8):
                return describe(problem, weights.argmax(-2, keepdim=True))
        anchors = torch.empty(problem.count, dtype=torch.int64, device=problem.device)
        guard.launch(
            partial(comparisons.anchors, problem, anchors),
            passes.find_anchors, problem.count, problem.device, *self.data, anchors,
            problem.rows, problem.features // self.width, problem.targets,
            Q=1, V=self.width, OMIT=int(problem.omit), **shapes.for_pass(problem.rows, problem.features),
        )  # fmt: skip
        return describe_each(anchors)
