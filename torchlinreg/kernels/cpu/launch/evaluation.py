"""Launch the kernel for predictions, residuals and scores."""

import ctypes

import torch
from torch import Tensor

from ....problem import Problem, edits
from ....problem.membership import Groups, Membership, Windows
from ....problem.solution import Predictor
from ....runtime import threads
from ....runtime.devices import CPU
from ....runtime.pages import on_huge_pages
from ... import routing
from ...portable import evaluation as portable
from ..evaluation.edits import edit_check_for
from ..evaluation.record import FIT_OPERANDS, OPERANDS, SUMS, EvaluationRecord
from ..simd.copying import copy_for
from ..simd.job import round_up
from ..simd.vector import LANES
from . import cache
from .describe import batch_steps, joined_axes
from .schedule import Launch, address_of_stage, new_doubles, task_size
from .sizes import place, vectors

# Of products taken straight from memory: so many results (8 KB) make a tile, and where lines share
# their rows, so many bytes of those stay in the cache.
TILE_RESULTS, SHARED_BYTES = 1024, 2**17
# The lines, rows and columns of a matrix product, which take 500 KB.
PRODUCT_TILE = 256, 12 * LANES, 120
# Where each row has its own fit, a tile and its rows of X hold this many numbers (8 KB). In longer tiles the
# data and the fits are read in turns, rather than side by side.
OWN_TILE_NUMBERS = 1024
# A segment has this many rows for each group, or joining its sums would cost more than its rows.
MIN_ROWS_A_GROUP = 4
# How many of the kernel's sums each score needs.
SUMS_OF = {None: 0, "mse": 2, "r2": SUMS}


def evaluate(
    problem: Problem, predictor: Predictor, score: str | None = None,
    intercept: Tensor | None = None, members: Membership | None = None,
) -> Tensor:  # fmt: skip
    coef, centre, level = predictor
    counts = members.counts if score and isinstance(members, Windows) else None
    form: list[object] = [Prepared, threads.available(), score, type(members), problem.index is None, problem.shape]
    form += problem.batch, problem.omit, problem.dtype
    for t in problem.X, problem.y, problem.weights if score else None, coef, centre, level, counts:
        form += (None,) if t is None else (t.dtype, t.shape, t.stride())
    prepared = cache.remember(tuple(form), lambda: _prepare(problem, predictor, score, members, counts))
    if prepared is None:
        if _is_packed(predictor):
            return portable.evaluate(problem, predictor, score, intercept, members)
        packed = Predictor(*(t.contiguous() if t.stride(-1) != 1 else t for t in predictor))
        return evaluate(problem, packed, score, intercept, members)
    out = prepared.run(problem, predictor, intercept, members)
    return evaluate(problem, edits.checked(predictor, intercept), score, None, members) if out is None else out


def _is_packed(predictor: Predictor) -> bool:
    """Whether each fit's numbers are adjacent, as the kernel reads them."""
    return all(t.stride(-1) == 1 or t.shape[-1] == 1 or not t.numel() for t in predictor)


def _prepare(
    problem: Problem, predictor: Predictor, score: str | None, members: Membership | None, counts: Tensor | None
) -> "Prepared | None":
    """None if there is nothing to read, or if a function mapped over a model's leaves has changed their dtypes."""
    coef, centre, level = predictor
    plain = coef.dtype == centre.dtype == level.dtype in (torch.float32, torch.float64)
    plain &= counts is None or counts.dtype is torch.int64
    if plain and problem.count * problem.rows * coef.numel() and _is_packed(predictor):
        return Prepared(problem, predictor, score, members, counts)
    return None


