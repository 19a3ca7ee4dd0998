"""Launch the kernel for the predictions, residuals and scores of groups and windows."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ....problem import Problem
from ....problem.edits import EDITED
from ....problem.membership import Pairing
from ....problem.solution import Predictor
from ....runtime import threads
from ....runtime.devices import CPU
from ....runtime.pages import on_huge_pages
from ... import routing
from ..evaluate import record as evaluation_job
from ..simd.copying import copy_for
from ..simd.job import round_up
from ..simd.vector import LANES
from .describe import batch_steps, joined_axes
from .evaluation import intercepts_like, plan_edit_check
from .schedule import Launch, new_doubles, task_size

# The numbers of a tile (16 KB).
TILE_NUMBERS = 2048


def plan_pairs(problem: Problem, predictor: Predictor, pairing: Pairing, kind: str) -> "PairsPlan | None":
    coef, centre, level = predictor
    adjacent = all(t.stride(-1) == 1 or t.shape[-1] == 1 for t in (*predictor, pairing.counts))
    # A function mapped over a model's leaves may have changed their dtypes.
    plain = (
        coef.dtype == centre.dtype == level.dtype in (torch.float32, torch.float64)
        and pairing.counts.dtype is torch.int64
    )
    if not (adjacent and plain and problem.count * problem.rows * coef.numel()):
        return None
    return PairsPlan(problem, predictor, pairing, kind)


class PairsPlan:
    """The launches for tensors that have the dtypes, shapes and strides of these. See `EvaluationPlan` for edits."""

    def __init__(self, problem: Problem, predictor: Predictor, pairing: Pairing, kind: str) -> None:
        from ..evaluate import pairs

        (fits, targets, features), count = predictor.coef.shape[-3:], problem.count
        self.scoring, self.dtype, grouped = kind in ("mse", "r2"), problem.dtype, pairing.lowest is not None
        by_problem = (fits,) * grouped if self.scoring else (problem.rows,)
        self.shape = (*problem.batch, *by_problem, *[targets] * pairing.many_targets)
        self.job = job = pairs.PairsRecord(kind=getattr(evaluation_job, kind.upper()), omit=problem.omit)
        job.features, job.targets, job.rows, job.slots = features, targets, problem.rows, fits if grouped else count
        job.lag, job.min_rows, job.lowest = (
            min(pairing.lag, problem.rows),
            min(pairing.min_rows, 2**62),
            pairing.lowest or 0,
        )

        data, model = (
            (problem.X, problem.y, problem.weights),
            (*predictor, intercepts_like(predictor.level), pairing.counts),
        )
        for name, tensor in zip(pairs.OPERANDS, (*data, *model), strict=True):
            if tensor is not None:
                axes = (-2, -1) if name in pairs.OPERANDS[: len(data)] else (-3, -2)
                for field, axis in zip(("row", "column"), axes, strict=True):
                    setattr(job, f"{name}_{field}", tensor.stride(axis) * tensor.itemsize * (tensor.shape[axis] > 1))
        steps = [number for axis in joined_axes(batch_steps(problem.batch, (*data, *model))) for number in axis]
        self.axes = (ctypes.c_int64 * len(steps))(*steps)
        job.axes, job.axis_count = ctypes.addressof(self.axes), len(steps) // (1 + pairs.OPERAND_COUNT)
        job.copy_x, job.copy_y, job.copy_weights = (0 if t is None else copy_for(t.dtype).address for t in data)
        job.copy_out, job.out_item = copy_for(torch.float64, problem.dtype).address, problem.dtype.itemsize
        job.find_rises = pairs.rises_for(
            predictor.coef.dtype, features * (features <= pairs.MAX_FEW), int(targets == 1)
        ).address
        plan_edit_check(job, predictor.coef, (job.coef_row, job.centre_row, job.level_row, job.intercept_row))

        job.tile_rows = round_up(TILE_NUMBERS // (features + 3 * targets + 2) or 1, LANES)
        size = LANES * 2
        for name, numbers in dict(x=features, fits=1, weights=1, y=targets, rise=targets, base=targets).items():
            setattr(job, f"at_{name}", size)
            size += job.tile_rows * numbers

        cost = problem.rows * (features // 2 + targets * (10 + features // 2))
        tasks = min(4 * threads.available(), cost * count // routing.THREAD_COST)
        segments = max(1, -(-tasks // count), 10 * cost // routing.SLICE_COST)
        if self.scoring and grouped:  # each segment has tallies for all the groups
            segments = max(1, min(segments, problem.rows // (4 * fits)))
        job.segment_rows = round_up(-(-problem.rows // segments), LANES)
        job.segments = -(-problem.rows // job.segment_rows)
        job.items, cost = count * job.segments, cost // job.segments + 500
        job.task_size = task_size(job.items, cost) if tasks > 1 else job.items
        self.launch = Launch("evaluate.pairs.pair_rows", -(-job.items // job.task_size), cost * job.task_size, size)
        self.finish, self.tallies = (
            Launch("evaluate.pairs.finish_tallies", 1, 1, 0),
            job.segments * job.slots * targets * pairs.TALLY,
        )

    def __call__(
        self, X: Tensor, y: Tensor | None, weights: Tensor | None, coef: Tensor, centre: Tensor, level: Tensor,
        intercept: Tensor | None, counts: Tensor, labels: Tensor | None = None, table: Tensor | None = None,
    ) -> Any:  # fmt: skip
        job = type(self.job).from_buffer_copy(self.job)
        out = on_huge_pages(torch.empty(self.shape, dtype=self.dtype, device=CPU))
        job.x, job.out, job.counts = X.data_ptr(), out.data_ptr(), counts.data_ptr()
        job.coef, job.centre, job.level = coef.data_ptr(), centre.data_ptr(), level.data_ptr()
        if intercept is not None:
            job.intercept = intercept.data_ptr()
        if y is not None:
            job.y, job.weights = y.data_ptr(), 0 if weights is None else weights.data_ptr()
        if labels is not None and table is not None:
            job.labels, job.table, job.table_size = labels.data_ptr(), table.data_ptr(), table.shape[0]
        if self.scoring:
            tallies = new_doubles(self.tallies)
            job.tallies = tallies.data_ptr()
        self.launch(job)
        if job.edited:
            return EDITED
        if self.scoring:
            self.finish(job)
        return None if job.declined else out
