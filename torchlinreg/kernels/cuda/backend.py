"""The primitives of `kernels.Backend` that have a kernel: allocate, and launch.

Nothing here waits for the GPU. What the kernels do not cover goes to the portable back end.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...problem import Problem
from ...solution import Planes, Solution
from ...summaries import Adjoint, Moments
from ...tolerances import summation_noise
from .. import portable
from . import lanes, passes, shapes, tiles
from .operands import Operand, describe, describe_data, describe_each

# Fused multiply-adds halve the work of the sums, and not every Triton has them on by default.
COMPILER_OPTIONS = {"enable_fp_fusion": True}


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **constants: int) -> None:
    """Run on the current stream of the data's device, which need not be the current device."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        kernel[(programs,)](*arguments, **constants, **COMPILER_OPTIONS)


def fused_cholesky(problem: Problem) -> tuple[Solution, bool] | None:
    """One launch, or three where the rows are split. Float64 needs a refinement, and is not fused."""
    if problem.dtype is not torch.float32 or not _has_kernel(problem):
        return None
    sums, solution = _Sums(problem), Solution.empty(problem)
    ridges = describe_each(problem.ridges()) if problem.has_ridge else None
    if sums.segments == 1:
        sums.launch(ridges, tuple(solution), None)
    else:
        launch(
            tiles.solve_sums, problem.count, problem.device, *sums.totals(), ridges, tuple(solution),
            problem.features, problem.targets, sums.noise, problem.cutoff,
            INTERCEPT=problem.intercept, **shapes.for_solve(problem.features, problem.targets),
        )  # fmt: skip
    return solution, False


def moments(problem: Problem) -> Moments:
    if not _has_kernel(problem):
        return portable.moments(problem)
    sums = _Sums(problem)
    totals, shift = sums.totals()
    return Moments(totals[..., :-1], totals[:, 1 + problem.features :, -1], shift, totals[:, 0, -1].long(), sums.noise)


def residual_products(problem: Problem, shift: Tensor, coef: Tensor) -> Tensor:
    if not _has_kernel(problem):
        return portable.residual_products(problem, shift, coef)
    (data, width), sizes = describe_data(problem), shapes.for_pass(problem.rows, problem.features)
    programs, step, most = problem.count * problem.targets, sizes["T"], problem.work_space // coef.numel()
    run, segments = shapes.split_rows(problem.rows, problem.features, programs * sizes["num_warps"], step, step, most)
    partial = coef.new_empty(problem.count, segments, *coef.shape[1:])
    launch(
        passes.sum_residuals, programs * segments, problem.device, *data, shift.contiguous(), coef.contiguous(),
        partial, problem.rows, run, segments, problem.features // width, problem.targets,
        V=width, OMIT=int(problem.omit), **sizes,
    )  # fmt: skip
    return partial.sum(1)


def row_gradients(problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
    if not _has_kernel(problem, shapes.MAX_PASS_FEATURES):
        return portable.row_gradients(problem, adjoint, out)
    (data, width), sizes = describe_data(problem), shapes.for_pass(problem.rows, problem.features)
    each = -(-problem.rows // sizes["T"])
    tables = (part.expand(problem.count, *part.shape[1:]).contiguous() for part in adjoint)
    launch(
        passes.fill_gradients, problem.count * each, problem.device, *data, *tables, *out,
        problem.rows, each, problem.features // width, problem.targets, adjoint.fit.shape[1], V=width, **sizes,
    )  # fmt: skip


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
        launch(
            passes.evaluate_rows, part.count * each, part.device, x, y if part.targets else None,
            origin.contiguous(), fit.contiguous(), out[place], part.rows, each, part.features // width, lines,
            V=width, **sizes,
        )  # fmt: skip
    return out.reshape(*problem.shape, problem.rows, lines), False


def _has_kernel(problem: Problem, max_features: int = shapes.MAX_FEATURES) -> bool:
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

    def launch(
        self, ridges: Operand | None, out: tuple[Tensor, ...] | None, partial: tuple[Tensor, ...] | None
    ) -> None:
        problem, rows = self.problem, (self.problem.rows, self.run, self.segments)
        if self.shape.in_lanes:
            kernel, sizes, constants = lanes.fit_lanes, [problem.count, *rows], self.shape.constants
        else:
            kernel, sizes = tiles.fit_tiles, [*rows, problem.features // self.width, problem.targets]
            constants = self.shape.constants | {"SHORT": any(t and t[0].element_size() < 4 for t in self.data)}
        launch(
            kernel, self.groups * self.segments, problem.device, *self.data, self._anchors(), ridges, out, partial,
            *sizes, self.noise, problem.cutoff,
            V=self.width, INTERCEPT=problem.intercept, OMIT=int(problem.omit), **constants,
        )  # fmt: skip

    def totals(self) -> tuple[Tensor, Tensor]:
        """Each problem's block of sums, and its shift. Torch adds the segments in a fixed tree."""
        problem = self.problem
        partial = torch.empty(problem.count, self.segments, *self.block, dtype=torch.float64, device=problem.device)
        shift = partial.new_empty(problem.count, problem.features + problem.targets)
        self.launch(None, None, (partial, shift))
        return partial.sum(1) if self.segments > 1 else partial[:, 0], shift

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
        launch(
            passes.find_anchors, problem.count, problem.device, *self.data, anchors,
            problem.rows, problem.features // self.width, problem.targets,
            Q=1, V=self.width, OMIT=int(problem.omit), **shapes.for_pass(problem.rows, problem.features),
        )  # fmt: skip
        return describe_each(anchors)
