"""Launch the kernel for predictions, residuals and scores."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from ....problem import Problem, edits
from ....problem.solution import Predictor
from ....runtime import plans, threads
from ....runtime.devices import CPU
from ....runtime.pages import on_huge_pages
from ... import routing
from ..evaluate import record as evaluation_job
from ..evaluate.edits import edit_check_for
from ..evaluate.record import OPERANDS, SUMS, EvaluationRecord
from ..simd.copying import copy_for
from ..simd.job import round_up
from ..simd.vector import LANES
from .describe import batch_steps, joined_axes
from .prepared import form_of
from .schedule import Launch, address_of_stage, new_doubles, task_size
from .sizes import place, vectors

# Of products taken straight from memory: so many results (8 KB) make a tile, and where lines share
# their rows, so many bytes of those stay in the cache.
TILE_RESULTS, SHARED_BYTES = 1024, 2**17
# The lines, rows and columns of a matrix product, which take 500 KB.
PRODUCT_TILE = 256, 12 * LANES, 120


def fused_evaluate(problem: Problem, predictor: Predictor, kind: str) -> tuple[Tensor, bool] | None:
    predictor = Predictor(*[t if t.stride(-1) == 1 else t.contiguous() for t in predictor])
    form = form_of(problem, (problem.X, problem.y, problem.weights, *predictor), kind, problem.index is None)
    plan = plans.remember(form, lambda: plan_evaluation(problem, predictor, kind, many_targets=True))
    return plan(problem.X, problem.y, problem.weights, *predictor, None) if plan else None


def plan_evaluation(problem: Problem, predictor: Predictor, kind: str, many_targets: bool) -> "EvaluationPlan | None":
    coef, centre, level = predictor
    contiguous = level.stride(-1) == 1 and (problem.features == 1 or coef.stride(-1) == centre.stride(-1) == 1)
    if not (contiguous and coef.dtype == centre.dtype == level.dtype and problem.index is None):
        return None
    return (
        EvaluationPlan(problem, predictor, kind, many_targets) if problem.count * problem.rows * coef.numel() else None
    )


def intercepts_like(level: Tensor) -> Tensor:
    """(B, K, 1), with the steps of the contiguous `intercept` that a plan may be given."""
    return torch.empty(size=(*level.shape[:-1], 1), dtype=level.dtype, device="meta")


def plan_edit_check(job: Any, coef: Tensor, steps: tuple[int, ...]) -> None:
    """`steps` lead from one fit to the next in the coef, centre, level and intercept."""
    features, item = coef.shape[-1], coef.itemsize
    packed = steps == (features * item, features * item, 2 * item, item) and features <= routing.MAX_PACKED_FEATURES
    packed &= coef.numel() >= routing.MIN_PACKED_ROWS * features
    job.any_edited = edit_check_for(coef.dtype, features * packed).address
    job.tolerance = edits.tolerance(coef.dtype, features)


class EvaluationPlan:
    """The launches for tensors that have the dtypes, shapes and strides of these.

    Given a contiguous `intercept` as well, it returns `EDITED` if the planes do not agree with that.
    """

    def __init__(self, problem: Problem, predictor: Predictor, kind: str, many_targets: bool) -> None:
        self.scoring, self.dtype, targets = kind in ("mse", "r2"), problem.dtype, predictor.coef.shape[-2]
        self.shape = (*problem.batch, *[problem.rows] * (not self.scoring), *[targets] * many_targets)
        self.job = job = EvaluationRecord(kind=getattr(evaluation_job, kind.upper()), omit=problem.omit)
        job.features, job.rows = problem.features, problem.rows
        count = self._describe(problem, predictor)
        cost = self._choose_tiles(problem.X.dtype, predictor.coef.dtype)
        job.use_tile = address_of_stage(
            "evaluate.scores.score_tile" if self.scoring else "evaluate.evaluation.write_tile"
        )
        plan_edit_check(job, predictor.coef, (job.coef_line, job.centre_line, job.level_line, job.intercept_line))
        size = self._allot()

        job.blocks = -(-job.lines // job.tile_lines)
        blocks = count * job.blocks
        cost *= job.tile_lines * job.rows
        tasks = min(4 * threads.available(), cost * blocks // routing.THREAD_COST)
        segments = max(1, -(-tasks // blocks), 10 * cost // routing.SLICE_COST)
        job.segment_rows = round_up(-(-job.rows // segments), job.tile_rows)
        job.segments = -(-job.rows // job.segment_rows)
        job.items, cost = blocks * job.segments, cost // job.segments + 500
        job.task_size = task_size(job.items, cost) if tasks > 1 else job.items
        self.launch = Launch("evaluate.evaluation.evaluate", -(-job.items // job.task_size), cost * job.task_size, size)
        job.partial_size = SUMS * -(-job.tile_lines // LANES)
        self.partials = self.scoring and job.segments > 1 and job.items * job.partial_size * LANES
        if self.partials:
            self.finish = Launch("evaluate.scores.finish_scores", blocks, job.segments * job.tile_lines, 2 * LANES)

    def __call__(
        self, X: Tensor, y: Tensor | None, weights: Tensor | None, coef: Tensor, centre: Tensor, level: Tensor,
        intercept: Tensor | None,
    ) -> Any:  # fmt: skip
        job = EvaluationRecord.from_buffer_copy(self.job)
        out = on_huge_pages(torch.empty(size=self.shape, dtype=self.dtype, device=CPU))
        job.x, job.out = X.data_ptr(), out.data_ptr()
        job.coef, job.centre, job.level = coef.data_ptr(), centre.data_ptr(), level.data_ptr()
        if intercept is not None:
            job.intercept = intercept.data_ptr()
        if y is not None and job.copy_y:
            job.y = y.data_ptr()
        if weights is not None and self.scoring:
            job.weights = weights.data_ptr()
        if self.partials:
            partials = new_doubles(self.partials)
            job.partials = partials.data_ptr()
        self.launch(job)
        if job.edited:
            return edits.EDITED
        if self.partials:
            self.finish(job)
        return out, not job.unsettled

    def _describe(self, problem: Problem, predictor: Predictor) -> int:
        """Fill in the operands. Returns the product of the batch dimensions that are not the lines."""
        job, (X, y, weights), (coef, _, level) = self.job, (problem.X, problem.y, problem.weights), predictor
        targets, item = coef.shape[-2], problem.dtype.itemsize
        model = *predictor, intercepts_like(level)
        by_target = [0, _step(y, -1), 0, *(_step(part, -2) for part in model), item]
        axes = batch_steps(problem.batch, [X, y, weights, *model])
        job.out_row = out_step = item * targets
        out_step *= 1 if self.scoring else problem.rows
        for axis in axes:
            axis.append(out_step)
            out_step *= axis[0]
        (job.lines, *steps), *axes = joined_axes([[targets, *by_target], *axes]) or [[1, *by_target]]
        for name, step in zip(OPERANDS, steps, strict=True):
            setattr(job, f"{name}_line", step)
        self.axes = (ctypes.c_int64 * ((1 + len(OPERANDS)) * len(axes)))(*(number for axis in axes for number in axis))
        job.axes, job.axis_count = ctypes.addressof(self.axes), len(axes)
        job.x_row, job.x_column, job.y_row = _step(X, -2), _step(X, -1) or X.itemsize * (X.shape[-1] == 1), _step(y, -2)
        job.level_step, job.model_item = _step(level, -1), coef.itemsize
        job.copy_x, job.copy_model = copy_for(X.dtype).address, copy_for(coef.dtype).address
        job.copy_y = copy_for(y.dtype).address if problem.targets else 0
        job.copy_out = copy_for(torch.float64, problem.dtype).address
        if weights is not None and self.scoring:
            job.weights_row, job.copy_weights = _step(weights, -2), copy_for(weights.dtype).address
        return math.prod(axis[0] for axis in axes)

    def _choose_tiles(self, dtype: torch.dtype, model: torch.dtype) -> int:
        """Pick the way to multiply, and the tile. Returns the cost of one row of one line."""
        job, item = self.job, dtype.itemsize
        shared = not job.x_line and job.lines > 1
        product = shared and not job.centre_line and job.lines > routing.MAX_DOT_TARGETS
        product &= job.rows > LANES // 2 or job.features < job.rows * LANES  # few rows leave its lanes idle
        if product or item not in (job.x_row, job.x_column):
            lines, rows, depth = PRODUCT_TILE
            lines, job.depth = lines if shared and not job.centre_line else 1, min(depth, job.features)
            job.find_rise, cost = address_of_stage("evaluate.multiplied.multiply_tile"), 4 + job.features // LANES
        else:
            from ..evaluate.dots import dots_for

            rows = TILE_RESULTS
            if shared:
                fewest = LANES * LANES if job.x_row == item else LANES  # a column's run must be some cache lines long
                rows = max(min(rows // 4, SHARED_BYTES // (job.features * item)), fewest)
            lines = max(TILE_RESULTS // round_up(min(rows, job.rows), LANES), routing.MAX_DOT_TARGETS * shared)
            spacing = job.x_row // item
            packed = max(2, job.features) <= spacing <= routing.MAX_PACKED_FEATURES and job.x_column == item
            packed &= job.features <= LANES  # the slopes are one vector
            packing = (job.features, spacing) if packed and job.rows * job.lines >= routing.MIN_PACKED_ROWS else (0, 0)
            job.find_rise, cost = dots_for(dtype, model, *packing).address, 6 + job.features * item // LANES
        job.tile_rows = round_up(min(rows, job.rows), LANES)
        job.tile_lines = -(-job.lines // -(-job.lines // lines))
        job.tile_lines = min(job.lines, round_up(job.tile_lines, LANES if lines >= LANES else 1))
        return cost

    def _allot(self) -> int:
        """Lay out the work space, and return its size in doubles."""
        job = self.job
        job.step = job.tile_rows // LANES | 1
        tile, sums = job.tile_lines * job.step, SUMS * round_up(job.tile_lines, LANES) * self.scoring
        sizes = dict(
            level=2 * job.tile_lines // LANES + 1,
            rise=tile,
            y=tile if job.copy_y else 0,
            weights=tile if job.copy_weights else 0,
            sums=sums,
            lanes=sums,
            x=job.depth * job.step,
            coef=(job.tile_lines * job.depth or job.features) // LANES + 1,
            centre=job.features // LANES + 1,
        )
        return place(job, vectors(len(OPERANDS)), {f"at_{name}": size for name, size in sizes.items()}) * LANES


def _step(tensor: Tensor, axis: int) -> int:
    return tensor.stride(axis) * tensor.itemsize if tensor.shape[axis] > 1 else 0


def plan_loss(
    problem: Problem, predictor: Predictor, many_targets: bool, entropy: bool, signed: bool
) -> plans.Plan | None:
    if plan := plan_evaluation(problem, predictor, "mse", many_targets):
        from ..evaluate import losses

        plan.job.kind = (losses.ENTROPY if entropy else losses.ERROR) + losses.SIGNED * signed
        plan.job.use_tile = address_of_stage("evaluate.losses.lose_tile")
    return plan