class Prepared:
    """The launches for tensors that have the dtypes, shapes and strides of these."""

    def __init__(
        self, problem: Problem, predictor: Predictor, score: str | None, members: Membership | None,
        counts: Tensor | None,
    ) -> None:  # fmt: skip
        coef = predictor.coef
        self.job = job = EvaluationRecord(sums=SUMS_OF[score], omit=problem.omit)
        job.features, job.rows, job.fits = problem.features, problem.rows, coef.shape[-3] if members else 0
        self.groups = job.fits if score and isinstance(members, Groups) else 0
        each = (problem.rows,) if not score else (self.groups,) if self.groups else ()
        self.shape = (*problem.shape, *each, coef.shape[-2])
        positions = self._describe(problem, predictor, counts)
        cost = self._choose_own_tiles(coef.dtype) if members else self._choose_tiles(problem.X.dtype, coef.dtype)
        use = "scores.score_groups" if self.groups else "scores.score_tile" if score else "tiles.write_tile"
        job.use_tile = address_of_stage(f"evaluation.{use}")
        job.partial_size = job.sums * vectors(job.tile_lines * (self.groups or 1))
        self._choose_edit_check(coef)
        self._schedule(positions, cost, self._allot())

    def run(
        self, problem: Problem, predictor: Predictor, intercept: Tensor | None, members: Membership | None
    ) -> Tensor | None:
        """None if the predictor does not agree with the intercept."""
        job, (coef, centre, level), index = EvaluationRecord.from_buffer_copy(self.job), predictor, problem.index
        out = on_huge_pages(torch.empty(size=self.shape, dtype=problem.dtype, device=CPU))
        job.x, job.out = problem.X.data_ptr(), out.data_ptr()
        job.coef, job.centre, job.level = coef.data_ptr(), centre.data_ptr(), level.data_ptr()
        if intercept is not None:
            job.intercept = intercept.data_ptr()
        if problem.targets:
            job.y = problem.y.data_ptr()
        if problem.weights is not None and job.sums:
            job.weights = problem.weights.data_ptr()
        if isinstance(index, range):
            job.start = index.start
        elif index is not None:
            index = index.contiguous()
            job.index = index.data_ptr()
        if isinstance(members, Groups):
            job.labels, job.lowest = members.labels.data_ptr(), members.lowest
            job.table, job.table_size = members.table.data_ptr(), members.table.shape[0]
        elif members:
            job.n_rows = members.counts.data_ptr() + 8 * members.counts.stride(-1)
            job.lag, job.min_rows, job.strict = members.lag, members.min_rows, members.strict
        if self.partials:
            partials = new_doubles(self.partials)
            job.partials = partials.data_ptr()
        self.launch(job)
        if job.unknown_label:
            raise IndexError("a label has no fit")
        if job.edited:
            return None
        if self.partials:
            self.finish(job)
        return out

    def _describe(self, problem: Problem, predictor: Predictor, counts: Tensor | None) -> int:
        """Fill in the operands. Returns the product of the batch dimensions that are not the lines."""
        job, (X, y, weights), (coef, _, level) = self.job, (problem.X, problem.y, problem.weights), predictor
        targets, item, weights = coef.shape[-2], problem.dtype.itemsize, weights if job.sums else None
        intercept = torch.empty(size=(*level.shape[:-1], 1), dtype=level.dtype, device="meta")  # for its steps
        model = *predictor, intercept, counts
        for name, part in zip(FIT_OPERANDS, model, strict=True):
            setattr(job, f"{name}_fit", _step(part, -3) if job.fits else 0)

        by_target = [targets, 0, _step(y, -1), 0, *(_step(part, -2) for part in model)]
        axes = joined_axes(batch_steps(problem.batch, [X, y, weights, *model]))
        results = 1 if job.sums else problem.rows  # of one line
        job.out_row, job.out_line, lines = item * targets, item, by_target
        if problem.index is None and axes and targets == 1:
            (lines, *axes), job.out_line = axes, item * results
        elif problem.index is None and axes and results == 1:
            lines, *axes = joined_axes([by_target, *axes])
        job.lines, job.out_position = lines[0], lines[0] * results * item
        for name, step in zip(OPERANDS, lines[1:], strict=False):
            setattr(job, f"{name}_line", step)
        self.axes = (ctypes.c_int64 * (len(by_target) * len(axes)))(*(number for axis in axes for number in axis))
        job.axes, job.axis_count = ctypes.addressof(self.axes), len(axes)

        job.x_row, job.x_column, job.y_row = _step(X, -2), _step(X, -1) or X.itemsize * (X.shape[-1] == 1), _step(y, -2)
        job.level_step, job.model_item = _step(level, -1), coef.itemsize
        job.copy_x, job.copy_model = copy_for(X.dtype).address, copy_for(coef.dtype).address
        job.copy_y = copy_for(y.dtype).address if problem.targets else 0
        job.copy_out = copy_for(torch.float64, problem.dtype).address
        if weights is not None:
            job.weights_row, job.copy_weights = _step(weights, -2), copy_for(weights.dtype).address
        return problem.count * targets // job.lines

    def _choose_own_tiles(self, model: torch.dtype) -> int:
        """`_choose_tiles` where each row has its own fit."""
        from ..evaluation.own_fits import MAX_SCALAR_FEATURES, own_rises_for

        job = self.job
        job.find_rise = own_rises_for(model, job.features * (job.features <= MAX_SCALAR_FEATURES)).address
        # Targets go together, as they share rows of X and lie side by side in the fits.
        together = job.lines if job.out_row > job.out_line or self.groups else 1
        job.tile_rows = round_up(min(OWN_TILE_NUMBERS // (job.features + 3 * together + 2) or 1, job.rows), LANES)
        job.tile_lines = min(job.lines, max(together, TILE_RESULTS // round_up(job.rows, LANES)))
        return 10 + job.features // 2

    def _choose_tiles(self, dtype: torch.dtype, model: torch.dtype) -> int:
        """Pick the way to multiply, and the tile. Returns the cost of one row of one line."""
        job, item = self.job, dtype.itemsize
        shared = not job.x_line and job.lines > 1
        product = shared and not job.centre_line and job.lines > routing.MAX_DOT_TARGETS
        product &= job.rows > LANES // 2 or job.features < job.rows * LANES  # few rows leave its lanes idle
        if product or item not in (job.x_row, job.x_column):
            lines, rows, depth = PRODUCT_TILE
            lines, job.depth = lines if shared and not job.centre_line else 1, min(depth, job.features)
            job.find_rise, cost = address_of_stage("evaluation.multiplied.multiply_tile"), 4 + job.features // LANES
        else:
            from ..evaluation.dots import dots_for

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

    def _choose_edit_check(self, coef: Tensor) -> None:
        job, item = self.job, coef.itemsize
        steps = [getattr(job, f"{name}_{'fit' if job.fits else 'line'}") for name in FIT_OPERANDS[:4]]
        packed = steps == [job.features * item, job.features * item, 2 * item, item]
        packed &= job.features <= routing.MAX_PACKED_FEATURES and coef.numel() >= routing.MIN_PACKED_ROWS * job.features
        job.any_edited = edit_check_for(coef.dtype, job.features * packed).address
        job.tolerance = edits.tolerance(coef.dtype, job.features)

    def _allot(self) -> int:
        """Lay out the work space, and return its size in doubles."""
        job = self.job
        job.step = job.tile_rows // LANES | 1
        tile, sums = job.tile_lines * job.step, job.sums * round_up(job.tile_lines, LANES)
        sizes = dict(
            level=2 * job.tile_lines // LANES + 1,
            rise=tile,
            base=tile if job.fits else 0,
            fits=job.step if job.fits else 0,
            y=tile if job.copy_y else 0,
            weights=tile if job.copy_weights else 0,
            sums=job.partial_size if self.groups else sums,
            lanes=sums,
            x=(job.features if job.fits else job.depth) * job.step,
            coef=(job.tile_lines * job.depth or job.features) // LANES + 1,
            centre=job.features // LANES + 1,
        )
        return place(job, vectors(len(OPERANDS)), {f"at_{name}": size for name, size in sizes.items()}) * LANES

    def _schedule(self, positions: int, cost: int, work_doubles: int) -> None:
        """Cut the rows into segments, for the threads and for Ctrl-C. `cost` is that of one row of one line."""
        job = self.job
        job.blocks = -(-job.lines // job.tile_lines)
        blocks = positions * job.blocks
        cost *= job.tile_lines * job.rows
        tasks = min(4 * threads.available(), cost * blocks // routing.THREAD_COST)
        segments = max(1, -(-tasks // blocks), 10 * cost // routing.SLICE_COST)
        if self.groups:
            segments = max(1, min(segments, job.rows // (MIN_ROWS_A_GROUP * self.groups)))
        job.segment_rows = round_up(-(-job.rows // segments), job.tile_rows)
        job.segments = -(-job.rows // job.segment_rows)
        job.items, cost = blocks * job.segments, cost // job.segments + 500
        job.task_size = task_size(job.items, cost) if tasks > 1 else job.items
        tasks = -(-job.items // job.task_size)
        self.launch = Launch("evaluation.tiles.evaluate", tasks, cost * job.task_size, work_doubles)
        self.partials = job.items * job.partial_size * LANES if job.segments > 1 or self.groups else 0
        if self.partials:
            cost, work_doubles = job.segments * job.tile_lines, vectors(len(OPERANDS)) * LANES
            self.finish = Launch("evaluation.scores.finish_scores", blocks, cost, work_doubles)


def _step(tensor: Tensor | None, axis: int) -> int:
    return tensor.stride(axis) * tensor.itemsize if tensor is not None and tensor.shape[axis] > 1 else 0
