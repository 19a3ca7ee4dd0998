"""Launch the kernels of a fit: the sums of the rows, the solve and the refinement. Any may raise `guard.Unusable`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.solution import UNSETTLED, Solution
from ...problem.tolerances import summation_noise
from . import comparisons, guard, sampling, shapes
from .device import lanes, passes, tiles
from .operands import LOAD_BYTES, Fits, Operand, Totals, describe, describe_data, describe_each, describe_flat

Launch = Callable[..., None]


class Sums:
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
        """One launch, or three where the rows are split. Float64 takes two or three more, to refine what needs it."""
        problem, solution = self.problem, Solution.empty(self.problem)
        ridges = problem.ridges().contiguous() if problem.penalty.has_ridge else None
        final = problem.dtype is torch.float32
        if self.segments == 1 and final:
            self._launch(partial(comparisons.solutions, problem, solution, self.noise), ridges, solution, None)
            return solution
        if self.segments == 1:
            totals = self.totals(ridges, solution)
        else:
            totals = self.totals()
            compare = partial(comparisons.solutions, problem, solution, self.noise, totals)
            self._solve(partial(guard.launch, compare), totals, ridges, None, solution)
        if not final:
            self._refine(totals, ridges, solution.flat())
        return solution

    def totals(self, ridges: Tensor | None = None, solution: Solution | None = None) -> Totals:
        """Each problem's block of sums, and its shift. Unless the rows are split, it can fill in a `solution` too."""
        problem = self.problem
        blocks = torch.empty(problem.count, self.segments, *self.block, dtype=torch.float64, device=problem.device)
        shift = blocks.new_empty(problem.count, problem.features + problem.targets)

        def compare() -> guard.Comparisons:
            yield from comparisons.partial_moments(problem, blocks, shift, self.run, self.noise)
            if solution:
                yield from comparisons.solutions(problem, solution, self.noise, (blocks[:, 0], shift))

        self._launch(compare, ridges, solution, (blocks, shift))
        return _added_up(blocks), shift

    def _refine(self, totals: Totals, ridges: Tensor | None, solution: Solution) -> None:
        def refine_some(chosen: Tensor, products: Tensor, out: Solution) -> None:
            own_ridges = None if ridges is None else ridges[chosen]
            self._solve(guard.launch_unchecked, (totals[0][chosen], totals[1][chosen]), own_ridges, products, out)

        compare = partial(comparisons.refinements, self.problem, solution, self.noise, totals, refine_some)
        products = residual_sums(
            self.problem, Fits.of_predictor(solution.coef, solution.centre, solution.level), solution.counts
        )
        self._solve(partial(guard.launch, compare), totals, ridges, products, solution)

    def _solve(
        self, launch: Launch, totals: Totals, ridges: Tensor | None, products: Tensor | None, out: Solution
    ) -> None:
        problem = self.problem
        launch(
            tiles.solve_sums, len(totals[0]), problem.device, *totals, ridges, products, tuple(out),
            problem.features, problem.targets, self.noise, problem.cutoff, INTERCEPT=problem.intercept,
            FINAL=problem.dtype is torch.float32 or products is not None,
            STRICT=problem.compensated and products is not None,
            **shapes.for_solve(problem.features, problem.targets),
        )  # fmt: skip

    def _launch(self, compare: guard.Compare, ridges: Tensor | None, out: Solution | None, sums: Totals | None) -> None:
        problem, rows = self.problem, (self.problem.rows, self.run, self.segments)
        if self.shape.in_lanes:
            kernel, sizes, constants = lanes.fit_lanes, [problem.count, *rows], self.shape.constants
        else:
            kernel, sizes = tiles.fit_tiles, [*rows, problem.features // self.width, problem.targets]
            constants = self.shape.constants | {"SHORT": any(t and t[0].element_size() < 4 for t in self.data)}
        guard.launch(
            compare, kernel, self.groups * self.segments, problem.device,
            *self.data, self._anchors(), ridges, out and tuple(out), sums, *sizes, self.noise, problem.cutoff,
            V=self.width, INTERCEPT=problem.intercept, OMIT=int(problem.omit), FINAL=sums is None, **constants,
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


def residual_sums(problem: Problem, fits: Fits, counts: Tensor | None = None) -> Tensor:
    """`Backend.residual_products`. With a solution's `counts`, it is undefined for the targets that are settled."""
    sizes = shapes.for_pass(problem.rows, problem.features)
    programs, step, terms = problem.count * problem.targets, sizes["T"], 1 + problem.features
    most = problem.work_space // (programs * terms)
    run, _ = shapes.split_rows(problem.rows, problem.features, programs * sizes["num_warps"], step, step, most)

    def by_segment(launch: Launch, part: Problem, fits: Fits, counts: Tensor | None) -> Tensor:
        (data, width), segments = describe_data(part), -(-part.rows // run)
        sums = fits.slopes.new_empty(problem.count, segments, problem.targets, terms)
        launch(
            passes.sum_residuals, programs * segments, problem.device, *data, *map(describe_flat, fits), counts, sums,
            part.rows, run, segments, problem.features // width, problem.targets,
            V=width, OMIT=int(problem.omit), **sizes,
        )  # fmt: skip
        return sums

    def compare() -> guard.Comparisons:
        """At the solution the products are all but 0, which would show nothing. So try half the slopes."""
        probe, length = fits._replace(slopes=_same_layout(fits.slopes).div_(2)), sampling.SAMPLES // 2 * run
        unsettled = None if counts is None else torch.full_like(counts, UNSETTLED)
        for start in {0, max(0, problem.rows - length) // LOAD_BYTES * LOAD_BYTES}:  # the first rows and the last
            part = problem.row_range(slice(start, start + length))
            found = by_segment(guard.launch_unchecked, part, probe, unsettled)
            yield from comparisons.residual_sums(part, *probe.as_tables(), found, run)

    return _added_up(by_segment(partial(guard.launch, compare), problem, fits, counts))


def _same_layout(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment, for which Triton takes the same variant of a kernel."""
    whole = tensor.new_empty(0).set_(tensor.untyped_storage()).clone()
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _added_up(by_segment: Tensor) -> Tensor:
    """Torch adds the segments in a fixed tree."""
    return by_segment.sum(1) if by_segment.shape[1] > 1 else by_segment[:, 0]
